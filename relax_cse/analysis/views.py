"""Which pure calls become views of their operands when TVM lowers them.

`RewriteDataflowReshape` turns any kernel that merely copies into a view. That takes in more than
reshapes: an `astype` to the same dtype, a full slice and `x * 1` all qualify.
"""

import math
from typing import Any

import tvm
from tvm import relax, tirx

from relax_cse.analysis import types
from relax_cse.analysis.facts import Facts
from relax_cse.ir.ffi import type_leaves
from relax_cse.ir.graph import LITERAL, Node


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
    return len(call.operands) == 2 and any(_may_be_neutral(each.maker) for each in call.operands)


def kernel_only_copies(kernel: tirx.PrimFunc) -> bool:
    # TVM can neither analyse nor rewrite a kernel without a root block.
    has_root = type(kernel.body) is tvm.s_tir.SBlockRealize
    return has_root and bool(relax.analysis.has_reshape_pattern(kernel))


def _may_be_neutral(node: Node) -> bool:
    if node.kind is LITERAL and type(node.expr) in (tirx.IntImm, tirx.FloatImm):
        return node.expr.value in (0, 1)
    if node.is_tensor_constant and node.expr.value.ndim == 0:
        return any(value in (0, 1) for value in node.expr.value.numpy().ravel().tolist())
    return False


def _may_match(old: Any, new: Any) -> bool:
    if types.is_immutable(old) or types.is_immutable(new):
        return False
    if type(old) is not relax.TensorType or type(new) is not relax.TensorType:
        return True
    dtypes = {types.dtype_of(old), types.dtype_of(new)} - {""}
    sizes = {_size(old), _size(new)} - {None}
    return len(dtypes) <= 1 and len(sizes) <= 1


def _size(ty: Any) -> int | None:
    sizes = types.static_extents(ty)
    return None if sizes is None else math.prod(sizes)
