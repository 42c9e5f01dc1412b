"""Relax's scope rules: which earlier variables a binding may refer to."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from relax_cse.ir.graph import Graph, Node
from relax_cse.ir.scoped_table import ScopedTable


def in_scope(node: Node, user: Node) -> bool:
    """Whether the variable of `node` is in scope at the later `user`.

    A variable lasts until its branch or function ends. A dataflow block's own variables drop out
    when the block ends, and its outputs stay.
    """
    return user.position < (node.scope if node.is_block_local else node.scope.body).end


def is_reusable(node: Node, user: Node) -> bool:
    """Whether `user` may be made to name `node`, which a local function would have to capture."""
    is_near = node.scope.function is user.scope.function
    return is_near and node.binding is not None and in_scope(node, user)


class ScopedWalk:
    """Visits a graph in program order, with a stack of scopes that maps keys to candidates."""

    def __init__(self, graph: Graph, reusable: Callable[[Node, Node], bool] = is_reusable) -> None:
        self._graph = graph
        self._reusable = reusable
        self._table: ScopedTable[Hashable, Sequence[Node]] = ScopedTable()

    def __iter__(self) -> Iterator[Node]:
        for step in self._graph.steps:
            if type(step) is Node:
                yield step
            elif step.scope.is_dataflow:
                continue
            elif step.opens:  # type: ignore[union-attr]
                self._table.enter()
            else:
                self._table.leave()

    def candidates(self, key: Hashable, user: Node) -> list[Node]:
        """The variables under `key` that `user` may reuse.

        A node is the first candidate under itself, so one that has no twin needs no entry.
        """
        offered = self._table.get(key) or ((key,) if isinstance(key, Node) else ())
        return [node for node in offered if node is not user and self._reusable(node, user)]

    def offer(self, key: Hashable, candidates: Sequence[Node]) -> None:
        """Set the candidates under `key`, until the current branch or function ends."""
        self._table.set(key, candidates)
