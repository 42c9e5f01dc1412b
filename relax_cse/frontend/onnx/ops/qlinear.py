"""Ops from quantised tensors to a quantised one, as `quantize_static` writes them."""

from collections.abc import Callable
from typing import Any

from relax_cse.frontend.onnx.ops import quantisation, windows
from relax_cse.frontend.onnx.ops.quantisation import centred, dequantize, saturated, spread
from relax_cse.frontend.onnx.registry import MICROSOFT, converts
from relax_cse.frontend.tensors import layers, layout, reductions, sizes
from relax_cse.frontend.tensors.arithmetic import floor, sigmoid, where, wide
from relax_cse.frontend.tensors.tensor import Tensor

Zero = Tensor | None  # a zero point


def _quantised(x: Tensor, scale: Tensor, zero: Zero, like: Tensor) -> Tensor:
    return _rounded(x / spread(scale, x, 1), zero, like)


def _rounded(steps: Tensor, zero: Zero, like: Tensor) -> Tensor:
    """Without a zero point, the result has the dtype of an operand."""
    if zero is None:
        return saturated(steps, None, like.dtype)
    return saturated(steps, spread(zero, steps, 1), zero.dtype)


def _of_image(function: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    if not channels_last:
        return function(x)
    return layout.move_axis(function(layout.move_axis(x, -1, 1)), 1, -1)


@converts("QLinearMatMul")
def _matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    sums = quantisation.matmul_integer(a, b, a_zero, b_zero).astype("float32")
    factor = spread(wide(a_scale), sums, -2) * spread(wide(b_scale), sums, -1) / wide(scale)
    return _rounded(sums * factor, zero, a)


@converts("QGemm", MICROSOFT)
def _gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Zero = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """`c` is in the steps of the product. Without `scale`, the result is float."""
    a, b = (layout.move_axis(x, 0, 1) if turn else x for x, turn in ((a, transA), (b, transB)))
    sums = layers.affine(quantisation.matmul_integer(a, b, a_zero, b_zero), None, c)
    factor = spread(a_scale, sums, 0) * alpha * spread(b_scale, sums, 1)
    if scale is None:
        return sums.astype("float32") * factor
    return _rounded(sums.astype("float32") * (factor / spread(scale, sums, 1)), zero, a)


@converts("QLinearConv")
@converts("QLinearConv", MICROSOFT)
def _conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: int = 0,
    **how: Any,
) -> Tensor:
    def convolved(image: Tensor) -> Tensor:
        sums = windows.conv(centred(image, x_zero, 1), centred(w, w_zero, 0), bias, **how)
        factor = x_scale * spread(w_scale, sums, 1) / scale
        return _rounded(sums.astype("float32") * factor, zero, x)

    return _of_image(convolved, x, channels_last)


@converts("QLinearAdd", MICROSOFT)
def _add(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Zero,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Zero,
    scale: Tensor,
    zero: Zero = None,
) -> Tensor:
    steps = dequantize(a, a_scale / scale, a_zero) + dequantize(b, b_scale / scale, b_zero)
    return _rounded(steps, zero, a)


@converts("QLinearMul", MICROSOFT)
def _multiply(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Zero,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Zero,
    scale: Tensor,
    zero: Zero = None,
) -> Tensor:
    products = centred(a, a_zero, 1) * centred(b, b_zero, 1)
    return _rounded(dequantize(products, a_scale * b_scale / scale), zero, a)


@converts("QLinearSigmoid", MICROSOFT)
def _sigmoid(x: Tensor, x_scale: Tensor, x_zero: Zero, scale: Tensor, zero: Zero = None) -> Tensor:
    return _quantised(sigmoid(dequantize(x, x_scale, x_zero)), scale, zero, x)


@converts("QLinearLeakyRelu", MICROSOFT)
def _leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Zero,
    scale: Tensor,
    zero: Zero = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    real = dequantize(x, x_scale, x_zero)
    return _quantised(where(real < 0, real * alpha, real), scale, zero, x)


@converts("QLinearSoftmax", MICROSOFT)
def _softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Zero,
    scale: Tensor,
    zero: Tensor,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    """ONNX Runtime rounds down the number of steps that make 1."""
    real, axis = dequantize(x, x_scale, x_zero), x.axis(axis)
    if opset < 13:
        real = layout.reshape(real, [*x.shape[:axis], sizes.product(x.shape[axis:])])
    shares = layout.reshape(layers.softmax(real, axis), x.shape)
    return _rounded(shares * floor(1 / spread(scale, x, 1)), zero, x)


@converts("QLinearAveragePool", MICROSOFT)
def _average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Zero,
    scale: Tensor,
    zero: Zero = None,
    *,
    channels_last: int = 0,
    **how: Any,
) -> Tensor:
    real = dequantize(x, x_scale, x_zero)
    pooled = _of_image(lambda image: windows.average_pool(image, **how), real, channels_last)
    # The zero point comes before the rounding here, which decides where a tie goes.
    steps = pooled / spread(scale, x, 1)
    return _rounded(
        steps if zero is None else steps + spread(zero, x, 1).astype("float32"), None, x
    )


@converts("QLinearGlobalAveragePool", MICROSOFT)
def _global_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Zero, scale: Tensor, zero: Zero, *, channels_last: int = 0
) -> Tensor:
    axes = range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
    count = layout.full([], sizes.product(x.shape[axis] for axis in axes), "float32")
    sums = reductions.total(centred(x, x_zero, 1), axes, True)
    return _rounded(dequantize(sums, x_scale / (scale * count)), zero, x)


@converts("NhwcMaxPool", MICROSOFT)
def _max_pool(x: Tensor, **how: Any) -> Tensor:
    return _of_image(lambda image: windows.max_pool(image, **how), x, channels_last=True)


@converts("QLinearConcat", MICROSOFT)
def _concat(scale: Tensor, zero: Tensor, *given: Tensor, axis: int) -> Tensor:
    """Each part comes with its scale and its zero point."""
    parts = (dequantize(*given[at : at + 3]) for at in range(0, len(given), 3))
    return layout.concat([_quantised(part, scale, zero, zero) for part in parts], axis)


@converts("QLinearWhere", MICROSOFT)
def _where(condition: Tensor, *given: Tensor) -> Tensor:
    """Two tensors and the result, each with a scale and a zero point."""
    *_, scale, zero = given
    chosen = where(condition, dequantize(*given[:3]), dequantize(*given[3:6]))
    return _quantised(chosen, scale, zero, zero)
