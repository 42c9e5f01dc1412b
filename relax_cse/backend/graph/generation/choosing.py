"""Puts a generated kernel in the place of each float32 matmul, convolution, attention and norm."""

from collections.abc import Callable
from typing import Any

from tvm import relax

from relax_cse.backend.graph.generation import absorbing, writers
from relax_cse.backend.graph.generation.site import Site, is_plain
from relax_cse.backend.graph.generation.writers import Writer
from relax_cse.backend.kernels.operands import Inexpressible
from relax_cse.backend.targets import Registers
from relax_cse.ir.graph import Node
from relax_cse.rewrite.driver import Matcher
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rewriter import Rewriter, Sweep
from relax_cse.rewrite.rule import Rule, rule, step


def steps(registers: Registers) -> list[Rule]:
    packed: dict[Any, Any] = {}  # so that a tied weight is packed and stored once

    def choose(sweep: Sweep, chosen: dict[str, Writer]) -> None:
        for rewriter in sweep.rewriters.values():
            _replace_heads(rewriter, chosen, lambda *place: Site(registers, packed, *place))

    @step
    def generate_attention(sweep: Sweep) -> None:
        if any("relax.nn.softmax" in graph.ops for graph in sweep.program.graphs.values()):
            choose(sweep, {"relax.matmul": writers.attend})

    @step
    def generate_kernels(sweep: Sweep) -> None:
        choose(sweep, writers.BY_OP)

    return [generate_attention, generate_kernels]


def _replace_heads(
    rewriter: Rewriter, chosen: dict[str, Writer], site: Callable[..., "Site"]
) -> None:
    taken: set[Node] = set()
    chains: dict[Node, tuple[Node, list[Node]]] = {}  # by last call
    for head in (
        node for node in rewriter.graph.nodes if node.op in chosen and rewriter.is_open(node)
    ):
        tensors = (each.ty for each in (head, *head.operands))
        if head.pattern is None and all(is_plain(ty, None) for ty in tensors):
            chain = absorbing.followers(rewriter, head, taken)
            taken.update(chain)
            chains[[head, *chain][-1]] = head, chain

    def generate(_: Any, graph: RuleGraph) -> Any:
        head, chain = chains.pop(graph.site, (None, []))
        if head is None:
            return None
        place = site(graph, head, chain)
        try:
            name = chosen[head.op or ""](place)
        except Inexpressible:
            if chain:  # the head alone may yet do
                alone.append(head)
            return None
        kernel, arguments = place.code.finish(name)
        ops = dict.fromkeys((each.op or "").rpartition(".")[2] for each in chain)
        label = "_".join([name.replace(" ", "_"), *ops])
        return relax.call_tir(graph.kernel(label, kernel), arguments, graph.site.ty)

    alone: list[Node] = []
    if chains:
        matcher = Matcher(
            rewriter,
            [rule(*{node.op or "" for node in chains})(generate), rule(*chosen)(generate)],
        )
        for last in sorted(chains, key=lambda node: node.position):
            matcher.visit(last)
            while alone:
                chains[alone[-1]] = alone[-1], []
                matcher.visit(alone.pop())
