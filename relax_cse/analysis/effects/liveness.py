"""What has to run though nothing uses its value, and what can therefore be dropped."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator

from relax_cse.analysis import casts, types
from relax_cse.analysis.effects.effects import Effects
from relax_cse.analysis.scalars import has_opaque_scalar
from relax_cse.ir.edits import Edits
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import CALL, CAST, IF, PARAM, RESULT, Node
from relax_cse.ir.program import Program
from relax_cse.ir.symbols import may_occur_in_types
from relax_cse.ops.facts import lookup


class Liveness:
    def __init__(self, program: Program, effects: Effects) -> None:
        self._program = program
        self._effects = effects
        self._checks_within: dict[Node, bool] = {}  # by owner

    def must_run(self, node: Node) -> bool:
        """Whether `node` has an effect, or makes a check that could fail."""
        if self._effects.barrier(node) or self._may_fail(node):
            return True
        if node.kind is not IF:
            return False
        return self._program.graph_of(node).bottom_up(node, self._checks_within, self._any_may_fail)

    def _may_fail(self, node: Node) -> bool:
        return self.checks(node) or has_opaque_scalar(node) or self._callee(node) in self._checking

    def _any_may_fail(self, _owner: Node, children: list[Node]) -> bool:
        return any(
            (child.kind is IF and self._checks_within[child]) or self._may_fail(child)
            for child in children
        )

    def unused(self, edits: Edits, may_drop: Callable[[Node], bool]) -> Iterator[Node]:
        """The bindings that nothing needs after the edits, of those that `may_drop` admits."""
        used = {edits.graph.root}
        live: set[Node] = set()
        bodies = {edits.graph.root.scope}  # those that stay
        for node in reversed(edits.in_order()):
            if node.scope.body not in bodies:
                continue
            if node not in used and node.kind is not RESULT and node.kind is not PARAM:
                if node.binding is None:
                    continue
                if not self._is_needed(node, edits, live) and may_drop(node):
                    yield node
                    continue
            live.add(node)
            used.update(edits.operands(node))
            if node.bodies:
                bodies.update(body.scope for body in edits.bodies(node))

    def _is_needed(self, node: Node, edits: Edits, live: set[Node]) -> bool:
        if node.scope.sealed:
            return True
        is_replaced = node in edits.replacements
        named = [handle(node.var)] if may_occur_in_types(node) else []
        if node.pattern is not None and not is_replaced:
            named += edits.graph.defined_symbols.get(node, [])
        if any(not live.isdisjoint(edits.users_by_type(var)) for var in named):
            return True
        return not is_replaced and self.must_run(node)

    def checks(self, node: Node) -> bool:
        """Whether `node` itself makes a check that could fail, leaving aside the bodies it runs."""
        if (pattern := node.pattern) is not None:
            given = node.operands[0].ty if node.kind is CAST else node.expr.ty
            fresh = self._program.graph_of(node).defined_symbols.get(node, [])
            if casts.match([pattern], [given], fresh) is None:
                return True
        if node.op == "relax.reshape":  # one that cannot be compiled is checked when it runs
            return any(types.extents(each.ty) is None for each in (node, node.operands[0]))
        if node.op == "relax.memory.view" and types.only_reshapes(node.expr):
            return False
        if node.kind is not CALL or self._effects.calls.is_plain(node.op):
            return (facts := lookup(node.op)) is not None and facts.asserts
        _, (name, function, kernel), args, _ = self._effects.calls.invocation(node)
        if function is None:
            facts = self._effects.calls.kernel_facts(kernel) if kernel else lookup(name)
            return facts is not None and facts.asserts
        params, result = function.bodies[0].params, function.bodies[0].result
        defined = self._program.graph_of(function).defined_symbols
        fresh = [symbol for param in params for symbol in defined.get(param, [])]
        return casts.match(
            [param.ty for param in params], [arg.ty for arg in args], fresh
        ) is None or not types.can_stand_for(result.ty, function.expr.ret_ty)

    def _callee(self, node: Node) -> Node | None:
        if node.kind is not CALL or self._effects.calls.is_plain(node.op):
            return None
        return self._effects.calls.invocation(node).callee.function

    @functools.cached_property
    def _checking(self) -> set[Node]:
        """The functions in which a check could fail, or in whose callees one could."""
        callers: defaultdict[Node | None, list[Node]] = defaultdict(list)
        pending = []
        for function in self._effects.called:
            for node in self._program.graph_of(function).run_by(function):
                callers[self._callee(node)].append(function)
                if self.checks(node):
                    pending.append(function)
        found = set()
        while pending:
            if (function := pending.pop()) not in found:
                found.add(function)
                pending += callers[function]
        return found
