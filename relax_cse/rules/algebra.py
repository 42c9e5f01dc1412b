"""Arithmetic. Integers wrap around, so they may be regrouped. Floats may only under `fast_math`."""

import math
from typing import Any

import numpy as np

from relax_cse.analysis.types import is_integer_tensor
from relax_cse.ir.ffi import items, op_name
from relax_cse.ops.facts import facts_of
from relax_cse.rewrite.rule import rule
from relax_cse.rules.layout import PERMUTE, RESHAPES, keeps_order
from relax_cse.rules.normalisation import ADD, DIVIDE, MULTIPLY
from relax_cse.rules.terms import (
    UNIFORM,
    Graph,
    both_ways,
    const,
    filled,
    has_shape_of,
    is_inline_scalar,
    is_integer,
    like,
    of,
    sole,
    wraps_when_inline,
)

SUBTRACT, _NEGATIVE, _XOR = "relax.subtract", "relax.negative", "relax.bitwise_xor"
_ASSOCIATIVE = {
    MULTIPLY: np.multiply,
    "relax.maximum": np.maximum,
    "relax.minimum": np.minimum,
    "relax.bitwise_and": np.bitwise_and,
    "relax.bitwise_or": np.bitwise_or,
    _XOR: np.bitwise_xor,
}
_EVEN = "relax.abs", "relax.square", "relax.cos"
_RESPELLED = {MULTIPLY, ADD, DIVIDE, "relax.square", "relax.maximum", "relax.nn.relu"}


@rule(ADD, SUBTRACT, *_ASSOCIATIVE, of="literal")
def gather_integers(call: Any, graph: Graph) -> Any:
    """(i + 1) + 2 = i + 3, and so for products, extremes and bits"""
    return _gathered(call, graph) if is_integer(graph, call) else None


@rule(ADD, SUBTRACT, MULTIPLY, DIVIDE, of="literal", fast_math=True)
def gather_floats(call: Any, graph: Graph) -> Any:
    """(x + 1) + 2 = x + 3, and so for products"""
    return _gathered(call, graph) if graph.dtype(call) in ("float32", "float64") else None


def _gathered(call: Any, graph: Graph) -> Any:
    is_sum = op_name(call) in (ADD, SUBTRACT)
    op = MULTIPLY if op_name(call) == DIVIDE else op_name(call)
    if (outer := offset(graph, call) if is_sum else with_constant(graph, call, op)) is None:
        return None
    below = sole(graph, outer[0], *((ADD, SUBTRACT) if is_sum else (op, DIVIDE)))
    if below is None or not (
        inner := offset(graph, below) if is_sum else with_constant(graph, below, op)
    ):
        return None
    combine: Any = (np.add if outer[2] > 0 else np.subtract) if is_sum else _ASSOCIATIVE[op]
    with np.errstate(all="ignore"):
        total = combine(outer[1], inner[1])
    if total.size > max(outer[1].size, inner[1].size) or not _is_tame(total, is_sum):
        return None
    if is_integer(graph, call) and (is_sum or op == MULTIPLY):
        exact = [np.asarray(each[1]).astype(object) for each in (outer, inner)]
        if not all(wraps_when_inline(graph.dtype(call), x) for x in (*exact, combine(*exact))):
            return None
    x, constant = inner[0], const(total, graph.dtype(call))
    return (
        of(SUBTRACT, constant, x)
        if outer[2] * inner[2] < 0
        else of(ADD if is_sum else op, x, constant)
    )


def _is_tame(total: Any, is_sum: bool) -> bool:
    """Whether it has neither overflowed nor underflowed."""
    if total.dtype.kind != "f":
        return True
    least = 0 if is_sum else np.finfo(total.dtype).tiny
    return bool((np.isfinite(total) & (np.abs(total) >= least)).all())


def offset(graph: Graph, call: Any) -> tuple[Any, Any, int] | None:
    """A sum or a difference as `sign * x + constant`: x, the constant and the sign."""
    if op_name(call) == ADD:
        return with_constant(graph, call, ADD)
    left, right = map(graph.constant, call.args)
    if right is not None:
        return call.args[0], np.negative(right), 1
    return None if left is None else (call.args[1], left, -1)


def with_constant(graph: Graph, call: Any, op: str) -> tuple[Any, Any, int] | None:
    """The call as `op(x, constant)`. A division of floats counts as a product."""
    if op_name(call) == DIVIDE:
        known = graph.constant(call.args[1])
        if op != MULTIPLY or known is None or known.dtype.kind != "f" or not known.all():
            return None
        return call.args[0], np.reciprocal(known), 1
    found = ((x, graph.constant(other), 1) for x, other in both_ways(call))
    return next((each for each in found if each[1] is not None), None)


@rule(ADD, SUBTRACT, _XOR, of=[ADD, SUBTRACT, _XOR])
def cancel_integers(call: Any, graph: Graph) -> Any:
    """(i + j) - j = (i - j) + j = (i ^ j) ^ j = i"""
    op = op_name(call)
    undone = {ADD: SUBTRACT, SUBTRACT: ADD, _XOR: _XOR}[op]
    for first, j in (
        ([call.args] if op == SUBTRACT else both_ways(call)) if is_integer(graph, call) else ()
    ):
        inner = graph.producer(first, undone)
        for i, other in () if inner is None else [inner.args] if op == ADD else both_ways(inner):
            if graph.same(j, other) and has_shape_of(graph, i, call):
                return i
    return None


