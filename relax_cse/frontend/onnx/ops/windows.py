"""Convolutions and pooling."""

from collections.abc import Sequence
from typing import Any

from relax_cse.frontend.onnx.registry import Node, converts, integers
from relax_cse.frontend.tensors import indexing, layout, reductions, sizes, windows
from relax_cse.frontend.tensors.arithmetic import absolute, power, widened
from relax_cse.frontend.tensors.layers import option
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor
from relax_cse.frontend.tensors.windows import Window
from relax_cse.support.errors import Refusal

Numbers = Sequence[int] | None

# Of an odd total, how much more goes before than after. None where the pads are given.
_AUTO_PADS = {"NOTSET": None, "": None, "VALID": None, "SAME_UPPER": 0, "SAME_LOWER": 1}


def _given(
    kernel: Sequence[Dim], strides: Numbers, dilations: Numbers, pads: Numbers
) -> list[Window]:
    rank = len(kernel)
    pads, ones = pads or [0] * 2 * rank, [1] * rank
    rows = zip(
        map(int, kernel), strides or ones, dilations or ones, pads[:rank], pads[rank:], strict=True
    )
    return [Window(*row) for row in rows]


def _shared(window: Window, total: Dim, extra_before: int) -> Window:
    before = (total + extra_before) // 2
    return window._replace(before=before, after=total - before)


def sliding(
    x: Tensor,
    kernel_shape: Sequence[Dim],
    auto_pad: str = "NOTSET",
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    ceil_mode: int = 0,
) -> list[Window]:
    """The attributes that all these ops have. Any other is refused here."""
    found = _given(kernel_shape, strides, dilations, None if auto_pad == "VALID" else pads)
    if (side := option("auto_pad", auto_pad, _AUTO_PADS)) is None:
        return [each._replace(rounds_up=bool(ceil_mode)) for each in found]
    totals = (
        (sizes.ceil_divide(length, each.stride) - 1) * each.stride + each.reach - length
        for each, length in zip(found, x.shape[2:], strict=True)
    )
    return [_shared(w, sizes.maximum(n, 0), side) for w, n in zip(found, totals, strict=True)]


def _kernel(weight: Tensor, stated: Numbers) -> Sequence[Dim]:
    if stated is not None and tuple(stated) != tuple(map(int, weight.shape[2:])):
        raise Refusal(f"its kernel_shape is {stated}, but its weight has {[*weight.shape[2:]]}")
    return weight.shape[2:]


@converts("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Numbers = None,
    **how: Any,
) -> Tensor:
    return windows.convolve(
        x, weight, bias, sliding(x, _kernel(weight, kernel_shape), **how), group
    )


@converts("ConvTranspose")
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
) -> Tensor:
    found = _given(_kernel(weight, kernel_shape), strides, dilations, pads)
    side = option("auto_pad", auto_pad, _AUTO_PADS)
    for axis, (each, length) in enumerate(zip(found, x.shape[2:], strict=True)):
        extra: Dim = output_padding[axis] if output_padding else 0
        if output_shape or side is not None:
            wanted = output_shape[axis - len(found)] if output_shape else length * each.stride
            total = (length - 1) * each.stride + each.reach + extra - wanted
            each = _shared(each, sizes.maximum(total, 0), 1 if side is None else side)
            extra -= sizes.minimum(total, 0) if output_shape else 0
        found[axis] = each._replace(after=each.after - extra)
    return windows.convolve_transposed(x, weight, bias, found, group)


@converts("AveragePool")
def average_pool(x: Tensor, *, count_include_pad: int = 0, **how: Any) -> Tensor:
    found = sliding(x, **how)
    if count_include_pad and any(each.rounds_up and each.dilation > 1 for each in found):
        raise Refusal(
            "ONNX and ONNX Runtime disagree on ceil_mode with count_include_pad and dilations"
        )
    return windows.average_pool(x, found, bool(count_include_pad))


@converts("LpPool")
@widened
def _lp_pool(x: Tensor, /, *, p: float, **how: Any) -> Tensor:
    return power(windows.window_sum(power(absolute(x), p), sliding(x, **how)), 1 / p)


def max_pool(x: Tensor, **how: Any) -> Tensor:
    return windows.max_pool(x, sliding(x, **how))


@converts("MaxPool")
def _max_pool(x: Tensor, *, node: Node, storage_order: int = 0, **how: Any) -> tuple[Tensor, ...]:
    found = sliding(x, **how)
    if node.outputs == 1:
        return (windows.max_pool(x, found),)
    places = windows.max_pool_places(x, found, layout.reshape(layout.iota(x.size), x.shape))
    if storage_order:
        order = [0, 1, *range(2, x.ndim)[::-1]]
        columns = layout.reshape(layout.iota(x.size), [x.shape[axis] for axis in order])
        places = indexing.take(layout.reshape(layout.permute(columns, order), [x.size]), places, 0)
    return windows.max_pool(x, found), places


@converts("GlobalAveragePool")
def _global_average_pool(x: Tensor) -> Tensor:
    return reductions.mean(x, range(2, x.ndim), True)


@converts("GlobalMaxPool")
def _global_max_pool(x: Tensor) -> Tensor:
    return reductions.amax(x, range(2, x.ndim), True)


@converts("GlobalLpPool")
@widened
def _global_lp_pool(x: Tensor, *, p: float) -> Tensor:
    return power(reductions.total(power(absolute(x), p), range(2, x.ndim), True), 1 / p)


@converts("MaxUnpool")
def _max_unpool(
    x: Tensor,
    places: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Numbers = None,
    pads: Numbers = None,
) -> Tensor:
    pairs = zip(_given(kernel_shape, strides, None, pads), x.shape[2:], strict=True)
    shape = [*x.shape[:2], *((n - 1) * w.stride + w.size - w.before - w.after for w, n in pairs)]
    if output_shape is not None:
        raise Refusal("ONNX and ONNX Runtime disagree on the meaning of its input output_shape")
    zeros = layout.full([size := sizes.product(shape)], 0, x.dtype)
    return layout.reshape(indexing.scatter(zeros, [indexing.checked(places, size)], x), shape)


@converts("Col2Im")
def _col2im(x: Tensor, image: Tensor, block: Tensor, **how: Any) -> Tensor:
    shape, kernel = integers(image, is_natural=True), integers(block)
    size, taps = sizes.product(shape), sizes.product(kernel)
    pixels = layout.reshape(layout.iota(size), [1, 1, *shape])
    places = windows.unfold(pixels, sliding(pixels, kernel, **how), size)  # padding: a spare place
    places = layout.permute(layout.reshape(places, [x.shape[2], taps]), [1, 0])
    columns = layout.reshape(x, [x.shape[0], channels := x.shape[1] // taps, taps, x.shape[2]])
    zeros = layout.full([size + 1, x.shape[0], channels], 0, x.dtype)
    sums = indexing.scatter(zeros, [places], layout.permute(columns, [2, 3, 0, 1]), "add")
    sums = layout.move_axis(layout.narrow(sums, 0, 0, size), 0, 2)
    return layout.reshape(sums, [x.shape[0], channels, *shape])
