"""Runs two modules on the same inputs, and reports the first difference."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax
from tvm.target import Target

from relax_cse.backend.build import build, check_module
from relax_cse.check import chains, evidence
from relax_cse.check.chains import Chain
from relax_cse.check.compare import Tolerance, compare, in_words
from relax_cse.check.comparison import Comparison, finding, summary
from relax_cse.check.inputs.generation import generate, plans, probes
from relax_cse.check.inputs.given import Inputs, check_numbers, check_sizes, given_cases
from relax_cse.check.inputs.values import UnknownTypeError
from relax_cse.check.sides import Side, Subject
from relax_cse.check.trials import Trials
from relax_cse.ir.ffi import collect, handle
from relax_cse.ir.program import entry_points
from relax_cse.support.arguments import flag
from relax_cse.support.isolation import ChildError, isolated

_OFFLOADING = "Codegen", "Composite"  # attributes of a function that another compiler is to build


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


def _brought_back(mod: tvm.IRModule) -> tvm.IRModule:
    """With each offloaded function as a private one of Relax, whose body says what it means."""

    def plain(function: relax.Function) -> relax.Function:
        if any(key in function.attrs for key in _OFFLOADING):
            for key in (*_OFFLOADING, "Primitive", "global_symbol"):
                function = function.without_attr(key)
        return function

    result = mod.clone()
    for var, function in mod.functions_items():
        if isinstance(function, relax.Function):
            result[var] = tvm_ffi.structural_map(function, (relax.Function, plain))
    return result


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

    def __post_init__(self) -> None:
        self.before, self.after = _brought_back(self.before), _brought_back(self.after)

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
        mods = [self.before, self.after]
        held = [argument for case in given.values() for argument in case.arguments]
        how = mods, names, given, seed, sizes
        is_exact = not (self.tolerance.rtol or self.tolerance.atol)
        attempts, last = plans(*how, self.is_finite), probes(*how, is_exact)
        with self._side("before", held) as old, self._side("after", held) as new:
            result = Trials(old, new, self.tolerance, mods).run(attempts, last)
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
            differences = compare(a.outcome, b.outcome, self.tolerance)
            if found := other or next(map(in_words, differences), None):
                return finding(a[:2], "different", f"in call {number} of the chain, {found}")
        if len(old) != len(new):
            return Comparison("different", f"the chain makes {len(old)} calls, then {len(new)}")
        return None

    def _judged(self, steps: list[chains.Step], error: str | None) -> Comparison:
        """Of a chain in which the two modules agree."""
        plan, results = [each[:2] for each in steps], [each.outcome for each in steps]
        if error := error or (results[-1].error if results else None):
            return Comparison("inconclusive", f"the chain ended early with {error}")
        values = (x for each in results for x in each.values.values())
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

    def _side(self, label: str, held: Sequence[Any]) -> Side:
        def make() -> Subject:
            return Subject(self._machine(getattr(self, label)).__getitem__)

        return Side(f"`{label}`", make, self.timeout, held)
