"""Keeps TVM's simplifier from looking across the stages of a kernel.

It takes floats for real numbers, and integers for unbounded. Once one stage is inlined into the
next, it turns `(x + y) - x` into `y`, `x * 0` into 0, and `x + y < x` into `y < 0`. So a value
that passes between stages is wrapped in an op that the simplifier does not know, and that goes
after its last run.
"""

import itertools
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from relax_cse.backend.tir.stages import Stage
from relax_cse.ir.ffi import collect, handle

_OPAQUE = "tirx.relax_cse_opaque"  # of a value and a tag
_HELD = "tirx.relax_cse_held"
_DIVISIONS = {tirx.FloorDiv: "tirx.relax_cse_quotient", tirx.FloorMod: "tirx.relax_cse_remainder"}
_PURE, _READS_STATE = 1, 2
# With one buffer on both sides, these become constants even within a stage.
_CANCELLING = (tirx.Sub, tirx.EQ, tirx.NE)


def _register(name: str, effect: int, lowered: Callable[..., Any]) -> None:
    for key, value in {
        "TCallEffectKind": effect,
        "TVectorizable": True,
        "TScriptPrinterName": name.removeprefix("tirx."),
        "default.FLowerIntrinsic": lambda call: lowered(*call.args),
    }.items():
        if name not in tvm.ir.Op.list_op_names() or tvm.ir.Op.get(name).get_attr(key) is None:
            tvm.ir.register_op_attr(name, key, value)


_register(_OPAQUE, _PURE, lambda value, _: value)
_register(_HELD, _READS_STATE, lambda value: value)
_register(_DIVISIONS[tirx.FloorDiv], _PURE, tirx.Div)
_register(_DIVISIONS[tirx.FloorMod], _PURE, tirx.Mod)


def with_fences(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """`kernel` must be regular."""
    written: set[int] = set()
    # With one tag, `where(c, a // where(c, b, 1), 0)` would lose its guard, yet run both arms.
    tags = itertools.count(2)

    def crossing(load: Any) -> Any:
        return opaque(load, next(tags)) if handle(load.source) in written else load

    def apart(node: Any) -> Any:
        is_plain = type(node.b) is tvm.ir.TensorLoad or getattr(node.b, "op", None) == _op()
        return type(node)(node.a, opaque(node.b, 1)) if is_plain and _is_float(node.b) else node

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


def wrapping(operation: Any, is_llvm: bool = True) -> Any:
    """A sum, a difference or a product of integers of 32 or 64 bits, which wraps around.

    TVM promises LLVM that those never overflow, so it is done in twice as many bits, which LLVM
    narrows again. The C of a GPU defines the overflow of unsigned types.
    """
    dtype = str(operation.ty.dtype)
    bits, separator, lanes = dtype.removeprefix("u").removeprefix("int").partition("x")
    safe = f"int{2 * int(bits)}" if is_llvm else f"uint{bits}"
    a, b = (
        opaque(
            opaque(x.astype(f"int{bits}{separator}{lanes}"), 0).astype(safe + separator + lanes), 0
        )
        for x in (operation.a, operation.b)
    )
    return opaque(type(operation)(a, b), 0).astype(dtype)


def with_wrapping(kernel: tirx.PrimFunc, is_llvm: bool) -> tirx.PrimFunc:
    """Let arithmetic on integers from memory wrap around."""

    def wrapped(node: Any) -> Any:
        is_wide = str(node.ty.dtype).removeprefix("u") in ("int32", "int64")
        return wrapping(node, is_llvm) if is_wide and collect(node, tvm.ir.TensorLoad) else node

    def in_store(store: Any) -> Any:
        total = getattr(getattr(store.value, "a", None), "source", None)
        if not is_llvm and total is not None and total.same_as(store.buffer):
            return store  # TVM must still recognise a reduction across threads
        rules = [(cls, wrapped) for cls in (tirx.Add, tirx.Sub, tirx.Mul)]
        return tirx.BufferStore(
            store.buffer, tvm_ffi.structural_map(store.value, rules), store.indices
        )

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.BufferStore, in_store)))


def _op() -> Any:
    return tvm.ir.Op.get(_OPAQUE)


def opaque(value: Any, tag: int) -> Any:
    return tirx.call_intrin(str(value.ty.dtype), _OPAQUE, value, tag)


def held(value: Any) -> Any:
    """To bind to a variable, which the simplifier would otherwise replace with it at every use."""
    return tirx.call_intrin(str(value.ty.dtype), _HELD, value)


def with_selects_for_casts(part: Any) -> Any:
    """The analyser fails on a variable for a cast vector of comparisons, and skips a condition."""

    def selected(cast: tirx.Cast) -> Any:
        dtype = str(cast.ty.dtype)
        if cast.value.ty.dtype != "bool":
            return cast
        return tirx.Select(cast.value, tirx.const(1, dtype), tirx.const(0, dtype))

    return tvm_ffi.structural_map(part, (tirx.Cast, selected))


def of_naturals(division: Any) -> Any:
    """A quotient or a remainder of what is not negative. TVM may take minutes to prove that."""
    return tirx.call_intrin(
        str(division.ty.dtype), _DIVISIONS[type(division)], division.a, division.b
    )


def _is_float(value: Any) -> bool:
    return "float" in str(value.ty.dtype)
