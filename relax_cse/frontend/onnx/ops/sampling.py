"""Ops that read an image at places which another tensor gives: grids and regions of interest."""

from collections.abc import Sequence

from tvm import relax

from relax_cse.frontend.onnx.registry import converts, integers
from relax_cse.frontend.tensors import indexing, layers, layout, reductions, resampling, sizes
from relax_cse.frontend.tensors.arithmetic import (
    clip,
    remainder,
    round_even,
    sign,
    trunc,
    where,
    widened,
)
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.layers import option
from relax_cse.frontend.tensors.resampling import Filter
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor, constant, emit, held

_LINEAR, _CUBIC = Filter(), Filter(-0.75)
_FILTERS = {"nearest": None, "linear": _LINEAR, "bilinear": _LINEAR}
_FILTERS |= {"cubic": _CUBIC, "bicubic": _CUBIC}
_FAR = 2.0**30  # beyond any image, and within an integer


@converts("GridSample")
@widened
def _grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: str
) -> Tensor:
    """The work has the axes (batch, point, *taps, channel), with taps along each of the image's."""
    how, lengths = option("mode", mode, _FILTERS), x.shape[2:]
    option("padding_mode", padding_mode, dict.fromkeys(["zeros", "border", "reflection"]))
    rank, batch, points = len(lengths), x.shape[0], grid.shape[1:-1]
    grid = layout.reshape(held(grid, [batch, *points, rank]), [batch, sizes.product(points), rank])
    _require_pixels(x, grid)
    indices, factors, is_inside = (
        [layout.along(layout.iota(batch), 0, rank + 3)],
        [],
        constant(True),
    )
    for axis, length in enumerate(lengths):
        given, whole = layout.row(grid, rank - 1 - axis, 2) + 1, constant(length, grid.dtype)
        centres = given / 2 * (whole - 1) if align_corners else (given * whole - 1) / 2
        others = [2 + other for other in range(rank + 1) if other != axis]
        if how is None:
            places = layout.unsqueeze(round_even(clip(centres, -_FAR, _FAR)).astype("int64"), 2)
        else:
            places, weights = resampling.taps(clip(centres, -_FAR, _FAR), how)
            factors.append(layout.unsqueeze(weights.astype(x.dtype), *others))
        places = layout.unsqueeze(places, *others)
        if padding_mode == "reflection":
            places = _reflected(places, length, bool(align_corners))
        elif padding_mode == "zeros":
            is_inside &= (places >= 0) & (places < length)
        indices.append(clip(places, 0, length - 1))
    pixels = layout.move_axis(x, 1, -1)
    places_by_axis = [layout.squeeze(index, -1) for index in indices]
    values = where(is_inside, indexing.gather(pixels, places_by_axis), 0)
    for factor in factors:
        values = values * factor
    sums = layout.move_axis(reductions.total(values, range(2, 2 + rank)), -1, 1)
    return layout.reshape(sums, [batch, x.shape[1], *points])


def _reflected(places: Tensor, length: Dim, aligns: bool) -> Tensor:
    """About the centres of the pixels at the ends if it `aligns`, and else about their edges."""
    mirror = 2 * length - (2 if aligns else 1)
    folded = remainder(places, sizes.maximum(mirror if aligns else mirror + 1, 1))
    return where(folded < length, folded, mirror - folded)


def _require_pixels(x: Tensor, places: Tensor) -> None:
    has_pixels = sizes.less(0, sizes.product(x.shape[2:]))
    current().require(sizes.either(has_pixels, sizes.equal(places.size, 0)), "the image is empty")


@converts("AffineGrid")
def _affine_grid(theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    """ONNX's own definition has branches of unlike rank."""
    shape = integers(size, is_natural=True)[2:]
    coordinates: list[Tensor] = []
    for axis, count in enumerate(shape):
        at, whole = layout.positions(shape, axis).astype("float32"), constant(count, "float32")
        aligned = where(whole > 1, at * 2 / (whole - 1), 0)
        coordinates.insert(0, (aligned if align_corners else (at * 2 + 1) / whole) - 1)
    one = constant(1, "float32")
    points = layout.stack(layout.broadcast(*coordinates, one), -1).astype(theta.dtype)
    flat = layers.matmul(
        layout.reshape(points, [-1, len(shape) + 1]), layout.move_axis(theta, 1, 2)
    )
    return layout.reshape(flat, [theta.shape[0], *shape, len(shape)])


@converts("RoiAlign")
@widened
def _roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    option("mode", mode, {"avg": None})  # TVM's maximum is of values, and ONNX's of their terms
    shifts = {"half_pixel": True, "output_half_pixel": False}
    is_shifted = option("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    _require_pixels(x, boxes)
    boxes = boxes * spatial_scale - 0.5 if is_shifted else boxes * spatial_scale
    images = layout.unsqueeze(indexing.checked(images, x.shape[0], from_end=False), 1)
    regions, size = layout.concat([images.astype(x.dtype), boxes], 1), (output_height, output_width)
    return emit(
        relax.op.vision.roi_align(x.expr, regions.expr, size, 1.0, sampling_ratio, is_shifted)
    )


@converts("MaxRoiPool")
@widened
def _max_roi_pool(
    x: Tensor, boxes: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float
) -> Tensor:
    images, corners = layout.split(boxes, [1, 4], 1)
    indexing.checked(images, x.shape[0], from_end=False)
    # ONNX Runtime rounds a half away from zero, and TVM to even.
    corners = corners * spatial_scale
    regions = layout.concat([images, trunc(corners + sign(corners) * 0.5)], 1)
    return emit(relax.op.vision.roi_pool(x.expr, regions.expr, (*pooled_shape,), 1.0))
