"""Attention, as exporters spell it."""

import math
from typing import Any, NamedTuple

from tvm import relax, tirx
from tvm.relax import op

from relax_cse.ir.ffi import op_name
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import rule
from relax_cse.rules.control_flow import negated
from relax_cse.rules.normalisation import ADD, DIVIDE, MULTIPLY
from relax_cse.rules.terms import (
    both_ways,
    const,
    has_shape_of,
    own_axes,
    permuted,
    scalar,
    sole_producer,
)
from relax_cse.rules.weights import MATMUL
from relax_cse.sizes.arithmetic import all_equal, equal

_SOFTMAX, WHERE, _CAST = "relax.nn.softmax", "relax.where", "relax.astype"
_MAX_STEPS = 6  # between the product and the softmax


class Step(NamedTuple):
    """What is done to the scores: `op`, with them in the place of the operand that is None."""

    op: str
    operands: list[Any]


class Attention(NamedTuple):
    """`matmul(softmax(steps(matmul(query, keys))), values)`, where `keys` is transposed already."""

    query: relax.Expr
    keys: relax.Expr
    values: relax.Expr
    steps: list[Step]
    guard: str | None  # which rows of weights are made zero: "hidden" or "nan"


def match(call: relax.Call, graph: RuleGraph) -> Attention | None:
    """Nothing but the guard may use the scores or the weights."""
    weights, values = call.args
    guard = None
    if (choice := sole_producer(graph, weights, WHERE)) is not None:
        weights, guard = _guarded(graph, choice)
    softmax = graph.producer(weights, _SOFTMAX)
    if softmax is None or graph.user_count(weights) != 1 + (guard == "nan"):
        return None
    scores, steps = softmax.args[0], list[Step]()
    if own_axes(graph, softmax) != [len(graph.shape(scores)) - 1]:
        return None
    if graph.user_count(scores) != 1 + (guard == "hidden"):
        return None
    while (inner := graph.producer(scores, MATMUL, ADD, MULTIPLY, DIVIDE, WHERE)) is not None:
        if op_name(inner) == MATMUL:
            is_plain = min(len(graph.shape(each)) for each in (*inner.args, values)) >= 2
            query, keys = inner.args
            return Attention(query, keys, values, steps[::-1], guard) if is_plain else None
        args = [*inner.args]
        places = [0] if op_name(inner) == DIVIDE else range(op_name(inner) == WHERE, len(args))
        at = next((at for at in places if _leads_to_product(graph, args[at], inner)), None)
        if at is None or len(steps) == _MAX_STEPS or sum(graph.same(x, args[at]) for x in args) > 1:
            break
        scores, args[at] = args[at], None
        steps.append(Step(op_name(inner), args))
    return None


def _leads_to_product(graph: RuleGraph, expr: Any, user: Any, depth: int = _MAX_STEPS) -> bool:
    call = sole_producer(graph, expr, MATMUL, ADD, MULTIPLY, DIVIDE, WHERE) if depth else None
    if call is None or not has_shape_of(graph, call, user):
        return False
    return op_name(call) == MATMUL or any(
        _leads_to_product(graph, x, call, depth - 1) for x in call.args
    )


def _guarded(graph: RuleGraph, choice: relax.Expr) -> tuple[Any, str | None]:
    """The weights in `where(test, 0, weights)`, and what the test is."""
    test, zeros, weights = choice.args
    is_negated = graph.uniform(zeros) != 0
    if is_negated:
        zeros, weights = weights, zeros
    softmax = graph.producer(weights, _SOFTMAX)
    if softmax is None or graph.uniform(zeros) != 0 or not has_shape_of(graph, weights, choice):
        return test, None
    test, is_negated = _stripped(graph, test, is_negated)
    if (nans := sole_producer(graph, test, "relax.isnan")) is not None:
        return (
            (weights, "nan")
            if not is_negated and graph.same(nans.args[0], weights)
            else (test, None)
        )
    # All of a row is -inf: a minimum of flags, or the negation of a maximum of their negations.
    flag = sole_producer(graph, test, _CAST)
    row = (
        None
        if flag is None
        else sole_producer(graph, flag.args[0], "relax.max" if is_negated else "relax.min")
    )
    cast = None if row is None else sole_producer(graph, row.args[0], _CAST)
    if (
        row is None
        or cast is None
        or not row.attrs.keepdims
        or own_axes(graph, row) != own_axes(graph, softmax)
    ):
        return test, None
    flags, is_opposite = _stripped(graph, cast.args[0], is_negated)
    comparison = None if is_opposite else sole_producer(graph, flags, "relax.equal")
    for scores, bound in () if comparison is None else both_ways(comparison):
        if (
            graph.same(scores, softmax.args[0])
            and graph.uniform(bound) == -math.inf
            and has_shape_of(graph, comparison, scores)
        ):
            return weights, "hidden"
    return test, None


