"""Reading and writing by index. Every index is checked, and a negative one counts from the end."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, te

from relax_cse.frontend.tensors import broadcasting, layout, sizes
from relax_cse.frontend.tensors.arithmetic import isnan, not_equal, reinterpret, where
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.layout import replaced, reshape
from relax_cse.frontend.tensors.reductions import amax, cumsum, total
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import (
    Tensor,
    compute,
    constant,
    elements,
    emit,
    equal,
    held,
    is_foldable,
    stretched,
)
from relax_cse.frontend.tensors.values import integer, require_all
from relax_cse.support.errors import Refusal


def checked(indices: Tensor, size: Dim, from_end: bool = True) -> Tensor:
    """The indices as int64, from 0 up to `size`."""
    message = f"an index is out of range for an axis of {size}"
    least = -size if from_end else 0
    if indices.is_constant:
        low, high = (int(end(indices.known, initial=0)) for end in (np.min, np.max))
        if indices.size != 0:
            current().require(sizes.less_equal(least, low), message)
            current().require(sizes.less(high if (indices.known >= 0).any() else -1, size), message)
        if low >= 0:
            return constant(indices.known, "int64")
    indices = indices.astype("int64")
    if not indices.is_constant:
        require_all((indices >= least) & (indices < size), message)
    return where(indices < 0, indices + size, indices) if from_end else indices


def take(x: Tensor, indices: Tensor, axis: int, from_end: bool = True) -> Tensor:
    axis = x.axis(axis)
    return take_within(x, checked(indices, x.shape[axis], from_end), axis)


def take_within(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take`, of indices that are in range by construction."""
    shape = replaced(x.shape, axis, *indices.shape)
    if 0 in shape or 0 in x.shape:
        return layout.full(shape, 0, x.dtype)
    # Picking from a weight makes no more than it holds, and leaves a constant for the kernels.
    is_no_larger = (
        x.is_constant and indices.is_constant and indices.known.size <= x.known.shape[axis]
    )
    if indices.is_constant and (is_foldable(shape, x) or is_no_larger):
        return constant(x.known.take(indices.known, axis), x.dtype)
    if indices.known is not None and indices.size == 1:
        return reshape(layout.narrow(x, axis, elements(indices).item(), 1), shape)
    return emit(relax.op.take(x.expr, indices.expr, axis, mode="clip"))


