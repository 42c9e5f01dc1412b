"""`build`, and the same as a pipeline that TVM knows by name."""

import dataclasses
from typing import Any

import tvm
from tvm import relax
from tvm.relax.vm_build import VMExecutable
from tvm.target import Target

from relax_cse.backend import targets
from relax_cse.backend.build_report import BuildReport, failure
from relax_cse.backend.lowering import lower
from relax_cse.ir.program import Program, paused_collector
from relax_cse.passes.arguments import flag
from relax_cse.pipeline.well_formed import complaint

PIPELINE = "relax_cse"


class Executable(VMExecutable):  # type: ignore[misc]
    """TVM's executable, with the report of its build."""

    def __init__(self, mod: tvm.runtime.Module, report: BuildReport) -> None:
        super().__init__(mod)
        self.report = report


def build(
    mod: tvm.IRModule,
    target: targets.TargetLike = "llvm",
    *,
    optimize: bool | tvm.transform.Pass = True,
    schedule: bool = True,
) -> Executable:
    """Compile a module, for `relax.VirtualMachine` to run or for `export_library` to save.

    Args:
        mod: A well-formed module. It is left as it is.
        target: `"llvm"` for this machine's CPU, `"cuda"` for its GPU, or any target of TVM's.
        optimize: Whether to apply `Optimize` first, or a pass to apply in its place.
        schedule: Whether to fuse kernels and give them vector instructions and threads.
    """
    check_module("mod", mod)
    _check_options(optimize, schedule)
    resolved = targets.resolve(target)
    lowered, report = lower(mod, resolved, optimize=optimize, schedule=schedule)
    try:
        return _generate(lowered, resolved, report)
    except Exception as error:  # the code generator may refuse what a schedule has made
        if not schedule:
            raise
        lowered, report = lower(mod, resolved, optimize=optimize, schedule=False)
        notes = (*report.notes, failure("Generating scheduled code", error))
        return _generate(lowered, resolved, dataclasses.replace(report, notes=notes))


def _generate(lowered: tvm.IRModule, target: Target, report: BuildReport) -> Executable:
    with target:
        return Executable(relax.build(lowered, target, relax_pipeline=None).mod, report)


def check_module(label: str, mod: Any) -> None:
    if not isinstance(mod, tvm.IRModule):
        raise TypeError(f"{label} must be a tvm.IRModule, not {type(mod).__name__}")
    try:
        with paused_collector():
            found = complaint(Program(mod))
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
