"""A Relax function as a flat list of Python nodes.

Crossing into TVM costs more than anything else that a pass does, so each function is read once.
The list is in program order, with a nested body ahead of the node that owns it. Analyses are
therefore plain loops, and "before", "after" and "inside" are comparisons of positions.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import tvm
from tvm import relax

from relax_cse.ir.ffi import handle
from relax_cse.ir.type_graph import Known, definable_symbols
from relax_cse.support.scoped_table import ScopedTable

T = TypeVar("T")


class Kind(enum.Enum):
    """What a node is. The comments list its operands."""

    PARAM = enum.auto()
    LITERAL = enum.auto()  # none: a constant, shape, scalar, string or global name
    ALIAS = enum.auto()  # the variable
    TUPLE = enum.auto()  # the fields
    FIELD = enum.auto()  # the tuple
    CAST = enum.auto()  # the value; a cast of an inline call or `if` has the kind of that instead
    CALL = enum.auto()  # the arguments, after the callee unless that is an op
    IF = enum.auto()  # the condition
    FUNCTION = enum.auto()
    RESULT = enum.auto()  # what a body returns

    __hash__ = object.__hash__  # Enum's own is written in Python, and slow


# Looking a member up on its class is slow too.
PARAM, LITERAL, ALIAS, TUPLE, FIELD, CAST, CALL, IF, FUNCTION, RESULT = Kind

# These compute nothing: they name, group or check values that exist already.
REFERENCES = frozenset({LITERAL, ALIAS, TUPLE, FIELD, CAST, FUNCTION})
NAMEABLE = relax.ShapeType, tvm.ir.PrimType  # the types of what a type may name


class Scope:
    """A function body, a branch or a dataflow block. It covers positions `start` to `end`."""

    __slots__ = ("end", "function", "is_dataflow", "opposite", "parent", "sealed", "start")

    def __init__(self, parent: Scope | None, start: int) -> None:
        self.parent = parent
        self.start = self.end = start
        self.function: Scope = parent.function if parent else self
        self.is_dataflow = False
        self.opposite: Scope | None = None  # of a false branch, the true one: they never both run
        self.sealed: bool = parent.sealed if parent else False  # nothing in it may be rewritten

    @property
    def body(self) -> Scope:
        """The function body or branch that this scope is, or is a block of."""
        return self.parent if self.is_dataflow and self.parent else self


@dataclass(eq=False, slots=True)
class Boundary:
    """The step at which a scope opens or closes."""

    scope: Scope
    opens: bool


class Node:
    """A parameter, a binding, or an expression written inline."""

    __slots__ = (
        "binding",
        "bodies",
        "expr",
        "kind",
        "op",
        "operands",
        "origin",
        "position",
        "scope",
        "var",
    )

    def __init__(
        self,
        kind: Kind,
        expr: Any,
        scope: Scope,
        position: int = 0,
        operands: tuple[Node, ...] = (),
        op: str | None = None,
    ) -> None:
        self.kind = kind
        self.expr = expr
        self.scope = scope
        self.position = position
        self.operands = operands
        self.op = op
        self.var: Any = None  # None if inline
        self.binding: Any = None
        self.bodies: tuple[Body, ...] = ()
        self.origin: Node | None = None  # see `definition`

    @property
    def definition(self) -> Node:
        """The node that made this very object, behind any aliases, casts and known fields."""
        return self.origin or self

    @property
    def written(self) -> Any:
        """How the input refers to this node."""
        return self.expr if self.var is None else self.var

    @property
    def ty(self) -> Any:
        return (self.expr if self.var is None else self.var).ty

    @property
    def pattern(self) -> Any:
        """The type that a `match_cast` checks, or None for any other node."""
        return self.binding.ty if type(self.binding) is relax.MatchCast else None

    @property
    def literals(self) -> list[Any]:
        """The literals that are written in this node: as its value, or as inline operands."""
        inline = [operand for operand in self.operands if operand.var is None]
        return [each.expr for each in (self, *inline) if each.kind is LITERAL]

    @property
    def is_tensor_constant(self) -> bool:
        is_constant = self.kind is LITERAL and type(self.expr) is tvm.ir.GenericConst
        return is_constant and isinstance(self.expr.value, tvm.runtime.Tensor)

    @property
    def is_block_local(self) -> bool:
        return type(self.var) is relax.DataflowVar

    @property
    def start(self) -> int:
        """The position at which this node's bodies begin, or its own if it has none."""
        return self.bodies[0].scope.start if self.bodies else self.position


@dataclass(eq=False, slots=True)
class Block:
    original: Any
    bindings: list[Node]


@dataclass(eq=False, slots=True)
class Body:
    """A branch of an `if`, or the inside of a function."""

    original: Any
    scope: Scope
    params: list[Node]
    blocks: list[Block]
    result: Node


