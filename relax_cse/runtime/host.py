"""What this machine can run."""

import contextlib
import ctypes
import importlib
from collections.abc import Iterable
from pathlib import Path

# The extensions of x86 that LLVM uses unasked, and what Linux calls each, without underscores.
INSTRUCTIONS = {
    name: {"bmi": "bmi1", "lzcnt": "abm", "sse3": "pni"}.get(name, name.replace(".", ""))
    for name in """avx avx2 avx512bf16 avx512bitalg avx512bw avx512cd avx512dq avx512f avx512fp16
    avx512ifma avx512vbmi avx512vbmi2 avx512vl avx512vnni avx512vpopcntdq avxvnni bmi bmi2 f16c fma
    fma4 gfni lzcnt movbe popcnt sse3 sse4.1 sse4.2 sse4a ssse3 xop""".split()
}
_CUDA_LIBRARIES = {
    "libcuda.so.1": "It comes with NVIDIA's driver",
    "libcudart.so.13": 'Install CUDA 13, or the `cuda` extra: pip install ".[cuda]"',
}


def lacking(features: Iterable[str]) -> list[str]:
    """Those of these extensions that this machine is known not to have."""
    flags = {flag.replace("_", "") for flag in _x86_flags()}
    return sorted(each for each in features if flags and INSTRUCTIONS.get(each, each) not in flags)


def why_no_gpu() -> str:
    """TVM says nothing when it cannot load its CUDA runtime."""
    for library, advice in _CUDA_LIBRARIES.items():
        try:
            ctypes.CDLL(library)
        except OSError:
            return f"no CUDA device was found: {library} cannot be loaded. {advice}"
    return "no CUDA device was found, though the driver and the runtime are installed"


def _x86_flags() -> set[str]:
    try:
        with open("/proc/cpuinfo") as lines:
            return next((set(line.split()) for line in lines if line.startswith("flags")), set())
    except OSError:
        return set()


def has_cuda_device() -> bool:
    """TVM does not look for CUDA's runtime where pip puts it, so that is loaded here if need be."""
    tvm = importlib.import_module("tvm")
    if tvm.get_global_func("device_api.cuda", allow_missing=True) is None:
        with contextlib.suppress(ImportError, OSError, RuntimeError):
            importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cudart")
            runtime = Path(str(tvm.__file__)).with_name("lib") / "libtvm_runtime_cuda.so"
            ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL)
    return bool(tvm.cuda().exist)
