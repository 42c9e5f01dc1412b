"""Gathers a report, for the pass manager or from within any pipeline."""

import contextlib
import time
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax

from relax_cse.analysis.large_types import is_intractable
from relax_cse.analysis.module import Analysis, analyse, sharing_analyses
from relax_cse.ir.ffi import handle
from relax_cse.ir.program import functions_of
from relax_cse.passes import fusion
from relax_cse.pipeline import census
from relax_cse.pipeline.report import Report, Stage, UnusedParameter
from relax_cse.rewrite import decisions
from relax_cse.rewrite.decisions import Decision, Record
from relax_cse.support.collector import paused_collector


class Recorder:
    """Nothing but the count of bindings is worked out unless `report` is called."""

    def __init__(self, first: Analysis) -> None:
        self._first = self._last = first
        self._stages: list[Stage] = []
        self._rewrites: list[Decision] = []
        self._refusals: dict[str, list[Decision]] = {}  # by pass

    def add(
        self, name: str, before: Analysis, after: Analysis, said: Record, seconds: float
    ) -> Stage:
        sizes = census.bindings(before.program), census.bindings(after.program)
        rewrites = sum(said.rewrites) if said.rewrites else None
        changed = bool(rewrites) or _differ(before, after)
        self._stages.append(Stage(name, changed, rewrites, *sizes, seconds))
        self._rewrites += [each for each in said.decisions if each.merged]
        self._refusals[name] = [each for each in said.decisions if not each.merged]
        self._last = after
        return self._stages[-1]

    def report(self, converged: bool = True) -> Report:
        first, last = self._first, self._last
        with paused_collector():
            before, after = census.cost(first, last)
        return Report(
            stages=tuple(self._stages),
            calls_before=census.calls(first.program),
            calls_after=census.calls(last.program),
            flops_saved=before.flops - after.flops,
            bytes_saved=before.bytes - after.bytes,
            fusions=sum(each.rewrites or 0 for each in self._stages if each.name == fusion.NAME),
            merges=tuple(each for each in self._rewrites if each.twin),
            refusals=tuple(self._distinct_refusals()),
            unused_parameters=tuple(
                UnusedParameter(*each) for each in census.unused_parameters(last.program)
            ),
            converged=converged,
            rewrites=tuple(self._rewrites),
        )

    def _distinct_refusals(self) -> list[Decision]:
        """Two passes may hold back from one binding for one reason."""
        found: list[Decision] = []
        for refusals in self._refusals.values():
            seen = {(each.function, each.variable, each.reason) for each in found}
            found += [e for e in refusals if (e.function, e.variable, e.reason) not in seen]
        return found


def _differ(before: Analysis, after: Analysis) -> bool:
    """TVM's passes may rebuild what they leave as it is."""
    old, new = before.program.mod, after.program.mod
    if before.describes(new):
        return not tvm_ffi.structural_equal(_globals(old), _globals(new))
    if is_intractable(before.program):
        return True
    return not tvm_ffi.structural_equal(*(_comparable(mod) for mod in (old, new)))


def _globals(mod: tvm.IRModule) -> list[Any]:
    return [_comparable(mod).attrs, mod.global_infos]


def _comparable(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM cannot compare the compiled code that a module may carry, so its address stands in."""
    if not mod.attrs or "external_mods" not in mod.attrs:
        return mod
    return mod.clone().with_attr("external_mods", [*map(handle, mod.attrs["external_mods"])])


class _Running(NamedTuple):
    before: Analysis
    said: Record
    start: float


class ReportCollector(tvm.instrument.PassInstrument):  # type: ignore[misc]
    """An instrument that gathers a `Report` of the passes that run under a `PassContext`.

    A pass that runs others, as `Sequential` and `Optimize` do, is reported as those.
    """

    __slots__ = ("__dict__",)  # TVM's objects have none unless they ask

    def __init__(self) -> None:
        super().__init__()
        self._recorder: Recorder | None = None
        self._running: _Running | None = None
        self._context = contextlib.ExitStack()
        self._said = Record()
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        """Of the context that is open, or else of the last one."""
        report = self._recorder.report() if self._recorder else self._report
        if report is None:
            raise ValueError("no pass has run on a Relax function under this instrument")
        return report

    def enter_pass_ctx(self) -> None:
        self._context.enter_context(sharing_analyses())
        self._said = self._context.enter_context(decisions.recording())

    def exit_pass_ctx(self) -> None:
        self._context.close()
        if self._recorder:
            self._report = self._recorder.report()
        self._recorder = self._running = None

    def run_before_pass(self, mod: tvm.IRModule, info: Any) -> None:
        self._running = None
        self._said.decisions.clear()
        self._said.rewrites.clear()
        if before := _readable(mod):
            self._running = _Running(before, self._said, time.perf_counter())

    def run_after_pass(self, mod: tvm.IRModule, info: Any) -> None:
        running, self._running, end = self._running, None, time.perf_counter()
        if running and (after := _readable(mod)):
            self._recorder = self._recorder or Recorder(running.before)
            name = str(info.name)
            self._recorder.add(name, running.before, after, running.said, end - running.start)


def _readable(mod: tvm.IRModule) -> Analysis | None:
    """An instrument only watches, so it passes over a module that it can make nothing of."""
    if any(isinstance(function, relax.Function) for function in functions_of(mod).values()):
        with contextlib.suppress(ValueError), paused_collector():
            return analyse(mod)
    return None
