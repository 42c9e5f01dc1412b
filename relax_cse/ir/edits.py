"""The changes that a pass has decided on in one function, and what each use names after them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import FUNCTION, Body, Graph, Node
from relax_cse.ir.symbols import Mentions, may_occur_in_types
from relax_cse.ir.walk import in_same_function, in_scope


class Rewrite(NamedTuple):
    """A new value: `build(type, *operands, *bodies)`, as the new function has those.

    If it is a `SeqExpr`, its blocks are spliced in ahead of the binding.
    """

    operands: Sequence[Node]
    build: Callable[..., Any]
    bodies: Sequence[Body] = ()
    ty: Any = None  # if the variable is to have another, which its users must expect

    @classmethod
    def to(cls, value: Any) -> "Rewrite":
        """A value that is ready as it is."""
        return cls((), lambda _: value)


class Edits:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.mentions = Mentions()
        # A duplicate is bound to its replacement, and its users name that wherever they may.
        self.replacements: dict[Node, Node] = {}
        self.respelled: set[Node] = set()  # duplicates that take their replacement's type
        self.rewrites: dict[Node, Rewrite] = {}  # of bindings, and of inline literals
        self.values: dict[Node, Node] = {}  # the new node that each binding is now bound to
        self.inserted: dict[Node, list[Node]] = {}  # new nodes, by the binding that they precede
        self.dropped: set[Node] = set()
        self.promoted: dict[Node, str] = {}  # block-local variables to output, and by what name
        self.demoted: set[Node] = set()  # outputs of a block that only the block uses
        self.hoisted: dict[Node, Node] = {}  # bindings, and the `if` that each moves ahead of
        self.symbols: dict[int, Any] = {}  # by handle, the symbol to name in its place
        self.signature: tuple[list[Any], Any] | None = None  # new parameters and result type
        self.new_users_by_type: dict[int, list[Node]] = {}

    def __bool__(self) -> bool:
        return bool(self.nodes() or self.symbols or self.signature)

    def nodes(self) -> set[Node]:
        changed = self.replacements, self.rewrites, self.values
        return self.dropped.union(*changed, self.promoted, self.demoted, self.hoisted)

    def in_order(self, start: int = 0) -> list[Node]:
        """The nodes from position `start` on, and the new ones among them."""
        old = [step for step in self.graph.steps[start:] if type(step) is Node]
        new = self.inserted
        return [each for node in old for each in (*new.get(node, ()), node)] if new else old

    def bodies(self, node: Node) -> Sequence[Body]:
        """Those that `node` holds once the edits are made."""
        if node in self.rewrites:
            return self.rewrites[node].bodies
        return () if node in self.replacements else node.bodies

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
        used = (self.rewrites.get(node) or self.values.get(node, node)).operands
        if self.replacements.keys().isdisjoint(used):
            return [*used]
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
        return self._users_by_type.get(var, []) + self.new_users_by_type.get(var, [])

    @functools.cached_property
    def _users_by_type(self) -> dict[int, list[Node]]:
        users: dict[int, list[Node]] = {}
        for node in self.graph.nodes:
            for var in self.mentions.of(node):
                users.setdefault(var, []).append(node)
        return users
