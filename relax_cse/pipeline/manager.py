"""The pass manager."""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator

import tvm

from relax_cse.analysis.large_types import is_intractable
from relax_cse.analysis.module import Analysis, analyse, sharing_analyses
from relax_cse.ir import script
from relax_cse.ir.program import Program
from relax_cse.pipeline.recorder import Recorder
from relax_cse.pipeline.report import Report
from relax_cse.pipeline.verify import Limits, excess, fault
from relax_cse.rewrite import decisions
from relax_cse.rewrite.recipe import PREFIX, PassError
from relax_cse.support.arguments import count, names, truth
from relax_cse.support.collector import paused_collector
from relax_cse.support.files import write_text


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

    _trusts_passes = False  # to leave their input as it is, and to need no second run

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
        self._fixed_point = truth("fixed_point", fixed_point)
        self._limits = limits if truth("verify", verify) else None
        self._dump_dir = None if dump_dir is None else os.fspath(dump_dir)

    def __call__(self, mod: tvm.IRModule) -> tvm.IRModule:
        """The module after the passes: `mod` itself, if none changed it."""
        return self._run(mod)[0]

    def run(self, mod: tvm.IRModule) -> tuple[tvm.IRModule, Report]:
        """The module after the passes, and a report of what they did."""
        result, recorder, converged = self._run(mod)
        return result, recorder.report(converged)

    def _run(self, mod: tvm.IRModule) -> tuple[tvm.IRModule, Recorder, bool]:
        if not isinstance(mod, tvm.IRModule):
            raise TypeError(f"expected a tvm.IRModule, not {type(mod).__name__}")
        skipped = {*map(short_name, tvm.transform.PassContext.current().disabled_pass)}
        passes = [each for each in self._passes if short_name(each.info.name) not in skipped]
        with sharing_analyses():
            run = _Run(mod, self._limits, self._dump_dir, self._trusts_passes)
            rounds = self._max_rounds if self._fixed_point else 1
            ends = [run.settle(phase, rounds) for phase in self._phases(passes)]
        return run.current.program.mod, run.recorder, ends[-1] or not self._fixed_point

    def _phases(self, passes: list[tvm.transform.Pass]) -> list[list[tvm.transform.Pass]]:
        """The lists to go through, one after the other."""
        return [passes]


def short_name(name: str) -> str:
    return str(name).removeprefix(PREFIX)


def check_names(given: Iterable[str], known: Iterable[str], has_rules: bool = False) -> set[str]:
    chosen, short = (
        {*map(short_name, names("disable", given))},
        dict.fromkeys(map(short_name, known)),
    )
    if unknown := sorted(chosen - short.keys()):
        kind = "pass or rule" if has_rules else "pass"
        hint = ", and `relax-cse rules` lists the rules" if has_rules else ""
        raise ValueError(f"unknown {kind} `{unknown[0]}`; the passes are {', '.join(short)}{hint}")
    return chosen


class _Run:
    """One module on its way through the passes."""

    def __init__(
        self, mod: tvm.IRModule, limits: Limits | None, dump_dir: str | None, trusts: bool
    ) -> None:
        self._trusts = trusts
        self._limits = limits
        self._dump_dir = dump_dir
        if dump_dir is not None:
            os.makedirs(dump_dir, exist_ok=True)
        self._number = 0
        self._verified: Program | None = None
        try:
            if limits and (found := excess(mod, limits)):
                raise ValueError(found)
            with paused_collector():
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
                settled = int(self._trusts)
            if settled == len(passes):
                break
        return settled == len(passes)

    def _apply(self, transform: tvm.transform.Pass) -> bool:
        """Whether `transform` changed the module."""
        name, before = str(transform.info.name), self.current
        self._number += 1
        given = before.program.mod if self._trusts else before.program.mod.clone()
        with _blaming(name, "failed", Exception), decisions.recording() as said:
            start = time.perf_counter()
            result = transform(given)
            seconds = time.perf_counter() - start
        with _blaming(name, "left an invalid module", ValueError), paused_collector():
            after = analyse(result)
            changed = self.recorder.add(name, before, after, said, seconds).changed
            if changed or not before.describes(result):  # new names are no change, but stay
                self.current = after
            if changed:
                self._inspect(after, name)
        return changed

    def _inspect(self, analysis: Analysis, name: str) -> None:
        if self._dump_dir is not None:
            if is_intractable(analysis.program):
                raise ValueError("its tuple types are too large to write out; leave out dump_dir")
            file = f"{self._number:03}-{re.sub(r'[^A-Za-z0-9_.]', '_', short_name(name))[:100]}.py"
            write_text(os.path.join(self._dump_dir, file), script.write(analysis.program.mod)[0])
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
