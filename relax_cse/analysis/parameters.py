"""Which parameters a function could do without."""

from collections.abc import Callable

from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import PARAM, Graph, Node
from relax_cse.ir.symbols import Mentions
from relax_cse.ir.type_graph import definable_symbols


def unused(graph: Graph, counts: Callable[[Node, Node], bool] = lambda *_: True) -> list[Node]:
    """Those with no use that `counts`, and that define no size for which they are needed."""
    params = graph.root.bodies[0].params
    idle = [p for p in params if not any(counts(p, user) for user in graph.users.get(p, ()))]
    if not idle:
        return []

    def defines(param: Node) -> set[int]:
        return {handle(param.var), *map(handle, definable_symbols(param.ty, {}))}

    mentions, spare = Mentions(), {*idle}
    others = (node for node in graph.nodes if node.kind is not PARAM or node not in spare)
    needed = {*mentions.within(graph.root.expr.ret_ty)}
    for node in others:
        needed |= mentions.within(node.ty) if node.kind is PARAM else mentions.of(node)
    defined = set().union(*(defines(param) for param in params if param not in spare))
    for param in idle * 2:  # one that stays may name a size that an earlier one defines
        if param in spare and not (needed - defined).isdisjoint(defines(param)):
            spare.remove(param)
            defined |= defines(param)
            needed |= mentions.within(param.ty)
    return [param for param in idle if param in spare]
