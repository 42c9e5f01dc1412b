"""Relax's scope rules: which earlier bindings a binding may refer to."""

from collections.abc import Hashable, Iterator

from relax_cse.ir.graph import Boundary, Graph, Node
from relax_cse.ir.scoped_table import ScopedTable

Candidates = tuple[Node, ...]


class ScopedWalk:
    """Visits a graph in program order, with a table that only ever offers usable variables.

    - A branch sees what came before its `if`, and what it adds is gone when it ends.
    - A dataflow block's own variables drop out when it ends, and its outputs stay.
    - A function starts with an empty table, since reusing an outer value would be a new capture.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._outer_tables: list[ScopedTable[Hashable, Candidates]] = []
        self.table: ScopedTable[Hashable, Candidates] = ScopedTable()

    def __iter__(self) -> Iterator[Node]:
        for step in self._graph.steps:
            if isinstance(step, Node):
                yield step
            else:
                self._cross(step)

    def _cross(self, boundary: Boundary) -> None:
        scope = boundary.scope
        if scope.function is scope:
            if boundary.opens:
                self._outer_tables.append(self.table)
                self.table = ScopedTable()
            else:
                self.table = self._outer_tables.pop()
        elif boundary.opens:
            self.table.enter()
        elif scope.is_dataflow:
            for key, candidates in self.table.leave().items():
                if len(candidates) == 1 and candidates[0].is_block_local:
                    continue  # by far the most common case
                if outputs := tuple(node for node in candidates if not node.is_block_local):
                    self.table.set(key, outputs)
        else:
            self.table.leave()


def outlives(node: Node, user: Node) -> bool:
    """Whether `node`, which dominates `user`, is still in scope there."""
    return user.position < node.scope.end or not node.is_block_local
