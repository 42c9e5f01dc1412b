"""Matrix products, softmax, norms and Fourier transforms."""

import functools
import math
from collections.abc import Callable
from typing import Any

from relax_cse.frontend.onnx.registry import MICROSOFT, Node, converts, dtype_name, over_axes
from relax_cse.frontend.tensors import indexing, layers, layout, reductions, sizes, values, windows
from relax_cse.frontend.tensors.arithmetic import (
    TRIGONOMETRY,
    absolute,
    power,
    remainder,
    rsqrt,
    sqrt,
    where,
    wide,
    widened,
)
from relax_cse.frontend.tensors.einsum import einsum
from relax_cse.frontend.tensors.layers import matmul, option
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor, constant, equal
from relax_cse.support.errors import Refusal


@converts("MatMul")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b)


@converts("Einsum")
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    return einsum(equation, operands)


@converts("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else (x if x.is_float else x.astype("float64")) * factor

    left, right = (
        layout.move_axis(x, -1, -2) if t and x.ndim > 1 else x
        for x, t in ((a, transA), (b, transB))
    )
    result = scaled(matmul(wide(left), wide(right)), alpha)
    if c is not None and beta != 0:
        addend = scaled(wide(c), beta)
        dtype = addend.dtype if addend.is_float else result.dtype
        result = result.astype(dtype) + addend.astype(dtype)
    return result.astype(a.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    best = reductions.place_of_extreme(x, axis, largest=True, keep=True)
    return equal(layout.positions(x.shape, axis), best).astype(x.dtype)


def _rowwise(function: Callable[..., Tensor], x: Tensor, /, *, axis: int, node: Node) -> Tensor:
    """Before opset 13, a row is all the axes from `axis` on."""
    if node.version >= 13 or x.axis(axis) == x.ndim - 1:
        return function(x, axis)
    rows = layout.reshape(x, [sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])])
    return layout.reshape(function(rows, 1), x.shape)


converts("Softmax")(functools.partial(_rowwise, layers.softmax))
converts("LogSoftmax")(functools.partial(_rowwise, layers.log_softmax))
converts("Hardmax")(functools.partial(_rowwise, _hardmax))


@converts("Gelu")
@converts("Gelu", MICROSOFT)
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return layers.gelu(x, approximate)


@converts("PRelu")
def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return where(x < 0, x * slope, x)


@converts("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
    node: Node,
) -> tuple[Tensor, ...]:
    stash = dtype_name(stash_type)
    exact = x.astype("float64") if stash == "float64" else x
    result = layers.layer_norm(exact, axis, scale, bias, epsilon).astype(x.dtype)
    if node.outputs == 1:
        return (result,)
    moments = layers.moments(wide(exact), range(x.axis(axis), x.ndim), epsilon)
    return result, *(each.astype(stash) for each in moments)


@converts("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return layers.group_norm(x, scale.shape[0], scale, bias, epsilon)


@converts("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    if not training_mode:
        return (layers.batch_norm(x, mean, variance, scale, bias, epsilon),)
    axes = [0, *range(2, x.ndim)]
    now = reductions.mean(wide(x), axes), reductions.variance(wide(x), axes)
    pairs = zip((mean, variance), now, strict=True)
    running = (old * momentum + new.astype(old.dtype) * (1 - momentum) for old, new in pairs)
    return layers.batch_norm(x, *now, scale, bias, epsilon), *running


@converts("LpNormalization")
@widened
def _lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    is_square = option("p", p, {1: False, 2: True})
    sums = reductions.total(x * x if is_square else absolute(x), [axis], True)
    return where(equal(sums, 0), 0, x / (sqrt(sums) if is_square else sums))


@converts("LRN")
@widened
def _lrn(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    window = windows.Window(size, before=(size - 1) // 2, after=size // 2)
    sums = layout.move_axis(windows.window_sum(layout.move_axis(x * x, 1, -1), [window]), -1, 1)
    return x / power(sums * (alpha / size) + bias, beta)


@converts("SimplifiedLayerNormalization")
@widened
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """ONNX Runtime's name for RMSNormalization, which it writes into the standard domain."""
    option("stash_type", stash_type, {1: None})
    squares = reductions.mean(x * x, range(x.axis(axis), x.ndim), True)
    return layers.affine(x * rsqrt(squares + epsilon), scale, None)


@converts("DFT")
def _dft(
    x: Tensor, length: Tensor | None = None, axis: Any = None, *, inverse: int, onesided: int
) -> Any:
    if inverse and onesided:
        raise Refusal("inverse=1 with onesided=1 is not supported")

    def body(chosen: list[int]) -> Tensor:
        at = x.axis(*chosen)
        moved = layout.move_axis(x, at, -2)
        count = x.shape[at] if length is None else values.integer(length, is_natural=True)
        return layout.move_axis(_fourier(moved, count, inverse, onesided), -2, at)

    return over_axes(-2 if axis is None else axis, x.ndim, body, excluded=[x.ndim - 1])


@converts("STFT")
def _stft(
    signal: Tensor, step: Tensor, window: Any = None, length: Any = None, *, onesided: int
) -> Tensor:
    signal = layout.unsqueeze(signal, 2) if signal.ndim == 2 else signal  # as ONNX Runtime allows
    count = window.shape[0] if length is None else values.integer(length, is_natural=True)
    hop = values.integer(step, is_natural=True)
    starts = layout.iota(sizes.maximum((signal.shape[1] - count) // hop + 1, 0)) * hop
    frames = indexing.take(signal, layout.unsqueeze(starts, 1) + layout.iota(count), 1)
    frames = frames if window is None else frames * layout.unsqueeze(window, 1)
    return _fourier(frames, count, 0, onesided)


@widened
def _fourier(x: Tensor, count: Dim, inverse: int, onesided: int) -> Tensor:
    """As a product of matrices. The last axis has the real part, and perhaps the imaginary."""
    times, bins = layout.iota(x.shape[-2]), layout.iota(count // 2 + 1 if onesided else count)
    turns = remainder(layout.unsqueeze(bins, 1) * times, count).astype("float64")
    whole = constant(count, "float64")
    angles = turns * (2 * math.pi if inverse else -2 * math.pi) / whole
    cos, sin = (
        where(times < count, TRIGONOMETRY[name](angles) / (whole if inverse else 1), 0).astype(
            x.dtype
        )
        for name in ("cos", "sin")
    )
    a, *rest = (layout.squeeze(each, -1) for each in layout.split(x, [1] * int(x.shape[-1]), -1))
    real, imaginary = layers.linear(a, cos), layers.linear(a, sin)
    for b in rest:
        real, imaginary = real - layers.linear(b, sin), imaginary + layers.linear(b, cos)
    return layout.stack([real, imaginary], -1)
