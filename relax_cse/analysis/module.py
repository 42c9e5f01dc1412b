"""All that is known of one module, shared by the passes that leave it as it is."""

import contextlib
import contextvars
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import tvm

from relax_cse.analysis.cost import Costs
from relax_cse.analysis.effects.effects import Effects
from relax_cse.analysis.effects.liveness import Liveness
from relax_cse.analysis.effects.outputs import holds
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import CALL, FUNCTION, LITERAL, PARAM
from relax_cse.ir.program import Program, functions_of
from relax_cse.ir.type_graph import Known


class Analysis:
    def __init__(
        self, program: Program, exempt: frozenset[str], last: "Analysis | None" = None
    ) -> None:
        self.program = program
        self.shapes: Known[list[Any]] = last.shapes if last else {}  # of types, which passes keep
        self.exempt = exempt

    @functools.cached_property
    def effects(self) -> Effects:
        return Effects(self.program, self.exempt)

    @functools.cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.program, self.effects)

    @functools.cached_property
    def costs(self) -> Costs:
        return Costs(self.effects.calls)

    def is_named_once(self, tensor: object) -> bool:
        return self._mentions[handle(tensor)] <= 1

    @functools.cached_property
    def _mentions(self) -> Counter[int]:
        literals = (node for graph in self.program.graphs.values() for node in graph.literals)
        return Counter(handle(node.expr.value) for node in literals if node.is_tensor_constant)

    def is_isolated(self, name: str) -> bool:
        """Whether the function writes nothing, and each tensor that it gives is new and its own."""
        result = self.program.graphs[name].root.bodies[0].result
        calls, seen, pending = self.effects.calls, set(), [*result.operands]
        if self.effects.has_writes(result):
            return False
        while pending:
            node = pending.pop().definition
            if node in seen or node.kind in (PARAM, LITERAL, FUNCTION):
                return False
            made = calls.invocation(node) if node.kind is CALL else None
            if made and made.operand is not None and made.callee.kernel is None:
                return False  # a function, which may give a constant
            seen.add(node)
            pending += holds(node, calls)
        return True

    def describes(self, mod: tvm.IRModule) -> bool:
        """A pass that is written in Python may change a module in place, so look inside."""
        old, new = self.program.functions, functions_of(mod)
        return old.keys() == new.keys() and all(handle(old[n]) == handle(new[n]) for n in old)


_latest: contextvars.ContextVar[list[Analysis] | None] = contextvars.ContextVar(
    "relax_cse.analysis", default=None
)


@contextlib.contextmanager
def sharing_analyses() -> Iterator[None]:
    """Within the block, `analyse` builds on its last answer. Nothing is kept after it."""
    outer = _latest.get()
    token = _latest.set([] if outer is None else outer)
    try:
        yield
    finally:
        _latest.reset(token)


def analyse(mod: tvm.IRModule, exempt: frozenset[str] | None = None) -> Analysis:
    """`exempt` is None for a caller to which it makes no difference."""
    latest = _latest.get()
    last = latest[0] if latest else None
    if exempt is None:
        exempt = last.exempt if last else frozenset()
    if last and last.exempt == exempt and last.program.mod.same_as(mod) and last.describes(mod):
        return last
    earlier = last.program.graphs.values() if last else ()
    analysis = Analysis(Program(mod, exempt, earlier), exempt, last)
    if latest is not None:
        latest[:] = [analysis]
    return analysis
