"""Whether a merge that is safe is also a gain, for the passes that come after this one."""

import bisect
import functools
from collections.abc import Sequence

import tvm

from relax_cse.analysis.cost import CHEAP, size_in_bytes
from relax_cse.analysis.effects.outputs import is_local_reshape, is_sure_view
from relax_cse.analysis.live_memory import WORTH_FREEING, LiveMemory
from relax_cse.ir.graph import ALIAS, CALL, Node
from relax_cse.ir.walk import in_scope
from relax_cse.ops.reasons import Reason
from relax_cse.rewrite.rewriter import Rewriter


class Scales:
    """For the merges of one function in one sweep."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._costs = rewriter.analysis.costs

    def reason_to_keep(self, node: Node, replacement: Node, users: Sequence[Node]) -> Reason | None:
        source = replacement.definition if replacement.kind is ALIAS else replacement
        # As an output of its block, a view would be a copy.
        if not in_scope(replacement, node) and is_sure_view(source):
            return Reason.CHEAP
        # Duplicates that meet in one user are fused into one kernel either way.
        if all(_reads(user, source) for user in users):
            return None
        if self._costs.is_free_to_repeat(node, users):
            return Reason.CHEAP
        earlier_users = self._rewriter.graph.users.get(source, [])
        is_absorbed = _is_absorbed(node, users) or _is_absorbed(source, earlier_users)
        if is_absorbed and self._may_be_offloaded(source, node):
            return Reason.ABSORBED
        return Reason.MEMORY if self._raises_peak(source, node) else None

    def _may_be_offloaded(self, source: Node, node: Node) -> bool:
        """A library's matmul takes a transpose along only if nothing else uses that."""
        target = tvm.target.Target.current(allow_none=True)
        is_gpu = target is not None and "gpu" in target.keys
        return is_gpu or not self._spans_opaque_call(source, node)

    def _raises_peak(self, source: Node, node: Node) -> bool:
        """Costly work is shared whatever it keeps alive."""
        is_cheap = self._costs.work(node) in CHEAP and not is_local_reshape(node)
        if not is_cheap or size_in_bytes(node.ty) < WORTH_FREEING:
            return False
        return not self._spans_opaque_call(source, node) and not self._memory.extend(source, node)

    def _spans_opaque_call(self, first: Node, second: Node) -> bool:
        """Across a cache, a collective or offloaded code, the gain in calls is all that is sure."""
        calls = self._opaque_calls
        return bisect.bisect(calls, first.position) < bisect.bisect(calls, second.position)

    @functools.cached_property
    def _opaque_calls(self) -> list[int]:
        calls = self._rewriter.effects.calls
        return [
            node.position
            for node in self._rewriter.graph.nodes
            if node.kind is CALL and not calls.is_plain(node.op) and not calls.only_computes(node)
        ]

    @functools.cached_property
    def _memory(self) -> LiveMemory:
        return LiveMemory(self._rewriter.graph)


def _is_absorbed(node: Node, users: Sequence[Node]) -> bool:
    """Whether `node` is the transpose in a `matmul(x, permute_dims(w))`, and nothing else."""
    if node.op != "relax.permute_dims" or not node.is_block_local or len(users) != 1:
        return False
    return users[0].op == "relax.matmul" and users[0].operands[1] is node


def _reads(user: Node, value: Node) -> bool:
    lists = [each.operands for each in user.operands if each.var is None]
    return any(value in operands for operands in (user.operands, *lists))
