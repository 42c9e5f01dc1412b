"""Variables that occur in types, shapes and scalar expressions rather than as operands."""

from typing import Any

import tvm
from tvm import relax

from relax_cse.ir.ffi import collect, handle, items, type_leaves
from relax_cse.ir.graph import CALL, Node


def may_occur_in_types(node: Node) -> bool:
    return type(node.ty) in (relax.ShapeType, tvm.ir.PrimType)


class Mentions:
    """Finds the variables, symbolic or bound, that a node mentions outside its operand list."""

    def __init__(self) -> None:
        # By handle. Each entry holds its object, which keeps the handle valid.
        self._found: dict[int, tuple[Any, frozenset[int]]] = {}

    def of(self, node: Node) -> frozenset[int]:
        parts = [node.ty, node.expr.ty, *node.literals]
        if node.kind is CALL:
            parts += items(node.expr.ty_args)
        if node.pattern is not None:
            parts.append(node.pattern)
        return frozenset().union(*map(self.within, parts))

    def within(self, root: Any) -> frozenset[int]:
        """The handles of the variables in a type or literal."""
        if handle(root) not in self._found:
            found: set[int] = set()
            for leaf in type_leaves(root, whole=self._found):
                if handle(leaf) in self._found:
                    found |= self._found[handle(leaf)][1]
                else:
                    found.update(map(handle, collect(leaf, relax.Var)))
            self._found[handle(root)] = root, frozenset(found)
        return self._found[handle(root)][1]
