"""Resize, as one weighted sum of neighbours along each axis in turn, and sampling grids."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from relax_cse.frontend.errors import Refusal
from relax_cse.frontend.onnx.registry import Node, converts, integers
from relax_cse.frontend.tensors import indexing, layers, layout, reductions, values
from relax_cse.frontend.tensors.arithmetic import absolute, ceil, clip, floor, minimum, where, wide
from relax_cse.frontend.tensors.layers import option
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor, constant, equal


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
    "half_pixel_symmetric": lambda at, a: a.old / 2 * (1 - a.new / (a.scale * a.old))
    + _half_pixel(at, a),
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
_RADII = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2}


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
    rounding, radius = option("nearest_mode", nearest_mode, _ROUNDINGS), option("mode", mode, _RADII)
    if node.version < 11:
        roi, scales = None, roi
        rounding = lambda at, axis: where(axis.scale < 1, ceil(at), floor(at))  # noqa: E731
    chosen = [*map(x.axis, range(x.ndim) if axes is None else axes)]
    lengths = [x.shape[axis] for axis in chosen]
    counts, factors = _targets(lengths, scales, sizes, keep_aspect_ratio_policy)
    crops = source is _cropped
    ends = _scalars(roi) if crops and roi is not None else [_real(n) for n in (0, 1) for _ in chosen]
    result = x if radius == 0 else wide(x) if x.is_float else x.astype("float32")
    outside = constant(False)
    for index, at in enumerate(chosen):
        length, count, scale = lengths[index], counts[index], factors[index]
        if length == count and not crops and scale.is_constant and scale.numbers() == [1]:
            continue
        axis = _Axis(_real(length), _real(count), scale, ends[index], ends[index + len(chosen)])
        centres = source(layout.iota(count).astype("float32"), axis)
        if crops:
            outside |= layout.along((centres < 0) | (centres > axis.old - 1), at, x.ndim)
        if radius == 0:
            places = rounding(centres, axis).astype("int64")
            result = indexing.take_within(result, clip(places, 0, length - 1), at)
            continue
        narrowing = minimum(scale, 1) if antialias else _real(1)
        reach = values.integer(ceil(radius / narrowing), is_natural=True)
        centres = layout.unsqueeze(centres, 1)
        places = floor(centres).astype("int64") + (layout.iota(2 * reach) + (1 - reach))
        distances = absolute(places.astype("float32") - centres) * narrowing
        weights = clip(1 - distances, 0, 1) if radius == 1 else _cubic(distances, cubic_coeff_a)
        if exclude_outside:
            weights = where((places >= 0) & (places < length), weights, 0)
        if exclude_outside or antialias:
            sums = reductions.total(weights, [1], True)
            weights = weights / where(equal(sums, 0), 1, sums)
        picked = indexing.take_within(result, clip(places, 0, length - 1), at)
        weights = layout.unsqueeze(weights.astype(result.dtype), *range(2, 1 + x.ndim - at))
        result = reductions.total(picked * weights, [at + 1])
    if radius and not x.is_float:
        raise Refusal(f"ONNX does not say how to round an interpolation of {x.dtype}")
    return (where(outside, extrapolation_value, result) if crops else result).astype(x.dtype)


def _cubic(d: Tensor, a: float) -> Tensor:
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return where(d <= 1, near, where(d < 2, far, 0))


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
        return [_scaled(*pair) for pair in zip(lengths, factors, strict=True)], factors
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


def _scaled(length: Dim, scale: Tensor) -> Dim:
    if scale.is_constant and (ratio := Fraction(*scale.numbers())).denominator <= 64:
        return length * ratio.numerator // ratio.denominator  # exact in floats too
    return values.integer(floor(_real(length) * scale), is_natural=True)


@converts("AffineGrid")
def _affine_grid(theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    """ONNX's own definition has branches of unlike rank."""
    shape, coordinates = integers(size, is_natural=True)[2:], []
    for axis, count in enumerate(shape):
        at, whole = layout.positions(shape, axis).astype("float32"), _real(count)
        aligned = where(whole > 1, at * 2 / (whole - 1), 0)
        coordinates.insert(0, (aligned if align_corners else (at * 2 + 1) / whole) - 1)
    points = layout.stack(layout.broadcast(*coordinates, _real(1)), -1).astype(theta.dtype)
    flat = layers.matmul(layout.reshape(points, [-1, len(shape) + 1]), layout.move_axis(theta, 1, 2))
    return layout.reshape(flat, [theta.shape[0], *shape, len(shape)])
