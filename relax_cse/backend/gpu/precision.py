"""Has CUDA source compiled without `--use_fast_math`, which TVM always passes.

That flag flushes subnormals, and makes division, `sin` and their kin approximate. TVM compiles
source in a callback, when it is built or when its library is loaded. So the source itself says that
it is to be exact, and the callback is wrapped to heed that. All other source is passed on.
"""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator

import tvm
import tvm_ffi
from tvm import tirx
from tvm.support import nvcc
from tvm.target import Target

from relax_cse.backend.gpu.launches import with_each_launch
from relax_cse.support.isolation import ChildError, isolated

_MARK = "// relax_cse: compile without --use_fast_math\n"
_CALLBACK = "tvm_callback_cuda_compile"
_TIMEOUT = 3600.0


def marked_as_exact(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """The mark goes just inside each launch, so that it is part of the device's code."""

    def marked(launch: tirx.For | tirx.AttrStmt) -> tirx.For | tirx.AttrStmt:
        body = tirx.AttrStmt(0, "pragma_import_c", tvm.ir.StringImm(_MARK), launch.body)
        if isinstance(launch, tirx.AttrStmt):
            return tirx.AttrStmt(launch.node, launch.attr_key, launch.value, body)
        bounds = launch.loop_var, launch.min, launch.extent
        return tirx.For(*bounds, launch.kind, body, launch.thread_binding, launch.annotations)

    return with_each_launch(kernel, marked)


def _compile(given: tvm_ffi.Function, source: str) -> bytes:
    """TVM has no option for it, so a child changes the flags, where that harms no one else."""
    if _MARK not in source:
        return given(source)  # type: ignore[no-any-return]
    # A child cannot ask the device.
    target = Target.current(allow_none=True) or Target({"kind": "cuda", "arch": _architecture()})

    def job() -> Iterator[bytes]:
        os.environ["TVM_CUDA_NVCC_NO_FAST_MATH"] = "1"
        with contextlib.suppress(ImportError):
            nvrtc = importlib.import_module("cuda.bindings.nvrtc")
            run = nvrtc.nvrtcCompileProgram

            def run_exactly(program: object, _: int, flags: list[bytes]) -> object:
                kept = [flag for flag in flags if flag != b"--use_fast_math"]
                return run(program, len(kept), kept)

            vars(nvrtc)["nvrtcCompileProgram"] = run_exactly
        with target:
            yield bytes(given(source))

    try:
        return next(isolated(job, _TIMEOUT))
    except ChildError as error:
        raise RuntimeError(f"compiling for CUDA {error}") from None


def _architecture() -> str:
    return f"sm_{nvcc.get_target_compute_version().replace('.', '')}"


tvm.register_global_func(
    _CALLBACK, functools.partial(_compile, tvm.get_global_func(_CALLBACK)), override=True
)