@dataclass(eq=False)
class Graph:
    """One global function, with all that is nested in it."""

    name: str
    # Indexed by position. Inline literals have no step, and are reached as operands.
    steps: list[Node | Boundary] = field(default_factory=list)
    variables: dict[int, Node] = field(default_factory=dict)  # by handle
    functions: list[Node] = field(default_factory=list)  # inner ones first
    globals: list[Node] = field(default_factory=list)  # each mention of a function by name
    ops: set[str | None] = field(default_factory=set)  # None stands for calls of functions
    _captures: dict[Node, dict[Node, None]] = field(default_factory=dict)

    def __del__(self) -> None:
        # A local function that calls itself is a cycle, which would keep the module's constants.
        for function in self.functions:
            if function.var is not None:
                function.bodies = ()

    @property
    def root(self) -> Node:
        return self.functions[-1]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """Every node but the root."""
        return self.inside(self.root)

    @functools.cached_property
    def size(self) -> int:
        """The number of bindings, at any depth."""
        return sum(node.binding is not None for node in self.nodes)

    @functools.cached_property
    def literals(self) -> list[Node]:
        """Every literal, bound or inline, in program order."""
        return [
            each
            for node in self.nodes
            for each in (*node.operands, node)
            if each.kind is LITERAL and (each is node or each.var is None)
        ]

    @functools.cached_property
    def users(self) -> dict[Node, list[Node]]:
        """The nodes that name each node, once for each mention."""
        users: dict[Node, list[Node]] = {}
        for node in self.nodes:
            for operand in node.operands:
                users.setdefault(operand, []).append(node)
        return users

    @functools.cached_property
    def defined_symbols(self) -> dict[Node, list[int]]:
        """The handles of the symbols that each parameter and cast defines, in order.

        A symbol that is in scope already is checked there, not defined.
        """
        defined: dict[Node, list[int]] = {}
        in_scope: ScopedTable[int, Node] = ScopedTable()
        known: Known[list[Any]] = {}
        for step in self.steps:
            if isinstance(step, Boundary):
                if not step.scope.is_dataflow:  # symbols outlive a dataflow block
                    in_scope.enter() if step.opens else in_scope.leave()
            elif (pattern := step.ty if step.kind is PARAM else step.pattern) is not None:
                for symbol in map(handle, definable_symbols(pattern, known)):
                    if in_scope.get(symbol) is None and symbol not in self.variables:
                        in_scope.set(symbol, step)
                        defined.setdefault(step, []).append(symbol)
        return defined

    @functools.cached_property
    def definers(self) -> dict[int, list[Node]]:
        """Where each symbol is defined, by handle. Scopes that do not nest may each define one."""
        definers: dict[int, list[Node]] = {}
        for node, symbols in self.defined_symbols.items():
            for symbol in symbols:
                definers.setdefault(symbol, []).append(node)
        return definers

    @functools.cached_property
    def scalars(self) -> set[Node]:
        """The bindings of shapes and numbers, which a type or an inline scalar may name."""
        bound = (node for node in self.nodes if node.binding is not None)
        return {node for node in bound if type(node.var.ty) in NAMEABLE}

    @functools.cached_property
    def names_only_params(self) -> bool:
        """Whether no binding defines anything that a type could name."""
        casts = (node for node in self.nodes if type(node.binding) is relax.MatchCast)
        return not self.scalars and not any(node in self.defined_symbols for node in casts)

    def backwards(self, is_gone: Callable[[Node], bool]) -> Iterator[Node]:
        """The nodes, last first. The bodies of one that has gone by then are skipped."""
        limit = self.root.position
        for node in reversed(self.nodes):
            if node.position < limit:
                yield node
                if node.bodies and is_gone(node):
                    limit = node.start

    def function_around(self, node: Node) -> Node:
        """The innermost function that holds `node`."""
        return self._functions_by_scope[node.scope.function]

    @functools.cached_property
    def _functions_by_scope(self) -> dict[Scope, Node]:
        return {function.bodies[0].scope: function for function in self.functions}

    def owner_of(self, node: Node) -> Node:
        """The innermost `if` or function that holds `node`."""
        return self.owners[node.scope.body]

    @functools.cached_property
    def owners(self) -> dict[Scope, Node]:
        return {body.scope: node for node in (*self.nodes, self.root) for body in node.bodies}

    def inside(self, owner: Node) -> list[Node]:
        """Every node in the bodies of `owner`, at any depth."""
        return [step for step in self.steps[owner.start : owner.position] if type(step) is Node]

    def children(self, owner: Node) -> list[Node]:
        """The nodes in the bodies of `owner`, without those in any body within."""
        return self._outside_of((IF, FUNCTION), owner)

    def run_by(self, owner: Node) -> list[Node]:
        """The nodes that may run when `owner`'s bodies do, which leaves out closures' own."""
        return self._outside_of((FUNCTION,), owner)

    def _outside_of(self, kinds: tuple[Kind, ...], owner: Node) -> list[Node]:
        found, start, position = [], owner.start, owner.position
        while (position := position - 1) > start:
            if type(step := self.steps[position]) is Node:
                found.append(step)
                if step.kind in kinds:
                    position = step.start
        return found[::-1]

    def bottom_up(
        self, owner: Node, known: dict[Node, T], combine: Callable[[Node, list[Node]], T]
    ) -> T:
        """`combine(owner, children)`, once `known` has the same for each child that has bodies.

        Asking this of every owner in a nest visits each node once, and not once for each level.
        """
        order = [] if owner in known else [(owner, self.children(owner))]
        for _, children in order:  # which grows, each owner ahead of those within it
            order += [(c, self.children(c)) for c in children if c.bodies and c not in known]
        for each, children in reversed(order):
            known[each] = combine(each, children)
        return known[owner]

    def captures(self, owner: Node) -> dict[Node, None]:
        """The outer variables that the bodies of `owner` use, as an ordered set."""
        return self.bottom_up(owner, self._captures, self._captured_by)

    def _captured_by(self, owner: Node, children: list[Node]) -> dict[Node, None]:
        start, end = owner.start, owner.position
        return {
            used: None
            for child in children
            for used in (*self._captures.get(child, ()), *child.operands)
            # An enclosing function has a later position, though it is defined outside.
            if not start <= used.position <= end
        }


# What stands for the name of an op, where a value is no call of one.
FORMS = {IF: "if", FIELD: "field", TUPLE: "tuple", CALL: "call", LITERAL: "literal"}


def form(node: Node) -> str | None:
    return node.op or FORMS.get(node.kind)
