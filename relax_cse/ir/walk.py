"""Relax's scope rules: which earlier variables a binding may refer to."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from relax_cse.ir.graph import Graph, Node
from relax_cse.ir.symbols import Mentions, may_occur_in_types
from relax_cse.support.scoped_table import ScopedTable

# These attributes mark a function as a pattern that fusion or another compiler has matched.
MATCHED = ("Primitive", "Composite", "Codegen")


def in_scope(node: Node, user: Node) -> bool:
    """Whether the variable of `node` is in scope at the later `user`.

    A variable lasts until its branch or function ends. A dataflow block's own variables drop out
    when the block ends, and its outputs stay.
    """
    return user.position < (node.scope if node.is_block_local else node.scope.body).end


def in_same_function(one: Node, other: Node) -> bool:
    """A local function runs at other times than its parent, and must capture what it names."""
    return one.scope.function is other.scope.function


def outlasts(node: Node, other: Node) -> bool:
    """Whether `other` drops out at the end of a dataflow block, and `node` does not."""
    return other.is_block_local and not node.is_block_local


def may_name(graph: Graph, node: Node, user: Node) -> bool:
    """Whether `user` may be made to name any `node`, with nothing new to capture."""
    if not in_same_function(node, user):
        return node in graph.captures(graph.function_around(user))
    return node is not user and node.position <= user.position and in_scope(node, user)


def sees_symbols(definer: Node, user: Node) -> bool:
    """Whether the symbols that a parameter or cast defines are in scope. They outlive a block."""
    return definer.position < user.position < definer.scope.body.end


def is_reusable(node: Node, user: Node) -> bool:
    """Whether `user` may be made to name `node`, with nothing new to capture."""
    return in_same_function(node, user) and node.binding is not None and in_scope(node, user)


def is_reusable_as_output(graph: Graph, mentions: Mentions, node: Node, user: Node) -> bool:
    """As `is_reusable`, if the dataflow block of `node` may be made to output it.

    That must leave each type as it is, and naming only what is in scope.
    """
    if not in_same_function(node, user) or node.binding is None:
        return False
    if in_scope(node, user):
        return True
    if user.position >= node.scope.body.end or may_occur_in_types(node):
        return False
    named = map(graph.variables.get, mentions.of(node))
    return not any(each and each.is_block_local for each in named)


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

        A node is the first candidate under itself, so one that has no duplicate needs no entry.
        """
        offered = self._table.get(key) or ((key,) if isinstance(key, Node) else ())
        return [node for node in offered if node is not user and self._reusable(node, user)]

    def offer(self, key: Hashable, candidates: Sequence[Node]) -> None:
        """Set the candidates under `key`, until the current branch or function ends."""
        self._table.set(key, candidates)
