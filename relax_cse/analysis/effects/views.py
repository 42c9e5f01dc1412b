"""Which pure calls make no new tensor once TVM has lowered them: views, and constants.

`RewriteDataflowReshape` turns any kernel that merely copies into a view. That takes in more than
reshapes: an `astype` to the same dtype, a full slice and `x * 1` all qualify.
"""

import functools
import math
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from relax_cse.analysis import types
from relax_cse.ir.ffi import type_leaves
from relax_cse.ir.graph import LITERAL, Node
from relax_cse.ops.facts import Facts, Work


def viewable(result: Node, operands: list[Node]) -> list[Node]:
    """The operands of which `result` has the dtype and size to be a view."""
    results = list(type_leaves(result.ty))
    return [
        operand
        for operand in operands
        if any(_may_match(old, new) for old in type_leaves(operand.ty) for new in results)
    ]


def op_may_only_copy(call: Node, facts: Facts) -> bool:
    if facts.may_only_copy or (facts.may_copy_integers and not types.is_float_tensor(call.ty)):
        return True
    if len(call.operands) != 2 or facts.work is not Work.ELEMENTWISE:
        return False
    scalars = [_scalar(each.definition) for each in call.operands]
    dtypes = [types.dtype_of(each.ty) or types.dtype_of(call.ty) for each in call.operands]
    return any(
        scalar is not None and _lowers_to_copy(call.op, position, dtypes[1 - position], *scalar)
        for position, scalar in enumerate(scalars)
    )


def may_become_constant(node: Node) -> bool:
    """Whether `LegalizeOps` may work the call out, and leave a constant in its place."""
    if node.op == "relax.astype":
        return _scalar(node.operands[0].definition) is not None
    return node.op == "relax.arange" and types.static_extents(node.ty) is not None


def constant_of(call: Node) -> Any:
    """That constant, or None if TVM makes none."""
    args = [each.definition.expr for each in call.operands]
    try:
        spelled = relax.Call(call.expr.op, args, call.expr.attrs)
        return call.expr.op.get_attr("FLegalize")(None, spelled)
    except Exception:  # it asks for the builder if it needs a kernel
        return None


def kernel_only_copies(kernel: tirx.PrimFunc) -> bool:
    # TVM can neither analyse nor rewrite a kernel without a root block.
    has_root = type(kernel.body) is tvm.s_tir.SBlockRealize
    return has_root and bool(relax.analysis.has_reshape_pattern(kernel))


def _scalar(node: Node) -> tuple[str, bytes] | None:
    """The dtype and bits of a constant that lowering writes into the kernel."""
    if node.kind is LITERAL and type(node.expr) in (tirx.IntImm, tirx.FloatImm):
        dtype = str(node.expr.ty.dtype)
        return dtype, np.array(node.expr.value).astype(dtype).tobytes()
    if node.is_tensor_constant and node.expr.value.ndim == 0:
        return str(node.expr.value.dtype), node.expr.value.numpy().tobytes()
    return None


@functools.lru_cache(maxsize=4096)
def _lowers_to_copy(op: str, position: int, dtype: str, own_dtype: str, bits: bytes) -> bool:
    """Asks TVM, of `op` on a vector and this scalar. What it cannot lower may be anything."""
    try:
        vector = relax.Var("x", relax.TensorType([2], dtype or own_dtype))
        args = [vector]
        args.insert(position, relax.const(np.frombuffer(bits, own_dtype)[0], own_dtype))
        builder = relax.BlockBuilder()
        call = builder.normalize(relax.Call(tvm.ir.Op.get(op), args))
        builder._begin_binding_block()
        try:
            call.op.get_attr("FLegalize")(builder, call)
        finally:
            builder._end_block()
        return any(map(kernel_only_copies, builder.get().functions.values()))
    except Exception:  # TVM raises errors of many classes
        return True


def _may_match(old: Any, new: Any) -> bool:
    if types.is_immutable(old) or types.is_immutable(new):
        return False
    if type(old) is not relax.TensorType or type(new) is not relax.TensorType:
        return True
    dtypes = {types.dtype_of(old), types.dtype_of(new)} - {""}
    sizes = {_size(old), _size(new)} - {None}
    return len(dtypes) <= 1 and len(sizes) <= 1


def _size(ty: tvm.ir.Type) -> int | None:
    sizes = types.static_extents(ty)
    return None if sizes is None else math.prod(sizes)
