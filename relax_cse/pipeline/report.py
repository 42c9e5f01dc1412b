"""What a run of passes did, as data and as text."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relax_cse.rewrite.decisions import Decision
from relax_cse.support import tables

_MAX_LISTED = 20


@dataclass(frozen=True)
class Stage:
    """One run of one pass."""

    name: str
    changed: bool
    rewrites: int | None
    """None for a pass that is not ours, and so does not say."""
    bindings_before: int
    bindings_after: int
    seconds: float


@dataclass(frozen=True)
class UnusedParameter:
    function: str
    name: str
    bytes: int


@dataclass(frozen=True)
class Report:
    """It holds no part of any module."""

    stages: tuple[Stage, ...]
    calls_before: dict[str, int]
    """By op. Calls of functions count under "call"."""
    calls_after: dict[str, int]
    flops_saved: int
    bytes_saved: int
    """Of the tensors that calls produce. Both savings are estimates for one run."""
    fusions: int
    merges: tuple[Decision, ...]
    refusals: tuple[Decision, ...]
    """From the last run of each pass."""
    unused_parameters: tuple[UnusedParameter, ...]
    converged: bool = True
    """False if a run to a fixed point was stopped by its bound on rounds."""
    rewrites: tuple[Decision, ...] = ()
    """All that were made, in order. `merges` has those that reuse an earlier variable."""

    @property
    def rules(self) -> dict[str, int]:
        """How many rewrites each rule has made, most first."""
        return dict(Counter(each.rule for each in self.rewrites).most_common())

    def to_dict(self) -> dict[str, Any]:
        """Plain data, which `json.dumps` takes."""
        fields = {each.name: _plain(getattr(self, each.name)) for each in dataclasses.fields(self)}
        return fields | {"rules": self.rules}

    def __str__(self) -> str:
        parts = [
            self._pass_table(),
            self._rule_table(),
            self._op_table(),
            "\n".join(findings(self)),
        ]
        unused = sorted(self.unused_parameters, key=lambda each: -each.bytes)
        lines = [f"{each.function}: `{each.name}` ({amount(each.bytes, 'B')})" for each in unused]
        parts.append(_listing("Unused parameters", lines))
        parts.append(_listing("Kept", [f"{each.function}: {each}" for each in self.refusals]))
        return "\n\n".join(filter(None, parts))

    def _pass_table(self) -> str:
        rows: list[Sequence[object]] = [("Pass", "Rewrites", "Bindings", "After", "ms")]
        for stage in self.stages:
            rewrites = stage.rewrites
            rows.append(
                (
                    stage.name.removeprefix("relax_cse."),
                    ("some" if stage.changed else 0) if rewrites is None else rewrites,
                    stage.bindings_before,
                    stage.bindings_after,
                    f"{1000 * stage.seconds:.1f}",
                )
            )
        return _table(rows)

    def _rule_table(self) -> str:
        return _table([("Rule", "Rewrites"), *self.rules.items()]) if self.rewrites else ""

    def _op_table(self) -> str:
        changed = [row for row in op_rows(self) if row[1] != row[2]]
        return _table([("Op", "Before", "After"), *changed, ("all calls", *total_calls(self))])


def op_rows(report: Report) -> list[tuple[str, int, int]]:
    before, after = report.calls_before, report.calls_after
    return [
        (op.removeprefix("relax."), before.get(op, 0), after.get(op, 0)) for op in before | after
    ]


def total_calls(report: Report) -> tuple[int, int]:
    return sum(report.calls_before.values()), sum(report.calls_after.values())


def findings(report: Report) -> list[str]:
    """What the counts of ops do not show."""
    saved = f"{amount(report.flops_saved, 'FLOP')} and {amount(report.bytes_saved, 'B')}"
    lines = [f"Each run saves about {saved} of intermediate results."]
    if report.fusions:
        lines.append(f"Chains fused into kernels: {report.fusions}.")
    if not report.converged:
        lines.append("The bound on rounds stopped the passes before they were done.")
    return lines


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [*map(_plain, value)]
    if isinstance(value, Decision):
        return value.to_dict()
    if isinstance(value, Stage | UnusedParameter):
        return dataclasses.asdict(value)
    return dict(value) if isinstance(value, dict) else value


def _table(rows: Sequence[Sequence[object]]) -> str:
    return tables.as_text(tables.table(rows[0], rows[1:]))


def _listing(title: str, lines: list[str]) -> str:
    shown = lines[:_MAX_LISTED]
    if len(lines) > len(shown):
        shown.append(f"and {len(lines) - len(shown)} more")
    return "\n  ".join([f"{title}:", *shown]) if lines else ""


def amount(number: float, unit: str) -> str:
    for prefix in "", "k", "M", "G":
        if abs(number) < 999.5:
            return f"{number:.3g} {prefix}{unit}"
        number /= 1000
    return f"{number:.3g} T{unit}"
