"""Which pure calls become views of their operands when TVM lowers them.

`RewriteDataflowReshape` turns any kernel that merely copies into a view. That takes in more than
reshapes: an `astype` to the same dtype, a full slice and `x * 1` all qualify.
"""

import math
from typing import Any

import tvm
from tvm import relax, tirx

from relax_cse.analysis import types
from relax_cse.ir.ffi import items
from relax_cse.ir.graph import LITERAL, Node


def viewable(result: Node, operands: list[Node]) -> list[Node]:
    """The operands of which `result` has the dtype and size to be a view."""
    results = list(types.leaves(result.ty))
    return [
        operand
        for operand in operands
        if any(_may_match(old, new) for old in types.leaves(operand.ty) for new in results)
    ]


def has_neutral_operand(call: Node) -> bool:
    """Whether a binary op has a scalar 0 or 1 on one side, which legalisation may fold away."""
    return len(call.operands) == 2 and any(_scalar(each.maker) in (0, 1) for each in call.operands)


def _scalar(node: Node) -> Any:
    if node.kind is not LITERAL:
        return None
    if type(node.expr) in (tirx.IntImm, tirx.FloatImm):
        return node.expr.value
    if is_tensor_constant(node) and node.expr.value.ndim == 0:
        return node.expr.value.numpy().item()
    return None


def is_tensor_constant(node: Node) -> bool:
    is_constant = node.kind is LITERAL and type(node.expr) is tvm.ir.GenericConst
    return is_constant and isinstance(node.expr.value, tvm.runtime.Tensor)


def _may_match(old: Any, new: Any) -> bool:
    if types.is_immutable(old) or types.is_immutable(new):
        return False
    if type(old) is not relax.TensorType or type(new) is not relax.TensorType:
        return True
    dtypes = {types.dtype_of(old), types.dtype_of(new)} - {""}
    sizes = {_size(old), _size(new)} - {None}
    return len(dtypes) <= 1 and len(sizes) <= 1


def _size(ty: Any) -> int | None:
    if type(ty.shape) is not relax.ShapeExpr:
        return None
    extents = items(ty.shape.values)
    if any(type(extent) is not tirx.IntImm for extent in extents):
        return None
    return math.prod(int(extent.value) for extent in extents)