def _stripped(graph: RuleGraph, flags: relax.Expr, is_negated: bool) -> tuple[Any, bool]:
    while graph.user_count(flags) == 1 and (inner := negated(graph, flags)) is not None:
        flags, is_negated = inner, not is_negated
    return flags, is_negated


def unscaled(graph: RuleGraph, expr: relax.Expr) -> tuple[Any, float]:
    """`expr` as a tensor times a number."""
    call = sole_producer(graph, expr, MULTIPLY, DIVIDE)
    is_product = call is not None and op_name(call) == MULTIPLY
    for x, other in () if call is None else both_ways(call) if is_product else [call.args]:
        if (
            (value := scalar(graph, other))
            and math.isfinite(value)
            and has_shape_of(graph, x, call)
        ):
            return x, value if is_product else 1 / value
    return expr, 1.0


@rule(
    MATMUL,
    of=[_SOFTMAX, WHERE],
    fast_math=True,
    examples=[lambda q, k, v, mask: op.matmul(op.nn.softmax(op.matmul(q, k) + mask), v)],
)
def attention(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """matmul(softmax(matmul(q, k) * scale + mask), v) = attention(q, k, v, mask, scale)

    The guard for rows that see nothing then depends on the mask alone, so layers share it.
    """
    found = match(call, graph)
    if not found or not graph.dtype(call) == graph.dtype(call.args[0]) == "float32":
        return None
    (query, first), (keys, second) = unscaled(graph, found.query), unscaled(graph, found.keys)
    shapes = [graph.shape(each) for each in (query, keys, found.values)]
    if not all(len(shape) == 4 and all_equal(shape[:2], shapes[0][:2]) for shape in shapes):
        return None
    if any(equal(size, 0) for shape in shapes for size in shape):  # TVM divides by the heads
        return None
    scale, mask = first * second, None
    for name, operands in found.steps:
        other = next(each for each in operands[::-1] if each is not None)
        if name == ADD:
            mask = other if mask is None else op.add(mask, other)
        elif name == WHERE and (scalar(graph, other) or 0) == -math.inf:
            values = [const(0, "float32") if each is None else each for each in operands[1:]]
            hidden = op.where(operands[0], *values)
            mask = hidden if mask is None else op.add(mask, hidden)
        elif name != WHERE and mask is None and (value := scalar(graph, other)):
            scale *= value if name == MULTIPLY else 1 / value
        else:
            return None
    if any(
        graph.dtype(each) != "float32" for each in (query, keys, found.values)
    ) or not math.isfinite(scale):
        return None
    swap, full = [0, 2, 1, 3], relax.ShapeExpr([*shapes[0][:3], shapes[1][3]])
    bias = None if mask is None else op.broadcast_to(mask, full)
    heads = permuted(query, swap), permuted(keys, [0, 3, 1, 2]), permuted(found.values, swap)
    result = permuted(op.nn.attention(*heads, bias, tirx.FloatImm("float32", scale)), swap)
    if found.guard is None or mask is None:
        return result
    hidden = op.astype(op.equal(bias, const(-math.inf, "float32")), "int8")
    is_blind = op.astype(op.min(hidden, [-1], keepdims=True), "bool")
    return op.where(is_blind, const(0, "float32"), result)


RULES = [attention]
