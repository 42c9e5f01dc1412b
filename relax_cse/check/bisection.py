"""Finds the rewrite at which `Optimize` first changes a result."""

import bisect as search
import difflib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm

from relax_cse.check.comparison import Comparison
from relax_cse.check.equivalence import check_equivalent
from relax_cse.pipeline.optimize import optimize
from relax_cse.rewrite.decisions import Decision


@dataclass(frozen=True)
class Culprit:
    number: int
    """`Optimize(rewrite_limit=number)` gives `after`, and one less gives `before`."""
    decision: Decision
    before: tvm.IRModule
    after: tvm.IRModule
    comparison: Comparison

    @property
    def diff(self) -> str:
        old, new = (each.script().splitlines() for each in (self.before, self.after))
        return "\n".join(difflib.unified_diff(old, new, "before", "after", n=2, lineterm=""))

    def __str__(self) -> str:
        made = self.decision
        place = f"Rewrite {self.number}, by rule `{made.rule}` of {made.pass_name}"
        return f"{place}, in `{made.function}`: {made}\n{self.diff}\nResults are {self.comparison}"


def bisect(
    mod: tvm.IRModule,
    compare: Callable[[tvm.IRModule, tvm.IRModule], Comparison] = check_equivalent,
    **options: Any,
) -> Culprit | None:
    """The rewrite that makes `Optimize(**options)` change a result of `mod`, or None if none does.

    Raises:
        ValueError: `compare` cannot tell whether the results are the same.
    """
    whole, report = optimize(mod, **options)
    total = len(report.rewrites)

    @functools.cache
    def after(count: int) -> tuple[tvm.IRModule, Comparison]:
        result = whole if count == total else optimize(mod, **options | {"rewrite_limit": count})[0]
        return result, compare(mod, result)

    if not total or after(total)[1]:
        return None
    # A module that fails to build counts as changed, unless the input does too.
    for count in total, 0:
        if (found := after(count)[1]).verdict == "different":
            break
        if found.verdict == "inconclusive" or (not count and not found):
            raise ValueError(f"the comparison is {found}")
    number = search.bisect(range(1, total), False, key=lambda count: not after(count)[1]) + 1
    before = optimize(mod, **options | {"rewrite_limit": number - 1})[0]
    return Culprit(number, report.rewrites[number - 1], before, *after(number))
