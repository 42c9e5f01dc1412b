"""Runs two modules on the same inputs, and reports the first difference."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from relax_cse.backend.build import build, check_module
from relax_cse.check import chains, evidence, outcomes
from relax_cse.check.chains import Chain
from relax_cse.check.comparison import Comparison, finding, summary
from relax_cse.check.inputs.generation import (
    Plan,
    UnknownTypeError,
    generate,
    is_enough,
    plans,
)
from relax_cse.check.inputs.given import Inputs, check_numbers, check_sizes, given_cases
from relax_cse.check.outcomes import Outcome, Tolerance
from relax_cse.ir.ffi import collect, handle
from relax_cse.ir.program import entry_points
from relax_cse.support.arguments import flag
from relax_cse.support.isolation import ChildError, isolated


def check_equivalent(
    before: tvm.IRModule,
    after: tvm.IRModule,
    inputs: Inputs | None = None,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    seed: int = 0,
    sizes: Mapping[str, int] | None = None,
    schedule: bool = False,
    timeout: float = 600.0,
    functions: Sequence[str] | None = None,
    calls: Chain | None = None,
) -> Comparison:
    """Build both modules alike for this CPU, and compare every public function of `before`.

    Args:
        inputs: The arguments of `main`, or a dict of arguments by function. A function that has
            none is run on seeded ones.
        rtol, atol: As for `numpy.isclose`, for floats. If both are 0, the bits must be the same.
        seed: For the arguments that are generated.
        sizes: Values for symbolic sizes, by name, in the arguments that are generated.
        schedule: As for `build`. It runs large models faster, but fusing may change last bits.
        timeout: The seconds that one build or one call may take.
        functions: The names of those to compare, in place of all.
        calls: A chain of calls to compare, in place of single ones. It is given a dict of the
            built functions, once for each module, and may pass the result of one to another.
    """
    check_module("before", before)
    check_module("after", after)
    flag("schedule", schedule)
    check_numbers(rtol=rtol, atol=atol, seed=seed, timeout=timeout)
    tolerance = Tolerance(rtol, atol)
    modules = Modules(before, after, tolerance, schedule, timeout, chosen=functions)
    if calls is None:
        return modules.compare(inputs, seed, sizes or {})
    if not callable(calls):
        raise TypeError(f"calls must be a function, not {type(calls).__name__}")
    if inputs is not None or sizes:
        raise ValueError("calls gives the arguments itself, so it goes without inputs and sizes")
    return modules.follow(calls)


def _has_computed_branch(mod: tvm.IRModule) -> bool:
    """Only the conditions that are parameters of public functions are sure to go both ways."""
    flags = {handle(param) for each in entry_points(mod).values() for param in each.params}
    branches = (each for f in mod.functions.values() for each in collect(f, relax.If))
    return any(handle(branch.cond) not in flags for branch in branches)


@dataclass
class Modules:
    """Two modules, and how to run them."""

    before: tvm.IRModule
    after: tvm.IRModule
    tolerance: Tolerance
    schedule: bool = False
    timeout: float = 600.0
    is_finite: bool = False  # whether to leave out NaNs and infinities
    chosen: Sequence[str] | None = None

    def compare(self, inputs: Inputs | None, seed: int, sizes: Mapping[str, int]) -> Comparison:
        names = self._names()
        given = given_cases(self.before, names, inputs)
        check_sizes(self.before, names, sizes)
        if missing := sorted(names - entry_points(self.after).keys()):
            return Comparison("different", "`after` has no such public function", missing[0])
        doubts = []
        for name in [name for name in names if name not in given]:
            try:
                next(generate(self.before, name, seed, sizes))
            except UnknownTypeError as error:
                doubts.append(Comparison("inconclusive", f"{error}; pass `inputs`", name))
                names.remove(name)
        result = self._run(plans(self.before, names, given, seed, sizes, self.is_finite))
        if result and doubts:
            return doubts[0]
        if result and _has_computed_branch(self.before):
            caveat = "; a branch whose condition is computed may not have run"
            return dataclasses.replace(result, explanation=result.explanation + caveat)
        return result

    def follow(self, chain: Chain) -> Comparison:
        names = self._names()
        if missing := sorted(names - entry_points(self.after).keys()):
            return Comparison("different", "`after` has no such public function", missing[0])

        def run(label: str) -> tuple[list[chains.Step], str | None]:
            def job() -> Iterator[Any]:
                machine = self._machine(getattr(self, label))
                yield None
                yield chains.recorded(chain, machine, names)

            try:
                return [*isolated(job, self.timeout)][-1]  # type: ignore[no-any-return]
            except ChildError as error:
                raise ChildError(f"`{label}` {error}") from None

        try:
            (old, error), (new, _) = run("before"), run("after")
            found = self._parting(old, new)
            if found is not None and self._parting(old, run("before")[0]) is not None:
                return Comparison("inconclusive", "`before` differs from one run to the next")
        except ChildError as failure:
            return Comparison("failed", str(failure))
        return self._judged(old, error) if found is None else found

    def _parting(self, old: list[chains.Step], new: list[chains.Step]) -> Comparison | None:
        for number, (a, b) in enumerate(zip(old, new, strict=False), 1):
            other = f"`after` has `{b.name}` called" if a.name != b.name else None
            if found := other or self._difference(a.outcome, b.outcome):
                return finding(a[:2], "different", f"in call {number} of the chain, {found}")
        if len(old) != len(new):
            return Comparison("different", f"the chain makes {len(old)} calls, then {len(new)}")
        return None

    def _judged(self, steps: list[chains.Step], error: str | None) -> Comparison:
        """Of a chain in which the two modules agree."""
        plan, results = [each[:2] for each in steps], [each.outcome for each in steps]
        if error := error or (results[-1].error if results else None):
            return Comparison("inconclusive", f"the chain ended early with {error}")
        values = (x for each in results for x in (each.results | each.written).values())
        if all(isinstance(each, str) for each in values):
            return Comparison("inconclusive", "no call of the chain gave a value to compare")
        if doubt := evidence.doubt(plan, results, self.tolerance, [self.before, self.after]):
            return finding(plan[doubt[0]], "inconclusive", doubt[1])
        return Comparison("equal", summary(plan, results, self.tolerance))

    def _names(self) -> list[str]:
        public = [*entry_points(self.before)]
        if not public:
            raise ValueError("before has no public Relax function to run")
        if self.chosen is None:
            return public
        if not isinstance(self.chosen, list | tuple):
            raise TypeError(f"functions must be a list of names, not {self.chosen!r}")
        if not self.chosen or any(name not in public for name in self.chosen):
            raise ValueError(f"functions is {self.chosen}, but the public functions are {public}")
        return [*dict.fromkeys(self.chosen)]

    def _machine(self, mod: tvm.IRModule) -> Any:
        # A generic CPU has no fused multiply-add, whose use would depend on the kernel.
        target = "llvm" if self.schedule else Target("llvm")
        executable = build(mod, target, optimize=False, schedule=self.schedule)
        return relax.VirtualMachine(executable, tvm.cpu())

    def _run(self, attempts: Iterable[Plan]) -> Comparison:
        plan: Plan = []
        results: list[Outcome] = []
        for attempt in attempts:
            found = self._attempt(attempt)
            if isinstance(found, Comparison):
                return found
            plan += attempt
            results += found
            if is_enough(plan, results):
                break
        if doubt := evidence.doubt(plan, results, self.tolerance, [self.before, self.after]):
            return finding(plan[doubt[0]], "inconclusive", doubt[1])
        return Comparison("equal", summary(plan, results, self.tolerance))

    def _attempt(self, plan: Plan) -> list[Outcome] | Comparison:
        """The outcomes of `before`, if those of `after` are the same."""
        runs: list[list[Outcome]] = []
        for label, mod in ("before", self.before), ("after", self.after):
            done: list[Outcome] = []
            try:
                with contextlib.closing(self._outcomes(mod, plan)) as results:
                    for outcome in results:
                        done.append(outcome)
                        if runs and self._difference(runs[0][len(done) - 1], outcome):
                            break
            except _BuildError as error:
                return Comparison("failed", f"building `{label}` {error}")
            except ChildError as error:
                return finding(plan[min(len(done), len(plan) - 1)], "failed", f"`{label}` {error}")
            runs.append(done)
        for index, (old, new) in enumerate(zip(*runs, strict=False)):
            if found := self._difference(old, new):
                return self._blame(plan[: index + 1], old, found)
        return runs[0]

    def _outcomes(self, mod: tvm.IRModule, plan: Plan) -> Generator[Outcome, None, None]:
        def job() -> Iterator[Any]:
            machine = self._machine(mod)
            yield None
            for name, case in plan:
                yield outcomes.call(machine[name], case.arguments)

        results = isolated(job, self.timeout)
        try:
            next(results)
        except ChildError as error:
            raise _BuildError(error) from None
        yield from results

    def _difference(self, old: Outcome, new: Outcome) -> str | None:
        return outcomes.difference(old, new, self.tolerance)

    def _blame(self, plan: Plan, old: Outcome, found: str) -> Comparison:
        """A difference in the last call counts only if `before` agrees with itself."""
        with contextlib.suppress(ChildError):
            *_, again = self._outcomes(self.before, plan)
            if self._difference(old, again):
                return finding(
                    plan[-1], "inconclusive", "`before` differs from one run to the next"
                )
        return finding(plan[-1], "different", found)


class _BuildError(ChildError):
    pass
