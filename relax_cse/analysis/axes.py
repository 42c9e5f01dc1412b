"""One spelling for the axes in an op's attributes: counted from the front, and sorted if a set."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import tvm
import tvm_ffi

from relax_cse.analysis import types
from relax_cse.ir.ffi import items
from relax_cse.ir.graph import TUPLE, Node

Source = Callable[[Node], Node]


class _Default(enum.Enum):
    """What `axis=None` means."""

    OTHER = enum.auto()
    ALL = enum.auto()
    REVERSED = enum.auto()


class _Axes(NamedTuple):
    field: str = "axis"
    is_set: bool = False
    of_result: bool = False  # counted in the result, not in the first operand
    default: _Default = _Default.OTHER


_TABLE = {
    f"relax.{name}": axes
    for names, axes in [
        (
            """argmax argmin argsort concat cumprod cumsum dequantize flip gather_elements quantize
            repeat scatter_elements slice_scatter sort split take topk
            nn.log_softmax nn.prelu nn.softmax""",
            _Axes(),
        ),
        ("max mean min prod std sum variance", _Axes(is_set=True, default=_Default.ALL)),
        ("median squeeze", _Axes(is_set=True)),
        ("expand_dims", _Axes(is_set=True, of_result=True)),
        ("one_hot stack", _Axes(of_result=True)),
        ("permute_dims", _Axes("axes", default=_Default.REVERSED)),
        ("nn.group_norm nn.instance_norm nn.layer_norm nn.rms_norm", _Axes("axes")),
        ("reverse_sequence", _Axes("seq_axis")),
    ]
    for name in names.split()
}


def normal_fields(call: Node, source: Source) -> dict[str, Any]:
    """The attributes of `call` that name axes, in their normal spelling."""
    axes = _TABLE.get(call.op or "")
    if axes is None or not call.operands:
        return {}
    rank = _ndim(call) if axes.of_result else _operand_rank(call, source)
    if rank <= 0:
        return {}
    return {axes.field: _normal(getattr(call.expr.attrs, axes.field), rank, axes)}


def named(call: Node) -> Any:
    """The axis or axes that `call` names, in their normal spelling. None if its rank is unknown."""
    return next(iter(normal_fields(call, lambda node: node).values()), None)


def only_moves_unit_axes(permute: Node) -> bool:
    """Whether a `permute_dims` leaves the elements in their order, as a reshape does."""
    sizes, order = types.extents(permute.operands[0].ty), named(permute)
    if sizes is None or order is None:
        return False
    others = [axis for axis in order if getattr(sizes[axis], "value", None) != 1]
    return others == sorted(others)


def sliced(call: Node, source: Source) -> tuple[int, ...] | None:
    """The axes of a `strided_slice`, which are an operand, in their normal spelling."""
    rank = _operand_rank(call, source)
    axes = [axis.maker.expr for axis in call.operands[1].maker.operands]
    if rank <= 0 or {*map(type, axes)} != {tvm.tirx.IntImm}:
        return None
    return tuple([_wrap(axis.value, rank) for axis in axes])


def _normal(value: Any, rank: int, axes: _Axes) -> Any:
    if value is None:
        every = tuple(range(rank))
        return {_Default.ALL: every, _Default.REVERSED: every[::-1]}.get(axes.default)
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
    """The rank of a tensor, or of the first in a tuple. Negative if it is not known."""
    ty = node.ty
    if type(ty) is tvm.ir.TupleType:
        ty = next(iter(ty.fields), None)
    return int(getattr(types.as_tensor(ty), "ndim", -1))
