"""Folds constant scales, and batch norm, into the weights of a matmul or a convolution."""

from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from relax_cse.analysis.constants import narrowed
from relax_cse.ir.ffi import op_name, whole_of
from relax_cse.ops.facts import ops_where
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import rule
from relax_cse.rules.algebra import SUBTRACT, offset, with_constant
from relax_cse.rules.normalisation import ADD, DIVIDE, MULTIPLY
from relax_cse.rules.terms import axes, call_op, const, has_shape_of, sole_producer, with_operands

MATMUL, _BATCH_NORM = "relax.matmul", "relax.nn.batch_norm"
_PAIR = const([0.5, 2], "float32")  # for an example
_LINEAR = [
    *ops_where(lambda facts: facts.is_contraction),
    "relax.nn.conv1d_transpose",
    "relax.nn.conv2d_transpose",
]


@rule(MULTIPLY, DIVIDE, of=[*_LINEAR, ADD, SUBTRACT], fast_math=True)
def scale_after_weights(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """(conv(x, w) + b) * s = conv(x, w * s) + b * s, with one s for each output channel"""
    found = with_constant(graph, call, MULTIPLY)
    if found is None or not has_shape_of(graph, found.operand, call):
        return None
    return _scaled(graph, found.operand, found.constant, None)


@rule(
    "field",
    of=_BATCH_NORM,
    fast_math=True,
    examples=[
        lambda x, w: op.nn.batch_norm(op.matmul(x, w), *[_PAIR] * 4, axis=1, training=False)[0]
    ],
)
def batch_norm_after_weights(field: relax.TupleGetItem, graph: RuleGraph) -> relax.Expr | None:
    """batch_norm(conv(x, w)) = conv(x, w * s) + b, when it is not training"""
    norm = sole_producer(graph, whole_of(field), _BATCH_NORM)
    if norm is None or field.index != 0 or norm.attrs.training:
        return None
    x, *given = norm.args
    gamma, beta, mean, variance = known = [*map(graph.constant, given)]
    if any(each is None for each in known):
        return None
    with np.errstate(all="ignore"):
        scale = (gamma if norm.attrs.scale else 1) / np.sqrt(variance + norm.attrs.epsilon)
    shape = [-1] + [1] * (len(graph.shape(x)) - 1 - axes(graph, norm.attrs.axis, x)[0])
    shift = (beta if norm.attrs.center else 0) - mean * scale
    return _scaled(graph, x, scale.reshape(shape), shift.reshape(shape))


@rule(MATMUL, of=[MULTIPLY, DIVIDE], fast_math=True)
def scale_before_weights(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """matmul(x * s, w) = matmul(x, s * w), with one s for each row of w"""
    product, weight = (
        sole_producer(graph, call.args[0], MULTIPLY, DIVIDE),
        own_weight(graph, call.args[1]),
    )
    if product is None or weight is None or not (found := with_constant(graph, product, MULTIPLY)):
        return None
    x, scale, _ = found
    # With an `out_dtype`, the three may differ, and the product may wrap or be truncated.
    if not graph.dtype(x) == graph.dtype(call) == weight.dtype:
        return None
    if (
        weight.ndim != 2
        or scale.size not in (*scale.shape[-1:], 1)
        or not has_shape_of(graph, x, product)
    ):
        return None
    new = _finite_product(weight, scale.reshape(-1, 1))
    return None if new is None else with_operands(call, x, new)


def own_weight(graph: RuleGraph, expr: relax.Expr) -> Any:
    """A constant of float32 or float64 that nothing else uses, and so is not stored twice."""
    known = graph.constant(expr)
    if known is None or known.dtype not in ("float32", "float64") or graph.user_count(expr) > 1:
        return None
    return known if graph.analysis.is_named_once(graph.tensor(expr)) else None


def _scaled(graph: RuleGraph, expr: relax.Expr, scale: Any, shift: Any) -> Any:
    """`expr * scale + shift`, if `expr` is a linear op with any constant bias."""
    if (biased := sole_producer(graph, expr, ADD, SUBTRACT)) is not None:
        found = offset(graph, biased)
        if not found or found.sign < 0 or not has_shape_of(graph, found.operand, biased):
            return None
        with np.errstate(all="ignore"):
            expr, shift = found.operand, found.constant * scale + (0 if shift is None else shift)
    linear = sole_producer(graph, expr, *_LINEAR)
    if linear is None or (weight := own_weight(graph, linear.args[1])) is None:
        return None
    if not (places := _channel_axes(linear, weight.ndim)) or graph.dtype(linear) != weight.dtype:
        return None
    back = len(graph.shape(linear)) - places[0]
    if scale.size not in (1, scale.shape[-back] if scale.ndim >= back else 1):
        return None
    new = _finite_product(weight, scale.reshape([-1] + [1] * (weight.ndim - 1 - places[1])))
    if new is None:
        return None
    result = with_operands(linear, linear.args[0], new)
    return result if shift is None else call_op(ADD, result, const(shift, str(weight.dtype)))


def _channel_axes(linear: relax.Call, rank: int) -> tuple[int, int] | None:
    """Where the output channels run, in the result and in the weights."""
    if op_name(linear) == MATMUL:
        return (linear.ty.ndim - 1, rank - 1) if rank >= 2 else None
    result, kernel = str(linear.attrs.out_layout), str(linear.attrs.kernel_layout)
    # The weights of a transposed convolution list the channels of just one group.
    is_split = op_name(linear).endswith("transpose") and linear.attrs.groups != 1
    return (
        (result.index("C"), kernel.index("O"))
        if (result + kernel).isupper() and not is_split
        else None
    )


def _finite_product(weight: Any, scale: Any) -> Any:
    with np.errstate(all="ignore"):
        product = (weight * scale).astype(weight.dtype, copy=False)
    is_tame = np.isfinite(product).all() and np.isfinite(scale).all()
    if not is_tame or (_is_large_and_narrow(weight) and not _is_large_and_narrow(product)):
        return None
    # A weight that underflowed to zero would make a NaN of an infinite input.
    is_lost = (product == 0) & (weight != 0) & (scale != 0)
    product[is_lost] = np.copysign(np.finfo(weight.dtype).tiny, product[is_lost])
    return const(product, str(weight.dtype))


def _is_large_and_narrow(weight: Any) -> bool:
    """A build stores such a matrix in 16 bits, which gains more than folding does."""
    is_large = weight.dtype == "float32" and weight.ndim == 2 and weight.size >= 1 << 16
    return is_large and any(narrowed(weight, name) is not None for name in ("bfloat16", "float16"))


RULES = [scale_after_weights, batch_norm_after_weights, scale_before_weights]
