"""Keeps a function's outputs from coming to share storage with each other or with its inputs."""

from collections import Counter
from collections.abc import Sequence

import tvm

from relax_cse.analysis import types
from relax_cse.analysis.effects.calls import Calls
from relax_cse.analysis.effects.views import may_become_constant
from relax_cse.ir.graph import CALL, FUNCTION, IF, LITERAL, PARAM, TUPLE, Node
from relax_cse.ops.facts import Work, lookup
from relax_cse.support.union_find import find


class Outputs:
    """Values that may share storage form a group, whose weight is how often a caller can see it.

    Each output counts once, and so does each input and constant.
    """

    def __init__(self, function: Node, calls: Calls) -> None:
        self._scope = function.bodies[0].scope
        self._calls = calls
        self._parent: dict[Node, Node] = {}  # a union-find forest
        self._weights: Counter[Node] = Counter()  # by root
        self._bases: dict[Node, Node] = {}
        self._returned: set[Node] = set()
        self._taken: dict[Node, list[Node]] = {}  # the storage that each has been let take
        # The tuple that is returned is no storage, so it does not join its fields.
        pending, seen = [function.bodies[0].result.operands[0]], Counter[Node]()
        while pending:
            node = pending.pop().definition
            seen[node] += 1
            if node.kind is not TUPLE or node.scope.function is not self._scope:
                self._weights[self._group(node)] += 1
                self._mark_returned(node)
            elif seen[node] <= 2:
                pending += node.operands

    def is_returned(self, node: Node) -> bool:
        """Whether an output may be `node`, or a view of it."""
        return node.definition in self._returned

    def share(self, node: Node, source: Node) -> bool:
        """Let `node` take the storage of `source`, unless a caller could tell."""
        node, source = node.definition, source.definition
        if node in self._returned and self._base(node) is not self._base(source):
            own, other = self._group(node), self._group(source)
            if self._weights[other] > (1 if find(self._parent, own) is other else 0):
                return False
        self.take(node, source)
        return True

    def take(self, node: Node, source: Node) -> None:
        """Note that `node` takes the storage of `source`. A later change may make it an output."""
        self._taken.setdefault(node, []).append(source)
        if node in self._parent:
            self._join(node, self._group(source))
        if node in self._returned:
            self._mark_returned(source)

    def _base(self, node: Node) -> Node:
        """The value of which `node` is sure to be a view."""
        path = []
        while node not in self._bases and is_sure_view(node):
            path.append(node)
            node = node.operands[0].definition
        base = self._bases.get(node, node)
        self._bases.update(dict.fromkeys(path, base))
        return base

    def _is_input(self, node: Node) -> bool:
        if node.kind is LITERAL:
            return node.is_tensor_constant
        if may_become_constant(node):
            return True
        is_outer = node.kind is PARAM or node.scope.function is not self._scope
        return is_outer and not types.is_immutable(node.ty)

    def _sources(self, node: Node) -> Sequence[Node]:
        if node.kind is FUNCTION or self._is_input(node) or types.is_immutable(node.ty):
            return ()
        return [each.definition for each in (*holds(node, self._calls), *self._taken.get(node, ()))]

    def _mark_returned(self, start: Node) -> None:
        pending = [start]
        while pending:
            if (node := pending.pop()) not in self._returned:
                self._returned.add(node)
                pending += self._sources(node)

    def _group(self, start: Node) -> Node:
        pending, links = [start], []
        while pending:
            if (node := pending.pop()) not in self._parent:
                self._parent[node] = node
                self._weights[node] = self._own_weight(node)
                sources = self._sources(node)
                pending += sources
                links += [(node, source) for source in sources]
        for link in links:
            self._join(*link)
        return find(self._parent, start)

    def _own_weight(self, node: Node) -> int:
        if self._is_input(node):
            return 1
        if node.kind is TUPLE:  # a branch or a callee may return it, with each field an output
            return len(node.operands) - 1 if node.operands else 0
        if node.kind is CALL:  # it may return a constant, something it has kept, or a tuple
            shares = self._calls.effect(node).shares
            is_several = bool(shares) and type(node.ty) is tvm.ir.TupleType
            return sum(not isinstance(each, Node) for each in shares) + is_several
        return 0

    def _join(self, one: Node, other: Node) -> None:
        one, other = find(self._parent, one), find(self._parent, other)
        if one is not other:
            self._parent[one] = other
            self._weights[other] += self._weights.pop(one, 0)


def holds(node: Node, calls: Calls) -> Sequence[Node]:
    """The operands and results of branches whose storage `node` may have, once it is lowered."""
    if node.kind is IF:
        return [body.result.operands[0] for body in node.bodies]
    if node.kind is not CALL:
        return node.operands
    found = [each for each in calls.effect(node).shares if isinstance(each, Node)]
    if may_become_view(node) or (node.op == "relax.reshape" and calls.may_be_legalised):
        found += calls.may_view(node)
    return found


def may_become_view(call: Node) -> bool:
    """Lowering makes views of a block's own variables, and of reshapes that it cannot compile."""
    return call.is_block_local or (call.op == "relax.reshape" and types.extents(call.ty) is None)


def is_sure_view(node: Node) -> bool:
    """Lowering does not look for views inside a branch."""
    return is_local_reshape(node) and node.scope.body is node.scope.function


def is_local_reshape(node: Node) -> bool:
    facts = lookup(node.op)
    if not node.is_block_local or facts is None or facts.work is not Work.RESHAPE:
        return False
    # TVM copies to and from a scalar.
    return all(getattr(each.ty, "ndim", 0) > 0 for each in (node, node.operands[0]))
