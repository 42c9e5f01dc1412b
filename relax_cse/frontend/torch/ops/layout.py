"""Ops that make tensors, tell their shapes, and move their elements."""

import functools
from collections.abc import Sequence
from typing import Any

from relax_cse.frontend.tensors import indexing, layout, sizes, windows
from relax_cse.frontend.tensors.arithmetic import where
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.layout import reshape
from relax_cse.frontend.tensors.scalars import OPERATIONS
from relax_cse.frontend.tensors.sizes import Dim, Size
from relax_cse.frontend.tensors.tensor import Tensor, axis_of, constant, equal
from relax_cse.frontend.torch.registry import cast, converts, dense_order
from relax_cse.support.errors import Refusal

Shape = Sequence[Dim]


@converts("alias clone detach lift_fresh lift_fresh_copy prims.clone prims.view_of")
def _same(x: Tensor) -> Tensor:
    return x


@converts("copy")
def _copy(x: Tensor, values: Any, non_blocking: bool) -> Tensor:
    return layout.broadcast_to(cast(values, x.dtype), x.shape)


@converts("sym_size.int")
def _size(x: Tensor, axis: int) -> Dim:
    return x.shape[axis]


converts("sym_numel")(lambda x: x.size)


@converts("full")
def _full(shape: Shape, value: Any, *, out: str) -> Tensor:
    return layout.full(shape, cast(value, out), out)


@converts("full_like fill.Scalar fill.Tensor prims.fill")
def _full_like(x: Tensor, value: Any, *, out: str) -> Tensor:
    return _full(x.shape, value, out=out)


@converts(
    "empty.memory_format empty_strided empty_permuted prims.empty_strided prims.empty_permuted"
)
def _empty(shape: Shape, order: Any = None, *, out: str) -> Tensor:
    return _full(shape, 0, out=out)


@converts("scalar_tensor")
def _scalar_tensor(value: Any, *, out: str) -> Tensor:
    return cast(value, out)


@converts("arange.start_step")
def _arange(start: Any, end: Any, step: Any, *, out: str) -> Tensor:
    if "float" not in out and out == "int64":  # torch cuts the bounds to integers first
        start, end, step = map(OPERATIONS["trunc"], (start, end, step))
    span = OPERATIONS["sub"](end, start)
    if is_whole := all(isinstance(each, int | Size) for each in (start, end, step)):
        count = sizes.ceil_divide(span, step)
    else:
        count = OPERATIONS["ceil"](OPERATIONS["truediv"](span, step))
    current().require(sizes.less_equal(0, count), "its bounds do not suit the sign of its step")
    exact = "int64" if is_whole else "float64"
    steps = layout.iota(count).astype(exact)
    return layout.progression(steps, cast(start, exact), cast(step, exact)).astype(out)


@converts("prims.iota")
def _iota(count: Dim, *, start: Dim, step: Dim, out: str) -> Tensor:
    return _arange(start, start + count * step, step, out=out)


converts("view _unsafe_view view_copy prims.reshape")(reshape)
converts("unsqueeze")(lambda x, axis: layout.unsqueeze(x, axis))
converts("permute prims.transpose")(layout.permute)


@converts("squeeze squeeze.dim squeeze.dims prims.squeeze")
def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    axes = (
        range(x.ndim) if axes is None or not x.ndim else [axes] if isinstance(axes, int) else axes
    )
    return layout.squeeze_units(x, axes)


@converts("expand")
def _expand(x: Tensor, shape: Shape, *, implicit: bool) -> Tensor:
    own = (*[1] * (len(shape) - x.ndim), *x.shape)
    return layout.broadcast_to(x, [a if b == -1 else b for a, b in zip(own, shape, strict=True)])


