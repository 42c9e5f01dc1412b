"""The ops behind `torch.nn.functional.interpolate`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from relax_cse.frontend.tensors import layout, resampling, sizes
from relax_cse.frontend.tensors.arithmetic import floor, maximum, minimum, where
from relax_cse.frontend.tensors.resampling import Filter
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor, constant
from relax_cse.frontend.torch.registry import cast, converts, dense_order
from relax_cse.support.errors import Refusal

_SMALL_IMAGE = 128  # its height and width together


class _Axis(NamedTuple):
    number: int
    places: Tensor  # of the result
    step: Tensor  # in the input
    aligns: bool
    is_kept: Tensor  # whether its length stays as it is


def _nearest(x: Tensor, axis: _Axis, offset: float = 0) -> Tensor:
    return resampling.nearest(x, axis.number, floor((axis.places + offset) * axis.step))


def _nearest_exact(x: Tensor, axis: _Axis) -> Tensor:
    return _nearest(x, axis, 0.5)


def _linear(x: Tensor, axis: _Axis) -> Tensor:
    """An axis that keeps its length is copied, whatever the scale."""
    axis = axis._replace(step=where(axis.is_kept, 1, axis.step))
    how = Filter(is_copy=axis.is_kept)
    return resampling.interpolated(x, axis.number, maximum(_centres(axis), 0), how)


def _cubic(x: Tensor, axis: _Axis) -> Tensor:
    return resampling.interpolated(x, axis.number, _centres(axis), Filter(-0.75))


def _antialiased(cubic: float | None, x: Tensor, axis: _Axis) -> Tensor:
    if axis.aligns:
        raise Refusal("align_corners is not supported with antialiasing")
    axis = axis._replace(step=where(axis.is_kept, 1, axis.step))
    how = Filter(cubic, minimum(1 / axis.step, 1), True, axis.is_kept)
    return resampling.interpolated(x, axis.number, _centres(axis), how)


def _centres(axis: _Axis) -> Tensor:
    return axis.places * axis.step if axis.aligns else (axis.places + 0.5) * axis.step - 0.5


def _resize(
    sample: Callable[[Tensor, _Axis], Tensor],
    x: Tensor,
    counts: Sequence[Dim] | None,
    /,
    *rest: Any,
    fake: Any,
) -> Tensor:
    """`rest` has `align_corners`, if the op does, and then the scales, in a list or one by one."""
    aligns, given = (rest[0], rest[1:]) if isinstance(rest[0], bool) else (False, rest)
    listed, lengths = given[0] if isinstance(given[0], Sequence) else given, x.shape[2:]
    scales = [listed[min(index, len(listed) - 1)] for index in range(len(lengths))]
    factors = [None if scale is None else cast(scale, "float64") for scale in scales]
    pairs = zip(lengths, scales, strict=True)
    counts = counts or [resampling.scaled(n, cast(scale, "float64")) for n, scale in pairs]
    exact = "float64" if x.dtype == "float64" else "float32"
    for number, (length, count, factor) in enumerate(zip(lengths, counts, factors, strict=True), 2):
        old, new = cast(length, exact), cast(count, exact)
        if aligns:
            step = where(new > 1, (old - 1) / (new - 1), 0)
        else:
            step = old / new if factor is None else (1 / factor).astype(exact)
        is_kept = constant(sizes.equal(count, length), "bool")
        if sample is _nearest and factor is not None:
            is_doubled = constant(sizes.equal(count, 2 * length), "bool")
            by_size = where(is_kept, 1, where(is_doubled, 0.5, step))
            step = where(constant(_goes_by_size(x, counts, fake), "bool"), by_size, step)
        x = sample(x, _Axis(number, layout.iota(count).astype(exact), step, aligns, is_kept))
    return x


def _goes_by_size(x: Tensor, counts: Sequence[Dim], fake: Any) -> Dim:
    """Whether torch's kernel ignores the scale of an axis that it keeps or doubles.

    One kernel does, which serves small images, and more than three channels that are stored last.
    """
    is_small = sizes.less_equal(sum(counts), _SMALL_IMAGE) if len(counts) == 2 else 0
    is_last = len(counts) > 1 and dense_order(fake) == [0, *range(2, x.ndim), 1]
    return sizes.either(is_small, sizes.less(3, x.shape[1]) if is_last else 0)


_SAMPLERS: dict[str, Callable[[Tensor, _Axis], Tensor]] = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": _nearest,
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": _nearest_exact,
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, None),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, -0.5),
}
for _names, _sampler in _SAMPLERS.items():
    for _name in _names.split():
        converts(f"{_name} {_name}.vec")(functools.partial(_resize, _sampler))
