"""The fused ops that ONNX Runtime's optimisers write, other than attention."""

from collections.abc import Callable, Sequence
from typing import Any

from relax_cse.frontend.onnx.ops.layers import gemm, rms_norm
from relax_cse.frontend.onnx.ops.quantisation import dequantize
from relax_cse.frontend.onnx.ops.windows import conv
from relax_cse.frontend.onnx.registry import MICROSOFT, Node, converts
from relax_cse.frontend.tensors import indexing, layers, layout, reductions
from relax_cse.frontend.tensors.arithmetic import (
    clip,
    expm1,
    maximum,
    rsqrt,
    sigmoid,
    softplus,
    softsign,
    tanh,
    where,
)
from relax_cse.frontend.tensors.tensor import Tensor, equal

# Of FusedConv and FusedGemm. Each takes the op's two parameters, whether it needs them or not.
_ACTIVATIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "": lambda x, *_: x,
    "Clip": clip,
    "Elu": lambda x, alpha, _: where(x < 0, expm1(x) * alpha, x),
    "HardSigmoid": lambda x, alpha, beta: clip(x * alpha + beta, 0, 1),
    "HardSwish": lambda x, *_: x * clip(x / 6 + 0.5, 0, 1),
    "LeakyRelu": lambda x, alpha, _: where(x < 0, x * alpha, x),
    "Relu": lambda x, *_: maximum(x, 0),
    "Selu": lambda x, alpha, gamma: where(x > 0, x, expm1(x) * alpha) * gamma,
    "Sigmoid": lambda x, *_: sigmoid(x),
    "Softplus": lambda x, *_: softplus(x),
    "Softsign": lambda x, *_: softsign(x),
    "Tanh": lambda x, *_: tanh(x),
    "ThresholdedRelu": lambda x, alpha, _: where(x > alpha, x, 0),
}


@converts("FusedConv", MICROSOFT)
def _fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **how: Any,
) -> Tensor:
    alpha, beta, *_ = *activation_params, 0, 0
    result = layers.affine(conv(x, weight, bias, **how), None, residual)
    return layers.option("activation", activation, _ACTIVATIONS)(result, alpha, beta)  # type: ignore[no-any-return]


@converts("FusedGemm", MICROSOFT)
def _fused_gemm(
    *operands: Tensor,
    activation: str = "",
    activation_alpha: float = 0,
    activation_beta: float = 0,
    activation_gamma: float | None = None,
    **how: Any,
) -> Tensor:
    second = activation_beta if activation_gamma is None else activation_gamma
    function = layers.option("activation", activation, _ACTIVATIONS)
    return function(gemm(*operands, **how), activation_alpha, second)  # type: ignore[no-any-return]


@converts("FusedMatMul TransposeMatMul", MICROSOFT)
def _fused_matmul(
    a: Tensor, b: Tensor, *, transBatchA: int = 0, transBatchB: int = 0, **how: Any
) -> Tensor:
    a = layout.move_axis(a, 0, -2) if transBatchA else a
    return gemm(a, layout.move_axis(b, 0, -2) if transBatchB else b, **how)


@converts("QuickGelu", MICROSOFT)
def _quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * sigmoid(x if alpha == 1 else x * alpha)


@converts("ScaledSiLU", MICROSOFT)
def _scaled_silu(x: Tensor, scale: Tensor | None = None, *, alpha: float = 1.0) -> Tensor:
    return _quick_gelu(x * (alpha if scale is None else scale.astype(x.dtype)), alpha=1)


@converts("BiasGelu", MICROSOFT)
def _bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return layers.gelu(x + bias, "none")


@converts("FastGelu", MICROSOFT)
def _fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return layers.gelu(layers.affine(x, None, bias), "tanh")


@converts("SkipLayerNormalization", MICROSOFT)
def _skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    node: Node,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    whole = layers.affine(x + layout.broadcast_to(skip, x.shape), None, bias)
    result = layers.layer_norm(whole, -1, gamma, beta, epsilon)
    if node.outputs == 1:
        return (result,)
    return result, *layers.moments(whole.astype("float32"), [-1], epsilon), whole


@converts("SkipSimplifiedLayerNormalization", MICROSOFT)
def _skip_rms_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    node: Node,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    whole = layers.affine(x + layout.broadcast_to(skip, x.shape), None, bias)
    result = rms_norm(whole, gamma, epsilon=epsilon)
    if node.outputs == 1:
        return (result,)
    exact = whole.astype("float32")
    inverse = rsqrt(reductions.mean(exact * exact, [-1], True) + epsilon)
    return result, layout.full(inverse.shape, 0, "float32"), inverse, whole


@converts("EmbedLayerNormalization", MICROSOFT)
def _embed_layer_norm(
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Any,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # which its CPU kernel does not read
) -> tuple[Tensor, ...]:
    positions = layout.iota(tokens.shape[1]) if positions is None else positions
    whole = indexing.take(token_table, tokens, 0, from_end=False)
    whole += indexing.take(position_table, positions, 0, from_end=False)
    if segments is not None:
        whole += indexing.take(segment_table, segments, 0, from_end=False)
    return layers.layer_norm(whole, -1, gamma, beta, epsilon), _ones_in(mask, tokens), whole


@converts("QEmbedLayerNormalization", MICROSOFT)
def _quantised_embed_layer_norm(
    tokens: Tensor, segments: Tensor | None, *given: Any, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """`given` has three tables, gamma and beta, then the mask, five scales and five zero points."""
    stored, mask, scales, zeros = given[:5], given[5], given[6:11], given[11:]
    *tables, gamma, beta = zip(stored, scales, zeros, strict=True)
    indices = tokens, layout.iota(tokens.shape[1]), segments
    first, *others = (
        dequantize(indexing.take(table, index, 0, from_end=False), scale, zero)
        for index, (table, scale, zero) in zip(indices, tables, strict=True)
        if index is not None
    )
    normal = layers.layer_norm(
        sum(others, first), -1, dequantize(*gamma), dequantize(*beta), epsilon
    )
    return normal, _ones_in(mask, tokens)


def _ones_in(mask: Tensor | None, tokens: Tensor) -> Tensor:
    ones = layout.full(tokens.shape, 0, "int32") if mask is None else equal(mask, 1).astype("int32")
    return reductions.total(ones, [1])
