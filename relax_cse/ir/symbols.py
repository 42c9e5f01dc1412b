"""Variables that occur in types, shapes and scalar expressions rather than as operands."""

from typing import Any

from tvm import relax

from relax_cse.ir.ffi import collect, handle, items
from relax_cse.ir.graph import CALL, NAMEABLE, Node
from relax_cse.ir.type_graph import Known, fold


def may_occur_in_types(node: Node) -> bool:
    return type(node.ty) in NAMEABLE


class Mentions:
    """Finds the variables, symbolic or bound, that a node mentions outside its operand list."""

    def __init__(self) -> None:
        self._found: Known[frozenset[int]] = {}

    def of(self, node: Node) -> frozenset[int]:
        parts = [node.ty, node.expr.ty, *node.literals]
        if node.kind is CALL:
            parts += items(node.expr.ty_args)
        if node.pattern is not None:
            parts.append(node.pattern)
        return frozenset().union(*map(self.within, parts))

    def within(self, root: Any) -> frozenset[int]:
        """The handles of the variables in a type or literal."""
        if known := self._found.get(handle(root)):
            return known[1]
        return fold(root, self._found, _variables, lambda _, each: frozenset().union(*each))


def _variables(leaf: Any) -> frozenset[int]:
    return frozenset(map(handle, collect(leaf, relax.Var)))