@converts("prims.broadcast_in_dim")
def _broadcast_in_dim(x: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    new = (axis for axis in range(len(shape)) if axis not in axes)
    return layout.broadcast_to(layout.unsqueeze(x, *new), shape)


@converts("repeat")
def _repeat(x: Tensor, repeats: Shape) -> Tensor:
    return layout.tile(layout.unsqueeze(x, *range(len(repeats) - x.ndim)), repeats)


@converts("cat prims.cat")
def _cat(tensors: Sequence[Tensor], axis: int, *, out: str) -> Tensor:
    """A vector of no elements goes with any shape."""
    kept = [x.astype(out) for x in tensors if x.shape != (0,)]
    return layout.concat(kept, axis) if kept else layout.empty([0], out)


converts("split_with_sizes")(layout.split)


@converts("flip prims.rev")
def _flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    return functools.reduce(layout.flip, axes if x.ndim else (), x)


@converts("slice.Tensor")
def _slice(x: Tensor, axis: int, start: Any, end: Any, step: Dim) -> Tensor:
    return layout.slice_axis(x, axis, *_bounds(start, end), step)


def _bounds(start: Any, end: Any) -> tuple[Dim, Dim]:
    return 0 if start is None else start, sizes.LARGEST if end is None else end


@converts("select.int")
def _select(x: Tensor, axis: int, index: Dim) -> Tensor:
    return indexing.take(x, constant(index, "int64"), axis)


@converts("slice_scatter")
def _slice_scatter(x: Tensor, part: Tensor, axis: int, start: Any, end: Any, step: Dim) -> Tensor:
    axis = x.axis(axis)
    first, count = layout.slice_range(x.shape[axis], *_bounds(start, end), step)
    part = layout.broadcast_to(part.astype(x.dtype), layout.replaced(x.shape, axis, count))
    if step == 1:
        rest = x.shape[axis] - first - count
        parts = layout.narrow(x, axis, 0, first), part, layout.narrow(x, axis, first + count, rest)
        return layout.concat(parts, axis)
    rows = layout.move_axis(x, axis, 0), [layout.iota(count) * step + first]
    return layout.move_axis(indexing.scatter(*rows, layout.move_axis(part, axis, 0)), 0, axis)


@converts("select_scatter")
def _select_scatter(x: Tensor, part: Tensor, axis: int, index: Dim) -> Tensor:
    place = indexing.checked(constant(index, "int64"), x.shape[axis])
    is_chosen = equal(layout.positions(x.shape, axis), place)
    return where(is_chosen, layout.unsqueeze(part.astype(x.dtype), x.axis(axis)), x)


@converts("constant_pad_nd")
def _pad(x: Tensor, widths: Shape, value: Any) -> Tensor:
    pairs = [*zip(widths[::2], widths[1::2], strict=True)]
    return layout.pad(x, pairs[::-1], cast(value, x.dtype))


def _diagonal_places(x: Tensor, offset: int, a: int, b: int) -> tuple[list[int], list[Tensor]]:
    """An order of the axes that has these two first, and the indices into them."""
    a, b, row, column = x.axis(a), x.axis(b), max(-offset, 0), max(offset, 0)
    steps = layout.iota(sizes.maximum(sizes.minimum(x.shape[a] - row, x.shape[b] - column), 0))
    return [a, b, *(i for i in range(x.ndim) if i not in (a, b))], [steps + row, steps + column]


@converts("diagonal")
def _diagonal(x: Tensor, offset: int, a: int, b: int) -> Tensor:
    order, places = _diagonal_places(x, offset, a, b)
    return layout.move_axis(indexing.gather(layout.permute(x, order), places), 0, -1)


@converts("diagonal_scatter")
def _diagonal_scatter(x: Tensor, part: Tensor, offset: int, a: int, b: int) -> Tensor:
    order, places = _diagonal_places(x, offset, a, b)
    updates = layout.move_axis(part.astype(x.dtype), -1, 0)
    return layout.unpermute(indexing.scatter(layout.permute(x, order), places, updates), order)


@converts("unfold")
def _unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if x.ndim == 0:
        return layout.narrow(reshape(x, [1]), 0, 0, size)
    unfolded = windows.unfold(layout.move_axis(x, axis, -1), [windows.Window(int(size), step)])
    return layout.move_axis(unfolded, -2, axis_of(axis, x.ndim))


@converts("as_strided prims.as_strided")
def _as_strided(x: Tensor, shape: Shape, strides: Shape, offset: Any, *, fake: Any) -> Tensor:
    """It reads the storage under `x`. That is known only if `x` is all of it, in some order."""
    order = dense_order(fake)
    if order is None or str(fake.storage_offset()) != "0":
        raise Refusal("it reads the storage under a view")
    places = constant(0 if offset is None else offset, "int64")
    for axis, stride in enumerate(strides):
        places = places + layout.positions(shape, axis) * stride
    return indexing.take(reshape(layout.permute(x, order), [x.size]), places, 0, from_end=False)
