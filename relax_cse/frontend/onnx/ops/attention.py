"""ONNX Runtime's attention ops. Here, heads have the axes (batch, head, position, feature)."""

import math
from typing import Any

from tvm import tirx

from relax_cse.frontend.onnx.ops.quantisation import scaled_product
from relax_cse.frontend.onnx.registry import MICROSOFT, converts
from relax_cse.frontend.tensors import indexing, layers, layout, reductions, sizes, values
from relax_cse.frontend.tensors.arithmetic import tanh, where, wide
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor, compute, held
from relax_cse.support.errors import Refusal


def _heads(x: Tensor, count: int) -> Tensor:
    batch, length, width = x.shape
    return layout.move_axis(layout.reshape(x, [batch, length, count, width // count]), 2, 1)


def _joined(heads: Tensor) -> Tensor:
    batch, count, length, width = heads.shape
    return layout.reshape(layout.move_axis(heads, 1, 2), [batch, length, count * width])


def _scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    products = layers.matmul(wide(q), layout.move_axis(wide(k), -2, -1))
    return products * (scale or int(q.shape[-1]) ** -0.5)


def _is_seen(mask: Tensor, batch: Dim, length: Dim) -> Tensor:
    """A mask of one axis has where each sequence ends, and then perhaps where each starts."""
    if mask.ndim in (2, 3):
        return layout.unsqueeze(mask.astype("int32") > 0, *range(1, 5 - mask.ndim))
    if mask.ndim != 1:
        raise Refusal(f"a mask of shape {[*mask.shape]} is not supported")
    places, bounds = layout.iota(length), mask.astype("int64")
    if mask.shape[0] != 2 * batch:
        return places < layout.along(held(bounds, [batch]), 0, 4)
    ends, starts = (layout.along(x, 0, 4) for x in layout.split(bounds, [batch] * 2, 0))
    return (places < ends) & (places >= starts)


def _attended(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    score_bias: Tensor | None,
    past: Dim,
    *,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
) -> Tensor:
    scores, count, length = _scores(q, k, scale), q.shape[2], k.shape[2]
    if mask is not None:
        scores = where(_is_seen(mask, q.shape[0], length), scores, scores + mask_filter_value)
    scores = scores if score_bias is None else scores + wide(score_bias)
    if unidirectional:  # a single query sees all the keys
        last = layout.unsqueeze(layout.iota(count), 1) + sizes.select(
            sizes.equal(count, 1), length, past
        )
        scores = where(layout.iota(length) <= last, scores, -math.inf)
    return _joined(layers.matmul(layers.softmax(scores, -1), wide(v))).astype(v.dtype)


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Any = None,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **how: Any,
) -> tuple[Tensor, ...]:
    if do_rotary or past_present_share_buffer:
        raise Refusal("do_rotary and past_present_share_buffer are not supported")
    parts = layout.split(projected, qkv_hidden_sizes or [projected.shape[2] // 3] * 3, 2)
    q, k, v = (_heads(each, num_heads) for each in parts)
    if past is not None:
        k, v = (layout.concat([layout.row(past, at), new], 2) for at, new in enumerate((k, v)))
    result = _attended(q, k, v, mask, score_bias, 0 if past is None else past.shape[3], **how)
    return (result, layout.stack([k, v], 0)) if k.shape == v.shape else (result,)


@converts("Attention", MICROSOFT)
def _attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    **how: Any,
) -> tuple[Tensor, ...]:
    projected = layers.affine(layers.matmul(x, weight), None, bias)
    return _self_attention(projected, mask, past, score_bias, **how)


@converts("QAttention", MICROSOFT)
def _quantised_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **how: Any,
) -> tuple[Tensor, ...]:
    products = scaled_product(x, weight, x_scale, weight_scale, x_zero, weight_zero)
    return _self_attention(products.astype(bias.dtype) + bias, mask, past, **how)


@converts("MultiHeadAttention", MICROSOFT)
def _multi_head_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    *,
    num_heads: int,
    **how: Any,
) -> tuple[Tensor, ...]:
    """Keys and values that come as heads are from a cache, and so have had their bias."""
    biases: Any = [None] * 3
    if bias is not None:
        biases = layout.split(bias, [q.shape[2], q.shape[2], bias.shape[0] - 2 * q.shape[2]], 0)
    q, k, v = (
        x if x.ndim == 4 else _heads(layers.affine(x, None, own), num_heads)
        for x, own in zip((q, k, v), biases, strict=True)
    )
    past: Dim = 0
    if past_k is not None and past_v is not None:
        k, v, past = layout.concat([past_k, k], 2), layout.concat([past_v, v], 2), past_k.shape[2]
    return _attended(q, k, v, mask, score_bias, past, **how), k, v


@converts("GroupQueryAttention", MICROSOFT)
def _group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_k: Tensor | None,
    past_v: Tensor | None,
    last_places: Tensor,
    total: Tensor,
    cos: Any = None,
    sin: Any = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
) -> tuple[Tensor, ...]:
    """Each sequence has its own length in the cache. A first prompt is padded at its end."""
    if smooth_softmax == 1 or (do_rotary and positions is not None):
        raise Refusal("neither smooth_softmax nor its input position_ids is supported")
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if k is None or v is None:
        q, k, v = layout.split(_heads(q, sum(counts)), counts, 1)
    else:
        q, k, v = map(_heads, (q, k, v), counts)
    batch, _, count, width = q.shape
    longest = values.integer(total, is_natural=True)
    ends = layout.reshape(last_places, [batch, 1]).astype("int64") + 1
    starts = (ends - count) * (1 - sizes.equal(count, longest))
    room = 0 if past_k is None else past_k.shape[2]
    fits = (starts >= 0) & (starts <= room) & (ends <= longest) & (ends > 0)
    values.require_all(fits, "seqlens_k does not fit the cache")
    places, length = starts + layout.iota(count), sizes.maximum(longest, room)
    if do_rotary:
        q, k = (_rotated(x, places, cos, sin, rotary_interleaved) for x in (q, k))
    k, v = (_appended(old, new, starts, length) for old, new in ((past_k, k), (past_v, v)))

    grouped = [batch, kv_num_heads, num_heads // kv_num_heads * count]
    scores = _scores(layout.reshape(q, [*grouped, width]), k, scale)
    scores = layout.reshape(scores, [batch, num_heads, count, length])
    scores = tanh(scores / softcap) * softcap if softcap else scores
    if score_bias is not None:
        scores += layout.pad(wide(score_bias), [(0, length - score_bias.shape[3])])
    keys, own = layout.iota(length), layout.unsqueeze(places, 1, 3)
    is_seen = (keys <= own) & (keys < layout.unsqueeze(ends, 1, 3))
    if local_window_size >= 0:
        is_seen &= keys > own - local_window_size
    shares = layers.softmax(where(is_seen, scores, reductions.lowest("float32")), -1)
    result = layers.matmul(layout.reshape(shares, [*grouped, length]), wide(v))
    return _joined(layout.reshape(result, q.shape)).astype(q.dtype), k, v


def _appended(cache: Tensor | None, new: Tensor, starts: Tensor, length: Dim) -> Tensor:
    """For each sequence, the cache up to its start, then what is new, and then zeros."""
    shape = layout.replaced(new.shape, 2, length)
    if cache is None:
        return layout.pad(new, [(0, length - new.shape[2]), (0, 0)])

    def element(at: Any, old: Any, fresh: Any, first: Any) -> Any:
        step = at[2] - first(at[0], 0)
        zero = tirx.const(0, new.dtype)
        later = tirx.if_then_else(step < fresh.shape[2], fresh(*at[:2], step, at[3]), zero)
        return tirx.if_then_else(step < 0, old(*at), later)

    cache = held(cache, layout.replaced(shape, 2, cache.shape[2]))
    return compute("append", shape, element, cache, new, starts)


@converts("RotaryEmbedding", MICROSOFT)
def _rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # which its CPU kernel does not read
) -> Tensor:
    """A single position is that of the first token."""
    count = num_heads if rotary_embedding_dim else int(x.shape[-1] // (2 * cos.shape[1]))
    heads = x if x.ndim == 4 else _heads(x, count)
    if positions.ndim < 2:
        positions = layout.reshape(positions, [1, 1]) + layout.iota(heads.shape[2])
    if rotary_embedding_dim:
        cos, sin = (layout.narrow(each, 1, 0, rotary_embedding_dim // 2) for each in (cos, sin))
    turned = _rotated(heads, positions, cos, sin, interleaved)
    return turned if x.ndim == 4 else _joined(turned)


def _rotated(x: Tensor, places: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Features past those that the tables cover stay as they are."""
    half = cos.shape[1]
    cos, sin = (
        layout.unsqueeze(wide(indexing.take(table, places, 0, from_end=False)), 1)
        for table in (cos, sin)
    )
    step, second = (2, 1) if interleaved else (1, half)
    a, b = (wide(layout.narrow(x, 3, first, half, step)) for first in (0, second))
    pairs = layout.stack([a * cos - b * sin, b * cos + a * sin], 4 if interleaved else 3)
    turned = layout.reshape(pairs, [*x.shape[:3], 2 * half]).astype(x.dtype)
    return layout.concat([turned, layout.narrow(x, 3, 2 * half, x.shape[3] - 2 * half)], 3)
