"""The changes that a pass has decided on in one function, and what each use names after them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import FUNCTION, Graph, Node
from relax_cse.ir.symbols import Mentions, may_occur_in_types
from relax_cse.ir.walk import in_same_function, in_scope


class Rewrite(NamedTuple):
    """A new value: `build(type, *names)`, given the new function's names for `operands`."""

    operands: Sequence[Node]
    build: Callable[..., Any]


class Edits:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.mentions = Mentions()
        # A duplicate is bound to its replacement, and its users name that wherever they may.
        self.replacements: dict[Node, Node] = {}
        self.respelled: set[Node] = set()  # duplicates that take their replacement's type
        self.rewrites: dict[Node, Rewrite] = {}  # of bindings, and of inline literals
        self.dropped: set[Node] = set()
        self.promoted: dict[Node, str] = {}  # block-local variables to output, and by what name
        self.hoisted: dict[Node, Node] = {}  # bindings, and the `if` that each moves ahead of
        self.symbols: dict[int, Any] = {}  # by handle, the symbol to name in its place

    def __bool__(self) -> bool:
        return bool(self.nodes() or self.symbols)

    def nodes(self) -> set[Node]:
        return {*self.replacements, *self.rewrites, *self.dropped, *self.promoted, *self.hoisted}

    def operand(self, used: Node, user: Node) -> Node:
        """What `user` should name in place of `used`."""
        replacement = self.replacements.get(used)
        if replacement is None or user.scope.sealed:
            return used
        if not (
            in_scope(replacement, user)
            or replacement in self.promoted
            or replacement in self.hoisted
        ):
            return used
        if not in_same_function(user, used):
            closure = self.graph.function_around(user)
            if replacement not in self.graph.captures(closure):
                return used
        return replacement

    def operands(self, node: Node) -> list[Node]:
        """What `node` names once the edits are made."""
        if node in self.replacements:
            return [self.replacements[node]]
        used = self.rewrites[node].operands if node in self.rewrites else node.operands
        return [self.operand(operand, node) for operand in used]

    def can_replace_in_types(self, duplicate: Node, replacement: Node) -> bool:
        """Types must agree with values, so they follow a merge everywhere or forbid it."""
        if not may_occur_in_types(duplicate):
            return True
        var = handle(duplicate.var)
        if replacement.is_block_local and not duplicate.is_block_local and self.users_by_type(var):
            return False
        return self.is_only_named_in_body(var, duplicate)

    def is_only_named_in_body(self, var: int, definition: Node) -> bool:
        """Whether no closure's types name `var`. They would have to capture its replacement."""
        function = definition.scope.function
        users = self.users_by_type(var)
        return all(user.scope.function is function and user.kind is not FUNCTION for user in users)

    def users_by_type(self, var: int) -> list[Node]:
        """The nodes whose types or scalars name the variable with this handle."""
        return self._users_by_type.get(var, [])

    @functools.cached_property
    def _users_by_type(self) -> dict[int, list[Node]]:
        users: dict[int, list[Node]] = {}
        for node in self.graph.nodes:
            for var in self.mentions.of(node):
                users.setdefault(var, []).append(node)
        return users