def gather(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """`x[i, j, ...]`, with an index for each of the first axes. They must be in range."""
    shape = broadcasting.common_shape(*(each.shape for each in indices))
    whole = (*shape, *x.shape[len(indices) :])
    if 0 in whole or 0 in x.shape:
        return layout.full(whole, 0, x.dtype)
    if is_foldable(whole, x) and all(each.is_constant for each in indices):
        return constant(x.known[tuple(each.known for each in indices)], x.dtype)
    indices = [stretched(each, shape) for each in indices]

    def element(at: Any, data: Any, *tables: Any) -> Any:
        def look_up(table: Any, index: Tensor) -> Any:
            own = zip(at[len(shape) - index.ndim :], index.shape, strict=False)
            return table(*(0 if size == 1 else i for i, size in own))

        return data(*map(look_up, tables, indices), *at[len(shape) :])

    return compute("gather", whole, element, x, *indices)


def coordinates(x: Tensor, indices: Tensor, axis: int, from_end: bool = True) -> list[Tensor]:
    """`indices` along `axis`, and each element's own place along the other axes."""
    if indices.ndim != x.ndim:
        raise Refusal(f"its indices have {indices.ndim} axes, but its data has {x.ndim}")
    axis, found = x.axis(axis), []
    for each, size in enumerate(x.shape):
        if each == axis:
            found.append(checked(indices, size, from_end))
        else:
            fits = sizes.less_equal(indices.shape[each], size)
            current().require(fits, "the indices are larger than the data")
            found.append(layout.positions(indices.shape, each))
    return found


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Of indices that are in range, and have the shape of `x` but for `axis`."""
    places = (layout.positions(indices.shape, each) for each in range(x.ndim))
    return gather(x, [indices if i == x.axis(axis) else each for i, each in enumerate(places)])


def scatter(x: Tensor, indices: Sequence[Tensor], updates: Tensor, how: str = "update") -> Tensor:
    """A copy of `x` in which `x[i, j, ...]` is set to `updates`, or combined with them.

    `how` is "update", "add", "mul", "max" or "min". Of several writes to one place the last wins.
    """
    if x.dtype == "bool":
        narrow = x.astype("uint8"), indices, updates.astype("uint8")
        return scatter(*narrow, "max" if how == "add" else how).astype("bool")
    rest = x.shape[len(indices) :]
    place = constant(0, "int64")
    for index, size in zip(indices, x.shape, strict=False):
        place = place * size + index
    updates = layout.broadcast_to(updates, (*place.shape, *rest))
    if 0 in updates.shape or 0 in x.shape:
        return x
    if (inner := sizes.product(rest)) != 1:
        place = layout.unsqueeze(place * inner, -1) + layout.iota(inner)
    flat = [reshape(each, [each.size]).expr for each in (x, place, updates)]
    result = reshape(emit(relax.op.scatter_elements(*flat, 0, how)), x.shape)
    if how in ("max", "min") and x.is_float:  # which drop a NaN
        result = where(scatter(isnan(x), indices, isnan(updates), "max"), np.nan, result)
    return result


def put(x: Tensor, axis: int, places: Tensor, updates: Tensor) -> Tensor:
    """As `scatter`, of whole slices along any axis. It copies `x` once, as a cache needs."""
    unwritten = layout.full([x.shape[axis]], -1, "int64")
    sources = scatter(unwritten, [places], layout.iota(places.size))

    def element(at: Any, old: Any, new: Any, table: Any) -> Any:
        source = table(at[axis])
        return te.if_then_else(source < 0, old(*at), new(*replaced(at, axis, source)))

    return compute("put", x.shape, element, x, updates, sources)


def flat_nonzero(mask: Tensor) -> Tensor:
    """The places of the elements that are not zero. Their number is a new symbol."""
    flags = reshape(mask.astype("bool"), [mask.size])
    if mask.is_constant or 0 in mask.shape:
        return constant(np.flatnonzero(mask.known if mask.is_constant else []), "int64")
    ones = flags.astype("int64")
    count = integer(total(ones, [0]), is_natural=True)
    goal = where(flags, cumsum(ones, 0) - 1, count)  # the others all go to a spare place
    packed = scatter(layout.full([count + 1], 0, "int64"), [goal], layout.iota(mask.size))
    return layout.narrow(packed, 0, 0, count)


def nonzero(mask: Tensor) -> list[Tensor]:
    """An index tensor for each axis."""
    flat = flat_nonzero(mask)
    if flat.is_constant and mask.is_constant:
        return [constant(each, "int64") for each in np.nonzero(np.atleast_1d(mask.known))]

    def along(axis: int) -> Tensor:
        stride, size = sizes.product(mask.shape[axis + 1 :]), mask.shape[axis]
        if 0 in mask.shape:
            return flat
        return compute("index", flat.shape, lambda at, a, s, n: a(*at) // s % n, flat, stride, size)

    return [*map(along, range(mask.ndim))]


def argsort(x: Tensor, axis: int, descending: bool = False) -> Tensor:
    """Stable, with NaNs as the largest values. TVM's takes few dtypes, and no NaN."""
    if 0 in x.shape:
        return layout.empty(x.shape, "int64")
    largest = np.iinfo("int64").max
    if x.is_float:  # the bits of a float are in its order, but for the sign
        bits = reinterpret(x.astype("float64"), "int64")
        keys = where(isnan(x), largest, where(bits < 0, -(bits & largest), bits))
    else:
        keys = x.astype("int64") ^ ~largest if x.dtype == "uint64" else x.astype("int64")
    return emit(
        relax.op.argsort((~keys if descending else keys).expr, x.axis(axis), False, "int64")
    )


def top(x: Tensor, count: Dim, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The values and their places, in order."""
    size = x.shape[x.axis(axis)]
    for holds in sizes.less_equal(0, count), sizes.less_equal(count, size):
        current().require(holds, f"k is out of range for an axis of {size}")
    places = layout.narrow(argsort(x, axis, largest), axis, 0, count)
    return take_along(x, places, axis), places


def unique(x: Tensor, is_sorted: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The distinct slices along axis 0: those, their first places, the inverse and the counts."""
    count = x.shape[0]
    rows, order = reshape(x, [count, int(sizes.product(x.shape[1:]))]), layout.iota(count)
    for column in reversed(range(int(rows.shape[1]))):
        keys = take_within(take(rows, constant(column), 1), order, 0)
        order = take_within(order, argsort(keys, 0), 0)
    rows, previous = take_within(rows, order, 0), layout.iota(count) - 1
    before = take_within(rows, where(previous < 0, 0, previous), 0)
    starts = amax(not_equal(rows, before), [1]) | equal(previous, -1)
    firsts = take_within(order, flat_nonzero(starts), 0)
    inverse = scatter(order, [order], cumsum(starts.astype("int64"), 0) - 1)
    if not is_sorted:
        appearance = argsort(firsts, 0)
        firsts = take_within(firsts, appearance, 0)
        inverse = take_within(argsort(appearance, 0), inverse, 0)
    counts = scatter(layout.full(firsts.shape, 0, "int64"), [inverse], constant(1), "add")
    return take_within(x, firsts, 0), firsts, held(inverse, [count]), counts
