"""Import this before TVM, and `tvm.cuda()` exists and runs on the CPU.

    pytest -p tests.cuda_emulator.plugin tests/backend/test_device.py

It stands in for CUDA's driver and runtime, compiles TVM's CUDA C with g++, and runs each thread as
a fiber. docs/gpu.md says what that shows, and what it does not.
"""

import ctypes
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(tempfile.gettempdir(), f"relax_cse_cuda_emulator_{os.getuid()}")

_HEADERS = "".join(path.read_text() for path in sorted((HERE / "include").iterdir()))
_KERNEL = re.compile(
    r'extern "C" __global__ void (?:__launch_bounds__\((?P<bound>\d+)[^)]*\) )?(?P<name>\w+)'
    r"\([^;{]*\) \{\n(?P<body>.*?)\n\}\n",
    re.DOTALL,
)
_DYNAMIC_SHARED = r"extern __shared__ (?:__align__\(\d+\) |alignas\(\d+\) )?([\w ]+) (\w+)\[\];"


def _library(source, *flags):
    """The path of a shared library made of `source`. Processes share those already made."""
    stem = CACHE / hashlib.sha256(repr((source, flags, _HEADERS)).encode()).hexdigest()[:20]
    library, partial = stem.with_suffix(".so"), f"{stem}.{os.getpid()}"
    if not library.exists():
        command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", "-fno-strict-aliasing"]
        command += [f"-I{HERE}/include", *flags, "-xc++", "-", "-o", partial]
        done = subprocess.run(command, input=source, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"g++: {done.stderr[:1500]}")
        os.replace(partial, library)
    return str(library)


def compile_cuda(code):
    """In place of machine code, the driver gets the path of a library with a record per kernel."""
    code = re.sub(_DYNAMIC_SHARED, r"\1* \2 = (\1*)dynamic_shared_;", code)
    code = re.sub(r"__shared__ (alignas\(\d+\) )?", r"\1SHARED ", code)
    for kernel in _KERNEL.finditer(code):
        cooperates = bool(re.search("__sync|__shfl|SHARED|dynamic_shared_", kernel["body"]))
        code += f"KERNEL({kernel['name']}, {kernel['bound'] or 1024}, {int(cooperates)})\n"
    return _library(code, "-O1", "-fsanitize=alignment,bounds").encode() + b"\0"


def _install():
    """TVM's CUDA runtime then finds libraries of the names that it needs already loaded."""
    if "tvm" in sys.modules:
        raise RuntimeError("the emulator must be imported before TVM")
    CACHE.mkdir(mode=0o700, exist_ok=True)
    (versions := CACHE / "versions").write_text("libcudart.so.13 { global: *; };")
    flags = "-O2", "-Wl,-soname,libcudart.so.13", f"-Wl,--version-script={versions}"
    ctypes.CDLL(_library((HERE / "driver.cc").read_text(), *flags))
    ctypes.CDLL(_library("", "-Wl,-soname,libcuda.so.1"))

    import tvm.support.nvcc

    tvm.register_global_func("tvm_callback_cuda_compile", compile_cuda, override=True)


_install()
