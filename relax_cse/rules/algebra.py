"""Arithmetic. Integers wrap around, so they may be regrouped. Floats may only under `fast_math`."""

import math
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from tvm import relax
from tvm.relax import op

from relax_cse.analysis.types import is_integer_tensor
from relax_cse.ir.ffi import items, op_name
from relax_cse.ops.facts import facts_of
from relax_cse.ops.faults import is_inline_scalar, wraps_when_inline
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import family, rule
from relax_cse.rules.layout import PERMUTE, RESHAPES, keeps_order
from relax_cse.rules.normalisation import ADD, DIVIDE, MULTIPLY
from relax_cse.rules.terms import (
    both_ways,
    call_op,
    const,
    filled,
    has_shape_of,
    is_integer,
    sole_producer,
    with_operands,
)

SUBTRACT = "relax.subtract"
_ASSOCIATIVE = {
    MULTIPLY: np.multiply,
    "relax.maximum": np.maximum,
    "relax.minimum": np.minimum,
    "relax.bitwise_and": np.bitwise_and,
    "relax.bitwise_or": np.bitwise_or,
    "relax.bitwise_xor": np.bitwise_xor,
}
_RESPELLED = {MULTIPLY, ADD, DIVIDE, "relax.square", "relax.maximum", "relax.nn.relu"}


class WithConstant(NamedTuple):
    """A call as `op(sign * operand, constant)`."""

    operand: relax.Expr
    constant: npt.NDArray[Any]
    sign: int = 1


