"""The ops behind `torch.nn.functional.interpolate`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from relax_cse.frontend.tensors import layout, resampling
from relax_cse.frontend.tensors.arithmetic import floor, maximum, minimum, where
from relax_cse.frontend.tensors.resampling import Filter
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor, equal
from relax_cse.frontend.torch.registry import cast, converts
from relax_cse.support.errors import Refusal

# From a tensor and an axis, the indices of the result, the step in the input, and `align_corners`.
Sampler = Callable[[Tensor, int, Tensor, Tensor, bool], Tensor]


def _nearest(offset: float) -> Sampler:
    return lambda x, axis, at, step, _: resampling.nearest(x, axis, floor((at + offset) * step))


def _linear(x: Tensor, axis: int, at: Tensor, step: Tensor, aligns: bool) -> Tensor:
    centres = at * step if aligns else maximum((at + 0.5) * step - 0.5, 0)
    return resampling.interpolated(x, axis, centres, Filter())


def _cubic(x: Tensor, axis: int, at: Tensor, step: Tensor, aligns: bool) -> Tensor:
    centres = at * step if aligns else (at + 0.5) * step - 0.5
    return resampling.interpolated(x, axis, centres, Filter(-0.75))


def _antialiased(cubic: float | None) -> Sampler:
    def sample(x: Tensor, axis: int, at: Tensor, step: Tensor, aligns: bool) -> Tensor:
        if aligns:
            raise Refusal("align_corners is not supported with antialiasing")
        how = Filter(cubic, minimum(1 / step, 1), excludes_outside=True)
        return resampling.interpolated(x, axis, (at + 0.5) * step - 0.5, how)

    return sample


def _resize(sample: Sampler, x: Tensor, counts: Sequence[Dim] | None, /, *rest: Any) -> Tensor:
    """`rest` has `align_corners`, if the op does, and then the scales, in a list or one by one."""
    aligns, given = (rest[0], rest[1:]) if isinstance(rest[0], bool) else (False, rest)
    scales = given[0] if isinstance(given[0], Sequence) else given
    exact = "float64" if x.dtype == "float64" else "float32"
    for index, axis in enumerate(range(2, x.ndim)):
        length, scale = x.shape[axis], scales[min(index, len(scales) - 1)]
        factor = None if scale is None else cast(scale, "float64")
        count = counts[index] if counts else resampling.scaled(length, cast(scale, "float64"))
        old, new = cast(length, exact), cast(count, exact)
        if aligns:
            step = where(new > 1, (old - 1) / (new - 1), 0)
        else:
            step = old / new if factor is None else (1 / factor).astype(exact)
        if sample is _linear or sample is _NEAREST:  # torch copies, whatever the scale
            step = where(equal(old, new), 1, step)
        if sample is _NEAREST:
            step = where(equal(old * 2, new), 0.5, step)
        x = sample(x, axis, layout.iota(count).astype(exact), step, aligns)
    return x


_NEAREST = _nearest(0)
for _names, _sampler in {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": _NEAREST,
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": _nearest(0.5),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": _antialiased(None),
    "_upsample_bicubic2d_aa": _antialiased(-0.5),
}.items():
    for _name in _names.split():
        converts(f"{_name} {_name}.vec")(functools.partial(_resize, _sampler))
