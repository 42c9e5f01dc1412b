"""Whose storage a value may share, one step back at a time."""

from collections.abc import Iterable, Sequence

from relax_cse.analysis import types
from relax_cse.analysis.constants import ConstantNumbers
from relax_cse.analysis.effects.calls import Calls, Place, Root
from relax_cse.analysis.effects.views import may_become_constant
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import CALL, FUNCTION, IF, LITERAL, PARAM, Node
from relax_cse.ir.program import Program


class Sharing:
    """The edges all point to earlier values, so they never form a cycle."""

    def __init__(self, program: Program, calls: Calls, constants: ConstantNumbers) -> None:
        self._program = program
        self._calls = calls
        self._constants = constants
        # By number. Until all writes are known, any constant may turn out to be written.
        self.written_constants: set[int] | None = None
        # Functions that the module itself may call, and so pass anything to.
        self.called: dict[Node, None] = {}
        for graph in program.graphs.values():
            distinct = {handle(node.expr): node for node in graph.globals}.values()
            mentioned = filter(None, (program.resolve(node).function for node in distinct))
            self.called.update(dict.fromkeys([*mentioned, *graph.functions[:-1]]))

    def sources(self, function: Node, place: Place) -> Sequence[Place]:
        """What `place` may hold or view, as far as can be seen from inside `function`."""
        if isinstance(place, Root):
            return ()
        if is_input(place, function):
            is_plain = function not in self.called and not types.holds_object(place.ty)
            return (Root.OUTSIDE,) if is_plain else (*Root,)
        if place.origin is not None:
            return (place.origin,)
        if may_become_constant(place) and self._may_be_written(place):
            return (Root.OUTSIDE, *self._calls.may_view(place))
        if place.kind is CALL:
            if types.is_immutable(place.ty):
                return ()
            return [*self._calls.effect(place).shares, *self._calls.may_view(place)]
        if place.kind is IF:
            return [body.result for body in place.bodies]
        if place.kind is FUNCTION:
            return list(self._program.graph_of(place).captures(place))
        if place.kind is LITERAL:  # a constant lives on between calls, and equal ones may be pooled
            return (Root.OUTSIDE,) if self._may_be_written(place) else ()
        return place.operands

    def behind(self, function: Node, starts: Iterable[Place]) -> dict[Place, None]:
        """`starts` and their sources, direct or not, as far back as the inputs of `function`."""
        found: dict[Place, None] = {}
        pending = list(starts)
        while pending:
            place = pending.pop()
            if place not in found:
                found[place] = None
                if not is_input(place, function):
                    pending += self.sources(function, place)
        return found

    def _may_be_written(self, node: Node) -> bool:
        written = self.written_constants
        if not written:
            return written is None and (node.kind is CALL or node.is_tensor_constant)
        constant = self._calls.constant(node)
        return constant is not None and self._constants.of(constant.value) in written


def is_input(place: Place, function: Node) -> bool:
    """Whether `place` exists before `function` is called, so that a caller can name it."""
    if isinstance(place, Root):
        return True
    return place.kind is PARAM or place.scope.function is not function.bodies[0].scope
