"""`check_library`: runs a library beside the source that it was built from."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax, tirx

from relax_cse.backend import description
from relax_cse.check import evidence, outcomes
from relax_cse.check.comparison import Comparison, finding, summary
from relax_cse.check.inputs.generation import Case, Plan, UnknownTypeError, is_enough, plans
from relax_cse.check.inputs.given import check_numbers, initial_state
from relax_cse.check.outcomes import Outcome, Tolerance, Words
from relax_cse.check.sources import blame, leeway
from relax_cse.check.sources.references import reference
from relax_cse.frontend import loading
from relax_cse.frontend.loading import File
from relax_cse.frontend.shapes import Shape
from relax_cse.ir.ffi import collect
from relax_cse.ir.program import INITIAL_STATE, entry_points
from relax_cse.runtime import threads
from relax_cse.runtime.arguments import checked
from relax_cse.runtime.library import Library, Source, opened
from relax_cse.support.errors import InputError, cause
from relax_cse.support.isolation import ChildError, isolated

_OUT_OF_RANGE = re.compile("was exported|has decomposed")
_LOOSE = 1e-2  # a call that rounding moves further than this proves nothing


def check_library(
    source: str | os.PathLike[str],
    library: Source,
    inputs: Mapping[str, Any] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    timeout: float = 600.0,
) -> Comparison:
    """Compare a library with ONNX Runtime, with torch, or else with a plain build of `source`.

    Args:
        source: A file that `load` reads.
        library: The path of a library, or what `build` returns.
        inputs: Arrays by name. Without them, seeded ones are made.
        rtol, atol: As for `numpy.isclose`. If neither is given, they follow each result's scale.
        seed: For the inputs that are made.
        timeout: The seconds that one step may take.
    """
    check_numbers(rtol=rtol or 0, atol=atol or 0, seed=seed, timeout=timeout)
    file, own = File.of(os.fspath(source)), opened(library)
    mod = source_of(file, own)
    return Check(file, mod, own, Tolerance.given(rtol, atol)).run(inputs, seed, timeout)


def source_of(
    file: File,
    library: Library,
    shapes: Mapping[str, Shape] | None = None,
    wanted: str | None = None,
) -> tvm.IRModule:
    """The module of `file`, with the shapes that the library has fixed, if they suit it."""
    known = {port.name: port.shape for port in library.inputs if port.shape is not None}
    fixed: Any = {name: s for name, s in known.items() if all(isinstance(n, int) for n in s)}
    if fixed:
        with contextlib.suppress(InputError):
            return loading.read(file, {**fixed, **(shapes or {})}, wanted, is_strict=False)
    return loading.read(file, shapes or {}, wanted, is_strict=False)


@dataclass
class Check:
    file: File
    mod: tvm.IRModule  # as it was read from the file
    library: Library
    tolerance: Tolerance
    is_finite: bool = False  # whether to leave out NaNs and infinities

    def run(self, inputs: Mapping[str, Any] | None, seed: int, timeout: float) -> Comparison:
        name = description.entry(self.mod)
        if name is None:
            raise ValueError(f"{self.file.name} has no public Relax function to run")
        self._device = self.library.device_named(self.library.device or "cpu")
        ports, outputs = map(tuple, description.ports(self.mod[name]))
        state = tuple(description.state(self.mod[name]))
        for verb, theirs, ours in (
            ("keeps", state, self.library.state),
            ("takes", ports, self.library.inputs),
            ("gives", outputs, self.library.outputs or outputs),
        ):
            a, b = ([port.name for port in each] for each in (theirs, ours))
            if a != b and (sorted(a) == sorted(b) or (verb != "gives" and len(a) != len(b))):
                return Comparison("different", f"the source {verb} {a}, and the library {b}", name)
        given = {}
        if inputs is not None:
            values = (value for _, value in checked(ports, inputs))
            given[name] = Case((*values, *initial_state(self.mod, name)))
        self._is_generated = inputs is None
        try:
            names = [*entry_points(self.mod)]
            attempts = [*plans(self.mod, names, given, seed, {}, self.is_finite)]
        except UnknownTypeError as error:
            return Comparison("inconclusive", f"{error}; pass `inputs`", name)
        job = functools.partial(self._steps, attempts)
        try:  # a GPU cannot be used after a fork
            *_, last = isolated(job, timeout) if self._device == tvm.cpu() else job()
        except ChildError as error:
            return Comparison("failed", f"running the library beside its source {error}")
        assert last is not None
        return last

    def _steps(self, attempts: list[Plan]) -> Iterator[Comparison | None]:
        """None after each step, and last the finding."""
        threads.configure(None)
        self._source = source = reference(self.file, self.mod)
        machine = relax.VirtualMachine(self.library.module, self._device)
        plan: Plan = []
        results: list[Outcome] = []
        for attempt in attempts:
            if is_enough(plan, results):
                break
            for name, case in attempt:
                yield None
                if not machine.module.implements_function(name):
                    yield Comparison("different", "the library has no such function", name)
                    return
                result = self._judged(name, case, self.library.bound(machine, name, self._device))
                if isinstance(result, Comparison):
                    yield result
                    return
                plan.append((name, case))
                results.append(result)
        if doubt := evidence.doubt(plan, results, self.tolerance, [self.mod]):
            yield finding(plan[doubt[0]], "inconclusive", doubt[1])
        else:
            words = f"as in {source.name}, {summary(plan, results, self.tolerance)}"
            yield Comparison("equal", words, unchecked=source.unchecked)

    def _judged(self, name: str, case: Case, function: Any) -> Outcome | Comparison:
        """The source's outcome, with an error if the call shows nothing. Or else the finding."""
        first = len(case.arguments) - len(description.state(self.mod[name]))

        def ours(arguments: Sequence[Any]) -> Outcome:
            return outcomes.with_state(
                outcomes.call(function, arguments, self._device), arguments, first
            )

        def source(arguments: Sequence[Any]) -> Outcome:
            return outcomes.with_state(self._source.call(name, arguments), arguments, first)

        wanted, found = source(case.arguments), ours(case.arguments)
        if wanted.error or any(each in (found.error or "") for each in self._limits):
            return wanted._replace(error=wanted.error or found.error)
        if self._source.may_drop_nans and not case.is_finite and not found.error:
            found = leeway.without_our_nans(wanted, found)
        words = Words(f"in {self._source.name}", "in the library", self._source.name, "the library")
        if (difference := outcomes.difference(wanted, found, self.tolerance, words)) is None:
            return wanted
        if outcomes.difference(wanted, source(case.arguments), self.tolerance):
            reason = f"{self._source.name} differs from one run to the next"
            return finding((name, case), "inconclusive", reason)
        loose = self.tolerance._replace(rtol=_LOOSE, atol=_LOOSE)
        is_near = outcomes.difference(wanted, found, loose) is None
        if self.tolerance.follows_scale and leeway.is_rounding(
            source, case.arguments, wanted, found, self.tolerance, is_near
        ):
            return wanted if is_near else wanted._replace(error="a difference due to rounding")
        # Integer inputs have no last bits. A large move may be a fault of the optimiser's.
        if self.tolerance.follows_scale and is_near and (optimized := self._source.optimized):
            moved = optimized(name, case.arguments)
            if leeway.moves_as_far(moved, wanted, found, self.tolerance):
                return wanted
        if self._source.may_reorder_ties and self._is_generated:
            apart = leeway.without_ties(case.arguments)
            if not outcomes.difference(source(apart), ours(apart), self.tolerance):
                return wanted._replace(error="a difference in the order of equal elements")
        difference = self._named(difference) if name != INITIAL_STATE else difference
        is_traced = self._source.trace is not None and not self.library.state
        if is_traced and "share" not in difference and not found.error:
            context = self.file, self.library, self._device, self._source
            try:
                difference += ". " + blame.first_to_part(*context, case.arguments, self.tolerance)
            except Exception as error:  # the difference stands all the same
                difference += f". The node could not be found: {cause(error)}"
        return finding((name, case), "different", difference)

    @functools.cached_property
    def _limits(self) -> list[str]:
        """The errors for sizes that the file rules out, which its own runtime is not told of."""
        kernels = [each for each in self.mod.functions.values() if isinstance(each, tirx.PrimFunc)]
        messages = (
            part.value for x in collect(kernels, tirx.AssertStmt) for part in x.message_parts
        )
        return [str(each) for each in messages if _OUT_OF_RANGE.search(each)]

    def _named(self, words: str) -> str:
        """With the outputs' own names in place of their positions."""
        for index, port in enumerate(self.library.state, len(self.library.inputs)):
            words = words.replace(f"state {index} ", f"the state `{port.name}` ")
        names = [port.name for port in self.library.outputs]
        if self._source.trace is None or not names:
            return words

        def own(found: re.Match[str]) -> str:
            with contextlib.suppress(IndexError):
                return f"the output `{names[int(found[1] or 0)]}`"
            return found[0]

        return re.sub(r"\bresult(?:\[(\d+)\])?", own, words)
