"""Norms that are spelled out op by op."""

from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from relax_cse.ir.ffi import op_name
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import rule
from relax_cse.rules.terms import (
    axes,
    both_ways,
    const,
    has_shape_of,
    scalar,
)
from relax_cse.sizes.arithmetic import all_equal

ADD, MULTIPLY, DIVIDE = "relax.add", "relax.multiply", "relax.divide"
MEAN = "relax.mean"
_ROOTS = "relax.sqrt", "relax.rsqrt", DIVIDE


@rule(
    DIVIDE,
    MULTIPLY,
    of=_ROOTS,
    fast_math=True,
    examples=[
        lambda x: (x - op.mean(x, -1, True)) / op.sqrt(op.add(op.variance(x, -1, True), 0.25))
    ],
)
def layer_norm(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """(x - mean(x)) / sqrt(variance(x) + epsilon) = layer_norm(x, 1, 0)"""
    for top, spread, epsilon in _quotients(call, graph):
        centred = graph.producer(top, "relax.subtract")
        mean = None if centred is None else graph.producer(centred.args[1], MEAN)
        if mean is None or not graph.same(x := centred.args[0], mean.args[0]):
            continue
        is_of_x = op_name(spread) == "relax.variance" and graph.same(spread.args[0], x)
        over = _trailing_axes(graph, mean)
        if (
            over
            and over == _trailing_axes(graph, spread)
            and (is_of_x or _is_mean_square(graph, spread, top))
        ):
            weights = (
                const(np.full(graph.shape(x)[over[0] :], fill), "float32") for fill in (1, 0)
            )
            return relax.op.nn.layer_norm(x, *weights, over, epsilon)
    return None


def _takes_weight(
    x: relax.Expr, weight: relax.Expr, over: list[int], call: relax.Call, graph: RuleGraph
) -> bool:
    """Whether the norm is over the last axes, `weight` spans those, and no one else needs it."""
    shape = graph.shape(x)
    is_last = over == [*range(len(shape))][-len(over) :]
    norms = [operand for operand in call.args if not graph.same(operand, weight)]
    fits = is_last and all_equal(graph.shape(weight), shape[-len(over) :])
    return fits and [*map(graph.user_count, norms)] == [1]


@rule(
    lambda x, weight, over, epsilon: op.nn.layer_norm(x, 1, 0, over, epsilon) * weight,
    where=_takes_weight,
    fast_math=True,
)
def scale_of_norm(
    x: relax.Expr,
    weight: relax.Expr,
    over: list[int],
    epsilon: float,
    call: relax.Call,
    graph: RuleGraph,
) -> relax.Expr:
    """layer_norm(x, 1, 0) * gamma = layer_norm(x, gamma, 0)"""
    norm = graph.producer(next(each for each in call.args if not graph.same(each, weight)))
    return op.nn.layer_norm(x, weight, norm.args[2], over, epsilon)


@rule(
    lambda x, gamma, weight, over, epsilon: op.nn.layer_norm(x, gamma, 0, over, epsilon) + weight,
    where=_takes_weight,
    fast_math=True,
)
def bias_of_norm(
    x: relax.Expr, gamma: relax.Expr, weight: relax.Expr, over: list[int], epsilon: float
) -> relax.Expr:
    """layer_norm(x, gamma, 0) + beta = layer_norm(x, gamma, beta)"""
    return op.nn.layer_norm(x, gamma, weight, over, epsilon)


@rule(
    DIVIDE,
    MULTIPLY,
    of=_ROOTS,
    fast_math=True,
    examples=[lambda x: x * op.rsqrt(op.add(op.mean(x * x, -1, True), 0.25))],
)
def rms_norm(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """x / sqrt(mean(x * x) + epsilon) = rms_norm(x, 1)"""
    for x, spread, epsilon in _quotients(call, graph):
        centred = graph.producer(x, "relax.subtract")
        if centred is not None and graph.producer(centred.args[1], MEAN) is not None:
            continue  # which is left to `layer_norm`
        if (over := _trailing_axes(graph, spread)) and _is_mean_square(graph, spread, x):
            ones = const(np.ones(graph.shape(x)[over[0] :]), "float32")
            return relax.op.nn.rms_norm(x, ones, over, epsilon)
    return None


@rule(
    lambda x, weight, over, epsilon: op.nn.rms_norm(x, 1, over, epsilon) * weight,
    where=_takes_weight,
    fast_math=True,
)
def scale_of_rms_norm(
    x: relax.Expr, weight: relax.Expr, over: list[int], epsilon: float
) -> relax.Expr:
    """rms_norm(x, 1) * gamma = rms_norm(x, gamma)"""
    return op.nn.rms_norm(x, weight, over, epsilon)


def _quotients(call: relax.Call, graph: RuleGraph) -> list[tuple[Any, Any, float]]:
    """Each way to read a float32 `call` as `top / sqrt(spread + epsilon)`."""
    found = []
    is_product = op_name(call) == MULTIPLY
    for top, factor in both_ways(call) if is_product else [call.args]:
        root = graph.producer(factor, "relax.rsqrt" if is_product else "relax.sqrt")
        if is_product and (inverse := graph.producer(factor, DIVIDE)) is not None:
            is_inverse = scalar(graph, inverse.args[0]) == 1
            root = graph.producer(inverse.args[1], "relax.sqrt") if is_inverse else None
        total = None if root is None else graph.producer(root.args[0], ADD)
        for term, other in () if total is None else both_ways(total):
            spread, epsilon = graph.producer(term, MEAN, "relax.variance"), scalar(graph, other)
            if spread is not None and epsilon is not None and has_shape_of(graph, top, call):
                found.append((top, spread, epsilon))
    return found if found and graph.dtype(call) == "float32" else []


def _is_mean_square(graph: RuleGraph, mean: relax.Call, x: relax.Expr) -> bool:
    return op_name(mean) == MEAN and is_power(graph, mean.args[0], x, 2)


def is_power(graph: RuleGraph, expr: relax.Expr, x: relax.Expr, exponent: int) -> bool:
    """Whether `expr` is `x` to that power, however it is spelled."""
    if exponent == 1:
        return graph.same(expr, x)
    call = graph.producer(expr, "relax.square", "relax.power", MULTIPLY)
    if call is None or not all_equal(graph.shape(call), graph.shape(x)):
        return False
    if op_name(call) == MULTIPLY:
        pairs = both_ways(call)
        return any(graph.same(a, x) and is_power(graph, b, x, exponent - 1) for a, b in pairs)
    given = graph.uniform(call.args[1]) if op_name(call) == "relax.power" else 2
    return given == exponent and graph.same(call.args[0], x)


def _trailing_axes(graph: RuleGraph, reduction: relax.Call) -> list[int] | None:
    """Those that are reduced, if they are the last ones, are static, and are kept as ones."""
    shape = graph.shape(reduction.args[0])
    over = sorted(axes(graph, reduction.attrs.axis, reduction.args[0]))
    is_last = bool(over) and over == [*range(over[0], len(shape))]
    is_static = all(type(shape[axis]) is int for axis in over)
    return over if is_last and is_static and reduction.attrs.keepdims else None


LAYER_NORM = [layer_norm, scale_of_norm, bias_of_norm]
RMS_NORM = [rms_norm, scale_of_rms_norm]
