"""Finds the pass, and within one of ours the rewrite, that first changes a result."""

import bisect as search
import difflib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi

from relax_cse.check.comparison import Comparison
from relax_cse.check.equivalence import check_equivalent
from relax_cse.pipeline.optimize import Optimize
from relax_cse.rewrite.decisions import Decision, record_decisions
from relax_cse.rewrite.recipe import PREFIX
from relax_cse.rewrite.rewriter import limited

Compare = Callable[[tvm.IRModule, tvm.IRModule], Comparison]


@dataclass(frozen=True)
class Culprit:
    number: int
    """Of the rewrite within its pass, or 0 if the pass is not ours.

    `Optimize(rewrite_limit=number)` gives `after`, and one less gives `before`.
    """
    decision: Decision | None
    before: tvm.IRModule
    after: tvm.IRModule
    comparison: Comparison
    pass_name: str = ""
    position: int = 0
    """Of that pass in the pipeline, with any `Sequential` within it spelt out."""

    @property
    def diff(self) -> str:
        old, new = (each.script().splitlines() for each in (self.before, self.after))
        return "\n".join(difflib.unified_diff(old, new, "before", "after", n=2, lineterm=""))

    def __str__(self) -> str:
        place = f"Pass {self.position}, {self.pass_name}"
        if (made := self.decision) is not None:
            place = f"Rewrite {self.number}, by rule `{made.rule}` of {made.pass_name}"
            place += f", in `{made.function}`: {made}"
        return f"{place}\n{self.diff}\nResults are {self.comparison}"


def bisect(
    mod: tvm.IRModule,
    compare: Compare | tvm.transform.Pass = check_equivalent,
    *,
    pipeline: tvm.transform.Pass | None = None,
    **options: Any,
) -> Culprit | None:
    """What makes a pipeline change a result of `mod`, or None if nothing does.

    Args:
        compare: Is given `mod`, and what the pipeline has made of it so far.
        pipeline: A `Sequential` or another pass, which may also stand in the place of `compare`.
        options: Those of `Optimize`, which is the pipeline if none is given.

    Raises:
        ValueError: `compare` cannot tell whether the results are the same.
    """
    if isinstance(compare, tvm.transform.Pass):
        pipeline, compare = compare, check_equivalent
    if pipeline is not None and (options or not isinstance(pipeline, tvm.transform.Pass)):
        raise TypeError("pipeline must be a pass, and goes without the options of Optimize")
    passes = [Optimize(**options)] if pipeline is None else _flattened(pipeline)
    stages, rewrites = [mod], []
    for transform in passes:
        with record_decisions() as decisions:
            stages.append(_applied(transform, stages[-1]))
        rewrites.append([each for each in decisions if each.merged])

    @functools.cache
    def after(count: int) -> Comparison:
        return compare(mod, stages[count])

    if tvm_ffi.structural_equal(mod, stages[-1]) or after(len(passes)):
        return None
    # A module that fails to build counts as changed, unless the input does too.
    for count in len(passes), 0:
        if (found := after(count)).verdict == "different":
            break
        if found.verdict == "inconclusive" or (not count and not found):
            raise ValueError(f"the comparison is {found}")
    position = _first_failing(len(passes), after) - 1
    transform, made = passes[position], rewrites[position]
    place = str(transform.info.name), position
    whole = Culprit(0, None, stages[position], stages[position + 1], after(position + 1), *place)

    @functools.cache
    def cut(count: int) -> tvm.IRModule:
        with limited(count):
            return _applied(transform, whole.before)

    @functools.cache
    def after_cut(count: int) -> Comparison:
        return whole.comparison if count == len(made) else compare(mod, cut(count))

    # A pass of the user's may run some of ours, and be at fault itself.
    is_ours = whole.pass_name.startswith(PREFIX)
    if not made or not (is_ours or after_cut(0)):
        return whole
    number = _first_failing(len(made), after_cut)
    return Culprit(
        number, made[number - 1], cut(number - 1), cut(number), after_cut(number), *place
    )


def _first_failing(last: int, comparison: Callable[[int], Comparison]) -> int:
    """Of 1 to `last`, which is known to fail."""
    return search.bisect(range(1, last), False, key=lambda count: not comparison(count)) + 1


def _flattened(transform: tvm.transform.Pass) -> list[tvm.transform.Pass]:
    """Each is still in a `Sequential`, which is what heeds the `PassContext`."""
    if not isinstance(transform, tvm.transform.Sequential):
        return [transform]
    found = []
    for inner in transform.passes:
        if isinstance(inner, tvm.transform.Sequential) and inner.info.name == "sequential":
            found += _flattened(inner)
        else:
            found.append(tvm.transform.Sequential([inner], name=inner.info.name))
    return found


def _applied(transform: tvm.transform.Pass, mod: tvm.IRModule) -> tvm.IRModule:
    return transform(mod.clone())  # a pass may change its input
