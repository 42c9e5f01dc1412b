"""The finding of a check, and its words."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from relax_cse.check.compare import Tolerance
from relax_cse.check.inputs.generation import Plan
from relax_cse.check.inputs.values import Case
from relax_cse.check.outcomes import Outcome


@dataclass(frozen=True)
class Comparison:
    """The finding of `check_equivalent`. It is true only if the verdict is "equal"."""

    verdict: Literal["equal", "different", "inconclusive", "failed"]
    explanation: str
    function: str | None = None  # that the finding concerns
    inputs: tuple[Any, ...] | None = field(default=None, repr=False, compare=False)
    unchecked: str = ""  # what could not be compared for want of a reference, and how to get one

    def __bool__(self) -> bool:
        return self.verdict == "equal"

    def __str__(self) -> str:
        place = f" in `{self.function}`" if self.function else ""
        return f"{self.verdict}{place}: {self.explanation}" + (
            f". {self.unchecked}" if self.unchecked else ""
        )


def finding(call: tuple[str, Case], verdict: Any, explanation: str) -> Comparison:
    name, case = call
    flags = f"with the flags {list(case.flags)}, " if case.flags else ""
    return Comparison(verdict, flags + explanation, name, case.arguments)


def summary(plan: Plan, results: Sequence[Outcome], tolerance: Tolerance) -> str:
    how = "within the tolerance" if tolerance.rtol or tolerance.atol else "bit for bit"
    calls = sum(result.error is None for result in results)
    names = ", ".join(f"`{name}`" for name in dict(plan))
    return f"{how}, in {calls} call{'s' * (calls != 1)} of {names}"
