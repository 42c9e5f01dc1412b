"""The pass manager."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator

import tvm
import tvm_ffi

from relax_cse.analysis.large_types import is_intractable
from relax_cse.analysis.module import Analysis, analyse, sharing_analyses
from relax_cse.ir.program import Program, paused_collector
from relax_cse.pipeline.dumps import Dumps
from relax_cse.pipeline.recorder import Recorder
from relax_cse.pipeline.report import Report
from relax_cse.pipeline.verify import Limits, excess, fault
from relax_cse.rewrite import decisions
from relax_cse.rewrite.driver import PREFIX
from relax_cse.support.arguments import count, names


class PassError(RuntimeError):
    """A pass raised an error, or left a module that fails a check."""

    @property
    def pass_name(self) -> str:
        return str(self).partition("`")[2].partition("`")[0]


# An error that leaves a pass is made anew from its message, and keeps its class only if registered.
tvm_ffi.register_error(PassError)


class PassManager:
    """Runs a list of TVM passes, checking the module as it goes.

    Args:
        passes: Ours, TVM's or your own.
        fixed_point: Repeat them until none changes the module.
        max_rounds: The most times to go through the list when doing so.
        disable: Names of passes to leave out. Ours may be named without "relax_cse.".
        verify: Check the input, and the module after each pass that changes it.
        limits: The sizes that those checks allow.
        dump_dir: A folder to write the input to, and the module after each pass that changes it.
    """

    def __init__(
        self,
        passes: Iterable[tvm.transform.Pass],
        *,
        fixed_point: bool = False,
        max_rounds: int = 10,
        disable: Iterable[str] = (),
        verify: bool = True,
        limits: Limits = Limits(),  # noqa: B008  (it is frozen)
        dump_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        listed = list(passes) if isinstance(passes, Iterable) else [None]
        if not all(isinstance(each, tvm.transform.Pass) for each in listed):
            raise TypeError(f"passes must be a list of TVM passes, not {passes!r}")
        if not isinstance(limits, Limits):
            raise TypeError(f"limits must be a relax_cse.Limits, not {limits!r}")
        disabled = check_names(disable, [str(each.info.name) for each in listed])
        self._passes = [each for each in listed if short_name(each.info.name) not in disabled]
        self._max_rounds = count("max_rounds", max_rounds, least=1)
        self._fixed_point = bool(fixed_point)
        self._limits = limits if verify else None
        self._dump_dir = None if dump_dir is None else os.fspath(dump_dir)

    def __call__(self, mod: tvm.IRModule) -> tvm.IRModule:
        """The module after the passes: `mod` itself, if none changed it."""
        with paused_collector():
            return self._run(mod)[0]

    def run(self, mod: tvm.IRModule) -> tuple[tvm.IRModule, Report]:
        """The module after the passes, and a report of what they did."""
        with paused_collector():
            return self._run_and_report(mod)

    def _run_and_report(self, mod: tvm.IRModule) -> tuple[tvm.IRModule, Report]:
        result, recorder, converged = self._run(mod)
        return result, recorder.report(converged)

    def _run(self, mod: tvm.IRModule) -> tuple[tvm.IRModule, Recorder, bool]:
        if not isinstance(mod, tvm.IRModule):
            raise TypeError(f"expected a tvm.IRModule, not {type(mod).__name__}")
        skipped = {*map(short_name, tvm.transform.PassContext.current().disabled_pass)}
        passes = [each for each in self._passes if short_name(each.info.name) not in skipped]
        with sharing_analyses():
            run = _Run(mod, self._limits, self._dump_dir)
            rounds = self._max_rounds if self._fixed_point else 1
            ends = [run.settle(phase, rounds) for phase in self._phases(passes)]
        return run.current.program.mod, run.recorder, ends[-1] or not self._fixed_point

    def _phases(self, passes: list[tvm.transform.Pass]) -> list[list[tvm.transform.Pass]]:
        """The lists to go through, one after the other."""
        return [passes]


def short_name(name: str) -> str:
    return str(name).removeprefix(PREFIX)


def check_names(given: Iterable[str], known: Iterable[str]) -> set[str]:
    chosen, short = (
        {*map(short_name, names("disable", given))},
        dict.fromkeys(map(short_name, known)),
    )
    if unknown := sorted(chosen - short.keys()):
        raise ValueError(f"unknown pass `{unknown[0]}`; the passes are {', '.join(short)}")
    return chosen


class _Run:
    """One module on its way through the passes."""

    def __init__(self, mod: tvm.IRModule, limits: Limits | None, dump_dir: str | None) -> None:
        self._limits = limits
        self._dumps = None if dump_dir is None else Dumps(dump_dir)
        self._number = 0
        self._verified: Program | None = None
        try:
            if limits and (found := excess(mod, limits)):
                raise ValueError(found)
            self._input = self.current = analyse(mod)
            self._inspect(self.current, "input")
        except ValueError as error:
            raise ValueError(f"the input module is invalid: {error}") from None
        self.recorder = Recorder(self.current)

    def settle(self, passes: list[tvm.transform.Pass], rounds: int) -> bool:
        """Go through `passes` until none has anything to change. False if `rounds` are too few."""
        settled = 0  # how many in a row are known to have nothing to change
        for index in range(len(passes) * rounds):
            transform = passes[index % len(passes)]
            if not self._apply(transform):
                settled += 1
            else:
                settled = 1 if str(transform.info.name).startswith(PREFIX) else 0  # idempotent
            if settled == len(passes):
                break
        return settled == len(passes)

    def _apply(self, transform: tvm.transform.Pass) -> bool:
        """Whether `transform` changed the module."""
        name, before = str(transform.info.name), self.current
        self._number += 1
        # Someone else's pass may change the module that it is given.
        given = before.program.mod if name.startswith(PREFIX) else before.program.mod.clone()
        with _blaming(name, "failed", Exception), decisions.recording() as said:
            start = time.perf_counter()
            result = transform(given)
            seconds = time.perf_counter() - start
        with _blaming(name, "left an invalid module", ValueError):
            after = analyse(result)
            changed = self.recorder.add(name, before, after, said, seconds).changed
            if changed or not before.describes(
                result
            ):  # new names or spans are no change, but stay
                self.current = after
            if changed:
                self._inspect(after, name)
        return changed

    def _inspect(self, analysis: Analysis, name: str) -> None:
        if self._dumps:
            if is_intractable(analysis.program):
                raise ValueError("its tuple types are too large to write out; leave out dump_dir")
            self._dumps.write(self._number, short_name(name), analysis.program.mod)
        if self._limits:
            if found := fault(analysis, self._limits, self._input.program, self._verified):
                raise ValueError(found)
            self._verified = analysis.program


@contextlib.contextmanager
def _blaming(name: str, problem: str, errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except PassError:
        raise  # from a manager inside the pass, which knows better
    except errors as error:
        raise PassError(f"pass `{name}` {problem}: {error}") from error
