"""The fused ops that ONNX Runtime's optimiser writes for transformers."""

from typing import Any

from relax_cse.frontend.onnx.registry import MICROSOFT, Node, converts
from relax_cse.frontend.tensors import indexing, layers, layout, reductions
from relax_cse.frontend.tensors.arithmetic import where
from relax_cse.frontend.tensors.tensor import Tensor, equal
from relax_cse.support.errors import Refusal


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
) -> tuple[Tensor, ...]:
    positions = layout.iota(tokens.shape[1]) if positions is None else positions
    whole = indexing.take(token_table, tokens, 0, from_end=False)
    whole += indexing.take(position_table, positions, 0, from_end=False)
    if segments is not None:
        whole += indexing.take(segment_table, segments, 0, from_end=False)
    ones = layout.full(tokens.shape, 0, "int32") if mask is None else equal(mask, 1).astype("int32")
    return layers.layer_norm(whole, -1, gamma, beta, epsilon), reductions.total(ones, [1]), whole


@converts("Attention", MICROSOFT)
def _attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: Any = None,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
) -> Tensor:
    if past is not None or unidirectional:
        raise Refusal("neither its input past nor unidirectional=1 is supported")
    batch, length, _ = x.shape
    projected = layers.affine(layers.matmul(x, weight), None, bias)
    q, k, v = (
        layout.permute(layout.reshape(each, [batch, length, num_heads, -1]), [0, 2, 1, 3])
        for each in layout.split(projected, qkv_hidden_sizes or [weight.shape[1] // 3] * 3, 2)
    )
    scores = layers.matmul(q, layout.move_axis(k, 2, 3)) * (scale or int(q.shape[3]) ** -0.5)
    if mask is not None:
        if mask.shape == (batch,):
            mask = layout.iota(length) < layout.unsqueeze(mask.astype("int64"), 1)
        if mask.ndim not in (2, 3):
            raise Refusal(f"a mask of shape {[*mask.shape]} is not supported")
        is_seen = layout.unsqueeze(mask.astype("int32") > 0, *range(1, 5 - mask.ndim))
        scores = where(is_seen, scores, scores + mask_filter_value)
    weights = layers.softmax(layers.affine(scores, None, score_bias), -1)
    heads = layout.permute(layers.matmul(weights, v), [0, 2, 1, 3])
    return layout.reshape(heads, [batch, length, num_heads * v.shape[3]])
