"""What a branch knows of the conditions that led to it."""

from relax_cse.analysis import types
from relax_cse.analysis.effects.effects import Effects
from relax_cse.ir.graph import IF, Boundary, Node
from relax_cse.ir.walk import in_same_function
from relax_cse.rewrite.draft import Draft
from relax_cse.support.scoped_table import ScopedTable

_NOT = ("relax.logical_not", "relax.bitwise_not")
# The result from which both operands follow.
_BOTH = {"relax.logical_and": True, "relax.logical_or": False}
_MAX_FACTS = 16  # for each branch


class Conditions:
    """Is told of each scope that a walk enters and leaves."""

    def __init__(self, draft: Draft, effects: Effects) -> None:
        self._draft = draft
        self._effects = effects
        self._known: ScopedTable[Node, tuple[bool, Node]] = ScopedTable()  # and since which `if`
        self._depth = 0

    def cross(self, boundary: Boundary) -> None:
        scope = boundary.scope
        owner = self._draft.graph.owners.get(scope)
        if owner is None or owner.kind is not IF:
            return
        self._depth += 1 if boundary.opens else -1
        if not boundary.opens:
            self._known.leave()
            return
        self._known.enter()
        facts = [(owner.operands[0], scope.opposite is None)]
        for flag, truth in facts:  # which grows
            if len(facts) > _MAX_FACTS or not (node := self._flag(flag, owner)):
                continue
            self._known.set(node, (truth, owner))
            value = self._draft.value(node)
            is_not = value.op in _NOT
            if (is_not or _BOTH.get(value.op or "") is truth) and self._follows(node, owner):
                facts += [(each, truth != is_not) for each in value.operands]

    def truth(self, flag: Node, user: Node) -> bool | None:
        if not self._depth or not (node := self._flag(flag, user)):
            return None
        value, is_negated = self._draft.value(node), False
        if self._known.get(node) is None and value.op in _NOT:
            inner = self._flag(value.operands[0], user)
            if inner and self._follows(node, user):
                node, is_negated = inner, True
        truth, owner = self._known.get(node) or (None, None)
        return None if not owner or not in_same_function(owner, user) else truth != is_negated

    def _flag(self, flag: Node, user: Node) -> Node | None:
        """The definition of a single boolean that keeps its value."""
        node = self._draft.definition(flag)
        sizes = types.static_extents(node.ty)
        if types.dtype_of(node.ty) != "bool" or sizes is None or {*sizes} - {1}:
            return None
        return None if self._effects.is_ever_written(node, user) else node

    def _follows(self, node: Node, user: Node) -> bool:
        """Whether what is known of the call `node` holds of its operands, as they are at `user`."""
        return in_same_function(node, user) and self._effects.calls.is_plain(
            self._draft.value(node).op
        )
