"""The one loop of a check: it makes each call on both sides, and comes to a verdict."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import tvm

from relax_cse.check import evidence
from relax_cse.check.compare import Difference, Tolerance, Words, compare, in_words
from relax_cse.check.comparison import Comparison, finding, summary
from relax_cse.check.excuses import Excuses
from relax_cse.check.inputs.generation import Plan, is_enough
from relax_cse.check.inputs.values import Case
from relax_cse.check.jitter import Jitter
from relax_cse.check.outcomes import Outcome
from relax_cse.check.sides import Failure, Side


@dataclass
class Trials:
    """As it stands, for two modules that are built alike. `library.py` overrides some of it."""

    old: Side
    new: Side
    tolerance: Tolerance
    mods: Sequence[tvm.IRModule]  # which tell the results that no input can change
    words: Words = field(default_factory=Words)
    plan: Plan = field(default_factory=list)  # the calls so far
    results: list[Outcome] = field(default_factory=list)  # an error marks one that showed nothing

    def run(self, attempts: Iterable[Plan], probes: Plan) -> Comparison:
        """Each of the `attempts` is made only if the last were too few. The `probes` follow."""
        try:
            self.start()
        except Failure as failure:
            return Comparison("failed", str(failure))
        for attempt in attempts:
            if is_enough(self.plan, self.results):
                break
            for name, case in attempt:
                if (found := self._trial(name, case)) is not None:
                    return found
        for name, case in probes:
            if (found := self._trial(name, case, is_probe=True)) is not None:
                return found
        if doubt := evidence.doubt(self.plan, self.results, self.tolerance, self.mods):
            return finding(self.plan[doubt[0]], "inconclusive", doubt[1])
        return self.equal()

    def _trial(self, name: str, case: Case, is_probe: bool = False) -> Comparison | None:
        """A finding, or None if the check goes on."""
        try:
            if (wanted := self._wanted(name, case, is_probe)) is None:
                return None
            found = self.outcome(self.new, name, case)
            refusal, excuses = self.refusal(wanted, found), self.excuses(name, case)
            differences = [] if refusal else compare(wanted, found, self.tolerance)
            differences = excuses.remaining(differences)
            is_doubted = differences or excuses.is_noisy
            if is_doubted and compare(wanted, self.repeated(name, case), self.tolerance):
                reason = f"{self.words.old} differs from one run to the next"
                return finding((name, case), "inconclusive", reason)
        except Failure as failure:
            return finding((name, case), "failed", str(failure))
        if differences and excuses.is_drowned:
            reason = f"last bits decide what {self.words.old} gives, so no build can be held to it"
            return finding((name, case), "inconclusive", reason)
        if differences:
            return finding((name, case), "different", self.explained(differences[0], name, case))
        self.plan.append((name, case))
        void = "a difference due to rounding" if excuses.is_drowned else refusal
        self.results.append(Outcome.failed(void) if void else wanted)
        return None

    def _wanted(self, name: str, case: Case, is_probe: bool) -> Outcome | None:
        """None if a probe has gone beyond what the old side can take."""
        try:
            return self.outcome(self.old, name, case)
        except Failure:
            if not is_probe:
                raise
        self.old.restart()
        self.new.restart()
        return None

    def start(self) -> None:
        self.old.wait()
        self.new.wait()

    def equal(self) -> Comparison:
        return Comparison("equal", summary(self.plan, self.results, self.tolerance))

    def outcome(self, side: Side, name: str, case: Case, jitter: Jitter | None = None) -> Outcome:
        return side.call(name, case.arguments, jitter)

    def refusal(self, wanted: Outcome, found: Outcome) -> str | None:
        """Why the call is outside what the two sides must agree on, if it is."""
        return None

    def excuses(self, name: str, case: Case) -> Excuses:
        return Excuses(case, self.tolerance, lambda how: self.outcome(self.old, name, case, how))

    def repeated(self, name: str, case: Case) -> Outcome:
        """The old side's outcome once more. It may keep state, so all its calls are made afresh."""
        self.old.restart()
        for earlier in self.plan:
            self.outcome(self.old, *earlier)
        return self.outcome(self.old, name, case)

    def explained(self, difference: Difference, name: str, case: Case) -> str:
        return in_words(difference, self.words)