@rule(ADD, SUBTRACT, *_ASSOCIATIVE, of="literal")
def gather_integers(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """(i + 1) + 2 = i + 3, and so for products, extremes and bits"""
    return _gathered(call, graph) if is_integer(graph, call) else None


@rule(ADD, SUBTRACT, MULTIPLY, DIVIDE, of="literal", fast_math=True)
def gather_floats(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """(x + 1) + 2 = x + 3, and so for products"""
    return _gathered(call, graph) if graph.dtype(call) in ("float32", "float64") else None


def _gathered(call: relax.Call, graph: RuleGraph) -> Any:
    is_sum = op_name(call) in (ADD, SUBTRACT)
    name = MULTIPLY if op_name(call) == DIVIDE else op_name(call)
    if (outer := offset(graph, call) if is_sum else with_constant(graph, call, name)) is None:
        return None
    below = sole_producer(graph, outer.operand, *((ADD, SUBTRACT) if is_sum else (name, DIVIDE)))
    if below is None or not (
        inner := offset(graph, below) if is_sum else with_constant(graph, below, name)
    ):
        return None
    combine: Any = (np.add if outer.sign > 0 else np.subtract) if is_sum else _ASSOCIATIVE[name]
    with np.errstate(all="ignore"):
        total = combine(outer.constant, inner.constant)
    if total.size > max(outer.constant.size, inner.constant.size) or not _is_tame(total, is_sum):
        return None
    if is_integer(graph, call) and (is_sum or name == MULTIPLY):
        exact = [np.asarray(each.constant).astype(object) for each in (outer, inner)]
        if not all(wraps_when_inline(graph.dtype(call), x) for x in (*exact, combine(*exact))):
            return None
    x, constant = inner.operand, const(total, graph.dtype(call))
    return (
        call_op(SUBTRACT, constant, x)
        if outer.sign * inner.sign < 0
        else call_op(ADD if is_sum else name, x, constant)
    )


def _is_tame(total: Any, is_sum: bool) -> bool:
    """Whether it has neither overflowed nor underflowed."""
    if total.dtype.kind != "f":
        return True
    least = 0 if is_sum else np.finfo(total.dtype).tiny
    return bool((np.isfinite(total) & (np.abs(total) >= least)).all())


def offset(graph: RuleGraph, call: relax.Call) -> WithConstant | None:
    """A sum or a difference, as a sum."""
    if op_name(call) == ADD:
        return with_constant(graph, call, ADD)
    left, right = map(graph.constant, call.args)
    if right is not None:
        return WithConstant(call.args[0], np.negative(right))
    return None if left is None else WithConstant(call.args[1], left, -1)


def with_constant(graph: RuleGraph, call: relax.Call, name: str) -> WithConstant | None:
    """The call as `name(x, constant)`. A division of floats counts as a product."""
    if op_name(call) == DIVIDE:
        known = graph.constant(call.args[1])
        if name != MULTIPLY or known is None or known.dtype.kind != "f" or not known.all():
            return None
        return WithConstant(call.args[0], np.reciprocal(known))
    found = (WithConstant(x, graph.constant(other)) for x, other in both_ways(call))
    return next((each for each in found if each.constant is not None), None)


@rule(
    lambda i, j: (i + j) - j,
    lambda i, j: (i - j) + j,
    lambda i, j: op.bitwise_xor(op.bitwise_xor(i, j), j),
    where=lambda i, call, graph: is_integer(graph, call) and has_shape_of(graph, i, call),
)
def cancel_integers(i: relax.Expr) -> relax.Expr:
    """(i + j) - j = (i - j) + j = (i ^ j) ^ j = i"""
    return i


@rule(
    lambda i: i - i,
    lambda i: op.bitwise_xor(i, i),
    lambda i: op.logical_xor(i, i),
    where=lambda i, graph: "float" not in graph.dtype(i),
)
def integer_less_itself(call: relax.Call, graph: RuleGraph) -> relax.Expr:
    """i - i = i ^ i = 0"""
    return filled(graph, call, 0)


@rule(
    lambda i: op.multiply(i, 0),
    lambda i: op.bitwise_and(i, 0),
    where=lambda call, graph: is_integer(graph, call),
)
def integer_times_zero(call: relax.Call, graph: RuleGraph) -> relax.Expr:
    """i * 0 = i & 0 = 0"""
    return filled(graph, call, 0)


def _are_distinct_tensors(x: relax.Expr, y: relax.Expr, graph: RuleGraph) -> bool:
    """TVM would take `x - x` for zero, which it is not for a NaN, and simplify with a scalar."""
    return not (graph.same(x, y) or is_inline_scalar(x) or is_inline_scalar(y))


def _are_float_tensors(x: relax.Expr, y: relax.Expr, graph: RuleGraph) -> bool:
    return _are_distinct_tensors(x, y, graph) and not is_integer(graph, x)


absorb_negation = family(
    "absorb_negation",
    "x + -y = x - y; x - -y = x + y; -x * -y = x * y",
    rule(lambda x, y: x + -y, where=_are_distinct_tensors)(lambda x, y: x - y),
    rule(lambda x, y: x - -y, where=_are_distinct_tensors)(lambda x, y: x + y),
    rule(lambda x, y: -x * -y, where=_are_distinct_tensors)(lambda x, y: x * y),
    rule(lambda x, y: -x / -y, where=_are_float_tensors)(lambda x, y: x / y),
)


@rule(
    *(lambda x, f=f: f(-x) for f in (op.abs, op.square, op.cos)),
    *(lambda x, f=f: f(op.abs(x)) for f in (op.square, op.cos)),
    where=lambda x, graph: not graph.dtype(x).startswith("uint") and not is_inline_scalar(x),
)
def even_function(x: relax.Expr, call: relax.Call) -> relax.Expr:
    """abs(-x) = abs(x), and so for a square and a cosine"""
    return with_operands(call, x)


@rule(
    lambda x, y: (op.maximum(x, y), op.maximum(y, x)),
    lambda x, y: (op.minimum(x, y), op.minimum(y, x)),
    fast_math=True,
)
def swapped_extreme(call: relax.Call, graph: RuleGraph) -> tuple[relax.Expr, relax.Expr]:
    """maximum(y, x) = maximum(x, y), if that is there"""
    return call, graph.site.var


@rule(*_RESPELLED)
def other_spelling(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """x * x = square(x), x + x = x * 2, x / 2 = x * 0.5, max(x, 0) = relu(x), if that is there"""
    others = _RESPELLED - {op_name(call)}
    for x in items(call.args):
        for var, earlier in graph.siblings(x, *others):
            if (meaning := _meaning(graph, call, x)) and meaning == _meaning(graph, earlier, x):
                return var
    return None


def _meaning(graph: RuleGraph, call: relax.Call, x: relax.Expr) -> Any:
    name, args = op_name(call), [*call.args]
    if all(graph.same(x, each) for each in args):
        return {
            ADD: (MULTIPLY, 2),
            MULTIPLY: "square",
            "relax.square": "square",
            "relax.nn.relu": "relu",
        }.get(name)
    is_first = graph.same(x, args[0])
    value = graph.uniform(args[is_first])
    if value is None or not has_shape_of(graph, x, call):
        return None
    if name == "relax.maximum":  # of floats, the order decides NaNs and the sign of zero
        is_zero = value == 0 and math.copysign(1, value) > 0
        return "relu" if is_zero and (is_first or is_integer(graph, x)) else None
    if name == DIVIDE:  # only a power of two has an exact inverse
        is_exact = is_first and math.frexp(value)[0] == 0.5 and 2**-14 <= value <= 2**14
        return (MULTIPLY, 1 / value) if is_exact and not is_integer(graph, x) else None
    return (MULTIPLY, value) if name == MULTIPLY else None


@rule(*RESHAPES, PERMUTE)
def other_reshape(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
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
def order_operands(call: relax.Call, graph: RuleGraph) -> Any:
    """y + x = x + y, if x is defined earlier or y is inline"""
    facts, args = facts_of(op_name(call)), [*call.args]
    if facts.mirror != op_name(call) or len(args) != 2:
        return None
    first, second = map(graph.position, args)
    if second is None or (first is not None and first <= second):
        return None
    is_exact = not facts.mirror_needs_integers or is_integer_tensor(call.ty)
    return with_operands(call, *args[::-1]) if is_exact or graph.fast_math else None


RULES = [
    gather_integers,
    gather_floats,
    cancel_integers,
    integer_less_itself,
    integer_times_zero,
    absorb_negation,
    even_function,
    swapped_extreme,
    other_spelling,
    other_reshape,
]
