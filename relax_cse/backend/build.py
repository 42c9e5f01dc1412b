"""`build`, and the same as a pipeline that TVM knows by name."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax
from tvm.relax.vm_build import VMExecutable
from tvm.target import Target

from relax_cse.backend import description, targets
from relax_cse.backend.build_report import BuildReport
from relax_cse.backend.fallbacks import without_failing_schedules
from relax_cse.backend.lowering import Lowering, lower
from relax_cse.backend.schedule.scheduling import schedule_kernel
from relax_cse.ir.program import Program
from relax_cse.pipeline.well_formed import diagnostic
from relax_cse.support.arguments import flag
from relax_cse.support.collector import paused_collector
from relax_cse.support.streams import without_lines

PIPELINE = "relax_cse"


class Executable(VMExecutable):  # type: ignore[misc]
    """TVM's executable, with the report of its build."""

    def __init__(self, mod: tvm.runtime.Module, report: BuildReport) -> None:
        super().__init__(mod)
        self.report = report

    def export_library(self, *args: Any, **options: Any) -> Any:
        with without_lines(b"Scope Saving"):  # which TVM logs for each allocation
            return super().export_library(*args, **options)


def build(
    mod: tvm.IRModule,
    target: targets.TargetLike = "llvm",
    *,
    optimize: bool | tvm.transform.Pass = True,
    schedule: bool = True,
    params: Mapping[str, Any] | None = None,
    exec_mode: str = "bytecode",
    system_lib: bool | None = None,
) -> Executable:
    """Compile a module, for `relax.VirtualMachine` to run or for `export_library` to save.

    Args:
        mod: A well-formed module. It is left as it is.
        target: `"llvm"` for this machine's CPU, `"cuda"` for its GPU, or any target of TVM's.
        optimize: Whether to apply `Optimize` first, or a pass to apply in its place.
        schedule: Whether to fuse kernels and give them vector instructions and threads.
        params, exec_mode, system_lib: As for `tvm.relax.build`.
    """
    check_module("mod", mod)
    _check_options(optimize, schedule)
    resolved = targets.resolve(target)
    if exec_mode not in ("bytecode", "compiled"):
        raise ValueError(f'exec_mode must be "bytecode" or "compiled", not {exec_mode!r}')
    lowering = Lowering(resolved, optimize, schedule)
    lowered, report = lowering.run(mod), lowering.report

    def generate(lowered: tvm.IRModule, report: BuildReport) -> Executable:
        described = description.attached(lowered, mod, resolved)
        options = {"relax_pipeline": None, "exec_mode": exec_mode, "system_lib": system_lib}
        with resolved:
            return Executable(
                relax.build(described, resolved, dict(params or {}), **options).mod, report
            )

    try:
        return generate(lowered, report)
    except Exception:  # the code generator may refuse what a schedule has made
        if not schedule:
            raise
    plain = {
        each.name: schedule_kernel(lowering.unscheduled[each.name], resolved, enabled=False)[0]
        for each in report.kernels
    }
    return generate(*without_failing_schedules(lowered, plain, resolved, report))


def check_module(label: str, mod: Any) -> None:
    if not isinstance(mod, tvm.IRModule):
        raise TypeError(f"{label} must be a tvm.IRModule, not {type(mod).__name__}")
    try:
        with paused_collector():
            found = diagnostic(Program(mod))
    except ValueError as error:
        found = str(error)
    if found is not None:
        raise ValueError(f"{label} is not well formed: {found}")


def _check_options(optimize: Any, schedule: Any) -> None:
    if not isinstance(optimize, bool | tvm.transform.Pass):
        raise TypeError(f"optimize must be True, False or a pass, not {optimize!r}")
    flag("schedule", schedule)


def _pipeline(
    *, optimize: bool | tvm.transform.Pass = True, schedule: bool = True
) -> tvm.transform.Pass:
    _check_options(optimize, schedule)

    def run(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        current = Target.current(allow_none=True)
        # With no target, TVM generates code for a generic CPU.
        target = targets.resolve(Target("llvm") if current is None else current)
        return lower(mod, target, optimize=optimize, schedule=schedule)[0]

    return tvm.transform.module_pass(run, opt_level=0, name="relax_cse.Lower")


if PIPELINE not in relax.pipeline.PIPELINE_MAP:  # registering twice raises, as on a reload
    relax.register_pipeline(PIPELINE)(_pipeline)
