"""A set of merges, and the variable that each use should name because of them."""

import functools

from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import FUNCTION, Graph, Node
from relax_cse.ir.symbols import Mentions, may_occur_in_types
from relax_cse.ir.walk import in_scope


class Merges:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.mentions = Mentions()
        self.survivors: dict[Node, Node] = {}  # by duplicate, in program order
        self.respelled: set[Node] = set()  # duplicates that take their survivor's type

    def operand(self, used: Node, user: Node) -> Node:
        """What `user` should name in place of `used`."""
        survivor = self.survivors.get(used)
        if survivor is None or user.scope.sealed or not in_scope(survivor, user):
            return used
        if user.scope.function is not used.scope.function:
            closure = self.graph.function_around(user)
            if survivor not in self.graph.captures(closure):
                return used
        return survivor

    def can_replace_in_types(self, duplicate: Node, survivor: Node) -> bool:
        """Types must agree with values, so they follow a merge everywhere or forbid it."""
        if not may_occur_in_types(duplicate):
            return True
        users = self._users_by_type.get(handle(duplicate.var), [])
        if users and survivor.is_block_local and not duplicate.is_block_local:
            return False
        function = duplicate.scope.function
        return all(user.scope.function is function and user.kind is not FUNCTION for user in users)

    @functools.cached_property
    def _users_by_type(self) -> dict[int, list[Node]]:
        users: dict[int, list[Node]] = {}
        for node in self.graph.inside(self.graph.root):
            for var in self.mentions.of(node):
                users.setdefault(var, []).append(node)
        return users
