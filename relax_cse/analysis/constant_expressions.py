"""The bindings whose values could be worked out, and stored, before the program runs."""

from collections.abc import Callable, Sequence

import tvm
from tvm import relax, tirx

from relax_cse.analysis import constants, types
from relax_cse.analysis.cost import size_in_bytes
from relax_cse.analysis.hazards import Hazard, hazards
from relax_cse.analysis.kernels import kernel_may_trap
from relax_cse.analysis.module import Analysis
from relax_cse.ir.ffi import type_leaves
from relax_cse.ir.graph import CALL, FIELD, LITERAL, TUPLE, Graph, Node
from relax_cse.ops.facts import facts_of, lookup
from relax_cse.ops.reasons import Obstacle, Reason

_SCALARS = (tirx.IntImm, tirx.FloatImm, tvm.ir.StringImm)


class ConstantExpressions:
    """No value is over `largest` bytes, unless it takes the place of a constant that large.

    With `may_rearrange`, it may also be as large as all its operands together.
    """

    def __init__(
        self,
        graph: Graph,
        analysis: Analysis,
        largest: int,
        failure: Callable[[Node], Reason | None],
        may_rearrange: bool = False,
    ) -> None:
        self._may_rearrange = may_rearrange
        self._graph = graph
        self._analysis = analysis
        self._effects = analysis.effects
        self._largest = largest
        self._failure = failure
        # Each expression, in program order, with the hazards that only evaluating it will settle.
        self.hazards: dict[Node, Sequence[Hazard]] = {}
        self.refusals: dict[Node, Obstacle] = {}
        self._frees: dict[Node, int] = {}  # the size of a constant that only this one uses
        for node in graph.nodes:
            if (node.kind is CALL or node.kind is FIELD) and all(
                self._is_known(operand, node) for operand in read_by(node)
            ):
                self._consider(node)

    def inputs(self, node: Node) -> list[Node]:
        """The other expressions that `node` reads."""
        return [each.definition for each in leaves(node) if each.definition in self.hazards]

    def growth(self, node: Node) -> int:
        return max(0, size_in_bytes(node.ty) - self._frees[node])

    def _is_known(self, operand: Node, user: Node) -> bool:
        definition = operand.definition
        is_renamed = operand is not definition and type(operand.ty) is not relax.ShapeType
        if is_renamed and not types.can_stand_for(definition.ty, operand.ty):
            return False  # the user was typed after a cast, which this value may fail
        if definition.kind is TUPLE:
            fields = definition.operands
            return all(f.definition.kind is not TUPLE and self._is_known(f, user) for f in fields)
        if definition.kind is not LITERAL:
            if definition not in self.hazards:
                return facts_of(user.op).takes_shape and _is_static_shape(operand)
            return not self._effects.result_written(definition)
        if not definition.is_tensor_constant:
            is_kernel = user.op == "relax.call_tir" and operand is user.operands[0]
            return is_kernel or type(definition.expr) in _SCALARS or _is_static_shape(operand)
        tensor = definition.expr.value
        is_plain = definition.ty.vdevice is None and constants.is_readable(tensor)
        return is_plain and not self._effects.is_written_constant(tensor)

    def _consider(self, node: Node) -> None:
        if node.binding is None or node.pattern is not None or node.scope.sealed or node.origin:
            return
        if not _is_static_tensor(node.ty) or (node.kind is CALL and not self._is_computable(node)):
            return
        frees = max((self._freed(each) for each in leaves(node)), default=0)
        found = hazards(node)
        read = sum(size_in_bytes(each.ty) for each in {*leaves(node)}) if self._may_rearrange else 0
        if written := self._effects.result_written(node):
            self.refusals[node] = written
        elif size_in_bytes(node.ty) > max(self._largest, frees, read):
            self.refusals[node] = Obstacle(Reason.TOO_LARGE, node)
        elif self._effects.may_be_pooled(node.ty):
            self.refusals[node] = Obstacle(Reason.RESULT_WRITTEN, node)
        elif (failure := self._failure(node)) or found is None:
            self.refusals[node] = Obstacle(failure or Reason.NOT_EVALUATED, node)
        elif not all(map(_may_be_safe, found)):
            self.refusals[node] = Obstacle(Reason.UNDEFINED, node)
        else:
            self.hazards[node] = [each for each in found if each.operand.definition in self.hazards]
            self._frees[node] = frees

    def _is_computable(self, call: Node) -> bool:
        if self._effects.barrier(call):
            return False
        if call.op == "relax.call_tir":
            kernel = self._effects.calls.invocation(call).callee.kernel
            return kernel is not None and not kernel_may_trap(kernel)
        facts = lookup(call.op)
        if facts is None or facts.aliases:  # what passes its operand on is a marker, or a view
            return False
        return len(read_by(call)) == len(call.operands) or _is_static_tensor(call.operands[0].ty)

    def _freed(self, operand: Node) -> int:
        definition = operand.definition
        if len(self._graph.users[operand]) > 1 or len(self._graph.users[definition]) > 1:
            return 0
        if not definition.is_tensor_constant:
            return self._frees.get(definition, 0)
        return (
            size_in_bytes(definition.ty)
            if self._analysis.is_named_once(definition.expr.value)
            else 0
        )


def read_by(node: Node) -> Sequence[Node]:
    """The operands whose values matter."""
    return node.operands if facts_of(node.op).reads_first else node.operands[1:]


def leaves(node: Node) -> list[Node]:
    return [
        leaf
        for operand in read_by(node)
        for leaf in (operand.definition.operands if operand.definition.kind is TUPLE else [operand])
    ]


def _is_static_shape(node: Node) -> bool:
    return type(node.ty) is relax.ShapeType and types.static_extents(node.ty) is not None


def _is_static_tensor(ty: object) -> bool:
    """Or a tuple of them."""
    return all(
        type(leaf) is relax.TensorType
        and leaf.vdevice is None
        and types.dtype_of(leaf) != ""
        and types.static_extents(leaf) is not None
        for leaf in type_leaves(ty)
    )


def _may_be_safe(hazard: Hazard) -> bool:
    definition = hazard.operand.definition
    if definition.kind is not LITERAL:
        return True
    return definition.is_tensor_constant and hazard.is_safe(definition.expr.value.numpy())
