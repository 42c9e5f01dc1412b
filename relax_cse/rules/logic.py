"""Booleans, masks and comparisons."""

import operator
from typing import Any

import numpy as np
from tvm import relax

from relax_cse.ir.ffi import op_name
from relax_cse.rewrite.rule import rule
from relax_cse.rules.control_flow import NOT, negated
from relax_cse.rules.identities import WIDER
from relax_cse.rules.terms import (
    UNIFORM,
    Graph,
    at_most,
    both_ways,
    filled,
    has_shape_of,
    is_inline_scalar,
    is_integer,
    like,
    of,
    own_axes,
    sole,
)

_WHERE, _CAST = "relax.where", "relax.astype"
_AND = "relax.logical_and", "relax.bitwise_and"
_OR = "relax.logical_or", "relax.bitwise_or"
_COMPARISONS = {
    "relax.equal": (operator.eq, "relax.not_equal"),
    "relax.not_equal": (operator.ne, "relax.equal"),
    "relax.less": (operator.lt, "relax.greater_equal"),
    "relax.greater_equal": (operator.ge, "relax.less"),
    "relax.greater": (operator.gt, "relax.less_equal"),
    "relax.less_equal": (operator.le, "relax.greater"),
}


@rule(_WHERE, of=NOT)
def where_not(call: Any, graph: Graph) -> Any:
    """where(not c, x, y) = where(c, y, x)"""
    flags = negated(graph, call.args[0])
    return None if flags is None else like(call, flags, call.args[2], call.args[1])


@rule(_WHERE, of=_WHERE)
def where_in_where(call: Any, graph: Graph) -> Any:
    """where(c, where(c, x, y), z) = where(c, x, z)"""
    args = [*call.args]
    for side in 1, 2:
        inner = graph.producer(args[side], _WHERE)
        if inner is not None and graph.same(inner.args[0], args[0]):
            is_narrower = not has_shape_of(graph, inner.args[side], inner)
            if not is_narrower or any(has_shape_of(graph, args[at], call) for at in (0, 3 - side)):
                return like(call, *args[:side], inner.args[side], *args[side + 1 :])
    return None


@rule(*_COMPARISONS, _CAST, _WHERE, of=[*UNIFORM, _WHERE, _CAST])
def two_valued(call: Any, graph: Graph) -> Any:
    """(where(c, 0, -inf) == 0) = astype(astype(c, int), bool) = where(c, true, false) = c"""
    if graph.dtype(call) != "bool":
        return None
    op, args = op_name(call), [*call.args]
    found = _choice(graph, call) if op == _WHERE else None
    for at in () if op == _WHERE else range(len(args)):
        other = 0 if op == _CAST else graph.uniform(args[1 - at])
        if other is not None and (choice := _as_choice(graph, args[at])):
            test = operator.ne if op == _CAST else _COMPARISONS[op][0]
            pairs = [(value, other)[:: 1 - 2 * at] for value in choice[1:]]
            if not np.isnan(pairs).any():  # TVM's `not_equal` is false for a NaN
                found = choice[0], *(test(*pair) for pair in pairs)
    if found is None or not has_shape_of(graph, found[0], call):
        return None
    flags, if_true, if_false = found
    if if_true == if_false:
        return filled(graph, call, if_true)
    return flags if if_true else relax.op.logical_not(flags)


def _as_choice(graph: Graph, expr: Any) -> tuple[Any, Any, Any] | None:
    """Booleans, and the numbers that `expr` is where they are true and false."""
    if (call := graph.producer(expr, _WHERE, _CAST)) is not None and (
        found := _choice(graph, call)
    ):
        return found
    return (expr, 1, 0) if graph.dtype(expr) == "bool" and graph.uniform(expr) is None else None


def _choice(graph: Graph, call: Any) -> tuple[Any, Any, Any] | None:
    flags, *values = call.args
    numbers = [*map(graph.uniform, values)] or [1, 0]
    is_known = None not in numbers and graph.dtype(flags) == "bool"
    return (flags, numbers[0], numbers[1]) if is_known else None


