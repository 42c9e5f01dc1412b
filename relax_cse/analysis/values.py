"""Value numbers, and with them the first node that computes the same as a given one."""

import bisect
import functools
from collections.abc import Callable, Hashable
from typing import Any

from relax_cse.analysis import types
from relax_cse.analysis.bodies import BodyKey
from relax_cse.analysis.effects import Effects
from relax_cse.analysis.facts import lookup
from relax_cse.analysis.keys import exact_key
from relax_cse.analysis.scalars import has_opaque_scalar
from relax_cse.analysis.terms import Incomparable, Interner, Terms
from relax_cse.ir import symbols
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import ALIAS, CALL, CAST, FIELD, LITERAL, TUPLE, Graph, Node


class ValueNumbers:
    """Two variables have one number if they are the same object, or will be once merged.

    Twins that stay apart keep different numbers, since a write may come to part them.

    Most nodes have no twin. So a node is first filed under a rough key, which reads nothing from
    TVM, and gets an exact key only when a second node has the same rough one.
    """

    def __init__(self, graph: Graph, effects: Effects) -> None:
        self.graph = graph
        self.intern = Interner()
        self._effects = effects
        self._terms = self.terms_with(self.variable)
        self._sources: dict[Node, Node] = {}
        # A position; for a tuple, a hash of its fields' entries; for a literal, nothing.
        self._rough: dict[Node, int | None] = {each: each.position for each in graph.functions}
        self._first: dict[Hashable, Node] = {}  # by rough key
        self._keyed: set[Node] = set()
        self._leaders: dict[Hashable, Node] = {}  # by exact key
        self._calls: list[int] = []  # the positions of the calls that are still made
        self._symmetric = {
            op: min(op, facts.mirror)
            for op in graph.ops
            if op is not None and (facts := lookup(op)) is not None and facts.mirror is not None
        }

    def add(self, node: Node) -> Node:
        """Number `node`, and return its leader: the first node, in any scope, with its key."""
        kind = node.kind
        if kind is CALL:
            self._rough[node] = node.position
            self._calls.append(node.position)
            return self._leader(node)
        if kind is TUPLE:
            self._rough[node] = hash(tuple(map(self._rough.get, node.operands)))
            return node if node.var is None else self._leader(node)
        if kind is LITERAL and not has_opaque_scalar(node):
            return self._leader(node)
        self._rough[node] = node.position
        if kind is ALIAS:
            self._see_through(node, node.operands[0])
        elif kind is FIELD or kind is CAST:
            return self._add_reference(node)
        elif node.bodies:
            return self._leader(node)
        return node

    def unite(self, duplicate: Node, survivor: Node) -> None:
        self._see_through(duplicate, survivor)
        del self._calls[bisect.bisect_left(self._calls, duplicate.start) :]

    def source(self, node: Node) -> Node:
        """The node that computes the value which `node` merely passes on, or else `node`."""
        return self._sources.get(node, node)

    def spelling(self, node: Node) -> Any:
        """The expression of a literal or a tuple. These are equal whether bound or inline."""
        is_spelled = node.kind is TUPLE or (node.kind is LITERAL and node not in self._rough)
        return node.expr if is_spelled else None

    def meaning(self, node: Node) -> Any:
        """The number of `node`, or the expression to take it from."""
        source = self.source(node)
        spelling = self.spelling(source)
        return self._rough[source] if spelling is None else spelling

    def variable(self, var: Any) -> Any:
        node = self.graph.variables.get(handle(var))
        return self.meaning(node) if node else self.intern(("outer symbol", handle(var)))

    def terms_with(self, variable: Callable[[Any], Any]) -> Terms:
        return Terms(self.intern, variable, self._effects.constant_key)

    def symbols_defined_by(self, node: Node) -> list[int]:
        return self._definitions.get(node, [])

    @functools.cached_property
    def _definitions(self) -> dict[Node, list[int]]:
        return symbols.definitions(self.graph)

    def _add_reference(self, node: Node) -> Node:
        leader = self._leader(node)
        operand = node.operands[0]
        if node.kind is FIELD and (whole := self.source(operand)).kind is TUPLE:
            self._see_through(node, whole.operands[node.expr.index])
        elif node.kind is CAST and types.stands_in(operand.ty, node.pattern):
            self._see_through(node, operand)
        else:  # the same read of the same object, whether or not the two bindings merge
            self._rough[node] = leader.position
        return leader

    def _see_through(self, node: Node, value: Node) -> None:
        source = self._sources[node] = self.source(value)
        self._rough[node] = self._rough.get(source)

    def _leader(self, node: Node) -> Node:
        first = self._first.setdefault(self.rough_key(node), node)
        if first is node:
            return node
        if first not in self._keyed:
            self._keyed.add(first)
            self._file(first)
        return self._file(node)

    def rough_key(self, node: Node) -> Hashable:
        """Equal for nodes with equal exact keys. It only picks a bucket."""
        op, operands = node.op, map(self._rough.get, node.operands)
        if op in self._symmetric:
            return self._symmetric[op], frozenset(operands)
        if op is not None:
            return op, *operands
        if node.kind is FIELD:
            return FIELD, node.expr.index, *operands
        if node.bodies:
            calls = len(self._calls) - bisect.bisect_left(self._calls, node.start)
            return node.kind, calls, *operands
        return node.kind, *operands

    def _file(self, node: Node) -> Node:
        try:
            if node.bodies:
                key = BodyKey(node, self).key()
            else:
                key = exact_key(node, self._number, self._terms)
        except Incomparable:
            return node
        return self._leaders.setdefault(key, node)

    def _number(self, node: Node) -> int:
        meaning = self.meaning(node)
        return meaning if type(meaning) is int else self._terms.number(meaning)
