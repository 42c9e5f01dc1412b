"""Whose storage a value may share, one step back at a time."""

from collections.abc import Iterable, Sequence

from relax_cse.analysis import types, views
from relax_cse.analysis.calls import Calls, Place, Root
from relax_cse.analysis.constants import ConstantNumbers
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
            mentioned = filter(None, map(program.relax_function, graph.globals))
            self.called.update(dict.fromkeys([*mentioned, *graph.functions[:-1]]))

    def sources(self, function: Node, place: Place) -> Sequence[Place]:
        """What `place` may hold or view, as far as can be seen from inside `function`."""
        if isinstance(place, Root):
            return ()
        if _is_input(place, function):
            is_plain = function not in self.called and not types.holds_object(place.ty)
            return (Root.OUTSIDE,) if is_plain else (*Root,)
        if place.origin is not None:
            return (place.origin,)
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

    def inputs_behind(self, starts: Iterable[Place], function: Node) -> list[Place]:
        """The places behind `starts` that a caller of `function` can name."""
        inputs = []
        seen: set[Place] = set()
        pending = list(starts)
        while pending:
            place = pending.pop()
            if place not in seen:
                seen.add(place)
                if isinstance(place, Root) or _is_input(place, function):
                    inputs.append(place)
                else:
                    pending += self.sources(function, place)
        return inputs

    def _may_be_written(self, literal: Node) -> bool:
        written = self.written_constants
        if not views.is_tensor_constant(literal):
            return False
        return written is None or self._constants.of(literal.expr.value) in written


def _is_input(node: Node, function: Node) -> bool:
    """Whether `node` is a parameter of `function`, or is captured by it."""
    return node.kind is PARAM or node.scope.function is not function.bodies[0].scope
