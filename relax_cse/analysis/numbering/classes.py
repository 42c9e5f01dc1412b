"""Finds, for each node, its leader: the first node of its congruence class."""

import contextlib
import enum
from collections.abc import Hashable

import tvm

from relax_cse.analysis import casts, types
from relax_cse.analysis.numbering.bodies import Outlines, body_key
from relax_cse.analysis.numbering.keys import exact_key
from relax_cse.analysis.numbering.terms import Incomparable
from relax_cse.analysis.numbering.values import Values
from relax_cse.analysis.scalars import has_opaque_scalar
from relax_cse.ir.graph import ALIAS, CALL, CAST, FIELD, LITERAL, TUPLE, Node
from relax_cse.ops.facts import facts_of

# The exact key of a body lists all that is in it, so a key for each level of a nest would cost its
# size times its depth. A body with more levels than this gets one only if a duplicate is near
# enough to be of use. Lower ones always do, to explain why they stay.
_LOW = 3


class Fit(enum.Enum):
    IDENTICAL = enum.auto()
    RESPELLED = enum.auto()  # equal, though TVM may be unable to prove it
    NARROWER = enum.auto()


class Classes:
    """Numbers nodes in program order, and sorts them into classes with equal exact keys.

    Most nodes have no duplicate. So a node is first filed under a rough key, which reads nothing
    from TVM, and gets an exact key only when a second node has the same rough one.
    """

    def __init__(self, values: Values) -> None:
        self._values = values
        self._rough = values.rough
        self._terms = values.terms(values.meaning_of_variable)
        self._outlines = Outlines(values)
        self._first: dict[Hashable, Node] = {}  # by rough key
        self._filed: set[Node] = set()  # those of them that have an exact key too
        self._leaders: dict[Hashable, Node] = {}  # by exact key
        self._identical: set[tuple[int, int]] = set()  # types, which the graph keeps alive
        self._symmetric = {
            op: min(op, mirror) for op in values.graph.ops if op and (mirror := facts_of(op).mirror)
        } | {"relax.call_pure_packed": ""}  # its callee may be commutative

    def add(self, node: Node) -> Node:
        """Number `node`, and return its leader: the first node, in any scope, with its key."""
        kind, rough = node.kind, self._rough
        if kind is CALL:
            rough[node] = node.position
            first = self._first.setdefault(self.rough_key(node), node)
            return node if first is node else self._exact_leader(node, first)
        if kind is TUPLE:
            rough[node] = hash(tuple(map(rough.get, node.operands)))
            return node if node.var is None else self._leader(node)
        if kind is LITERAL and not has_opaque_scalar(node):
            return self._leader(node)
        rough[node] = node.position
        if kind is FIELD or kind is CAST:
            return self._add_reference(node)
        if kind is ALIAS:
            self._values.equate(node, node.operands[0])
        return self._add_owner(node) if node.bodies and node.var is not None else node

    def add_again(self, node: Node) -> Node:
        """The leader of `node`, now that its operands may have been equated to other values."""
        for operand in node.operands:
            if operand.var is None and operand.kind is TUPLE:
                for field in operand.operands:
                    self._terms.forget(field.written)
                self.add(operand)
        return self.add(node)

    def fit(self, offered: tvm.ir.Type, wanted: tvm.ir.Type) -> Fit | None:
        """How a value of type `offered` will do where `wanted` is expected, if it will."""
        if types.are_identical(offered, wanted, self._identical):
            return Fit.IDENTICAL
        if types.hides_a_shape(offered, wanted):
            return None
        with contextlib.suppress(Incomparable):
            if self._terms.number(offered) == self._terms.number(wanted):
                return Fit.RESPELLED
        return Fit.NARROWER if types.is_narrower(offered, wanted) else None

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
            return node.kind, self._outlines.of(node), *operands
        return node.kind, *operands

    def _add_reference(self, node: Node) -> Node:
        leader = self._leader(node)
        operand = self._values.source(node.operands[0])
        if node.kind is FIELD and operand.kind is TUPLE:
            self._values.equate(node, operand.operands[node.expr.index])
        elif node.kind is CAST and self._checks_nothing(node, operand):
            self._values.equate(node, operand)
        else:  # the same read of the same object, whether or not the two bindings merge
            self._rough[node] = leader.position
        return leader

    def _add_owner(self, node: Node) -> Node:
        key = self.rough_key(node)
        first = self._first.setdefault(key, node)
        # Once the `if` or function around it has ended, nothing can reuse it or pair with it.
        if (
            first is not node
            and self._outlines.of(node).height > _LOW
            and self._values.graph.owner_of(first).position < node.position
        ):
            first = self._first[key] = node
        return node if first is node else self._exact_leader(node, first)

    def _checks_nothing(self, cast: Node, operand: Node) -> bool:
        fit = self.fit(operand.ty, cast.pattern)
        return fit is not None and not (fit is Fit.NARROWER and casts.loses_type(operand))

    def _leader(self, node: Node) -> Node:
        first = self._first.setdefault(self.rough_key(node), node)
        return node if first is node else self._exact_leader(node, first)

    def _exact_leader(self, node: Node, first: Node) -> Node:
        if first not in self._filed:
            self._filed.add(first)
            self._file(first, first)
        return self._file(node, first)

    def _file(self, node: Node, first: Node) -> Node:
        key: Hashable
        try:
            if node.bodies:
                key = first, body_key(node, self._values)  # apart from those of an earlier first
            else:
                key = exact_key(node, self._values.source, self._values.meaning, self._terms)
        except Incomparable:
            return node
        return self._leaders.setdefault(key, node)
