"""When TVM fails on a kernel, only that kernel does without, and the user is told."""

import warnings

import tvm
from tvm import tirx
from tvm.target import Target

from relax_cse.backend import codegen
from relax_cse.backend.build_report import failure
from relax_cse.support.tvm_lock import building


class FallbackWarning(RuntimeWarning):
    """A build gives the right results, but some of it is slower than it should be."""


def warn(message: str) -> None:
    warnings.warn(f"{message}. The results are right, but slower", FallbackWarning, stacklevel=2)


def failing_kernels(lowered: tvm.IRModule, target: Target) -> dict[str, str]:
    """By name, a note on each kernel that code cannot be generated for."""
    failures = {}
    for var, kernel in lowered.functions_items():
        if isinstance(kernel, tirx.PrimFunc):
            try:
                with building(), target:
                    tirx.build(tvm.IRModule({var: kernel}), target, codegen.PIPELINE)
            except Exception as error:  # TVM raises errors of many classes
                failures[str(var.name_hint)] = failure("generating code", error)
    return failures
