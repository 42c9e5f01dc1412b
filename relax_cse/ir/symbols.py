"""Variables that occur in types, shapes and scalar expressions rather than as operands."""

from typing import Any

import tvm
from tvm import relax

from relax_cse.ir.ffi import collect, handle, items, type_leaves
from relax_cse.ir.graph import CALL, PARAM, Boundary, Graph, Node
from relax_cse.ir.scoped_table import ScopedTable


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


def definitions(graph: Graph) -> dict[Node, list[int]]:
    """The handles of the symbols that each parameter and cast defines, in order.

    A symbol that is in scope already is checked there, not defined.
    """
    defined: dict[Node, list[int]] = {}
    in_scope: ScopedTable[int, Node] = ScopedTable()
    for step in graph.steps:
        if isinstance(step, Boundary):
            if not step.scope.is_dataflow:  # symbols outlive a dataflow block
                in_scope.enter() if step.opens else in_scope.leave()
        elif (pattern := step.ty if step.kind is PARAM else step.pattern) is not None:
            for symbol in map(handle, items(relax.analysis.definable_tir_vars_in_type(pattern))):
                if in_scope.get(symbol) is None and symbol not in graph.variables:
                    in_scope.set(symbol, step)
                    defined.setdefault(step, []).append(symbol)
    return defined
