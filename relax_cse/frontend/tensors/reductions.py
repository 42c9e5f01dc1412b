"""Reductions, and scans along an axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from relax_cse.frontend.tensors import layout, sizes
from relax_cse.frontend.tensors.arithmetic import exp, isinf, isnan, log, where, widened
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.tensor import (
    Tensor,
    compute,
    constant,
    elements,
    emit,
    equal,
    is_foldable,
)

Axes = Sequence[int]


def _reduction(
    make: Callable[[Tensor, list[int], bool], Tensor], fold: Any, identity: Callable[[str], Any]
) -> Callable[..., Tensor]:
    @widened
    def apply(x: Tensor, axes: Axes, keep: bool = False) -> Tensor:
        """No axes means no reduction."""
        axes = sorted({*map(x.axis, axes)})
        shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keep or i not in axes]
        if x.dtype == "bool":
            return apply(x.astype("uint8"), axes, keep).astype("bool")
        if 0 in x.shape:
            return layout.full(shape, identity(x.dtype), x.dtype)
        if all(x.shape[axis] == 1 for axis in axes):
            return layout.reshape(x, shape)
        if is_foldable(x.shape, x) and (x.is_constant or fold in (np.sum, np.prod)):
            values = x.known if x.is_constant else elements(x)
            return constant(fold(values, tuple(axes), keepdims=keep), x.dtype)
        return make(x, axes, keep)

    return apply


def _of(op: Any) -> Callable[[Tensor, list[int], bool], Tensor]:
    return lambda x, axes, keep: emit(op(x.expr, axes, keep))


def extreme_reducer(sign: int) -> Any:
    """TVM's ops drop a NaN, and start from the largest finite float in place of infinity."""

    def better(a: Any, b: Any) -> Any:
        return tirx.Select(tirx.any(a > b if sign > 0 else a < b, tirx.isnan(a)), a, b)

    return te.comm_reducer(better, lambda ty: tirx.const(-sign * math.inf, ty))


def _extreme(op: Any, sign: int) -> Callable[[Tensor, list[int], bool], Tensor]:
    def make(x: Tensor, axes: list[int], keep: bool) -> Tensor:
        if not x.is_float:
            return _of(op)(x, axes, keep)

        def element(at: Any, data: Any) -> Any:
            over = {axis: te.reduce_axis((0, data.shape[axis]), f"k{axis}") for axis in axes}
            rest = iter(at)
            index = [over[axis] if axis in over else next(rest) for axis in range(x.ndim)]
            return extreme_reducer(sign)(data(*index), axis=[*over.values()])

        shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
        result = compute(op.__name__, shape, element, x)
        return layout.unsqueeze(result, *axes) if keep else result

    return make


def lowest(dtype: str) -> Any:
    return -math.inf if "float" in dtype else 0 if dtype == "bool" else np.iinfo(dtype).min


def _highest(dtype: str) -> Any:
    return math.inf if "float" in dtype else np.iinfo(dtype).max


total = _reduction(_of(relax.op.sum), np.sum, lambda _: 0)
product = _reduction(_of(relax.op.prod), np.prod, lambda _: 1)
amax = _reduction(_extreme(relax.op.max, 1), np.max, lowest)
amin = _reduction(_extreme(relax.op.min, -1), np.min, _highest)
_mean = _reduction(_of(relax.op.mean), np.mean, lambda _: math.nan)


def mean(x: Tensor, axes: Axes, keep: bool = False) -> Tensor:
    return _mean(x if x.is_float else x.astype("float64"), axes, keep).astype(x.dtype)


@widened
def variance(x: Tensor, axes: Axes, keep: bool = False) -> Tensor:
    centred = x - mean(x, axes, True)
    return mean(centred * centred, axes, keep)


@widened
def log_sum_exp(x: Tensor, axes: Axes, keep: bool = False) -> Tensor:
    peak = amax(x, axes, True)
    peak = where(isinf(peak), 0, peak)
    sums = total(exp(x - peak), axes, keep)
    return log(sums) + layout.reshape(peak, sums.shape)


def arg_extreme(x: Tensor, axis: int, largest: bool, keep: bool, last: bool = False) -> Tensor:
    """The first or last place of the extreme. A NaN beats all numbers."""
    others = sizes.product(layout.replaced(x.shape, x.axis(axis)))
    has_extremes = sizes.either(sizes.less(0, x.shape[axis]), sizes.equal(others, 0))
    current().require(has_extremes, "an empty axis has no extreme")
    return place_of_extreme(x, axis, largest, keep, last)


def place_of_extreme(x: Tensor, axis: int, largest: bool, keep: bool, last: bool = False) -> Tensor:
    """As `arg_extreme`, with a place that is out of range if the axis is empty."""
    axis, size = x.axis(axis), x.shape[axis]
    wins = equal(x, (amax if largest else amin)(x, [axis], True))
    wins = wins | isnan(x) if x.is_float else wins
    places = where(wins, layout.positions(x.shape, axis), -1 if last else size)
    return (amax if last else amin)(places, [axis], keep)


def _scan(op: Any, fold: Any) -> Callable[..., Tensor]:
    @widened
    def apply(x: Tensor, axis: int) -> Tensor:
        axis = x.axis(axis)
        if 0 in x.shape or x.shape[axis] == 1:
            return x
        if is_foldable(x.shape, x):
            return constant(fold(x.known, axis), x.dtype)
        # torch, too, keeps a running total of floats in float64.
        return emit(op(x.expr, axis, "float64" if x.is_float else x.dtype)).astype(x.dtype)

    return apply


cumsum = _scan(relax.op.cumsum, np.cumsum)
cumprod = _scan(relax.op.cumprod, np.cumprod)
