"""`build`, and the same as a pipeline that TVM knows by name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tvm
from tvm.target import Target

from relax_cse.backend import description, fallbacks, targets
from relax_cse.backend.build_report import BuildReport, failure
from relax_cse.backend.executable import Executable, Linker
from relax_cse.backend.lowering import Lowering, lower
from relax_cse.backend.schedule.scheduling import schedule_kernel
from relax_cse.backend.schedule.stages import RULE
from relax_cse.ir.program import Program
from relax_cse.pipeline.well_formed import diagnostic
from relax_cse.support.arguments import flag
from relax_cse.support.collector import paused_collector


def build(
    mod: tvm.IRModule,
    target: targets.TargetLike = "llvm",
    *,
    optimize: bool | tvm.transform.Pass = True,
    schedule: bool = True,
    fast_math: bool = False,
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
        fast_math: As for `Optimize`. It also lets CUDA's compiler approximate.
        params, exec_mode, system_lib: As for `tvm.relax.build`.
    """
    check_module("mod", mod)
    _check_options(optimize, schedule, fast_math)
    resolved = targets.resolve(target)
    if exec_mode not in ("bytecode", "compiled"):
        raise ValueError(f'exec_mode must be "bytecode" or "compiled", not {exec_mode!r}')
    options = {"params": dict(params or {}), "exec_mode": exec_mode, "system_lib": system_lib}
    lowering = Lowering(resolved, optimize, schedule, fast_math=fast_math)
    try:
        return _compiled(mod, lowering, resolved, options)
    except Exception as error:  # TVM raises errors of many classes
        if lowering.before_generating is None or isinstance(error, fallbacks.FallbackWarning):
            raise
        note = failure("Generating kernels", error)
    again = Lowering(resolved, False, schedule, generate=False)
    executable = _compiled(mod, again, resolved, options, lowering.before_generating)
    fallbacks.warn(note)
    executable.report = replace(executable.report, notes=(*executable.report.notes, note))
    return executable


def _compiled(
    mod: tvm.IRModule, lowering: Lowering, target: Target, options: Any, start: Any = None
) -> Executable:
    def generate(lowered: tvm.IRModule, report: BuildReport) -> Executable:
        executable = Linker(lowered, facts, target, options).executable(report)
        executable._kernels = tvm.IRModule(unscheduled)
        return executable

    lowered, report = lowering.run(mod if start is None else start), lowering.report
    facts = description.facts_of(mod, target, lowering.isolated, lowering.is_reentrant)
    unscheduled = {each.name: lowering.unscheduled[each.name] for each in report.kernels}
    try:
        return generate(lowered, report)
    except Exception:  # the code generator may refuse what a schedule has made
        if not lowering.schedule:
            raise
    plain = {
        name: schedule_kernel(kernel, target, False, lowering.fast_math)[0]
        for name, kernel in unscheduled.items()
        if RULE not in kernel.attrs
    }
    return generate(*fallbacks.without_failing_schedules(lowered, plain, target, report))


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


def _check_options(optimize: Any, schedule: Any, fast_math: Any) -> None:
    if not isinstance(optimize, bool | tvm.transform.Pass):
        raise TypeError(f"optimize must be True, False or a pass, not {optimize!r}")
    flag("schedule", schedule)
    flag("fast_math", fast_math)


def pipeline(
    *, optimize: bool | tvm.transform.Pass = True, schedule: bool = True, fast_math: bool = False
) -> tvm.transform.Pass:
    _check_options(optimize, schedule, fast_math)

    def run(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        current = Target.current(allow_none=True)
        # With no target, TVM generates code for a generic CPU.
        target = targets.resolve(Target("llvm") if current is None else current)
        return lower(mod, target, optimize=optimize, schedule=schedule, fast_math=fast_math)[0]

    return tvm.transform.module_pass(run, opt_level=0, name="relax_cse.Lower")
