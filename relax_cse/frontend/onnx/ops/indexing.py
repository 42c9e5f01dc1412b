"""Gathering, scattering, selecting and sorting."""

import math
from typing import Any

from relax_cse.frontend.onnx.registry import Integers, converts, integers
from relax_cse.frontend.tensors import control, indexing, layout, reductions, sizes, values
from relax_cse.frontend.tensors.arithmetic import maximum, minimum, remainder, where
from relax_cse.frontend.tensors.layers import option
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor, axis_of, constant, equal, held
from relax_cse.support.errors import Refusal

_REDUCTIONS = {"none": "update", "add": "add", "mul": "mul", "max": "max", "min": "min"}


@converts("Gather")
def _gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return indexing.take(x, indices, axis)


@converts("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return indexing.gather(x, indexing.coordinates(x, indices, axis))


@converts("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    indices = held(indices, (*x.shape[:batch_dims], *indices.shape[batch_dims:]))
    batch = [layout.positions(indices.shape[:-1], axis) for axis in range(batch_dims)]
    return indexing.gather(x, batch + _columns(indices, x.shape[batch_dims:]))


def _columns(indices: Tensor, shape: Any) -> list[Tensor]:
    columns = layout.split(indices, [1] * int(indices.shape[-1]), -1)
    return [indexing.checked(layout.squeeze(x, -1), shape[axis]) for axis, x in enumerate(columns)]


@converts("ScatterElements Scatter")
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    places = indexing.coordinates(x, indices, axis)
    how = option("reduction", reduction, _REDUCTIONS)
    return indexing.scatter(x, places, held(updates, indices.shape), how)


@converts("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    how = option("reduction", reduction, _REDUCTIONS)
    if indices.shape[-1] == 0:
        raise Refusal("indices of no elements are not supported")
    return indexing.scatter(x, _columns(indices, x.shape), updates, how)


@converts("TensorScatter")
def _tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    axis = cache.axis(axis)
    places = [layout.positions(update.shape[: axis + 1], each) for each in range(axis + 1)]
    if starts is not None:
        places[axis] += layout.along(starts, 0, axis + 1)
    if option("mode", mode, {"linear": False, "circular": True}):
        places[axis] = remainder(places[axis], cache.shape[axis])
    update = held(update, layout.replaced(cache.shape, axis, update.shape[axis]))
    places[axis] = indexing.checked(places[axis], cache.shape[axis], from_end=False)
    return indexing.scatter(cache, places, update)


@converts("OneHot")
def _one_hot(indices: Tensor, depth: Tensor, pair: Tensor, *, axis: int) -> Tensor:
    count, axis = values.integer(depth, is_natural=True), axis_of(axis, indices.ndim + 1)
    places = layout.unsqueeze(indices.astype("int64"), axis)
    places = where(places < 0, places + count, places)
    off, on = (layout.squeeze(each, 0) for each in layout.split(pair, [1, 1], 0))
    return where(equal(places, layout.along(layout.iota(count), axis, places.ndim)), on, off)


@converts("NonZero")
def _nonzero(x: Tensor) -> Tensor:
    return layout.stack(indexing.nonzero(x if x.ndim else layout.reshape(x, [1])), 0)


@converts("Compress")
def _compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is None:
        x, axis = layout.reshape(x, [x.size]), 0
    # ONNX Runtime ignores the conditions past the end of the axis.
    count = sizes.minimum(condition.shape[0], x.shape[x.axis(axis)])
    places = indexing.flat_nonzero(layout.narrow(condition, 0, 0, count))
    return indexing.take_within(x, places, x.axis(axis))


@converts("ReverseSequence")
def _reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    time, ends = layout.positions(x.shape, time_axis), layout.along(lengths, batch_axis, x.ndim)
    places = layout.broadcast_to(where(time < ends, ends - 1 - time, time), x.shape)
    return indexing.gather(x, indexing.coordinates(x, places, time_axis))


@converts("TopK")
def _top_k(
    x: Tensor, k: Integers, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """Without `sorted`, any order is right."""
    return indexing.top(x, integers(k)[0], axis, bool(largest))


@converts("Unique")
def _unique(x: Tensor, *, sorted: int, axis: int | None = None) -> tuple[Tensor, ...]:
    rows = layout.reshape(x, [x.size]) if axis is None else layout.move_axis(x, axis, 0)
    distinct, *rest = indexing.unique(rows, bool(sorted))
    return layout.move_axis(distinct, 0, axis or 0), *rest


@converts("NonMaxSuppression")
def _non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    """Each step takes the best box left in every class, and drops those that it overlaps."""
    if most is None or 0 in scores.shape:
        return layout.empty([0, 3], "int64")
    batch, _, count = scores.shape
    a, b = layout.split(layout.unsqueeze(held(boxes, [batch, count, 4]), 1), [2, 2], 3)
    ends = (a - b * 0.5, a + b * 0.5) if center_point_box else (minimum(a, b), maximum(a, b))
    limit = 0 if overlap is None else layout.reshape(overlap, ())

    def area(low: Tensor, high: Tensor) -> Tensor:
        return reductions.product(maximum(high - low, 0), [3])

    def step(_: Dim, state: list[Tensor]) -> control.Step:
        (left,) = state
        best = reductions.arg_extreme(where(left, scores, -math.inf), 2, largest=True, keep=True)
        image = layout.positions(scores.shape, 0)
        low, high = (indexing.gather(each, [image, constant(0), best]) for each in ends)
        shared = area(maximum(low, ends[0]), minimum(high, ends[1]))
        is_near = shared / (area(low, high) + area(*ends) - shared) > limit
        rest = left & ~is_near & ~equal(layout.iota(count), best)
        picked = where(reductions.amax(left, [2], True), best, -1)
        return control.Step([rest], [layout.squeeze(picked, 2)], reductions.amax(rest, [0, 1, 2]))

    left = scores > (-math.inf if least is None else layout.reshape(least, ()))
    steps = sizes.minimum(values.integer(most, is_natural=True), count)
    _, (picks,) = control.loop(steps, [left], step, reductions.amax(left, [0, 1, 2]))
    picks = layout.move_axis(picks, 0, 2)
    places = indexing.nonzero(picks >= 0)
    return layout.stack([*places[:2], indexing.gather(picks, places)], 1)
