"""The record of each rewrite, and of each that was held back."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import ALIAS, Node
from relax_cse.ops.reasons import Obstacle, Reason
from relax_cse.rewrite.names import described, owner_of

_WHY = {
    Reason.IMPURE: "{subject} has side effects",
    Reason.WRITES: "{subject} writes in place",
    Reason.RANDOM: "{subject} is a random draw",
    Reason.STATEFUL: "{subject} depends on hidden state",
    Reason.ALLOCATES: "{subject} allocates storage of its own",
    Reason.COLLECTIVE: "{subject} is a collective, which every worker must issue",
    Reason.CHECKPOINT: "{subject} marks a checkpoint",
    Reason.UNKNOWN: "nothing is known about what {subject} calls (see relax_cse.declare)",
    Reason.EXEMPT: "{subject} is exempt",
    Reason.CHECKS: "{subject} makes a check that could fail",
    Reason.OPERAND_WRITTEN: "{subject} may be overwritten in between by {culprit}",
    Reason.RESULT_WRITTEN: "{subject} may be overwritten in place by {culprit}",
    Reason.CONSTANT_WRITTEN: "{subject} holds or reads a constant that may be written in place",
    Reason.KILLED: "{subject} may be freed by {culprit}",
    Reason.OUT_OF_SCOPE: "{subject} is not in scope where it would be needed",
    Reason.TYPE: "the type of {subject} does not say all that is needed",
    Reason.RECOMPUTED: "{subject} is a checkpoint's deliberate recomputation",
    Reason.SEALED: "its function is Primitive, Composite, Codegen or exempt",
    Reason.OUTPUT: "{subject} is an output, and keeps storage of its own",
    Reason.CHEAP: "{subject} costs less to repeat than to store",
    Reason.ABSORBED: "{subject} is a transpose that a library's matmul can take along, if unshared",
    Reason.MEMORY: "{subject} is cheap, and to share it would raise the peak of live memory",
    Reason.TOO_LARGE: "storing {subject} would go over the budget for constants",
    Reason.UNDEFINED: "{subject} divides by zero, or indexes out of range",
    Reason.NOT_EVALUATED: "{subject} could not be evaluated",
}


@dataclass(frozen=True)
class Decision:
    """What became of a binding that a rule matched. It holds no part of the module."""

    function: str
    """The global function that holds both bindings."""
    variable: str
    """The variable that was matched. Empty if the subject is a whole function, or is inline."""
    twin: str
    """The earlier variable that it repeats. Empty if the rule gives a new expression, or none."""
    reason: Reason
    explanation: str
    """The decision and its reason, in plain words."""
    line: int | None = field(default=None, compare=False)
    """Of the later binding, in the source that it was parsed from."""
    twin_line: int | None = field(default=None, compare=False)
    # The handles of the two variables, which tell them from namesakes while their module lives.
    _handles: tuple[int, int] = field(default=(0, 0), compare=False, repr=False)
    pass_name: str = field(default="", compare=False)
    rule: str = field(default="", compare=False)

    @property
    def merged(self) -> bool:
        """Whether the rewrite was made."""
        return self.reason is Reason.EQUAL

    def to_dict(self) -> dict[str, Any]:
        shown = {name: each for name, each in vars(self).items() if not name.startswith("_")}
        return shown | {"reason": self.reason.value}

    def __str__(self) -> str:
        return self.explanation


@dataclass
class Record:
    """What our passes have said since it was opened."""

    decisions: list[Decision] = field(default_factory=list)
    rewrites: list[int] = field(default_factory=list)  # how many, for each pass


_records: contextvars.ContextVar[tuple[Record, ...]] = contextvars.ContextVar(
    "relax_cse.records", default=()
)


@contextlib.contextmanager
def recording() -> Iterator[Record]:
    record = Record()
    token = _records.set((*_records.get(), record))
    try:
        yield record
    finally:
        _records.reset(token)


@contextlib.contextmanager
def record_decisions() -> Iterator[list[Decision]]:
    """Collect, in program order, the decisions of the passes that this thread runs in the block."""
    with recording() as record:
        yield record.decisions


class Verdict(NamedTuple):
    """A decision, while its nodes live."""

    node: Node | None  # None for the whole function
    earlier: Node | None = None
    obstacle: Obstacle | None = None
    rule: str = ""

    @property
    def position(self) -> int:
        return self.node.position if self.node else 0


def is_recording() -> bool:
    return bool(_records.get())


def publish(pass_name: str, function: str, verdicts: Iterable[Verdict]) -> None:
    """Put verdicts into words, if anyone is recording."""
    if records := _records.get():
        decisions = [decision_of(pass_name, function, each) for each in verdicts]
        for record in records:
            record.decisions += decisions


def publish_rewrites(count: int) -> None:
    for record in _records.get():
        record.rewrites.append(count)


def decision_of(pass_name: str, function: str, verdict: Verdict) -> Decision:
    node, earlier, obstacle, rule = verdict
    subject = _describe(node) if node else f"function `{function}`"
    if earlier:
        words = f"{subject} repeats {_describe(earlier)}" + ", and now reuses it" * (not obstacle)
    else:
        words = f"{subject} {'matches' if obstacle else 'is rewritten by'} the rule `{rule}`"
    if obstacle:
        words += ", but " + _WHY[obstacle.reason].format(
            subject=_describe(obstacle.subject) if obstacle.subject else "a constant that it reads",
            culprit=_describe(obstacle.culprit) if obstacle.culprit else "a caller",
        )
    (name, line, address), (other, other_line, other_address) = map(_identity, (node, earlier))
    reason = obstacle.reason if obstacle else Reason.EQUAL
    places = line, other_line, (address, other_address)
    return Decision(function, name, other, reason, words, *places, pass_name, rule)


def _identity(node: Node | None) -> tuple[str, int | None, int]:
    if node is None or node.var is None:
        return "", None, 0
    return owner_of(str(node.var.name)), _line(node), handle(node.var)


def _line(node: Node) -> int | None:
    # A variable that is a binding's whole value has the span of its own definition.
    value = None if node.kind is ALIAS else node.expr
    for part in node.binding, value, node.var:
        if part is not None and (line := getattr(part.span, "line", 0)) > 0:
            return int(line)
    return None


def _describe(node: Node) -> str:
    # TVMScript names the result of a bare call `_`.
    if node.var is not None and node.var.name not in ("", "_"):
        return described(node.var)
    if node.op is None and not node.operands:
        return "an inline value"
    for callee in node.operands[:1]:
        name = getattr(callee.expr, "global_symbol", getattr(callee.expr, "name_hint", None))
        if name and callee.var is None:
            return f"a call of `{name}`"
    return f"a call of `{node.op}`" if node.op else "an unnamed value"
