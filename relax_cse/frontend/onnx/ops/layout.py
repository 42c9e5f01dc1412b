"""Ops that make tensors, tell their shapes, and move their elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relax_cse.frontend.onnx.registry import (
    Integers,
    Node,
    converts,
    dtype_name,
    integers,
    over_axes,
)
from relax_cse.frontend.tensors import broadcasting, indexing, layout, sizes, values
from relax_cse.frontend.tensors.arithmetic import absolute, ceil, clip, remainder, where, wide
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.layers import option
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor, constant, equal
from relax_cse.support.errors import NeedsNumber, Refusal


@converts("Constant")
def _constant(
    *,
    value: Tensor | None = None,
    sparse_value: Tensor | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    found = [each for each in (value, sparse_value) if each is not None]
    found += [constant(each, "float32") for each in (value_float, value_floats) if each is not None]
    found += [constant(each, "int64") for each in (value_int, value_ints) if each is not None]
    if len(found) != 1:
        raise Refusal("it must have exactly one value")
    return found[0]


@converts("Identity")
def _identity(x: Any) -> Any:
    return x


@converts("Shape")
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return constant([*x.shape[start:end]], "int64")


@converts("Size")
def _size(x: Tensor) -> Tensor:
    return constant(x.size, "int64")


@converts("ConstantOfShape")
def _constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    value = constant(0, "float32") if value is None else value
    return layout.full(_natural(shape), value, value.dtype)


def _natural(shape: Tensor) -> list[Dim]:
    values.require_all(shape >= 0, "a size is negative")
    return integers(shape, is_natural=True)


@converts("EyeLike")
def _eye_like(x: Tensor, *, k: int, dtype: int = 0) -> Tensor:
    return equal(_diagonals(x), k).astype(dtype_name(dtype) if dtype else x.dtype)


def _diagonals(x: Tensor) -> Tensor:
    return layout.positions(x.shape[-2:], 1) - layout.positions(x.shape[-2:], 0)


@converts("Trilu")
def _trilu(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    limit = constant(0) if k is None else layout.reshape(k, ())
    return where(_diagonals(x) >= limit if upper else _diagonals(x) <= limit, x, 0)


@converts("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    dtype = start.dtype
    start, limit, delta = (layout.reshape(wide(each), ()) for each in (start, limit, delta))
    values.require_all(~equal(delta, 0), "the step of a range is 0")
    if start.is_float:
        span = (limit - start).astype("float64") / delta.astype("float64")
        count = values.integer(ceil(span), is_natural=True)
    else:
        span = limit.astype("int64") - start.astype("int64")
        count = sizes.ceil_divide(values.integer(span), values.integer(delta))
    steps = layout.iota(sizes.maximum(count, 0)).astype(start.dtype)
    return layout.progression(steps, start, delta).astype(dtype)


@converts("Reshape")
def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted = integers(shape)
    for axis, size in enumerate([] if allowzero else wanted[: x.ndim]):
        is_zero = sizes.equal(size, 0)
        if size != 0 and sizes.bounds(size)[0] >= 0:
            # A computed 0 is meant as 0. To stay exact, it is an error where it would copy more.
            is_harmless = sizes.either(1 - is_zero, sizes.equal(x.shape[axis], 0))
            if size != x.shape[axis]:
                current().require(is_harmless, "a computed size of 0 would copy another size")
        else:
            wanted[axis] = sizes.select(is_zero, x.shape[axis], size)
    if any(isinstance(size, sizes.Size) and sizes.bounds(size)[0] < 0 for size in wanted):
        flags = [sizes.equal(size, -1) for size in wanted]
        others = sizes.product(map(sizes.select, flags, [1] * len(flags), wanted))
        current().require(sizes.less_equal(sum(flags), 1), "more than one size is -1")
        wanted = [*map(sizes.select, flags, [x.size // others] * len(flags), wanted)]
    return layout.reshape(x, wanted)


@converts("Flatten")
def _flatten(x: Tensor, *, axis: int) -> Tensor:
    return layout.reshape(x, [sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])])


@converts("Squeeze")
def _squeeze(x: Tensor, axes: Integers | None = None) -> Any:
    if axes is None:
        if not all(map(current().is_from_inputs, x.shape)):
            raise NeedsNumber("it names no axes, so the rank of its result depends on data")
        return layout.squeeze_units(x, range(x.ndim))
    others = [axis for axis, size in enumerate(x.shape) if sizes.equal(size, 1) == 0]
    return over_axes(axes, x.ndim, lambda chosen: layout.squeeze(x, *chosen), True, others)


@converts("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Integers) -> Any:
    rank = x.ndim + len(integers(axes))
    return over_axes(axes, rank, lambda chosen: layout.unsqueeze(x, *chosen), is_set=True)


@converts("Transpose")
def _transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return layout.permute(x, range(x.ndim)[::-1] if perm is None else perm)


@converts("Expand")
def _expand(x: Tensor, shape: Tensor) -> Tensor:
    return layout.broadcast_to(x, broadcasting.common_shape(x.shape, _natural(shape)))


@converts("Tile")
def _tile(x: Tensor, repeats: Tensor) -> Tensor:
    return layout.tile(x, _natural(repeats))


@converts("Concat")
def _concat(*tensors: Tensor, axis: int) -> Tensor:
    # Exporters write an empty cache as a vector of no elements, whatever it is joined to.
    return layout.concat([x for x in tensors if x.shape != (0,)] or tensors, axis)


@converts("Split")
def _split(
    x: Tensor, split: Integers | None = None, *, axis: int, node: Node, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    if split is not None:
        return (*layout.split(x, integers(split, is_natural=True), axis),)
    count, size = num_outputs or node.all_outputs, x.shape[x.axis(axis)]
    part = sizes.ceil_divide(size, count) if num_outputs else size // count
    last = size - part * (count - 1) if num_outputs else part
    return (*layout.split(x, [*[part] * (count - 1), last], axis),)


@converts("Slice")
def _slice(
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Any:
    firsts, lasts = integers(starts), integers(ends)
    strides = [1] * len(firsts) if steps is None else integers(steps)

    def body(chosen: list[int]) -> Tensor:
        result = x
        for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
            # Unlike Python, ONNX moves a start before the first element onto it, even backwards.
            start = sizes.select(sizes.less(step, 0), sizes.maximum(start, -x.shape[axis]), start)
            if end in (2**31 - 1, 2**63 - 1):  # to ONNX Runtime, these are the end either way
                end = sizes.select(sizes.less(step, 0), -sizes.LARGEST, sizes.LARGEST)
            result = layout.slice_axis(result, axis, start, end, step)
        return result

    return over_axes(range(len(firsts)) if axes is None else axes, x.ndim, body)


@converts("Pad")
def _pad(
    x: Tensor, pads: Integers, value: Any = None, axes: Integers | None = None, *, mode: str
) -> Any:
    found = integers(pads)
    folds = {"constant": None, "edge": _edge, "reflect": _reflect, "wrap": remainder}
    fold = option("mode", mode, folds)

    def body(chosen: list[int]) -> Tensor:
        pairs = zip(found[: len(chosen)], found[len(chosen) :], strict=True)
        widths = dict(zip(map(x.axis, chosen), pairs, strict=True))
        if fold is None:
            is_given = value is not None and getattr(value, "size", 1) != 0
            every = [widths.get(axis, (0, 0)) for axis in range(x.ndim)]
            return layout.pad(x, every, value if is_given else 0)
        result = x
        for axis, (before, after) in widths.items():
            if (before, after) != (0, 0):
                result = _continued(result, axis, before, after, fold)
        return result

    return over_axes(range(x.ndim) if axes is None else axes, x.ndim, body)


def _continued(x: Tensor, axis: int, before: Dim, after: Dim, fold: Any) -> Tensor:
    """Negative widths cut first, and `fold` then brings each new place into what is left."""
    cut = sizes.maximum(-before, 0)
    kept = x.shape[axis] - cut - sizes.maximum(-after, 0)
    current().require(sizes.less(0, kept), "there is no element to pad with")
    places = layout.iota(x.shape[axis] + before + after) - (before + cut)
    return indexing.take_within(x, fold(places, kept) + cut, axis)


def _edge(places: Tensor, size: Dim) -> Tensor:
    return clip(places, 0, size - 1)


def _reflect(places: Tensor, size: Dim) -> Tensor:
    return (size - 1) - absolute(remainder(places, sizes.maximum(2 * size - 2, 1)) - (size - 1))


@converts("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = layout.reshape(x, [batch, channels, rows, blocksize, columns, blocksize])
    order = option("mode", mode, {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]})
    return layout.reshape(
        layout.permute(blocks, order), [batch, channels * blocksize**2, rows, columns]
    )


@converts("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, depth, height, width), block = x.shape, [blocksize, blocksize]
    channels = depth // blocksize**2
    ways = {
        "DCR": ([*block, channels], [0, 3, 4, 1, 5, 2]),
        "CRD": ([channels, *block], [0, 1, 4, 2, 5, 3]),
    }
    parts, order = option("mode", mode, ways)
    blocks = layout.permute(layout.reshape(x, [batch, *parts, height, width]), order)
    return layout.reshape(blocks, [batch, channels, height * blocksize, width * blocksize])


@converts("SequenceEmpty")
def _sequence_empty(*, dtype: int = 0) -> list[Tensor]:
    """A sequence is a Python list, so its length must be known. It has the type of its items."""
    return []


@converts("SequenceConstruct")
def _sequence_construct(*tensors: Tensor) -> list[Tensor]:
    return [*tensors]


@converts("SequenceLength")
def _sequence_length(sequence: list[Tensor]) -> Tensor:
    return constant(len(sequence), "int64")


@converts("SequenceAt")
def _sequence_at(sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[_position(position, len(sequence), 0)]


@converts("SequenceInsert")
def _sequence_insert(sequence: list[Tensor], x: Tensor, position: Any = None) -> list[Tensor]:
    at = len(sequence) if position is None else _position(position, len(sequence), 1)
    return [*sequence[:at], x, *sequence[at:]]


@converts("SequenceErase")
def _sequence_erase(sequence: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    at = _position(constant(-1) if position is None else position, len(sequence), 0)
    return sequence[:at] + sequence[at + 1 :]


def _position(position: Tensor, length: int, spare: int) -> int:
    (at,) = position.numbers()
    if not -length <= at < length + spare:
        raise Refusal(f"position {at} is out of range for a sequence of {length}")
    return int(at + length if at < 0 else at)


@converts("SplitToSequence")
def _split_to_sequence(x: Tensor, split: Any = None, *, axis: int, keepdims: int) -> list[Tensor]:
    if split is not None and split.ndim:
        return layout.split(x, integers(split, is_natural=True), axis)
    size, part = x.shape[x.axis(axis)], 1 if split is None else values.integer(split)
    count = int(sizes.ceil_divide(size, part))
    parts = layout.split(x, [*[part] * (count - 1), size - part * (count - 1)][:count], axis)
    return (
        parts if keepdims or split is not None else [layout.squeeze(each, axis) for each in parts]
    )


@converts("ConcatFromSequence")
def _concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    return (layout.stack if new_axis else layout.concat)(sequence, axis)


@converts("Optional")
def _optional(value: Any = None, *, type: Any = None) -> Any:
    return value


@converts("OptionalHasElement")
def _optional_has_element(value: Any = None) -> Tensor:
    return constant(np.array(value is not None))


@converts("OptionalGetElement")
def _optional_get_element(value: Any = None) -> Any:
    if value is None:
        raise Refusal("the optional is empty")
    return value
