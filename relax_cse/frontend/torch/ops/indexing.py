"""Every form of indexing, and sorting."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from relax_cse.frontend.tensors import broadcasting, indexing, layout, reductions, sizes, values
from relax_cse.frontend.tensors.arithmetic import floor_divide, isnan, maximum, where
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.layers import option
from relax_cse.frontend.tensors.layout import reshape
from relax_cse.frontend.tensors.tensor import Tensor, constant, equal, held
from relax_cse.frontend.torch.registry import cast, common_dtype, converts
from relax_cse.support.errors import Refusal

Indices = Sequence[Tensor | None]


def _vector(x: Tensor) -> Tensor:
    """torch lets a scalar stand for a vector of one."""
    return x if x.ndim else reshape(x, [1])


@converts("embedding")
def _embedding(table: Tensor, tokens: Tensor, padding: int, scales: bool, sparse: bool) -> Tensor:
    """The last three concern only the gradient."""
    return indexing.take(table, tokens, 0, from_end=False)


@converts("index_select")
def _index_select(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    picked = indexing.take(_vector(x), _vector(indices), axis, from_end=False)
    return picked if x.ndim else reshape(picked, ())


@converts("take")
def _take(x: Tensor, indices: Tensor) -> Tensor:
    return indexing.take(reshape(x, [x.size]), indices, 0)


@converts("gather")
def _gather(x: Tensor, axis: int, indices: Tensor, *, sparse_grad: bool) -> Tensor:
    if 0 in indices.shape:
        return layout.empty(indices.shape, x.dtype)
    places = indexing.coordinates(_vector(x), _vector(indices), axis, from_end=False)
    return reshape(indexing.gather(_vector(x), places), indices.shape)


def _advanced(x: Tensor, indices: Indices) -> tuple[list[int], list[Tensor], int]:
    """An order of the axes with the indexed ones first, their indices, and where those land."""
    found: dict[int, Tensor] = {}
    axis = 0
    for index in indices:
        if index is not None and index.dtype in ("bool", "uint8"):
            if index.ndim == 0:
                raise Refusal("a mask of no axes is not supported")
            mask = held(index, x.shape[axis : axis + index.ndim])
            found |= dict(enumerate(indexing.nonzero(mask), axis))
            axis += index.ndim - 1
        elif index is not None:
            found[axis] = indexing.checked(index, x.shape[axis])
        axis += 1
    are_adjacent = max(found) - min(found) == len(found) - 1
    order = [*found, *(each for each in range(x.ndim) if each not in found)]
    return order, [*found.values()], min(found) if are_adjacent else 0


def _result_order(places: list[Tensor], first: int, rank: int) -> list[int]:
    """Takes the axes of the indices from the front to their place in a result of `rank` axes."""
    count = max(each.ndim for each in places)
    return [*range(count, count + first), *range(count), *range(count + first, rank)]


@converts("index.Tensor _unsafe_index.Tensor")
def _index(x: Tensor, indices: Indices) -> Tensor:
    order, places, first = _advanced(x, indices)
    if len(places) == 1:
        return indexing.take_within(x, places[0], order[0])
    picked = indexing.gather(layout.permute(x, order), places)
    return layout.permute(picked, _result_order(places, first, picked.ndim))


@converts("index_put _unsafe_index_put")
def _index_put(x: Tensor, indices: Indices, updates: Tensor, accumulate: bool) -> Tensor:
    updates, mask = updates.astype(x.dtype), indices[0]
    is_mask = len(indices) == 1 and mask is not None and mask.dtype == "bool"
    if mask is not None and is_mask and updates.size == 1 and not accumulate:
        mask = reshape(held(mask, x.shape[: mask.ndim]), [*mask.shape, *[1] * (x.ndim - mask.ndim)])
        return where(mask, reshape(updates, ()), x)
    order, places, first = _advanced(x, indices)
    rows = layout.permute(x, order)
    shape = (
        *broadcasting.common_shape(*(each.shape for each in places)),
        *rows.shape[len(places) :],
    )
    result_order = _result_order(places, first, len(shape))
    updates = layout.squeeze(updates, *range(updates.ndim - len(shape)))
    updates = layout.broadcast_to(updates, [shape[axis] for axis in result_order])
    is_slices = len(places) == 1 and places[0].ndim == 1 and order[0] != 0
    if is_slices and not accumulate and 0 not in (*x.shape, *updates.shape):
        return indexing.put(x, order[0], places[0], updates)
    how = "add" if accumulate else "update"
    written = indexing.scatter(rows, places, layout.unpermute(updates, result_order), how)
    return layout.unpermute(written, order)


def _scattered(x: Tensor, axis: int, indices: Tensor, source: Any, how: str) -> Tensor:
    if 0 in indices.shape:
        return x
    indices, updates = _vector(indices), cast(source, x.dtype)
    for each, size in enumerate(indices.shape if updates.ndim else ()):
        current().require(sizes.less_equal(size, updates.shape[each]), "the source is too small")
        updates = layout.narrow(updates, each, 0, size)
    places = indexing.coordinates(_vector(x), indices, axis, from_end=False)
    return reshape(indexing.scatter(_vector(x), places, updates, how), x.shape)


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter(
    x: Tensor, axis: int, indices: Tensor, source: Any, /, *, reduce: Any = None
) -> Tensor:
    how = option("reduce", reduce, {None: "update", "add": "add", "multiply": "mul"})
    return _scattered(x, axis, indices, source, how)


converts("scatter_add")(functools.partial(_scatter, reduce="add"))


@converts("scatter_reduce.two")
def _scatter_reduce(
    x: Tensor, axis: int, indices: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    ways = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
    how = option("reduce", reduce, ways)
    if not include_self:
        unit = {"add": 0, "mul": 1}.get(how, source)  # any of the values will do for an extreme
        x = _scattered(x, axis, indices, unit, "update")
    result = _scattered(x, axis, indices, source, how)
    if reduce != "mean":
        return result
    counts = _scattered(layout.full(x.shape, include_self, "int64"), axis, indices, 1, "add")
    counts = maximum(counts, 1).astype(x.dtype)
    return result / counts if x.is_float else floor_divide(result, counts)


@converts("index_reduce")
def _index_reduce(
    x: Tensor, axis: int, indices: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    source = _vector(source)
    every = layout.broadcast_to(layout.along(indices, source.axis(axis), source.ndim), source.shape)
    return _scatter_reduce(x, axis, every, source, reduce, include_self=include_self)


@converts("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = layout.broadcast(x, mask)
    places = indexing.flat_nonzero(mask)
    current().require(sizes.less_equal(places.size, source.size), "the source is too small")
    updates = layout.narrow(reshape(source, [source.size]), 0, 0, places.size)
    return reshape(indexing.scatter(reshape(x, [x.size]), [places], updates), x.shape)


@converts("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = layout.broadcast(x, mask)
    return indexing.take_within(reshape(x, [x.size]), indexing.flat_nonzero(mask), 0)


@converts("nonzero")
def _nonzero(x: Tensor) -> Tensor:
    return layout.narrow(layout.stack(indexing.nonzero(_vector(x)), 1), 1, 0, x.ndim)


@converts("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Tensor, *, output_size: Any) -> Tensor:
    """The stated shape holds the result to `output_size`."""
    repeats, dtype = repeats.astype("int64"), repeats.dtype
    values.require_all(repeats >= 0, "a number of repeats is negative")
    count = values.integer(reductions.total(repeats, [0]), is_natural=True)
    ends = reductions.cumsum(repeats, 0)
    steps = indexing.scatter(layout.full([count + 1], 0, "int64"), [ends], constant(1), "add")
    return layout.narrow(reductions.cumsum(steps, 0), 0, 0, count).astype(dtype)


@converts("sort sort.stable")
def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = True) -> Any:
    return _top_k(x, _vector(x).shape[dim], dim, descending, True)


@converts("topk")
def _top_k(x: Tensor, count: Any, axis: int, largest: bool, is_sorted: bool) -> Any:
    """Unless `is_sorted`, any order is right."""
    found = indexing.top(_vector(x), count, axis, largest)
    return found if x.ndim else [reshape(each, ()) for each in found]


@converts("kthvalue")
def _kth_value(x: Tensor, k: Any, axis: int, keep: bool) -> Any:
    current().require(sizes.less(0, k), "k must be at least 1")
    found = (
        layout.narrow(each, axis, k - 1, 1) for each in indexing.top(_vector(x), k, axis, False)
    )
    return [each if keep and x.ndim else layout.squeeze(each, axis) for each in found]


@converts("_unique2")
def _unique(x: Tensor, is_sorted: bool, has_inverse: bool, has_counts: bool) -> Any:
    distinct, _, inverse, counts = indexing.unique(reshape(x, [x.size]), is_sorted=True)
    none = layout.empty([0], "int64")
    return (
        distinct,
        reshape(inverse, x.shape) if has_inverse else none,
        counts if has_counts else none,
    )


@converts("searchsorted.Tensor searchsorted.Scalar")
def _search_sorted(
    table: Tensor, x: Any, *, right: bool, side: Any, out_int32: bool, sorter: Any, out: str
) -> Tensor:
    """By counting, which takes a comparison for each pair."""
    if sorter is not None:
        table = _gather(table, -1, sorter, sparse_grad=False)
    dtype = common_dtype(table, x).replace("bool", "uint8")
    table, x = table.astype(dtype), layout.unsqueeze(cast(x, dtype), -1)
    table = layout.unsqueeze(table, -2) if table.ndim > 1 else table
    is_before = ~(table > x) if right or side == "right" else ~(table >= x)
    return reductions.total(is_before.astype(out), [-1])


@converts("bucketize.Tensor bucketize.Scalar")
def _bucketize(x: Any, table: Tensor, *, right: bool, out_int32: bool, out: str) -> Tensor:
    return _search_sorted(
        table, x, right=right, side=None, out_int32=out_int32, sorter=None, out=out
    )


@converts("median.dim")
def _median(x: Tensor, axis: int, keep: bool) -> Any:
    """The lower of two middle values. A NaN, which sorts last, is the median of its row."""
    rows = _vector(x)
    order, size = indexing.argsort(rows, axis), rows.shape[axis]
    current().require(sizes.less(0, size), "an empty axis has no median")
    middle, last = (layout.narrow(order, axis, at, 1) for at in ((size - 1) // 2, size - 1))
    place = where(isnan(indexing.take_along(rows, last, axis)), last, middle)
    found = indexing.take_along(rows, place, axis), place
    return [each if keep and x.ndim else layout.squeeze(each, axis) for each in found]


converts("median")(lambda x: _median(reshape(x, [x.size]), 0, False)[0])


@converts("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    table: Tensor,
    tokens: Tensor,
    starts: Tensor,
    scales_gradient: bool,
    mode: int,
    is_sparse: bool,
    weights: Tensor | None,
    has_end: bool,
    padding: int,
) -> Any:
    """Only the first result is of use outside training."""
    count, bags = tokens.shape[0], starts.shape[0] - has_end
    marks = layout.full([count + 1], 0, "int64")
    marks = indexing.scatter(
        marks, [indexing.checked(starts, count + 1, False)], constant(1), "add"
    )
    bag = layout.narrow(reductions.cumsum(marks, 0), 0, 0, count) - 1
    bag = where(equal(tokens, padding) | (bag < 0), bags, bag)  # a spare one, which is dropped
    rows = indexing.take(table, tokens, 0, from_end=False)
    rows = rows if weights is None else rows * layout.unsqueeze(weights, 1)
    how, unit = option("mode", mode, {0: ("add", 0), 1: ("add", 0), 2: ("max", -math.inf)})
    whole = indexing.scatter(
        layout.full([bags + 1, table.shape[1]], unit, rows.dtype), [bag], rows, how
    )
    if mode:
        used = indexing.scatter(layout.full([bags + 1, 1], 0, "int64"), [bag], constant(1), "add")
        whole = where(used > 0, whole / used.astype(rows.dtype) if mode == 1 else whole, 0)
    return (layout.narrow(whole, 0, 0, bags),)
