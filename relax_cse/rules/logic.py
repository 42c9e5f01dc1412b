"""Booleans, masks and comparisons."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from relax_cse.ir.ffi import op_name
from relax_cse.ops.faults import is_inline_scalar
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.patterns.equation import UNIFORM
from relax_cse.rewrite.rule import Rule, family, rule
from relax_cse.rules.identities import holds_every_value, is_not_broadcast, just_x
from relax_cse.rules.terms import (
    at_most,
    call_op,
    filled,
    has_shape_of,
    is_integer,
    is_only_used_here,
    op_named,
    own_axes,
    sole_producer,
)

_WHERE, _CAST = "relax.where", "relax.astype"
_NOTS = op.logical_not, op.bitwise_not
_ANDS = op.logical_and, op.bitwise_and
_ORS = op.logical_or, op.bitwise_or
Operator = Callable[..., relax.Call]
Operators = tuple[Operator, ...]
_COMPARISONS = {
    "relax.equal": (operator.eq, "relax.not_equal"),
    "relax.not_equal": (operator.ne, "relax.equal"),
    "relax.less": (operator.lt, "relax.greater_equal"),
    "relax.greater_equal": (operator.ge, "relax.less"),
    "relax.greater": (operator.gt, "relax.less_equal"),
    "relax.less_equal": (operator.le, "relax.greater"),
}


def _is_boolean(x: relax.Expr, graph: RuleGraph) -> bool:
    return graph.dtype(x) == "bool"


@rule(
    *(lambda c, x, y, negate=negate: op.where(negate(c), x, y) for negate in _NOTS),
    where=lambda c, graph: _is_boolean(c, graph),
)
def where_not(c: relax.Expr, x: relax.Expr, y: relax.Expr) -> relax.Expr:
    """where(not c, x, y) = where(c, y, x)"""
    return op.where(c, y, x)


def _keeps_the_shape(
    c: relax.Expr, x: relax.Expr, z: relax.Expr, call: relax.Call, graph: RuleGraph
) -> bool:
    """Whether the operand that goes is not the only one to broadcast the result."""
    return any(has_shape_of(graph, operand, call) for operand in (c, x, z))


@rule(
    lambda c, x, y, z: op.where(c, op.where(c, x, y), z),
    lambda c, x, y, z: op.where(c, x, op.where(c, y, z)),
    where=_keeps_the_shape,
)
def where_in_where(c: relax.Expr, x: relax.Expr, z: relax.Expr) -> relax.Expr:
    """where(c, where(c, x, y), z) = where(c, x, z)"""
    return op.where(c, x, z)


@rule(*_COMPARISONS, _CAST, _WHERE, of=[*UNIFORM, _WHERE, _CAST])
def two_valued(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """(where(c, 0, -inf) == 0) = astype(astype(c, int), bool) = where(c, true, false) = c"""
    if graph.dtype(call) != "bool":
        return None
    name, args = op_name(call), [*call.args]
    found = _choice(graph, call) if name == _WHERE else None
    for at in () if name == _WHERE else range(len(args)):
        other = 0 if name == _CAST else graph.uniform(args[1 - at])
        if other is not None and (choice := _as_choice(graph, args[at])):
            test = operator.ne if name == _CAST else _COMPARISONS[name][0]
            pairs = [(value, other)[:: 1 - 2 * at] for value in choice[1:]]
            if not np.isnan(pairs).any():  # TVM's `not_equal` is false for a NaN
                found = choice[0], *(test(*pair) for pair in pairs)
    if found is None or not has_shape_of(graph, found[0], call):
        return None
    flags, if_true, if_false = found
    if if_true == if_false:
        return filled(graph, call, if_true)
    return flags if if_true else relax.op.logical_not(flags)


def _as_choice(graph: RuleGraph, expr: relax.Expr) -> tuple[Any, Any, Any] | None:
    """Booleans, and the numbers that `expr` is where they are true and false."""
    if (call := graph.producer(expr, _WHERE, _CAST)) is not None and (
        found := _choice(graph, call)
    ):
        return found
    return (expr, 1, 0) if graph.dtype(expr) == "bool" and graph.uniform(expr) is None else None


def _choice(graph: RuleGraph, call: relax.Call) -> tuple[Any, Any, Any] | None:
    flags, *values = call.args
    numbers = [*map(graph.uniform, values)] or [1, 0]
    is_known = None not in numbers and graph.dtype(flags) == "bool"
    return (flags, numbers[0], numbers[1]) if is_known else None


@rule(
    *(
        lambda i, j, negate=negate, compare=op_named(name): negate(compare(i, j))  # noqa: B008
        for name in _COMPARISONS
        for negate in _NOTS
    ),
    where=lambda i, call, graph: is_integer(graph, i) and is_only_used_here(graph, call),
)
def opposite_comparison(call: relax.Call, graph: RuleGraph) -> relax.Expr:
    """not (i < j) = i >= j, for integers"""
    comparison = graph.producer(call.args[0])
    return call_op(_COMPARISONS[op_name(comparison)][1], *comparison.args)


@rule(
    *(lambda i, compare=compare: compare(i, i) for compare in map(op_named, _COMPARISONS)),
    where=lambda i, graph: is_integer(graph, i),
)
def compared_with_itself(call: relax.Call, graph: RuleGraph) -> relax.Expr:
    """(i == i) = true, for integers"""
    return filled(graph, call, _COMPARISONS[op_name(call)][0](0, 0))


def _absorptions(f: Operator, own: Operators, duals: Operators, zero: bool) -> Iterator[Rule]:
    """Those of `f`, which is one spelling of `own`, and for which `zero` decides the result."""

    def is_idle(x: relax.Expr, call: relax.Call, graph: RuleGraph) -> bool:
        return _is_boolean(x, graph) and is_not_broadcast(x, call, graph)

    def other_operand(x: relax.Expr, call: relax.Call, graph: RuleGraph) -> relax.Expr:
        return next(operand for operand in call.args if not graph.same(operand, x))

    contradictions = (lambda x, negate=negate: f(x, negate(x)) for negate in _NOTS)
    yield rule(lambda x: f(x, zero), *contradictions, where=_is_boolean)(
        lambda call, graph: filled(graph, call, zero)
    )
    yield rule(*(lambda x, y, g=g: f(x, g(x, y)) for g in own), where=_is_boolean)(other_operand)
    absorbed = (lambda x, y, g=g: f(x, g(x, y)) for g in duals)
    yield rule(lambda x: f(x, x), lambda x: f(x, not zero), *absorbed, where=is_idle)(just_x)


absorption = family(
    "absorption",
    "a and a = a and (a or b) = a; a and (a and b) = a and b; a and not a = a and false = false",
    *(each for f in _ANDS for each in _absorptions(f, _ANDS, _ORS, False)),
    *(each for f in _ORS for each in _absorptions(f, _ORS, _ANDS, True)),
)


def _de_morgan(own: Operators, dual: Operator) -> Rule:
    def is_gain(a: relax.Expr, call: relax.Call, graph: RuleGraph) -> bool:
        are_two = not graph.same(*call.args)
        return are_two and _is_boolean(a, graph) and is_only_used_here(graph, call)

    spellings = itertools.product(own, _NOTS, _NOTS)
    patterns = (lambda a, b, f=f, g=g, h=h: f(g(a), h(b)) for f, g, h in spellings)
    return rule(*patterns, where=is_gain)(lambda a, b: op.logical_not(dual(a, b)))


de_morgan = family(
    "de_morgan",
    "not a and not b = not (a or b)",
    _de_morgan(_ANDS, op.logical_or),
    _de_morgan(_ORS, op.logical_and),
)


def _is_exact_step(x: relax.Expr, middle: str, last: str, graph: RuleGraph) -> bool:
    if is_inline_scalar(x):  # TVM refuses one that a cast would wrap
        return False
    first = graph.dtype(x)
    # Out of a float, a cast is undefined where one out of an integer wraps.
    is_alike = ("float" in first) == ("float" in middle) or first == "bool"
    return holds_every_value(middle, first) and is_alike and first != last


@rule(lambda x, middle, last: op.astype(op.astype(x, middle), last), where=_is_exact_step)
def cast_of_cast(x: relax.Expr, last: str) -> relax.Expr:
    """astype(astype(x, wider), t) = astype(x, t)"""
    return op.astype(x, last)


def _is_sole_chain_over_something(c: relax.Expr, call: relax.Call, graph: RuleGraph) -> bool:
    extreme = sole_producer(graph, call.args[0])
    cast = None if extreme is None else sole_producer(graph, extreme.args[0])
    if cast is None or not is_only_used_here(graph, cast) or not _is_boolean(c, graph):
        return False
    # Of nothing, both extremes are true.
    return all(at_most(graph, 1, graph.shape(c)[axis]) for axis in own_axes(graph, extreme))


def _all_for_any(extreme: Operator, dual: Operator) -> Rule:
    def reduced(f: Operator, c: relax.Expr, dtype: str, axis: list[int], keep: bool) -> relax.Call:
        return op.astype(f(op.astype(c, dtype), axis, keep), "bool")

    patterns = (
        lambda c, dtype, axis, keep, negate=negate: reduced(extreme, negate(c), dtype, axis, keep)
        for negate in _NOTS
    )
    return rule(*patterns, where=_is_sole_chain_over_something)(
        lambda c, dtype, axis, keep: op.logical_not(reduced(dual, c, dtype, axis, keep))
    )


all_for_any = family(
    "all_for_any",
    "any(not c) = not all(c), as exporters spell them: a maximum of booleans cast to integers",
    _all_for_any(op.max, op.min),
    _all_for_any(op.min, op.max),
)


RULES = [
    where_not,
    where_in_where,
    two_valued,
    opposite_comparison,
    compared_with_itself,
    absorption,
    de_morgan,
    cast_of_cast,
    all_for_any,
]
