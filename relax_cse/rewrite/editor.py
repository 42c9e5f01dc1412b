"""The verbs by which a pass changes a function, and the checks that every such change must pass.

A pattern rule's result goes through `Replacer`, which refuses what is unsafe. A pass or a step
decides for itself, and then says so in these verbs. They are checked together when the function is
written, so a fault in a pass is an error and never a wrong program.
"""

from collections.abc import Iterable, Iterator

import tvm
from tvm import relax

from relax_cse.analysis import types
from relax_cse.analysis.effects.effects import Effects
from relax_cse.ir.edits import Edits, Rewrite
from relax_cse.ir.graph import CALL, Graph, Node
from relax_cse.ir.walk import in_same_function, in_scope, may_name
from relax_cse.ir.write import write


class Editor:
    """`edits` is for reading what has been decided so far."""

    def __init__(self, graph: Graph, effects: Effects | None = None) -> None:
        self.edits = Edits(graph)
        self._effects = effects
        self._forwarded: dict[Node, None] = {}

    def forward(self, node: Node, source: Node, takes_type: bool = False) -> None:
        """The users of `node` name the earlier `source` in its place."""
        self.edits.replacements[node] = source
        self.edits.hoisted.pop(node, None)
        self._forwarded[node] = None
        if takes_type:
            self.edits.respelled.add(node)

    def take_back(self, node: Node) -> Node | None:
        """Undoes a `forward`, and returns its source if there was one."""
        self._forwarded.pop(node, None)
        return self.edits.replacements.pop(node, None)

    def replace(self, node: Node, rewrite: Rewrite) -> None:
        """`node`, which is a binding or an inline literal, gets a new value."""
        self.edits.rewrites[node] = rewrite

    def rebind(self, node: Node, value: Node, inserted: Iterable[Node] = ()) -> None:
        """As `replace`, for a value that is a node already, and with new bindings ahead of it."""
        self.edits.values[node] = value
        if inserted:
            self.edits.inserted[node] = [*inserted]

    def move_before(self, node: Node, target: Node) -> None:
        self.edits.hoisted[node] = target

    def drop(self, node: Node) -> None:
        self.edits.dropped.add(node)

    def make_output(self, node: Node, name: str) -> None:
        """Its dataflow block gives it out, under this name."""
        self.edits.promoted[node] = name

    def make_local(self, node: Node) -> None:
        self.edits.demoted.add(node)

    def replace_symbol(self, symbol: int, size: tvm.ir.Expr) -> None:
        self.edits.symbols[symbol] = size

    def set_signature(self, params: list[relax.Var], result: tvm.ir.Type) -> None:
        self.edits.signature = params, result

    def written(self) -> relax.Function:
        """The function with the changes made: the very same, if there are none."""
        if not self.edits:
            return self.edits.graph.root.expr
        for node, fault in self._faults():
            name = getattr(node.var, "name", "an inline value")
            raise RuntimeError(f"a change to `{name}` in `{self.edits.graph.name}` {fault}")
        return write(self.edits)

    def _faults(self) -> Iterator[tuple[Node, str]]:
        edits = self.edits
        for node in self._forwarded:
            if fault := self._fault_of_forward(node, edits.replacements[node]):
                yield node, fault
        for node, rewrite in edits.rewrites.items():
            own = (operand for operand in rewrite.operands if in_same_function(operand, node))
            if any(operand.position > node.position for operand in own):
                yield node, "names a variable that is defined later"
        for node, target in edits.hoisted.items():
            if node.scope.sealed or not in_same_function(node, target):
                yield node, "moves it out of its function, or within a sealed one"
            if not all(self._precedes(operand, node, target) for operand in edits.operands(node)):
                yield node, "moves it ahead of an operand"
        for node in edits.demoted:
            if any(user.scope is not node.scope for user in edits.graph.users.get(node, ())):
                yield node, "hides it from a user outside its block"

    def _fault_of_forward(self, node: Node, source: Node) -> str | None:
        edits, effects = self.edits, self._effects
        if node.scope.sealed:
            return "is made in a sealed function"
        is_moved = source in edits.hoisted or source in edits.promoted or node in edits.dropped
        if not (is_moved or in_scope(source, node) or may_name(edits.graph, source, node)):
            return "names a variable that is out of scope"
        if not types.are_identical(source.ty, node.ty) and types.contradicts(source.ty, node.ty):
            return "gives it another type"
        if (
            effects
            and node.kind is CALL
            and (effects.barrier(node) or effects.result_written(node))
        ):
            return "drops an effect, or shares storage that is written"
        return None

    def _precedes(self, operand: Node, node: Node, target: Node) -> bool:
        if operand.var is None or not in_same_function(operand, node):
            return True
        operand = self.edits.replacements.get(operand, operand)
        if (ahead_of := self.edits.hoisted.get(operand)) is not None:
            return ahead_of.start <= target.start
        return operand.position < target.start
