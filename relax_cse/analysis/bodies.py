"""The exact key of an `if` or a local function, whatever it names its variables and symbols."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from relax_cse.analysis.keys import exact_key
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import FUNCTION, Boundary, Node

if TYPE_CHECKING:
    from relax_cse.analysis.values import ValueNumbers


class BodyKey:
    """Lists what the bodies do, with each inner value numbered by its line in the list.

    A binding that only renames a value gets no line, so the key is the same before and after
    the duplicates inside are merged.
    """

    def __init__(self, owner: Node, outer: ValueNumbers) -> None:
        self._owner = owner
        self._outer = outer
        self._terms = outer.terms_with(self._variable)
        self._numbers: dict[Node, int] = {}
        self._symbols: dict[int, int] = {}

    def key(self) -> Hashable:
        owner, outer = self._owner, self._outer
        lines = [*filter(self._has_line, outer.graph.steps[owner.start : owner.position + 1])]
        # All are numbered first, since a recursive function is used before it is complete.
        for index, line in enumerate(lines):
            if isinstance(line, Node):
                self._numbers[line] = outer.intern(("line", index))
                for symbol in self._defined_by(line):
                    self._symbols.setdefault(symbol, outer.intern(("symbol", len(self._symbols))))
        return tuple(self._line(line) if isinstance(line, Node) else line.opens for line in lines)

    def _has_line(self, step: Node | Boundary) -> bool:
        if isinstance(step, Boundary):
            return not step.scope.is_dataflow
        return self._outer.source(step) is step and self._outer.spelling(step) is None

    def _defined_by(self, node: Node) -> list[int]:
        # Symbols from a cast of the owner itself live on after it, so their identity matters.
        return [] if node is self._owner else self._outer.symbols_defined_by(node)

    def _line(self, node: Node) -> Hashable:
        terms = self._terms
        line: list[Hashable] = [exact_key(node, self._number, terms)]
        line += [self._symbols[symbol] for symbol in self._defined_by(node)]
        if node is not self._owner and node.var is not None:
            line.append(terms.number(node.var.ty))
        if node.kind is FUNCTION:
            function = node.expr
            line += [function.is_pure, terms.number(function.attrs), terms.number(function.ret_ty)]
        return tuple(line)

    def _number(self, node: Node) -> int:
        meaning = self._meaning(node)
        return meaning if type(meaning) is int else self._terms.number(meaning)

    def _meaning(self, node: Node) -> Any:
        return self._numbers.get(self._outer.source(node)) or self._outer.meaning(node)

    def _variable(self, var: Any) -> Any:
        if node := self._outer.graph.variables.get(handle(var)):
            return self._meaning(node)
        return self._symbols.get(handle(var)) or self._outer.variable(var)
