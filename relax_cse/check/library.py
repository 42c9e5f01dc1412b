"""`check_library`: runs a library beside the source that it was built from."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from relax_cse.artifact.description import INITIAL_STATE
from relax_cse.backend import description
from relax_cse.check import outcomes
from relax_cse.check.compare import Difference, Kind, Tolerance, Words, in_words
from relax_cse.check.comparison import Comparison
from relax_cse.check.excuses import Excuses
from relax_cse.check.inputs.generation import plans, probes
from relax_cse.check.inputs.given import check_numbers, initial_state
from relax_cse.check.inputs.values import Case, UnknownTypeError
from relax_cse.check.jitter import Jitter
from relax_cse.check.outcomes import Outcome, Path
from relax_cse.check.sides import Side, Subject
from relax_cse.check.sources import blame
from relax_cse.check.sources.references import PLAIN, plain_build, reference
from relax_cse.check.trials import Trials
from relax_cse.frontend import loading
from relax_cse.frontend.loading import File
from relax_cse.frontend.shapes import Shape
from relax_cse.ir.program import STATED_LIMIT, entry_points
from relax_cse.runtime import threads
from relax_cse.runtime.arguments import as_array, checked
from relax_cse.runtime.library import Library, Source, opened
from relax_cse.support.errors import InputError, cause
from relax_cse.support.isolation import isolated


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
    known = {port.name: port.shape for port in library.model.inputs if port.shape is not None}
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
        device = self.library.device_named()
        if (mismatch := self._interface(name)) is not None:
            return mismatch
        given = {}
        if inputs is not None:
            pairs = checked(tuple(description.ports(self.mod[name])[0]), inputs)
            values = (as_array(x) if hasattr(x, "__dlpack__") else x for _, x in pairs)
            given[name] = Case((*values, *initial_state(self.mod, name)))
        how = [self.mod], [*entry_points(self.mod)], given, seed, dict[str, int]()
        try:
            attempts, last = [*plans(*how, self.is_finite)], probes(*how, is_exact=False)
        except UnknownTypeError as error:
            return Comparison("inconclusive", f"{error}; pass `inputs`", name)

        def running() -> Subject:
            threads.configure(None)
            machine = relax.VirtualMachine(self.library.module, device)
            return Subject(lambda name: self.library.bound(machine, name, device), device)

        held = [argument for case in given.values() for argument in case.arguments]
        side = functools.partial(Side, timeout=timeout, inherited=held, is_quiet=True)
        with contextlib.ExitStack() as stack:
            source = stack.enter_context(side("the source", lambda: reference(self.file, self.mod)))
            ours = stack.enter_context(side("the library", running, is_apart=device == tvm.cpu()))
            plain = functools.cache(
                lambda: stack.enter_context(side(PLAIN, lambda: plain_build(self.mod)))
            )
            trials = _LibraryTrials(self, source, ours, plain, device, timeout)
            return trials.run(attempts, last)

    def _interface(self, name: str) -> Comparison | None:
        """A finding, if the library cannot be called as the source is."""
        ports, outputs = description.ports(self.mod[name])
        for verb, theirs, ours in (
            ("keeps", description.state(self.mod[name]), self.library.model.state),
            ("takes", ports, self.library.model.inputs),
            ("gives", outputs, self.library.model.outputs or outputs),
        ):
            a, b = ([port.name for port in each] for each in (theirs, ours))
            if a != b and (sorted(a) == sorted(b) or (verb != "gives" and len(a) != len(b))):
                return Comparison("different", f"the source {verb} {a}, and the library {b}", name)
        machine = relax.VirtualMachine(self.library.module, tvm.cpu())
        for each in entry_points(self.mod):
            if not machine.module.implements_function(each):
                return Comparison("different", "the library has no such function", each)
        return None


class _LibraryTrials(Trials):
    """The source is another runtime, which keeps no state, and may refuse a call."""

    def __init__(
        self,
        check: Check,
        source: Side,
        library: Side,
        plain: Callable[[], Side],
        device: tvm.runtime.Device,
        timeout: float,
    ) -> None:
        super().__init__(source, library, check.tolerance, [check.mod])
        self._check, self._plain, self._device, self._timeout = check, plain, device, timeout
        attrs = (function.attrs for function in check.mod.functions.values())
        self._limits = tuple(str(each[STATED_LIMIT]) for each in attrs if STATED_LIMIT in each)

    def start(self) -> None:
        super().start()
        name = self.old.attribute("name")
        self.words = Words(name, "the library", f"in {name}", "in the library", self._named)

    def equal(self) -> Comparison:
        found = super().equal()
        words = f"as in {self.words.old}, {found.explanation}"
        unchecked = self.old.attribute("unchecked")
        return dataclasses.replace(found, explanation=words, unchecked=unchecked)

    def outcome(self, side: Side, name: str, case: Case, jitter: Jitter | None = None) -> Outcome:
        state = description.state(self._check.mod[name])
        return outcomes.with_state(
            side.call(name, case.arguments, jitter), case.arguments, len(state)
        )

    def refusal(self, wanted: Outcome, found: Outcome) -> str | None:
        """The file may rule out sizes that its own runtime is not told of."""
        is_ruled_out = any(limit in (found.error or "") for limit in self._limits)
        return wanted.error or (found.error if is_ruled_out else None)

    def excuses(self, name: str, case: Case) -> Excuses:
        found = super().excuses(name, case)
        found.has_unstable_sort = self.old.attribute("has_unstable_sort")
        found.optimized = lambda: self.old.optimized(case.arguments)
        if self.words.old != PLAIN:
            found.plain = lambda: self.outcome(self._plain(), name, case)
        return found

    def repeated(self, name: str, case: Case) -> Outcome:
        return self.outcome(self.old, name, case)

    def explained(self, difference: Difference, name: str, case: Case) -> str:
        if name == INITIAL_STATE:
            return in_words(difference, self.words._replace(path=str))
        words, check = super().explained(difference, name, case), self._check
        is_of_values = difference.kind in (Kind.ELEMENTS, Kind.FORM)
        if not is_of_values or self.words.old == PLAIN or check.library.model.state:
            return words

        def job() -> Iterator[str]:
            context = check.file, check.library, self._device, reference(check.file, check.mod)
            yield blame.first_to_part(*context, case.arguments, self.tolerance)

        try:  # a GPU cannot be used after a fork
            is_apart = self._device == tvm.cpu()
            (node,) = isolated(job, self._timeout, is_quiet=True) if is_apart else job()
        except Exception as error:  # the difference stands all the same
            node = f"The node could not be found: {cause(error)}"
        return f"{words}. {node}"

    def _named(self, path: Path) -> str:
        library = self._check.library
        if path.root == "state":
            return f"the state `{library.model.state[path.indices[0]].name}`"
        place, *deeper = path.indices or (0,)
        is_output = path.root == "result" and not deeper and place < len(library.model.outputs)
        if is_output and self.words.old != PLAIN:
            return f"the output `{library.model.outputs[place].name}`"
        return str(path)
