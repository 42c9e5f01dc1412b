"""One spelling for the axes in an op's attributes: counted from the front, and sorted if a set."""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi

from relax_cse.analysis import types
from relax_cse.ir.ffi import items
from relax_cse.ir.graph import TUPLE, Node
from relax_cse.ops.facts import Axes, facts_of

Source = Callable[[Node], Node]


def _itself(node: Node) -> Node:
    return node


def normal_fields(call: Node, source: Source = _itself) -> dict[str, Any]:
    """The attributes of `call` that name axes, in their normal spelling."""
    axes = facts_of(call.op).axes
    if axes is None or not call.operands:
        return {}
    rank = _ndim(call) if axes.of_result else _operand_rank(call, source)
    if rank <= 0:
        return {}
    return {axes.field: normal(getattr(call.expr.attrs, axes.field), rank, axes)}


def named(call: Node) -> Any:
    """The axis or axes that `call` names, in their normal spelling. None if its rank is unknown."""
    return next(iter(normal_fields(call).values()), None)


def sliced(call: Node, source: Source = _itself) -> tuple[int, ...] | None:
    """The axes of a `strided_slice`, which are an operand, in their normal spelling."""
    rank = _operand_rank(call, source)
    axes = [axis.definition.expr for axis in call.operands[1].definition.operands]
    if rank <= 0 or {*map(type, axes)} != {tvm.tirx.IntImm}:
        return None
    return tuple([_wrap(axis.value, rank) for axis in axes])


def normal(value: Any, rank: int, axes: Axes) -> Any:
    if value is None:
        return tuple(range(rank))[:: axes.default_step] if axes.default_step else None
    if type(value) is not tvm_ffi.Array:
        return _wrap(int(value), rank)
    wrapped = [_wrap(int(axis), rank) for axis in items(value)]
    return tuple(sorted(wrapped) if axes.is_set else wrapped)


def _wrap(axis: int, rank: int) -> int:
    return axis + rank if -rank <= axis < 0 else axis


def _operand_rank(call: Node, source: Source) -> int:
    # Taken from the source, whose type is the same before and after the operand is replaced.
    operand = source(call.operands[0])
    return _ndim(
        source(operand.operands[0]) if operand.kind is TUPLE and operand.operands else operand
    )


def _ndim(node: Node) -> int:
    return rank_of(node.ty)


def rank_of(ty: tvm.ir.Type) -> int:
    """That of a tensor, or of the first in a tuple. Negative if it is not known."""
    if type(ty) is tvm.ir.TupleType:
        ty = next(iter(ty.fields), None)
    return int(getattr(types.as_tensor(ty), "ndim", -1))
