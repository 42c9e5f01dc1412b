"""Counts of what a module holds, and estimates of what running it costs."""

from collections import Counter
from typing import NamedTuple

from relax_cse.analysis import parameters
from relax_cse.analysis.cost import size_in_bytes
from relax_cse.analysis.module import Analysis
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import CALL, IF, Body, Boundary, Graph, Node
from relax_cse.ir.program import Program, is_public
from relax_cse.support import trampoline
from relax_cse.support.trampoline import Recursive


def bindings(program: Program) -> int:
    return sum(graph.size for graph in program.graphs.values())


def depth(graph: Graph) -> int:
    """How deep its ifs and local functions nest."""
    level = deepest = 0
    for step in graph.steps:
        if type(step) is Boundary and not step.scope.is_dataflow:
            level += 1 if step.opens else -1
            deepest = max(deepest, level)
    return deepest - 1


def constant_bytes(program: Program) -> int:
    literals = (node for graph in program.graphs.values() for node in graph.literals)
    distinct = {handle(node.expr.value): node for node in literals if node.is_tensor_constant}
    return sum(size_in_bytes(node.ty) for node in distinct.values())


def calls(program: Program) -> dict[str, int]:
    """By op, most frequent first. Calls of functions count under "call"."""
    nodes = (node for graph in program.graphs.values() for node in graph.nodes)
    counts = Counter(node.op or "call" for node in nodes if node.kind is CALL)
    return dict(sorted(counts.items(), key=lambda entry: (-entry[1], entry[0])))


def unused_parameters(program: Program) -> list[tuple[str, str, int]]:
    """The function, name and size of each."""
    return [
        (name, str(param.var.name), size_in_bytes(param.ty))
        for name, graph in sorted(program.graphs.items())
        for param in parameters.unused(graph)
    ]


class Cost(NamedTuple):
    flops: int = 0
    bytes: int = 0  # of the results of calls


def cost(*analyses: Analysis) -> list[Cost]:
    """Of calling each public function of each module once. An `if` is its costlier branch."""
    of_ops: dict[int, Cost] = {}
    return [_Estimator(each, of_ops).total() for each in analyses]


class _Estimator:
    def __init__(self, analysis: Analysis, of_ops: dict[int, Cost]) -> None:
        self._analysis = analysis
        self._of_ops = of_ops  # by handle of the binding, which a pass seldom replaces
        self._of_bodies: dict[Body, Cost] = {}

    def total(self) -> Cost:
        graphs = dict(sorted(self._analysis.program.graphs.items()))
        public = [graph for name, graph in graphs.items() if is_public(name, graph.root.expr)]
        bodies = (graph.root.bodies[0] for graph in public or graphs.values())
        return _total([trampoline.run(self._of_body(body)) for body in bodies])

    def _of_body(self, body: Body) -> Recursive[Cost]:
        known, calls = self._of_bodies, self._analysis.effects.calls
        if body not in known:
            known[body] = Cost()  # which is what a recursive call counts as
            parts = []
            for node in (node for block in body.blocks for node in block.bindings):
                if node.kind is IF:
                    true, false = map(self._of_body, node.bodies)
                    parts.append(max((yield true), (yield false)))
                elif node.kind is not CALL:
                    continue
                elif calls.is_plain(node.op):
                    if (key := handle(node.binding)) not in self._of_ops:
                        self._of_ops[key] = self._of_call(node)
                    parts.append(self._of_ops[key])
                elif callee := calls.invocation(node).callee.function:
                    parts.append((yield self._of_body(callee.bodies[0])))
                else:
                    parts.append(self._of_call(node))
            known[body] = _total(parts)
        return known[body]

    def _of_call(self, call: Node) -> Cost:
        return Cost(self._analysis.costs.flops(call), size_in_bytes(call.ty))


def _total(parts: list[Cost]) -> Cost:
    return Cost(*map(sum, zip(Cost(), *parts, strict=True)))
