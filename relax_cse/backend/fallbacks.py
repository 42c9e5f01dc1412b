"""When TVM fails on a kernel, only that kernel does without, and the user is told."""

import dataclasses
import warnings
from collections.abc import Mapping

import tvm
from tvm import tirx
from tvm.target import Target

from relax_cse.backend.build_report import BuildReport, failure
from relax_cse.support.tvm_lock import building


class FallbackWarning(RuntimeWarning):
    """A build gives the right results, but some of it is slower than it should be."""


def warn(message: str) -> None:
    warnings.warn(f"{message}. The results are right, but slower", FallbackWarning, stacklevel=2)


def without_failing_schedules(
    lowered: tvm.IRModule, plain: Mapping[str, tirx.PrimFunc], target: Target, report: BuildReport
) -> tuple[tvm.IRModule, BuildReport]:
    """Put the `plain` form in the place of each kernel that code cannot be generated for."""
    result, kernels = lowered.clone(), {each.name: each for each in report.kernels}
    for var, kernel in lowered.functions_items():
        if (name := str(var.name_hint)) not in plain:
            continue
        try:
            with building(), target:
                tirx.build(tvm.IRModule({name: kernel}), target)
        except Exception as error:  # TVM raises errors of many classes
            note = failure("generating scheduled code", error)
            result[var] = plain[name].with_attr("global_symbol", kernel.attrs["global_symbol"])
            rules = ("fallback",) if "gpu" in target.keys else ()
            kernels[name] = dataclasses.replace(kernels[name], rules=rules, note=note)
            warn(f"`{name}` is built without its schedule: {note}")
    return result, dataclasses.replace(report, kernels=tuple(kernels.values()))
