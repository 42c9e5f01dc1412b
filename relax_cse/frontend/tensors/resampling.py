"""Reads a tensor between its elements, along one axis. Coordinates are vectors of float32."""

from fractions import Fraction
from typing import NamedTuple

from relax_cse.frontend.tensors import layout, reductions, values
from relax_cse.frontend.tensors.arithmetic import absolute, ceil, clip, floor, where, widened
from relax_cse.frontend.tensors.indexing import take_within
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor, constant, equal
from relax_cse.support.errors import Refusal


class Filter(NamedTuple):
    cubic: float | None = None  # the coefficient of a cubic. Without one, it is linear.
    narrowing: Tensor | None = None  # up to 1. The filter is widened by its inverse, to antialias.
    excludes_outside: bool = False  # or else the edge is repeated
    is_copy: Tensor | None = None  # if this scalar is true, no NaN passes a weight of zero


def scaled(length: Dim, scale: Tensor) -> Dim:
    """`floor(length * scale)`, in the dtype of `scale`."""
    if scale.is_constant and (ratio := Fraction(*scale.numbers())).denominator <= 64:
        return length * ratio.numerator // ratio.denominator  # exact in floats too
    return values.integer(floor(constant(length, scale.dtype) * scale), is_natural=True)


def nearest(x: Tensor, axis: int, places: Tensor) -> Tensor:
    return take_within(x, clip(places.astype("int64"), 0, x.shape[axis] - 1), axis)


def taps(centres: Tensor, how: Filter) -> tuple[Tensor, Tensor]:
    """The places that each centre reads, and their weights, along a new last axis."""
    narrowing = constant(1, centres.dtype) if how.narrowing is None else how.narrowing
    reach = values.integer(ceil((1 if how.cubic is None else 2) / narrowing), is_natural=True)
    centres = layout.unsqueeze(centres, -1)
    places = floor(centres).astype("int64") + (layout.iota(2 * reach) + (1 - reach))
    distances = absolute(places.astype(centres.dtype) - centres) * narrowing
    return places, clip(1 - distances, 0, 1) if how.cubic is None else _cubic(distances, how.cubic)


@widened
def interpolated(x: Tensor, axis: int, centres: Tensor, how: Filter) -> Tensor:
    if not x.is_float:
        raise Refusal(f"runtimes differ in how they round an interpolation of {x.dtype}")
    places, weights = taps(centres, how)
    if how.excludes_outside:
        weights = where((places >= 0) & (places < x.shape[axis]), weights, 0)
    if how.excludes_outside or how.narrowing is not None:
        sums = reductions.total(weights, [1], True)
        weights = weights / where(equal(sums, 0), 1, sums)

    def weighted(places: Tensor, weights: Tensor) -> Tensor:
        trailing = range(weights.ndim, weights.ndim + x.ndim - 1 - axis)
        weights = layout.unsqueeze(weights.astype(x.dtype), *trailing)
        terms = nearest(x, axis, places) * weights
        if how.is_copy is None or (how.is_copy.is_constant and not how.is_copy.known):
            return terms
        return where(how.is_copy & equal(weights, 0), 0, terms)

    if how.narrowing is not None:
        return reductions.total(weighted(places, weights), [axis + 1])
    # Two or four taps, one by one, make an elementwise kernel that stores no terms.
    count = int(places.shape[1])
    first, *others = (
        weighted(layout.row(places, i, 1), layout.row(weights, i, 1)) for i in range(count)
    )
    return sum(others, first)


def _cubic(d: Tensor, a: float) -> Tensor:
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return where(d <= 1, near, where(d < 2, far, 0))
