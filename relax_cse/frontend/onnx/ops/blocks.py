"""Weights that are quantised in blocks, as ONNX Runtime's 4-bit quantisers write them."""

from typing import Any

import numpy as np

from relax_cse.frontend.onnx.nibbles import Nibbles, unpacked
from relax_cse.frontend.onnx.ops.quantisation import spread
from relax_cse.frontend.onnx.registry import MICROSOFT, converts
from relax_cse.frontend.tensors import layout
from relax_cse.frontend.tensors.arithmetic import where, wide
from relax_cse.frontend.tensors.layers import linear, matmul, option
from relax_cse.frontend.tensors.tensor import Tensor, compute, constant, held
from relax_cse.support.errors import Refusal

_FP4 = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
# NormalFloat4, of "QLoRA" (Dettmers and others, 2023), appendix E.
_NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]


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
    """Each column of the weights is stored as a row of blocks."""
    if groups is not None or bits not in (2, 4, 8):
        raise Refusal("only weights of 2, 4 or 8 bits, without g_idx, are supported")
    blocks = -(-K // block_size)
    stored = unpacked(layout.reshape(b, [N, blocks * block_size * bits // 8]), bits)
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
            zeros = layout.narrow(unpacked(zeros, bits), 1, 0, blocks)
        zeros = spread(zeros, stored, 1, block_size)
        centred = stored.astype("float32") - zeros.astype("float32")
    steps = spread(layout.reshape(scales, [N, blocks]), stored, 1, block_size)
    rows = held(a, (*a.shape[:-1], K)).astype("float32")
    if rest := blocks * block_size - K:
        rows = layout.concat([rows, layout.full((*a.shape[:-1], rest), 0, "float32")], -1)
    return linear(
        rows, centred * steps.astype("float32"), None if bias is None else wide(bias)
    ).astype(a.dtype)


@converts("MatMulBnb4", MICROSOFT)
def _matmul_bnb4(
    a: Tensor,
    b: Tensor,
    largest: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,  # concerns gradients alone
) -> Tensor:
    """Each nibble picks from a table, and the high one comes first. Blocks run across rows."""
    meanings = option("quant_type", quant_type, {0: [*_FP4, *(-x for x in _FP4)], 1: _NF4})

    def element(at: Any, data: Any, scales: Any, table: Any) -> Any:
        place = at[0] * K + at[1]
        code = data(place // 2).astype("int32") >> (4 - place % 2 * 4).astype("int32") & 15
        return table(code) * scales(place // block_size)

    stored = held(layout.reshape(b, [b.size]), [-(-N * K // 2)])
    scales = held(layout.reshape(wide(largest), [largest.size]), [-(-N * K // block_size)])
    weights = compute("dequantise", (N, K), element, stored, scales, constant(meanings, "float32"))
    return (linear if transB else matmul)(wide(a), weights).astype(a.dtype)


@converts("GatherBlockQuantized", MICROSOFT)
def _gather_block_quantized(
    data: Tensor | Nibbles,
    indices: Tensor,
    scales: Tensor,
    zeros: Any = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only what is picked is unpacked. An index out of range gives zeros."""
    if isinstance(data, Nibbles):
        packed, shape, bits = data.packed(), [*data.values.shape], 4
        zeros = data.offset if zeros is None else zeros.as_bytes().astype("int32") + data.offset
    else:
        packed, shape = data, [*data.shape[:-1], data.shape[-1] * (8 // bits)]
        zeros = 1 << bits - 1 if zeros is None else unpacked(zeros, bits)
    axis, blocked = packed.axis(gather_axis), packed.axis(quantize_axis)
    if isinstance(zeros, int):
        zeros = layout.full(scales.shape, zeros, "int32")
    zeros = layout.narrow(zeros, -1, 0, scales.shape[-1])
    scales = held(scales, layout.replaced(shape, blocked, -(-shape[blocked] // block_size)))
    places = indices.astype("int64")
    is_inside = (places >= -shape[axis]) & (places < shape[axis])
    places = where(is_inside, where(places < 0, places + shape[axis], places), 0)
    count = 8 // bits

    def element(at: Any, stored: Any, steps: Any, centres: Any, picked: Any) -> Any:
        end = axis + indices.ndim
        place = [*at[:axis], picked(*at[axis:end]), *at[end:]]
        byte = stored(*place[:-1], place[-1] // count).astype("int32")
        number = byte >> (place[-1] % count * bits).astype("int32") & (1 << bits) - 1
        block = layout.replaced(place, blocked, place[blocked] // block_size)
        return (number - centres(*block)).astype("float32") * steps(*block).astype("float32")

    result = layout.replaced(shape, axis, *indices.shape)
    found = compute("gather", result, element, packed, scales, held(zeros, scales.shape), places)
    is_inside = layout.reshape(is_inside, [*indices.shape, *[1] * (len(shape) - axis - 1)])
    return where(is_inside, found, 0).astype(scales.dtype)