@rule(*NOT, of=_COMPARISONS)
def opposite_comparison(call: Any, graph: Graph) -> Any:
    """not (i < j) = i >= j, for integers"""
    inner = sole(graph, call.args[0], *_COMPARISONS)
    if inner is None or not is_integer(graph, inner.args[0]):
        return None
    return of(_COMPARISONS[op_name(inner)][1], *inner.args)


@rule(*_COMPARISONS)
def compared_with_itself(call: Any, graph: Graph) -> Any:
    """(i == i) = true, for integers"""
    is_known = graph.same(*call.args) and is_integer(graph, call.args[0])
    return filled(graph, call, _COMPARISONS[op_name(call)][0](0, 0)) if is_known else None


@rule(*_AND, *_OR)
def absorption(call: Any, graph: Graph) -> Any:
    """a and a = a and (a or b) = a; a and (a and b) = a and b; a and not a = a and false = false"""
    own, dual = (_AND, _OR) if op_name(call) in _AND else (_OR, _AND)
    if not all(graph.dtype(each) == "bool" for each in call.args):
        return None
    for a, other in both_ways(call):
        opposite, inner = negated(graph, other), graph.producer(other, *own, *dual)
        if graph.uniform(other) == (own is _OR) or (
            opposite is not None and graph.same(a, opposite)
        ):
            return filled(graph, call, own is _OR)
        holds_it = inner is not None and any(graph.same(a, each) for each in inner.args)
        if holds_it and op_name(inner) in own:
            return other
        is_idle = holds_it or graph.same(a, other) or graph.uniform(other) == (own is _AND)
        if is_idle and has_shape_of(graph, a, call):
            return a
    return None


@rule(*_AND, *_OR, of=NOT)
def de_morgan(call: Any, graph: Graph) -> Any:
    """not a and not b = not (a or b)"""
    inner = [negated(graph, each) if graph.user_count(each) == 1 else None for each in call.args]
    if any(each is None for each in inner) or graph.same(*call.args):
        return None
    return relax.op.logical_not(of((_OR if op_name(call) in _AND else _AND)[0], *inner))


@rule(_CAST, of=_CAST)
def cast_of_cast(call: Any, graph: Graph) -> Any:
    """astype(astype(x, wider), t) = astype(x, t)"""
    inner = graph.producer(call.args[0], _CAST)
    if inner is None or is_inline_scalar(inner.args[0]):  # TVM refuses one that a cast would wrap
        return None
    first, middle, last = map(graph.dtype, (inner.args[0], inner, call))
    # Out of a float, a cast is undefined where one out of an integer wraps.
    is_alike = ("float" in first) == ("float" in middle) or first == "bool"
    is_exact = middle in WIDER.get(first, "").split() and is_alike
    return like(call, inner.args[0]) if is_exact and first != last else None


@rule(_CAST, of=["relax.max", "relax.min"])
def all_for_any(call: Any, graph: Graph) -> Any:
    """any(not c) = not all(c), as exporters spell them: a maximum of booleans cast to integers"""
    extreme = sole(graph, call.args[0], "relax.max", "relax.min")
    cast = None if extreme is None else sole(graph, extreme.args[0], _CAST)
    if cast is None or graph.dtype(call) != "bool" or graph.user_count(cast.args[0]) > 1:
        return None
    flags, shape = negated(graph, cast.args[0]), graph.shape(cast)
    # Of nothing, both extremes are true.
    if flags is None or not all(
        at_most(graph, 1, shape[axis]) for axis in own_axes(graph, extreme)
    ):
        return None
    dual = "relax.min" if op_name(extreme) == "relax.max" else "relax.max"
    reduced = relax.Call(of(dual, flags).op, [like(cast, flags)], extreme.attrs)
    return relax.op.logical_not(like(call, reduced))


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
