"""Spells ops out in the terms that the generated kernels look for."""

from typing import Any

from tvm import relax, tirx

from relax_cse.ir.ffi import whole_of
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import rule
from relax_cse.rules.terms import axes, const, permuted, reshaped, size, sole_producer
from relax_cse.sizes.arithmetic import equal

_HEADS_FIRST = [0, 2, 1, 3]
_BATCH_NORM, _SOFTMAX = "relax.nn.batch_norm", "relax.nn.softmax"


@rule("relax.nn.attention", "relax.nn.attention_bias")
def spell_attention(call: Any, graph: RuleGraph) -> Any:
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


@rule("relax.full_like", "relax.zeros_like", of=_SOFTMAX)
def fill_by_shape(call: Any, graph: RuleGraph) -> Any:
    """full_like(softmax(x), v) = full(shape, v), so that attention need not store its weights"""
    if graph.producer(call.args[0], _SOFTMAX) is None or call.ty.vdevice is not None:
        return None
    shape, dtype, (_, *value) = relax.ShapeExpr(graph.shape(call)), graph.dtype(call), call.args
    return relax.op.full(shape, *value, dtype) if value else relax.op.zeros(shape, dtype)


@rule("field", of=_BATCH_NORM, fast_math=True)
def spell_batch_norm(field: Any, graph: RuleGraph) -> Any:
    """batch_norm(x) = (x - mean) * (gamma / sqrt(variance + epsilon)) + beta, when not training"""
    norm = sole_producer(graph, whole_of(field), _BATCH_NORM)
    if norm is None or field.index != 0 or norm.attrs.training:
        return None
    attrs, (x, gamma, beta, mean, variance) = norm.attrs, norm.args
    if {*map(graph.dtype, norm.args)} != {"float32"}:
        return None
    channels, *rest = graph.shape(x)[axes(graph, attrs.axis, x)[0] :]

    def spread(vector: Any) -> Any:
        return reshaped(vector, [channels] + [1] * len(rest))

    deviation = relax.op.sqrt(relax.op.add(variance, const(attrs.epsilon, "float32")))
    scale = relax.op.divide(gamma if attrs.scale else const(1, "float32"), deviation)
    scaled = relax.op.multiply(relax.op.subtract(x, spread(mean)), spread(scale))
    return relax.op.add(scaled, spread(beta)) if attrs.center else scaled
