"""A set of merges, and the variable that each use should name because of them."""

import functools

from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import Graph, Node
from relax_cse.ir.symbols import Mentions, may_occur_in_types
from relax_cse.ir.walk import in_scope


class Merges:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.mentions = Mentions()
        self.survivors: dict[Node, Node] = {}  # each duplicate, and the variable it is bound to
        self.redirected: dict[Node, Node] = {}  # those of them whose uses follow
        self._closures = {function.bodies[0].scope: function for function in graph.functions}

    def add(self, duplicate: Node, survivor: Node) -> None:
        self.survivors[duplicate] = survivor
        if not may_occur_in_types(duplicate) or self._replaceable_everywhere(duplicate, survivor):
            self.redirected[duplicate] = survivor

    def operand(self, used: Node, user: Node) -> Node:
        """What `user` should name in place of `used`."""
        survivor = self.redirected.get(used)
        if survivor is None or user.scope.sealed or not in_scope(survivor, user):
            return used
        if user.scope.function is not used.scope.function:
            closure = self._closures[user.scope.function]
            if survivor not in self.graph.captures(closure):
                return used
        return survivor

    def _replaceable_everywhere(self, duplicate: Node, survivor: Node) -> bool:
        """A type must agree with its value, so such a variable is replaced in all uses or none."""
        if survivor.is_block_local and not duplicate.is_block_local:
            return False
        return self._last_closure_using.get(handle(duplicate.var), -1) < duplicate.position

    @functools.cached_property
    def _last_closure_using(self) -> dict[int, int]:
        """For each variable, where the last local function that uses it in any way begins."""
        starts: dict[int, int] = {}
        for function in self.graph.functions[:-1]:
            for node in self.graph.run_by(function):
                operands = [handle(each.var) for each in node.operands if each.var is not None]
                for var in (*operands, *self.mentions.of(node)):
                    starts[var] = max(starts.get(var, -1), function.start)
        return starts
