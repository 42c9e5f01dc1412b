"""Quantising, dequantising, and products of quantised tensors."""

from typing import Any

import numpy as np
from tvm import relax

from relax_cse.frontend.onnx.ops.windows import conv
from relax_cse.frontend.onnx.registry import MICROSOFT, converts, dtype_name
from relax_cse.frontend.tensors import layout
from relax_cse.frontend.tensors.arithmetic import (
    maximum,
    minimum,
    round_even,
    where,
    wide,
)
from relax_cse.frontend.tensors.layers import linear, matmul
from relax_cse.frontend.tensors.tensor import Tensor, compute, constant, emit, equal, held
from relax_cse.support.errors import Refusal


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, which is for all of `x`, for each slice, or for each block."""
    if block_size:
        axis = x.axis(axis)
        values = held(values, layout.replaced(x.shape, axis, (x.shape[axis] - 1) // block_size + 1))

        def element(at: Any, table: Any) -> Any:
            return table(*layout.replaced(at, axis, at[axis] // block_size))

        return compute("spread", x.shape, element, values)
    if values.size == 1:
        return layout.reshape(values, ())
    return layout.along(values, x.axis(axis), x.ndim) if values.ndim == 1 else values


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    if x.is_float:
        raise Refusal(f"quantised tensors of {x.dtype} are not supported")
    x = x.astype("int32")
    return x if zero is None else x - _spread(zero.astype("int32"), x, axis, block_size)


def _saturated(x: Tensor, zero: Tensor | None, dtype: str) -> Tensor:
    whole = wide(round_even(x))
    whole = whole if zero is None else whole + zero.astype(whole.dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    # A NaN becomes the least value, as in ONNX Runtime.
    return minimum(where(whole > low, whole, low), high).astype(dtype, is_in_range=True)


@converts("QuantizeLinear")
@converts("QuantizeLinear", MICROSOFT)
def _quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # concerns 8-bit floats alone, which are refused
) -> Tensor:
    dtype = (
        zero.dtype if zero is not None else dtype_name(output_dtype) if output_dtype else "uint8"
    )
    exact = dtype_name(precision) if precision else scale.dtype
    ratio = x.astype(exact) / _spread(scale.astype(exact), x, axis, block_size)
    return _saturated(ratio, None if zero is None else _spread(zero, x, axis, block_size), dtype)


@converts("DequantizeLinear")
@converts("DequantizeLinear", MICROSOFT)
def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = _spread(wide(scale), x, axis, block_size)
    result = _centred(x, zero, axis, block_size).astype(steps.dtype) * steps
    return result.astype(dtype_name(output_dtype) if output_dtype else scale.dtype)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """ONNX's own definition divides by zero if `x` is all zeros, and says nothing of NaNs."""
    low, high = minimum(emit(relax.op.min(x.expr)), 0), maximum(emit(relax.op.max(x.expr)), 0)
    scale = where(equal(low, high), 1, (high - low) / 255)
    zero = _saturated(-low / scale, None, "uint8")
    return _saturated(x / scale, zero, "uint8"), scale, zero


@converts("MatMulInteger")
def _matmul_integer(a: Tensor, b: Tensor, a_zero: Any = None, b_zero: Any = None) -> Tensor:
    return matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@converts("MatMulInteger16", MICROSOFT)
def _matmul_integer16(a: Tensor, b: Tensor) -> Tensor:
    dtype = "uint32" if a.dtype == b.dtype == "uint16" else "int32"
    return matmul(a.astype(dtype), b.astype(dtype))


@converts("MatMulNBits", MICROSOFT)
def _matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # only allows a runtime to be less exact
) -> Tensor:
    """Each column of the weights is stored as a row of blocks. A byte's low bits come first."""
    if groups is not None or bits not in (2, 4, 8):
        raise Refusal("only weights of 2, 4 or 8 bits, without g_idx, are supported")
    blocks = -(-K // block_size)
    stored = _unpacked(layout.reshape(b, [N, blocks * block_size * bits // 8]), bits)
    if zeros is None:
        centred = (stored - (1 << bits - 1)).astype("float32")
    else:
        zeros = layout.reshape(zeros, [N, -1])
        if zeros.is_constant and not zeros.is_float:  # now, so that a kernel can step through them
            numbers = (
                zeros.known[..., None] >> np.arange(0, 8, bits, dtype="uint8") & (1 << bits) - 1
            )
            zeros = constant(numbers.reshape(N, -1)[:, :blocks])
        elif not zeros.is_float:
            zeros = layout.narrow(_unpacked(zeros, bits), 1, 0, blocks)
        zeros = _spread(zeros, stored, 1, block_size)
        centred = stored.astype("float32") - zeros.astype("float32")
    steps = _spread(layout.reshape(scales, [N, blocks]), stored, 1, block_size)
    rows = held(a, (*a.shape[:-1], K)).astype("float32")
    if rest := blocks * block_size - K:
        rows = layout.concat([rows, layout.full((*a.shape[:-1], rest), 0, "float32")], -1)
    return linear(
        rows, centred * steps.astype("float32"), None if bias is None else wide(bias)
    ).astype(a.dtype)


def _unpacked(x: Tensor, bits: int) -> Tensor:
    """The numbers in each row of bytes, as int32."""
    count, mask = 8 // bits, (1 << bits) - 1

    def element(at: Any, data: Any) -> Any:
        shift = (at[1] % count * bits).astype("int32")
        return data(at[0], at[1] // count).astype("int32") >> shift & mask

    return compute("unpack", (x.shape[0], x.shape[1] * count), element, x)


@converts("ConvInteger")
def _conv_integer(
    x: Tensor, w: Tensor, x_zero: Any = None, w_zero: Any = None, **how: Any
) -> Tensor:
    return conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), **how)


@converts("QLinearMatMul")
def _qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    sums = _matmul_integer(a, b, a_zero, b_zero).astype("float32")
    factor = _spread(wide(a_scale), sums, -2) * _spread(wide(b_scale), sums, -1) / wide(scale)
    return _saturated(sums * factor, zero, zero.dtype)


@converts("QLinearConv")
def _qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **how: Any,
) -> Tensor:
    sums = conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), bias, **how).astype("float32")
    return _saturated(sums * (x_scale * _spread(w_scale, sums, 1) / scale), zero, zero.dtype)
