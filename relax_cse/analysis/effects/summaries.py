"""What calling each Relax function does, found from its body and from those of its callees."""

from collections import defaultdict

from relax_cse.analysis.effects.aliases import Sharing, is_input
from relax_cse.analysis.effects.calls import NO_EFFECT, Calls, Effect, Place, Root
from relax_cse.analysis.scalars import has_opaque_scalar
from relax_cse.ir.graph import CALL, PARAM, Node
from relax_cse.ir.program import Program
from relax_cse.ops.reasons import Reason
from relax_cse.support.graphs import post_order


def summarise(program: Program, calls: Calls, sharing: Sharing) -> None:
    """Fill `calls.summaries`. They start empty and only grow, so recursion settles."""
    nodes = {each: [*program.graph_of(each).run_by(each)] for each in sharing.called}
    callees: dict[Node, list[Node]] = {}
    callers: defaultdict[Node, set[Node]] = defaultdict(set)
    for function, inside in nodes.items():
        called = (calls.invocation(node).callee.function for node in inside if node.kind is CALL)
        callees[function] = [*filter(None, called)]
        for callee in callees[function]:
            callers[callee].add(function)

    # Callees first, so that without recursion one round is enough.
    order = post_order(nodes, callees.__getitem__)
    stale = set(order)
    while stale:
        for function in order:
            if function in stale:
                stale.remove(function)
                old = calls.summaries.get(function, NO_EFFECT)
                new = calls.summaries[function] = _summary(
                    function, nodes[function], calls, sharing
                )
                if _size(new) != _size(old):
                    stale |= callers[function]
        order.reverse()  # news travels both ways round a cycle


def _summary(function: Node, nodes: list[Node], calls: Calls, sharing: Sharing) -> Effect:
    def inputs_behind(places: list[Place]) -> list[Place]:
        return [place for place in sharing.behind(function, places) if is_input(place, function)]

    effects = [calls.effect(node) for node in nodes if node.kind is CALL]
    leaks = any(effect.leaks for effect in effects)
    writes = inputs_behind([place for effect in effects for place in effect.writes])
    shares = inputs_behind([function.bodies[0].result, *(Root if leaks else ())])
    # A write that stays inside the function does not show.
    barriers = [effect.barrier for effect in effects if effect.barrier is not Reason.WRITES]
    if not function.expr.is_pure or any(map(has_opaque_scalar, nodes)):
        barriers.append(Reason.IMPURE)
    wholly = inputs_behind(
        [
            place
            for effect in effects
            for place in effect.writes
            if place not in effect.inside or not _is_param(place)
        ]
    )
    inside = [place for place in writes if place not in wholly]
    return Effect(next(filter(None, barriers), None), writes, shares, leaks, inside=inside)


def _is_param(place: Place) -> bool:
    return isinstance(place, Node) and place.definition.kind is PARAM


def _size(summary: Effect) -> tuple[int, ...]:
    lists = summary.writes, summary.shares, summary.inside
    return summary.barrier is not None, summary.leaks, *map(len, lists)
