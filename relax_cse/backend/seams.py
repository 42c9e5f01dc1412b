"""Keeps TVM's simplifier from looking across the stages of a kernel.

It takes floats for real numbers. Once one stage is inlined into the next, it turns `(x + y) - x`
into `y`, `x * 0` into 0, and `not x < y` into `y <= x`. So a value that crosses a seam is wrapped
in an op that the simplifier does not know, and that goes after its last run.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from relax_cse.backend.stages import Stage
from relax_cse.ir.ffi import handle

_OPAQUE = "tirx.relax_cse_opaque"  # of a value and a tag
# With one buffer on both sides, these become constants even within a stage.
_CANCELLING = (tirx.Sub, tirx.EQ, tirx.NE)

for _key, _value in {
    "TCallEffectKind": 1,  # pure
    "TVectorizable": True,
    "TScriptPrinterName": _OPAQUE.removeprefix("tirx."),
    "default.FLowerIntrinsic": lambda call: call.args[0],
}.items():
    if _OPAQUE not in tvm.ir.Op.list_op_names() or tvm.ir.Op.get(_OPAQUE).get_attr(_key) is None:
        tvm.ir.register_op_attr(_OPAQUE, _key, _value)


def with_seams(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """`kernel` must be regular."""
    written: set[int] = set()

    def crossing(load: Any) -> Any:
        is_inexact = _is_float(load) or str(load.ty.dtype) == "bool"
        return _opaque(load, 0) if is_inexact and handle(load.source) in written else load

    def apart(node: Any) -> Any:
        is_plain = type(node.b) is tvm.ir.TensorLoad or getattr(node.b, "op", None) == _op()
        return type(node)(node.a, _opaque(node.b, 1)) if is_plain and _is_float(node.b) else node

    def rewrite(block: s_tir.SBlock) -> s_tir.SBlock:
        stage, store = Stage(block), block.body
        # A copy hides nothing, and the rules for reductions match their loads.
        computes = type(store) is tirx.BufferStore and type(store.value) is not tvm.ir.TensorLoad
        if computes and not stage.reduced:
            rules = [(tvm.ir.TensorLoad, crossing), *((cls, apart) for cls in _CANCELLING)]
            body = tvm_ffi.structural_map(store, rules)
            block = tvm_ffi.structural_map(block, (tirx.BufferStore, lambda _: body))
        written.update(stage.outputs)
        return block

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (s_tir.SBlock, rewrite)))


def _op() -> Any:
    return tvm.ir.Op.get(_OPAQUE)


def _opaque(value: Any, tag: int) -> Any:
    return tirx.call_intrin(str(value.ty.dtype), _OPAQUE, value, tag)


def _is_float(value: Any) -> bool:
    return "float" in str(value.ty.dtype)
