"""The nodes that TVM must not be asked to check, compare or print. See `ir/type_graph.py`."""

from relax_cse.ir.graph import Graph, Node
from relax_cse.ir.program import Program
from relax_cse.ir.type_graph import COMPOUND, INTRACTABLE, LARGE, Known, paths


def with_large_types(graph: Graph, limit: int = LARGE) -> set[Node]:
    """The nodes that have, name or hold a value whose type has more than `limit` paths."""
    known: Known[int] = {}
    nodes = [*graph.nodes, graph.root]
    values = {
        node
        for node in (*nodes, *graph.globals)
        if type(ty := node.ty) in COMPOUND and paths(ty, known) > limit
    }
    found = set(values)
    for node in nodes if values else ():
        if any(each in (found if each.var is None else values) for each in node.operands):
            found.add(node)
        if node in found and node is not graph.root:
            found.add(graph.owner_of(node))
    return found


def is_intractable(program: Program) -> bool:
    """Whether TVM cannot be expected to get through the whole module."""
    return any(with_large_types(graph, INTRACTABLE) for graph in program.graphs.values())
