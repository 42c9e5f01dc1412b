"""Does elementwise work before the copies are made, where a tensor only repeats another."""

from typing import Any

from tvm import relax

from relax_cse.analysis.cost import size_in_bytes
from relax_cse.ir.ffi import op_name
from relax_cse.ops.facts import facts_of
from relax_cse.ops.faults import is_inline_scalar
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import rule
from relax_cse.rules.layout import BROADCAST, PERMUTE, RESHAPES
from relax_cse.rules.slicing import CONCAT
from relax_cse.rules.terms import (
    ELEMENTWISE,
    has_shape_of,
    is_integer,
    with_operands,
)
from relax_cse.sizes.arithmetic import are_ones

_REPEATS = BROADCAST, CONCAT, "relax.repeat", "relax.tile"
_MOVES = *RESHAPES, PERMUTE
_MAX_MOVES = 3  # between the repeat and the work


@rule(*ELEMENTWISE, of=[*_REPEATS, *_MOVES])
def work_before_repeat(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """f(concat(x, x)) = concat(f(x), f(x)), and so for a broadcast, a repeat or a tile, reshaped"""
    op = op_name(call)
    varying = [each for each in call.args if not are_ones(graph.shape(each))]
    scalars = [each for each in call.args if are_ones(graph.shape(each))]
    if not varying or not all(graph.same(varying[0], each) for each in varying):
        return None
    # A division that a repeat to nothing has kept from running could fault.
    if facts_of(op).divides and is_integer(graph, call):
        return None
    chain = _chain(graph, varying[0])
    if not chain or not has_shape_of(graph, varying[0], call):
        return None
    source = _repeated(graph, chain[-1])
    if (
        source is None
        or is_inline_scalar(source)
        or size_in_bytes(source.ty) >= size_in_bytes(varying[0].ty)
    ):
        return None
    if any(len(graph.shape(x)) > len(graph.shape(source)) for x in scalars):
        return None
    # Copies that others still need are made once more, which only costly work is worth.
    links = [varying[0], *(each.args[0] for each in chain[:-1])]
    if any(graph.user_count(each) > 1 for each in links) and not facts_of(op).is_costly:
        return None
    result = with_operands(
        call, *(source if graph.same(each, varying[0]) else each for each in call.args)
    )
    for link in reversed(chain):
        if op_name(link) == CONCAT:
            result = with_operands(link, relax.Tuple([result] * len(graph.fields(link.args[0]))))
        else:
            result = with_operands(link, result, *link.args[1:])
    return result


def _chain(graph: RuleGraph, expr: relax.Expr) -> list[Any]:
    """The calls that make `expr`, back to one that may repeat its operand. Else none."""
    chain: list[Any] = []
    while (
        len(chain) <= _MAX_MOVES and (link := graph.producer(expr, *_REPEATS, *_MOVES)) is not None
    ):
        chain.append(link)
        if op_name(link) in _REPEATS:
            return chain
        expr = link.args[0]
    return []


def _repeated(graph: RuleGraph, repeat: relax.Call) -> Any:
    if op_name(repeat) != CONCAT:
        return repeat.args[0]
    first, *others = graph.fields(repeat.args[0])
    return first if all(graph.same(first, each) for each in others) else None


RULES = [work_before_repeat]
