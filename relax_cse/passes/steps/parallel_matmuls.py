"""Makes one matmul of those that multiply one input by constant weights."""

import functools
from collections import defaultdict
from typing import Any

import numpy as np
from tvm import relax

from relax_cse.ir.graph import Node
from relax_cse.rewrite.driver import Matcher
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rewriter import Rewriter, Sweep
from relax_cse.rewrite.rule import rule, step
from relax_cse.rules.algebra import with_constant
from relax_cse.rules.terms import const, with_operands
from relax_cse.rules.weights import MATMUL, own_weight


@functools.partial(step, fast_math=True)
def merge_matmuls(sweep: Sweep) -> None:
    """matmul(x, v) + a and matmul(x, w) + b are slices of matmul(x, concat(v, w)) + concat(a, b)"""
    for rewriter in sweep.rewriters.values():
        # A write would let only some be replaced, and the merged matmul would then be cut down
        # again.
        matmuls = [node for node in rewriter.graph.nodes if node.op == MATMUL]
        if matmuls and not any(map(rewriter.effects.has_writes, matmuls)):
            _Merger(rewriter).run(matmuls)


class _Merger:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._members: dict[Node, tuple[list[Any], int]] = {}  # by last call: its group, and place

        @rule(MATMUL, "relax.add")
        def merge_matmuls(_: Any, graph: RuleGraph) -> Any:
            return self._slice(graph)

        self._matcher = Matcher(rewriter, [merge_matmuls])

    def run(self, matmuls: list[Node]) -> None:
        groups: defaultdict[Any, list[Any]] = defaultdict(list)
        for node in filter(self._rewriter.is_open, matmuls):
            if (found := self._member(node)) is not None:
                dtypes = str(found[2].dtype), str(node.expr.attrs.out_dtype)
                groups[node.operands[0], node.scope, found[0] is node, dtypes].append(found)
        for group in (each for each in groups.values() if len(each) > 1):
            group.sort(key=lambda member: member[0].position)
            self._members |= {member[0]: (group, at) for at, member in enumerate(group)}
        for node in sorted(self._members, key=lambda node: node.position):
            self._matcher.visit(node)

    def _member(self, matmul: Node) -> tuple[Node, Any, Any, Any] | None:
        """The last call of a linear layer, its matmul, its weights and any bias."""
        graph = self._matcher.graph
        weight = own_weight(graph, matmul.expr.args[1])
        if (
            weight is None
            or weight.ndim != 2
            or matmul.pattern is not None
            or matmul.operands[0].var is None
        ):
            return None
        user, *others = self._rewriter.graph.users.get(matmul, [matmul])
        if (
            not others
            and user.op == "relax.add"
            and user.scope is matmul.scope
            and self._rewriter.is_open(user)
        ):
            found = with_constant(graph, user.expr, "relax.add")
            if found and found.constant.shape == weight.shape[1:] and user.pattern is None:
                return user, matmul.expr, weight, found.constant
        return matmul, matmul.expr, weight, None

    def _slice(self, graph: RuleGraph) -> Any:
        if graph.site not in self._members:
            return None
        group, at = self._members.pop(graph.site)
        _, calls, weights, biases = zip(*group, strict=True)
        if at:
            first = graph.draft.value(group[0][0])
            if first.op != "relax.strided_slice":
                return None
            whole = first.operands[0].var
        else:
            whole = with_operands(
                calls[0], calls[0].args[0], const(np.hstack(weights), str(weights[0].dtype))
            )
            if biases[0] is not None:
                whole = relax.op.add(whole, const(np.hstack(biases), str(biases[0].dtype)))
        start = sum(each.shape[1] for each in weights[:at])
        last = len(graph.shape(calls[at])) - 1
        return relax.op.strided_slice(whole, [last], [start], [start + weights[at].shape[1]])