@rule(SUBTRACT, _XOR, "relax.logical_xor")
def integer_less_itself(call: Any, graph: Graph) -> Any:
    """i - i = i ^ i = 0"""
    is_zero = graph.same(*call.args) and "float" not in graph.dtype(call.args[0])
    return filled(graph, call, 0) if is_zero else None


@rule(MULTIPLY, "relax.bitwise_and", of=UNIFORM)
def integer_times_zero(call: Any, graph: Graph) -> Any:
    """i * 0 = i & 0 = 0"""
    is_zero = is_integer(graph, call) and 0 in map(graph.uniform, call.args)
    return filled(graph, call, 0) if is_zero else None


@rule(ADD, SUBTRACT, MULTIPLY, DIVIDE, of=_NEGATIVE)
def absorb_negation(call: Any, graph: Graph) -> Any:
    """x + -y = x - y; x - -y = x + y; -x * -y = x * y"""
    op = op_name(call)
    if any(map(is_inline_scalar, call.args)) or (op == DIVIDE and is_integer(graph, call)):
        return None
    for x, y in both_ways(call) if op == ADD else [call.args]:
        left, right = (graph.producer(each, _NEGATIVE) for each in (x, y))
        # TVM would take `x - x` for zero, which it is not for a NaN.
        if right is None or is_inline_scalar(right.args[0]) or graph.same(x, right.args[0]):
            continue
        if op in (ADD, SUBTRACT):
            return of(ADD if op == SUBTRACT else SUBTRACT, x, right.args[0])
        if left is not None and not is_inline_scalar(left.args[0]):
            return like(call, left.args[0], right.args[0])
    return None


@rule(*_EVEN, of=[_NEGATIVE, "relax.abs"])
def even_function(call: Any, graph: Graph) -> Any:
    """abs(-x) = abs(x), and so for a square and a cosine"""
    inner = graph.producer(call.args[0], _NEGATIVE, "relax.abs")
    if inner is None or op_name(inner) == op_name(call) or graph.dtype(call).startswith("uint"):
        return None
    return None if is_inline_scalar(inner.args[0]) else like(call, inner.args[0])


@rule(*_RESPELLED)
def other_spelling(call: Any, graph: Graph) -> Any:
    """x * x = square(x), x + x = x * 2, x / 2 = x * 0.5, max(x, 0) = relu(x), if that is there"""
    others = _RESPELLED - {op_name(call)}
    for x in items(call.args):
        for var, earlier in graph.siblings(x, *others):
            if (meaning := _meaning(graph, call, x)) and meaning == _meaning(graph, earlier, x):
                return var
    return None


def _meaning(graph: Graph, call: Any, x: Any) -> Any:
    op, args = op_name(call), [*call.args]
    if all(graph.same(x, each) for each in args):
        return {
            ADD: (MULTIPLY, 2),
            MULTIPLY: "square",
            "relax.square": "square",
            "relax.nn.relu": "relu",
        }.get(op)
    is_first = graph.same(x, args[0])
    value = graph.uniform(args[is_first])
    if value is None or not has_shape_of(graph, x, call):
        return None
    if op == "relax.maximum":  # of floats, the order decides NaNs and the sign of zero
        is_zero = value == 0 and math.copysign(1, value) > 0
        return "relu" if is_zero and (is_first or is_integer(graph, x)) else None
    if op == DIVIDE:  # only a power of two has an exact inverse
        is_exact = is_first and math.frexp(value)[0] == 0.5 and 2**-14 <= value <= 2**14
        return (MULTIPLY, 1 / value) if is_exact and not is_integer(graph, x) else None
    return (MULTIPLY, value) if op == MULTIPLY else None


@rule(*RESHAPES, PERMUTE)
def other_reshape(call: Any, graph: Graph) -> Any:
    """flatten(x) = reshape(x, (n,)), and so for any two ways to one shape, if the other is there"""
    for var, earlier in graph.siblings(call.args[0], *{*RESHAPES, PERMUTE} - {op_name(call)}):
        if (
            has_shape_of(graph, var, call)
            and keeps_order(graph, call)
            and keeps_order(graph, earlier)
        ):
            return var
    return None


# Not in `RULES`: `OrderOperands` makes a rule of it, for the ops that commute at that time.
def order_operands(call: Any, graph: Graph) -> Any:
    """y + x = x + y, if x is defined earlier or y is inline"""
    facts, args = facts_of(op_name(call)), [*call.args]
    if facts.mirror != op_name(call) or len(args) != 2:
        return None
    first, second = map(graph.context.position, args)
    if second is None or (first is not None and first <= second):
        return None
    is_exact = not facts.mirror_needs_integers or is_integer_tensor(call.ty)
    return like(call, *args[::-1]) if is_exact or graph.fast_math else None


RULES = [
    gather_integers,
    gather_floats,
    cancel_integers,
    integer_less_itself,
    integer_times_zero,
    absorb_negation,
    even_function,
    other_spelling,
    other_reshape,
]
