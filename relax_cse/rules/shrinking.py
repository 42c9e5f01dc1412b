"""Moves a slice or a take ahead of its producer, which then computes only what is kept."""

import math
from collections.abc import Callable
from typing import Any

from tvm import relax

from relax_cse.analysis.cost import size_in_bytes
from relax_cse.ir.ffi import op_name
from relax_cse.rewrite.graph import NoMatch, RuleGraph
from relax_cse.rewrite.rule import rule
from relax_cse.rules.layout import PERMUTE, RESHAPES
from relax_cse.rules.slicing import SLICE, TAKE, bounds
from relax_cse.rules.terms import (
    ELEMENTWISE,
    REDUCTIONS,
    ROW_OPS,
    axes,
    order,
    own_axes,
    reshaped,
    size,
    sole_producer,
    with_operands,
)
from relax_cse.sizes.arithmetic import Size, equal

_MATMUL, _DEQUANTIZE = "relax.matmul", "relax.dequantize"
_PRODUCERS = [*ELEMENTWISE, *REDUCTIONS, *ROW_OPS, *RESHAPES, PERMUTE, TAKE, _MATMUL, _DEQUANTIZE]


@rule(SLICE, of=_PRODUCERS)
def slice_first(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """f(x)[a:b] = f(x[a:b]), along an axis that f treats place by place"""
    cuts = {axis: rest for axis, *rest in bounds(graph, call)}

    def cut(x: relax.Expr, places: dict[int, int]) -> Any:
        begins, ends, steps = map(list, zip(*(cuts[axis] for axis in places), strict=True))
        strides = steps if len(call.args) > 4 else None
        return relax.op.strided_slice(
            x, [*places.values()], begins, ends, strides, call.attrs.assume_inbound
        )

    return _ahead(graph, call, [*cuts], cut, graph.shape(call), least=2)


@rule(TAKE, of=_PRODUCERS)
def take_first(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """take(f(x), i) = f(take(x, i)), along an axis that f treats place by place"""
    (x, indices), counts = call.args, graph.shape(call.args[1])
    if call.attrs.mode == "nan" or len(listed := axes(graph, call.attrs.axis, x)) != 1:
        return None
    (axis,), shape, is_flat = listed, graph.shape(x), len(counts) == 1
    shape[axis] = size(math.prod(counts))
    flat = indices if is_flat else reshaped(indices, shape[axis : axis + 1])
    # A take of a symbolic number of rows could turn out to be the larger.
    least = 2 if type(shape[axis]) is int else 16
    result = _ahead(
        graph, call, listed, lambda y, at: with_operands(call, y, flat, axis=at[axis]), shape, least
    )
    return result if is_flat or result is None else reshaped(result, graph.shape(call))


def _ahead(
    graph: RuleGraph,
    call: relax.Call,
    cut_axes: list[int],
    cut: Callable[[Any, dict[int, int]], Any],
    shape: list[Size],
    least: int,
) -> Any:
    """The producer on operands that are `cut`, if the result is `least` times smaller for it."""
    if (producer := sole_producer(graph, call.args[0], *_PRODUCERS)) is None or not cut_axes:
        return None
    found = [_sources(graph, producer, axis) for axis in cut_axes]
    places = [
        {axis: each[index] for axis, each in zip(cut_axes, found, strict=True) if index in each}
        for index in range(len(producer.args))
    ]
    # More cuts than one are more calls, which takes a larger gain.
    gain = size_in_bytes(producer.ty) / max(size_in_bytes(call.ty), 1)
    if not all(found) or gain < least * sum(map(bool, places)):
        return None
    args = [cut(x, at) if at else x for x, at in zip(producer.args, places, strict=True)]
    return (
        reshaped(args[0], shape)
        if op_name(producer) in RESHAPES
        else with_operands(producer, *args)
    )


def _sources(graph: RuleGraph, call: relax.Call, axis: int) -> dict[int, int]:
    """By position, the axis of each operand along which `axis` of the result runs."""
    op, shape = op_name(call), graph.shape(call)
    if op in ELEMENTWISE:
        return _broadcast(graph, call, axis)
    given = graph.shape(call.args[0])
    if op == _MATMUL:
        ranks = len(given), len(graph.shape(call.args[1]))
        if min(ranks) < 2:
            return {}
        side = axis - len(shape) + 2
        return _broadcast(graph, call, axis) if side < 0 else {side: ranks[side] - 2 + side}
    if op == _DEQUANTIZE:
        is_own = axes(graph, call.attrs.axis, call) == [axis]
        vectors = (
            at
            for at in (1, 2)
            if is_own and equal(math.prod(graph.shape(call.args[at])), shape[axis])
        )
        return {0: axis} | {at: 0 for at in vectors if graph.shape(call.args[at])}
    if op == PERMUTE:
        return {0: order(graph, call)[axis]}
    if op == TAKE:
        place = axis - axes(graph, call.attrs.axis, call.args[0])[0]
        return {1: place} if 0 <= place < len(graph.shape(call.args[1])) else {}
    if op in RESHAPES:
        before = size(math.prod(shape[:axis]))
        same = (at for at, n in enumerate(given) if equal(n, shape[axis]))
        return next(({0: at} for at in same if equal(size(math.prod(given[:at])), before)), {})
    mixed = own_axes(graph, call)
    if len(given) > len(shape):
        return {0: [at for at in range(len(given)) if at not in mixed][axis]}
    return {} if axis in mixed else {0: axis}


def _broadcast(graph: RuleGraph, call: relax.Call, axis: int) -> dict[int, int]:
    shape, found = graph.shape(call), {}
    for index, operand in enumerate(call.args):
        own = graph.shape(operand)
        if (at := axis - len(shape) + len(own)) >= 0 and equal(own[at], shape[axis]):
            found[index] = at
        elif at >= 0 and not equal(own[at], 1):
            raise NoMatch
    return found


RULES = [slice_first, take_first]
