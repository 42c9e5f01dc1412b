"""Value numbers: which variables are known to be one and the same object."""

from collections.abc import Callable, Hashable
from typing import Any

from tvm import relax

from relax_cse.analysis.numbering.terms import Interner, Terms
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import LITERAL, TUPLE, Graph, Node


class Values:
    """Two variables have one number if they are the same object, or will be once merged.

    Duplicates that stay apart keep different numbers, since a write may come to part them.
    """

    def __init__(self, graph: Graph, constant_key: Callable[[Any], Hashable]) -> None:
        self.graph = graph
        self.intern = Interner()
        self._constant_key = constant_key
        self.symbols: dict[
            int, Any
        ] = {}  # by handle, the earlier symbol that one is known to equal
        self._sources: dict[Node, Node] = {}
        # The position of the node that computed the value. Literals and tuples are numbered by
        # `Terms`, and only on demand: here a tuple has a mere hash, and a literal has nothing.
        self.rough: dict[Node, int | None] = {each: each.position for each in graph.functions}

    def equate(self, node: Node, value: Node) -> None:
        """Note that `node` merely passes on `value`."""
        source = self._sources[node] = self.source(value)
        self.rough[node] = self.rough.get(source)

    def source(self, node: Node) -> Node:
        return self._sources.get(node, node)

    def has_own_number(self, node: Node) -> bool:
        return node not in self._sources and not self._is_spelled(node)

    def _is_spelled(self, node: Node) -> bool:
        """Whether `node` is a tuple or a literal, and so the same value bound or inline."""
        return node.kind is TUPLE or (node.kind is LITERAL and node not in self.rough)

    def meaning(self, node: Node) -> Any:
        """The number of `node`, or else the expression for `Terms` to number."""
        source = self._sources.get(node, node)
        return source.expr if self._is_spelled(source) else self.rough[source]

    def meaning_of_variable(self, var: relax.Var) -> Any:
        node = self.graph.variables.get(handle(var))
        if node:
            return self.meaning(node)
        return self.intern(("outer symbol", handle(self.symbols.get(handle(var), var))))

    def terms(self, meaning_of_variable: Callable[[Any], Any]) -> Terms:
        return Terms(self.intern, meaning_of_variable, self._constant_key)
