"""Quantising, dequantising, and products of quantised tensors."""

from typing import Any

import numpy as np
from tvm import relax

from relax_cse.frontend.onnx.nibbles import Nibbles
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
from relax_cse.frontend.tensors.layers import affine, matmul
from relax_cse.frontend.tensors.tensor import Tensor, compute, emit, equal, held, pointwise
from relax_cse.support.errors import Refusal


def spread(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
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


def centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    if x.is_float:
        raise Refusal(f"quantised tensors of {x.dtype} are not supported")
    x = x.astype("int32")
    return x if zero is None else x - spread(zero.astype("int32"), x, axis, block_size)


def saturated(x: Tensor, zero: Tensor | None, dtype: str) -> Tensor:
    whole = wide(round_even(x))
    whole = whole if zero is None else whole + zero.astype(whole.dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    # TVM's maximum drops a NaN, which so becomes the least value, as in ONNX Runtime.
    at_least, at_most = pointwise(relax.op.maximum, np.fmax), pointwise(relax.op.minimum, np.fmin)
    return at_most(at_least(whole, low), high).astype(dtype, is_in_range=True)


@converts("QuantizeLinear")
@converts("QuantizeLinear", MICROSOFT)
def quantize(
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
    ratio = x.astype(exact) / spread(scale.astype(exact), x, axis, block_size)
    return saturated(ratio, None if zero is None else spread(zero, x, axis, block_size), dtype)


@converts("DequantizeLinear")
@converts("DequantizeLinear", MICROSOFT)
def dequantize(
    x: Tensor | Nibbles,
    scale: Tensor,
    zero: Tensor | Nibbles | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    x = x.numbers() if isinstance(x, Nibbles) else x
    zero = zero.as_bytes() if isinstance(zero, Nibbles) else zero
    steps = spread(wide(scale), x, axis, block_size)
    result = centred(x, zero, axis, block_size).astype(steps.dtype) * steps
    return result.astype(dtype_name(output_dtype) if output_dtype else scale.dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """ONNX's own definition divides by zero if `x` is all zeros, and says nothing of NaNs."""
    low, high = minimum(emit(relax.op.min(x.expr)), 0), maximum(emit(relax.op.max(x.expr)), 0)
    scale = where(equal(low, high), 1, (high - low) / 255)
    zero = saturated(-low / scale, None, "uint8")
    return saturated(x / scale, zero, "uint8"), scale, zero


@converts("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Any = None, b_zero: Any = None) -> Tensor:
    return matmul(centred(a, a_zero, -2), centred(b, b_zero, -1))


@converts("MatMulInteger16", MICROSOFT)
def _matmul_integer16(a: Tensor, b: Tensor) -> Tensor:
    dtype = "uint32" if a.dtype == b.dtype == "uint16" else "int32"
    return matmul(a.astype(dtype), b.astype(dtype))


@converts("ConvInteger")
def _conv_integer(
    x: Tensor, w: Tensor, x_zero: Any = None, w_zero: Any = None, **how: Any
) -> Tensor:
    return conv(centred(x, x_zero, 1), centred(w, w_zero, 0), **how)


def scaled_product(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, a_zero: Any = None, b_zero: Any = None
) -> Tensor:
    """The product of the matrices that these stand for. Its sums are exact."""
    sums = matmul_integer(a, b, a_zero, b_zero).astype("float32")
    return sums * (spread(wide(a_scale), sums, -2) * spread(wide(b_scale), sums, -1))


@converts("MatMulIntegerToFloat", MICROSOFT)
def _matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    # Its optimiser folds any factor into a_scale, where one axis is that of the columns.
    sums = matmul_integer(a, b, a_zero, b_zero).astype("float32")
    result = (sums * (wide(a_scale) * wide(b_scale))).astype(a_scale.dtype)
    return affine(result, None, bias)


@converts("DynamicQuantizeMatMul", MICROSOFT)
def dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    numbers, scale, zero = dynamic_quantize(a)
    return affine(scaled_product(numbers, b, scale, b_scale, zero, b_zero), None, bias)
