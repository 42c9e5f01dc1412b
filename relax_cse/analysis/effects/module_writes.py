"""Finds every write in a module, and enters it in the log of each function that it concerns."""

import functools
from collections.abc import Iterable, Sequence

from relax_cse.analysis import types
from relax_cse.analysis.constants import ConstantNumbers
from relax_cse.analysis.effects.aliases import Sharing
from relax_cse.analysis.effects.calls import Calls, Effect, Place, Root
from relax_cse.analysis.effects.summaries import summarise
from relax_cse.analysis.effects.write_log import Write, WriteLog
from relax_cse.ir.graph import CALL, FIELD, FUNCTION, PARAM, Graph, Node, Scope
from relax_cse.ir.program import Program


class ModuleWrites:
    def __init__(self, program: Program, calls: Calls, numbers: ConstantNumbers) -> None:
        self.logs: dict[Scope, WriteLog] = {}  # only for functions in which something is written
        self.constants: set[int] = set()  # the numbers of those that are written
        self.constant_layouts: set[tuple[str, tuple[int, ...]]] = set()  # their dtypes and shapes
        self._program = program
        self.calls = calls
        self._numbers = numbers
        self._sharing = Sharing(program, calls, numbers)
        self.called = self._sharing.called
        self._written_results: set[Node] = set()  # functions whose callers write to the result
        self._caches: dict[Node, Place] = {}  # the result of an append, and the cache that it is
        summarise(program, calls, self._sharing)
        for graph in program.graphs.values():
            self._record_calls(graph)
            self._record_returned_closures(graph)
        self._record_callers()
        self._sharing.written_constants = self.constants

    def _record_calls(self, graph: Graph) -> None:
        suspects = {op for op in graph.ops if not self.calls.is_plain(op)}
        if not suspects:
            return
        for node in graph.nodes:
            if node.kind is CALL and node.op in suspects and not self.calls.only_computes(node):
                effect = self.calls.effect(node)
                function = graph.function_around(node)
                write = Write(node.position, node, effect.kills)
                for targets in self._targets(node, effect, function):
                    self._record(function, write, targets)

    def _targets(self, call: Node, effect: Effect, function: Node) -> Iterable[Sequence[Place]]:
        if effect.leaks:
            return [effect.writes]
        if len(effect.inside) == 1 and self._gives_back(call, given := effect.inside[0]):
            self._caches[call] = self._cache_of(given)
        hidden = [each for each in effect.inside if self._is_hosts_object(each, function)]
        return [[Root.HIDDEN if place in hidden else place] for place in effect.writes]

    def _gives_back(self, call: Node, given: Place) -> bool:
        return types.holds_object(call.ty) and {*self.calls.effect(call).shares} == {given}

    def _cache_of(self, given: Place) -> Place:
        if isinstance(given, Root):
            return given
        return self._caches.get(given.definition, given.definition)

    def _is_hosts_object(self, given: Place, function: Node) -> bool:
        """A view that the host passes in beside such a cache shows rows that are filled already."""
        cache = self._cache_of(given)
        while isinstance(cache, Node) and cache.kind is FIELD:
            cache = cache.operands[0].definition
        is_param = isinstance(cache, Node) and cache.kind is PARAM
        return is_param and function not in self._sharing.called

    def _record_returned_closures(self, graph: Graph) -> None:
        """Whoever is handed a closure may run it, and so write to what it has captured."""
        root = graph.root
        if len(graph.functions) > 1 or "relax.make_closure" in graph.ops:
            for place in self._sharing.behind(root, [root.bodies[0].result]):
                if isinstance(place, Node) and self._is_closure_that_writes(place):
                    self._record(root, _by_caller(root), [place])

    def _is_closure_that_writes(self, node: Node) -> bool:
        if node.op == "relax.make_closure":
            function = self._program.resolve(node.operands[0]).function
            if function is None:
                return True
        elif node.kind is FUNCTION:
            function = node
        else:
            return False
        # A closure that it returns in turn may be the one that writes.
        graph = self._program.graph_of(function)
        nests = any(
            inner.kind is FUNCTION or inner.op == "relax.make_closure"
            for inner in graph.run_by(function)
        )
        return nests or bool(self.calls.summaries[function].writes)

    def _record_callers(self) -> None:
        """A caller may write to an argument, and then see whether the result is a view of it."""
        if self.logs:
            for function, summary in self.calls.summaries.items():
                if summary.shares:
                    self._record(function, _by_caller(function), [Root.OUTSIDE])

    def _record(self, function: Node, write: Write, targets: Sequence[Place]) -> None:
        """Record a write, and follow it into the results of the functions that it reaches."""
        pending = [(function, write, targets)]
        while pending:
            function, write, targets = pending.pop()
            for place in self._log(function).record(write, targets):
                if isinstance(place, Root):
                    continue
                if (constant := self.calls.constant(place)) is not None:
                    tensor = constant.value
                    self.constants.add(self._numbers.of(tensor))
                    self.constant_layouts.add((str(tensor.dtype), tuple(tensor.shape)))
                callee = self._function_behind(place)
                if callee is not None and callee not in self._written_results:
                    self._written_results.add(callee)
                    pending.append((callee, _by_caller(callee), [callee.bodies[0].result]))

    def _function_behind(self, node: Node) -> Node | None:
        """The Relax function that `node` calls, or that it is and so hands to some caller."""
        if node.kind is CALL:
            return self.calls.invocation(node).callee.function
        return self._program.resolve(node).function

    def _log(self, function: Node) -> WriteLog:
        scope = function.bodies[0].scope
        if scope not in self.logs:
            self.logs[scope] = WriteLog(functools.partial(self._sharing.sources, function))
        return self.logs[scope]


def _by_caller(function: Node) -> Write:
    return Write(function.position, None, kills=False)
