"""Resize, along each axis in turn."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from relax_cse.frontend.onnx.registry import Node, converts, integers
from relax_cse.frontend.tensors import layout, reductions, resampling, values
from relax_cse.frontend.tensors.arithmetic import ceil, floor, minimum, where, wide
from relax_cse.frontend.tensors.layers import option
from relax_cse.frontend.tensors.resampling import Filter
from relax_cse.frontend.tensors.sizes import Dim, equal, product
from relax_cse.frontend.tensors.tensor import Tensor, constant
from relax_cse.support.errors import Refusal


class _Axis(NamedTuple):
    """Scalars of float32, in which ONNX Runtime decides which element is nearest."""

    old: Tensor
    new: Tensor
    scale: Tensor
    start: Tensor
    end: Tensor


def _half_pixel(at: Tensor, axis: _Axis) -> Tensor:
    return (at + 0.5) / axis.scale - 0.5


def _cropped(at: Tensor, axis: _Axis) -> Tensor:
    last = axis.old - 1
    spread = axis.start * last + at * (axis.end - axis.start) * last / (axis.new - 1)
    return where(axis.new > 1, spread, (axis.start + axis.end) * 0.5 * last)


_SOURCES: dict[str, Callable[[Tensor, _Axis], Tensor]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda at, a: (
        a.old / 2 * (1 - a.new / (a.scale * a.old)) + _half_pixel(at, a)
    ),
    "pytorch_half_pixel": lambda at, a: where(a.new > 1, _half_pixel(at, a), 0),
    "align_corners": lambda at, a: where(a.new > 1, at * (a.old - 1) / (a.new - 1), 0),
    "asymmetric": lambda at, a: at / a.scale,
    "tf_half_pixel_for_nn": lambda at, a: (at + 0.5) / a.scale,
    "tf_crop_and_resize": _cropped,
}
_ROUNDINGS: dict[str, Callable[[Tensor, _Axis], Tensor]] = {
    "round_prefer_floor": lambda at, _: ceil(at - 0.5),
    "round_prefer_ceil": lambda at, _: floor(at + 0.5),
    "floor": lambda at, _: floor(at),
    "ceil": lambda at, _: ceil(at),
}


@converts("Upsample")
def _upsample(x: Tensor, scales: Any, *, mode: str) -> Tensor:
    scales = scales if isinstance(scales, Tensor) else constant(scales, "float32")
    return _resize(x, scales, mode=mode, node=Node(10, 1, 1))


@converts("Resize")
def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    node: Node,
    mode: str,
    axes: Sequence[int] | None = None,
    antialias: int = 0,
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "floor",
) -> Tensor:
    source = option("coordinate_transformation_mode", coordinate_transformation_mode, _SOURCES)
    rounding = option("nearest_mode", nearest_mode, _ROUNDINGS)
    cubic = option("mode", mode, {"nearest": None, "linear": None, "cubic": cubic_coeff_a})
    if node.version < 11:
        roi, scales = None, roi
        rounding = lambda at, axis: where(axis.scale < 1, ceil(at), floor(at))  # noqa: E731
    chosen = [*map(x.axis, range(x.ndim) if axes is None else axes)]
    lengths = [x.shape[axis] for axis in chosen]
    counts, factors = _targets(lengths, scales, sizes, keep_aspect_ratio_policy)
    crops = source is _cropped
    ends = (
        _scalars(roi) if crops and roi is not None else [_real(n) for n in (0, 1) for _ in chosen]
    )
    result = wide(x)
    outside = constant(False)
    # ONNX Runtime copies a tensor that keeps its shape, whatever the scales, and so does torch.
    may_copy = not crops and all(not x.is_constant or 1 <= x.known < 2 for x in factors)
    is_copy = constant(product(map(equal, lengths, counts)) if may_copy else 0, "bool")
    for index, at in enumerate(chosen):
        length, count, scale = lengths[index], counts[index], factors[index]
        is_unscaled = length == count and scale.is_constant and scale.numbers() == [1]
        if (is_unscaled and not crops) or (is_copy.is_constant and is_copy.known):
            continue
        axis = _Axis(_real(length), _real(count), scale, ends[index], ends[index + len(chosen)])
        places = layout.iota(count).astype("float32")
        centres = source(places, axis)
        centres = centres if is_copy.is_constant else where(is_copy, places, centres)
        if crops:
            outside |= layout.along((centres < 0) | (centres > axis.old - 1), at, x.ndim)
        if mode == "nearest":
            result = resampling.nearest(result, at, rounding(centres, axis))
        else:
            narrowing = minimum(scale, 1) if antialias else None
            how = Filter(cubic, narrowing, bool(exclude_outside), is_copy)
            result = resampling.interpolated(result, at, centres, how)
    return (where(outside, extrapolation_value, result) if crops else result).astype(x.dtype)


def _real(size: Dim) -> Tensor:
    return constant(size, "float32")


def _scalars(vector: Tensor) -> list[Tensor]:
    parts = layout.split(vector.astype("float32"), [1] * int(vector.size), 0)
    return [layout.reshape(each, ()) for each in parts]


def _targets(
    lengths: list[Dim], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> tuple[list[Dim], list[Tensor]]:
    """The new length and the scale of each axis."""
    if scales is not None and scales.size != 0:
        factors = _scalars(scales)
        return [resampling.scaled(*pair) for pair in zip(lengths, factors, strict=True)], factors
    if sizes is None:
        raise Refusal("it has neither scales nor sizes")
    counts = integers(sizes, is_natural=True)
    pairs = zip(counts, lengths, strict=True)
    factors = [_real(1) if new == old else _real(new) / _real(old) for new, old in pairs]
    picks = {"stretch": None, "not_larger": reductions.amin, "not_smaller": reductions.amax}
    if (pick := option("keep_aspect_ratio_policy", policy, picks)) is None:
        return counts, factors
    scale = pick(layout.stack(factors, 0), [0])
    counts = [values.integer(floor(scale * _real(n) + 0.5), is_natural=True) for n in lengths]
    return counts, [scale] * len(lengths)
