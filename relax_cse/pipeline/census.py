"""Counts of what a module holds, and estimates of what running it costs."""

from collections import Counter
from typing import NamedTuple

from relax_cse.analysis.cost import size_in_bytes
from relax_cse.analysis.module import Analysis
from relax_cse.analysis.views import is_tensor_constant
from relax_cse.ir import trampoline
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import CALL, IF, Boundary, Graph, Node, Scope
from relax_cse.ir.program import Program, is_public
from relax_cse.ir.trampoline import Recursive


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
    distinct = {handle(node.expr.value): node for node in filter(is_tensor_constant, literals)}
    return sum(size_in_bytes(node.ty) for node in distinct.values())


def calls(program: Program) -> dict[str, int]:
    """By op, most frequent first. Calls of functions count under "call"."""
    nodes = (node for graph in program.graphs.values() for node in graph.nodes)
    counts = Counter(node.op or "call" for node in nodes if node.kind is CALL)
    return dict(sorted(counts.items(), key=lambda entry: (-entry[1], entry[0])))


def unused_parameters(program: Program) -> list[tuple[str, str, int]]:
    """The function, name and size of each. One that only defines a symbol is unused too."""
    found = []
    for name, graph in sorted(program.graphs.items()):
        for param in graph.root.bodies[0].params:
            if param not in graph.users:
                found.append((name, str(param.var.name), size_in_bytes(param.ty)))
    return found


class Work(NamedTuple):
    flops: int = 0
    bytes: int = 0  # of the results of calls


def work(analysis: Analysis) -> Work:
    """Of calling each public function once. An `if` counts as its costlier branch."""
    known: dict[Scope, Work] = {}

    def of_body(function: Node, index: int = 0) -> Recursive[Work]:
        body = function.bodies[index]
        if body.scope not in known:
            known[body.scope] = Work()  # which is what a recursive call counts as
            parts = [Work()]
            for node in (node for block in body.blocks for node in block.bindings):
                if node.kind is IF:
                    parts.append(max((yield of_body(node, 0)), (yield of_body(node, 1))))
                elif node.kind is CALL and (callee := callee_of(node)):
                    parts.append((yield of_body(callee)))
                elif node.kind is CALL:
                    parts.append(Work(analysis.costs.flops(node), size_in_bytes(node.ty)))
            known[body.scope] = Work(*map(sum, zip(*parts, strict=True)))
        return known[body.scope]

    def callee_of(call: Node) -> Node | None:
        calls = analysis.effects.calls
        return None if calls.is_plain(call.op) else calls.invocation(call).callee.function

    graphs = dict(sorted(analysis.program.graphs.items()))
    public = [graph for name, graph in graphs.items() if is_public(name, graph.root.expr)]
    totals = [trampoline.run(of_body(graph.root)) for graph in public or graphs.values()]
    return Work(*map(sum, zip(Work(), *totals, strict=True)))
