"""Attention, which a graph spells as two matmuls round a softmax."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import tirx

from relax_cse.backend.cpu.kernels import attention
from relax_cse.backend.cpu.kernels.operands import Operand, batched, product, swapped
from relax_cse.backend.cpu.sites.absorbing import read, read_lazily
from relax_cse.backend.cpu.sites.site import Plan, Site
from relax_cse.backend.graph import forms
from relax_cse.rewrite.graph import NoMatch
from relax_cse.rules import attention as patterns
from relax_cse.rules.normalisation import ADD, DIVIDE, MULTIPLY
from relax_cse.rules.terms import scalar

_SCORE_OPS: dict[str, Callable[..., Any]] = {
    ADD: tirx.Add,
    MULTIPLY: tirx.Mul,
    DIVIDE: tirx.Div,
    patterns.WHERE: lambda flag, a, b: tirx.Select(flag > 0.5, a, b),
}


class _Mask(NamedTuple):
    number: int


class _Step(NamedTuple):
    """One op on the scores, which are the operand None."""

    op: str
    operands: list[_Mask | float | None]


def plan(site: Site) -> Plan:
    graph = site.graph
    if (found := patterns.match(site.call, graph)) is None:
        raise NoMatch
    query, query_scale = patterns.unscaled(graph, found.query)
    keys, key_scale = patterns.unscaled(graph, found.keys)
    *batch, count, width = site.shape
    depth, length = graph.shape(keys)[-2:]
    are_plain = all(forms.is_plain(x.ty) for x in (site.call, query, keys, found.values))
    if forms.is_long(length) or not are_plain:
        raise NoMatch
    masks: list[Operand] = []

    def operand(given: Any) -> _Mask | float | None:
        if given is None:
            return None
        if (value := scalar(graph, given)) is not None:
            return float(value)
        masks.append(swapped(batched(read_lazily(graph, given), batch, [count, length])))
        return _Mask(len(masks) - 1)

    steps = [_Step(op, [*map(operand, operands)]) for op, operands in found.steps]
    score = functools.partial(_score, float(query_scale * key_scale), steps)
    by_key = swapped(batched(read(graph, keys), batch, [depth, length]))
    by_width = swapped(batched(read(graph, found.values), batch, [length, width]))
    if len(by_key.axes[2]) > 1 or len(by_width.axes[2]) > 1:
        raise NoMatch
    sizes = attention.Sizes(product(batch), count, length, depth, width)
    queries = swapped(batched(read(graph, query), batch, [count, depth]))
    scores = attention.Scores(score, masks, found.guard)
    output = site.output([sizes.batch, count, width])
    return Plan(attention.attention, sizes, queries, by_key, by_width, scores, output)


def _score(scale: float, steps: list[_Step], product: Any, *masks: Any) -> Any:
    def value(operand: _Mask | float | None) -> Any:
        if operand is None:
            return result
        return (
            masks[operand.number] if isinstance(operand, _Mask) else tirx.const(operand, "float32")
        )

    result = product * scale
    for step in steps:
        result = _SCORE_OPS[step.op](*map(value, step.operands))
    return result
