"""Spells Relax's attention op out, as exporters do, so that one pattern finds both."""

from typing import Any

from tvm import relax, tirx

from relax_cse.rewrite.rule import rule
from relax_cse.rules.terms import Graph, const, equal, permuted, size

_HEADS_FIRST = [0, 2, 1, 3]


@rule("relax.nn.attention", "relax.nn.attention_bias")
def spell_attention(call: Any, graph: Graph) -> Any:
    """attention(q, k, v, bias) = matmul(softmax(matmul(q, k) * scale + bias), v)"""
    attrs, (query, keys, values, *bias) = call.attrs, call.args
    (_, count, heads, depth), (_, length, own_heads, _) = graph.shape(query), graph.shape(keys)
    is_plain = {graph.dtype(each) for each in call.args} == {"float32"} and type(depth) is int
    offsets = {
        None: 0,
        "TopLeft": 0,
        "BottomRight": size(tirx.abs(tirx.const(0, "int64") + count - length)),
    }
    if (
        not (is_plain and depth and equal(heads, own_heads))
        or attrs.window_size is not None
        or attrs.causal_mask not in offsets
    ):
        return None
    scale = depth**-0.5 if attrs.scale is None else attrs.scale.value
    scores = relax.op.matmul(permuted(query, _HEADS_FIRST), permuted(keys, [0, 2, 3, 1]))
    scores = relax.op.multiply(scores, const(scale, "float32"))
    scores = relax.op.add(scores, *bias) if bias else scores
    if attrs.causal_mask is not None:
        first = offsets[attrs.causal_mask]
        last_seen = relax.op.expand_dims(relax.op.arange(first, first + count, 1, "int64"), 1)
        is_seen = relax.op.less_equal(relax.op.arange(0, length, 1, "int64"), last_seen)
        scores = relax.op.where(is_seen, scores, const(float("-inf"), "float32"))
    weights = relax.op.nn.softmax(scores)
    return permuted(relax.op.matmul(weights, permuted(values, _HEADS_FIRST)), _HEADS_FIRST)
