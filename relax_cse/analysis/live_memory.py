"""How many bytes of a function's own tensors are alive at each of its bindings."""

from collections.abc import Callable, Iterable

import numpy as np

from relax_cse.analysis.cost import size_in_bytes
from relax_cse.analysis.effects.effects import is_recomputed
from relax_cse.analysis.effects.outputs import is_local_reshape
from relax_cse.ir.graph import CALL, PARAM, TUPLE, Graph, Node
from relax_cse.ops.facts import Work, facts_of

WORTH_FREEING = 1 << 14  # bytes
_USABLE = 0.75  # of the peak. The planner leaves holes, and fusing takes away part of the peak.
_MAX_EPILOGUE = 8  # calls


class LiveMemory:
    """An estimate: each call but a reshape makes a tensor, which lives until its last use.

    Results are left out, since TVM plans no storage for them.
    """

    def __init__(self, graph: Graph) -> None:
        self._owners: dict[Node, Node] = {}  # of the storage that a view or an alias shows
        self._last_use: dict[Node, int] = {}
        for node in graph.nodes:
            for operand in node.operands:
                self._last_use[self._owner(operand)] = node.position
            if is_local_reshape(node):
                self._owners[node] = self._owner(node.operands[0])
        changes = np.zeros(len(graph.steps) + 1)
        returned = _leaves(graph.root.bodies[0].result.operands[0])
        for node, last in self._last_use.items():
            if node.kind is CALL and node not in returned:
                size = size_in_bytes(node.ty)
                changes[node.position] += size
                changes[last + 1] -= size
        self._live = np.cumsum(changes)
        self._peak = self._live.max()
        for node in graph.nodes:
            if node.binding is not None and is_recomputed(node):  # to save memory, so add none
                self._live[node.position] = self._peak

    def extend(self, value: Node, duplicate: Node) -> bool:
        """Keep `value` alive in the place of its `duplicate`, unless that may raise the peak."""
        value, size = self._owner(value), size_in_bytes(duplicate.ty)
        # What is made just ahead of the duplicate, and for it alone, goes with it.
        first = duplicate
        while feeding := [x for x in first.operands if x.kind is CALL and self._feeds(x, first)]:
            first = feeding[0]
        gap = self._live[self._last_use.get(value, value.position) + 1 : first.position]
        if gap.size and gap.max() + size > _USABLE * self._peak:
            return False
        gap += size
        return True

    def _feeds(self, operand: Node, user: Node) -> bool:
        return operand.position + 1 == user.position == self._last_use.get(operand)

    def _owner(self, node: Node) -> Node:
        return self._owners.get(node.definition, node.definition)


def _leaves(result: Node) -> set[Node]:
    found, pending = set(), [result]
    while pending:
        if (node := pending.pop().definition) not in found:
            found.add(node)
            pending += node.operands if node.kind is TUPLE else ()
    return found


def is_delayed_by_fusion(product: Node, users: Callable[[Node], Iterable[Node]]) -> bool:
    """Whether `FuseOps` would keep two transposed weights alive at once, as in a gated layer.

    It runs a matmul where its epilogue ends, which may be after another matmul that joins it.
    """
    epilogue, pending = {product}, [*users(product)]
    while pending and len(epilogue) < _MAX_EPILOGUE:
        node = min(pending, key=lambda each: each.position)
        if not _is_epilogue(node):
            return False
        joined = (_past_epilogue(each) for each in node.operands if each not in epilogue)
        if any(transposes_weight(x) and x.position > product.position for x in joined):
            return True
        epilogue.add(node)
        pending = [each for each in (*pending, *users(node)) if each not in epilogue]
    return False


def _past_epilogue(node: Node) -> Node:
    for _ in range(_MAX_EPILOGUE):
        node = node.operands[0] if _is_epilogue(node) else node
    return node


def transposes_weight(call: Node) -> bool:
    """Whether `call` is a matmul by a parameter that is transposed each time."""
    if call.op != "relax.matmul" or (weight := call.operands[1]).op != "relax.permute_dims":
        return False
    return weight.operands[0].definition.kind is PARAM and size_in_bytes(weight.ty) >= WORTH_FREEING


def _is_epilogue(node: Node) -> bool:
    return facts_of(node.op).work in (Work.ELEMENTWISE, Work.RESHAPE)
