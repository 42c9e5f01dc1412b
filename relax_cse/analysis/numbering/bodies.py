"""The exact key of an `if` or a local function, whatever it names its variables and symbols."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from tvm import relax

from relax_cse.analysis.numbering.keys import exact_key
from relax_cse.analysis.numbering.terms import Terms
from relax_cse.analysis.numbering.values import Values
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import FIELD, FUNCTION, Boundary, Node


def body_key(owner: Node, values: Values) -> Hashable:
    """A listing of what `owner` does, in which each inner value is numbered by its line.

    A binding that only passes on a value gets no line, so the key is the same before and after
    the duplicates inside are merged.
    """
    listing = _Listing(owner, values)
    terms = values.terms(listing.meaning_of_variable)
    return tuple(listing.line(step, terms) for step in listing.steps)


class Outline(NamedTuple):
    """What can be told of a listing without making it. Equal listings have equal outlines."""

    lines: int
    height: int  # how many levels of bodies there are
    uses: int  # a hash of the outer values that the lines use


class Outlines:
    """Each is made from those of the bodies within, whose nodes must all have their numbers."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._known: dict[Node, Outline] = {}
        self._outer: dict[Node, set[Node]] = {}  # until the owner around it takes the set over

    def of(self, owner: Node) -> Outline:
        return self._values.graph.bottom_up(owner, self._known, self._outline)

    def _outline(self, owner: Node, children: list[Node]) -> Outline:
        values, start = self._values, owner.start
        lines = height = 0
        used: set[Node] = set()
        for child in children:
            used_within = self._outer.pop(child) if child.bodies else set()
            if _is_work(child, values):
                if child.bodies:
                    lines += self._known[child].lines
                    height = max(height, self._known[child].height)
                    used |= used_within
                lines += 1
                used.update(map(values.source, child.operands))
        outer = {each for each in used if each.position < start and _is_work(each, values)}
        self._outer[owner] = outer
        return Outline(lines, height + 1, hash(frozenset(map(values.rough.get, outer))))


def _is_work(node: Node, values: Values) -> bool:
    # A field is the same object whether it is read inside the body or ahead of it.
    return node.kind is not FIELD and values.has_own_number(node)


class _Listing:
    def __init__(self, owner: Node, values: Values) -> None:
        self._owner = owner
        self._values = values
        self.steps: list[Node | Boundary] = []
        position = owner.position
        while position >= owner.start:
            step = values.graph.steps[position]
            if self._has_line(step):
                self.steps.append(step)
            elif isinstance(step, Node) and step.bodies:  # it has merged, and its bodies go
                position = step.start
            position -= 1
        self.steps.reverse()
        self._numbers: dict[Node, int] = {}
        self._symbols: dict[int, int] = {}
        # All are numbered first, since a recursive function is used before it is complete.
        for index, step in enumerate(self.steps):
            if isinstance(step, Node):
                self._numbers[step] = values.intern(("line", index))
                for symbol in self._defined_by(step):
                    self._symbols.setdefault(symbol, values.intern(("symbol", len(self._symbols))))
        for node in values.graph.inside(owner):
            if node.kind is FIELD and (whole := self._numbers.get(values.source(node.operands[0]))):
                self._numbers[node] = values.intern((FIELD, node.expr.index, whole))

    def line(self, step: Node | Boundary, terms: Terms) -> Hashable:
        if isinstance(step, Boundary):
            return step.opens
        line: list[Hashable] = [exact_key(step, self._values.source, self._meaning, terms)]
        line += [self._symbols[symbol] for symbol in self._defined_by(step)]
        if step is not self._owner and step.var is not None:
            line.append(terms.number(step.var.ty))
        if step.kind is FUNCTION:
            function = step.expr
            line += [function.is_pure, terms.number(function.attrs), terms.number(function.ret_ty)]
        return tuple(line)

    def meaning_of_variable(self, var: relax.Var) -> Any:
        if node := self._values.graph.variables.get(handle(var)):
            return self._meaning(node)
        return self._symbols.get(handle(var)) or self._values.meaning_of_variable(var)

    def _meaning(self, node: Node) -> Any:
        return self._numbers.get(self._values.source(node)) or self._values.meaning(node)

    def _has_line(self, step: Node | Boundary) -> bool:
        if isinstance(step, Boundary):
            return not step.scope.is_dataflow
        return _is_work(step, self._values)

    def _defined_by(self, node: Node) -> list[int]:
        # Symbols from a cast of the owner itself live on after it, so their identity matters.
        return [] if node is self._owner else self._values.graph.defined_symbols.get(node, [])
