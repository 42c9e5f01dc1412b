"""What a target argument means, and what the schedules need to know of a CPU."""

import contextlib
import ctypes
import importlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import tvm
from tvm.target import Target, codegen

TargetLike: TypeAlias = str | Mapping[str, Any] | Target

# The extensions of x86 that LLVM uses unasked, and what Linux calls each, without underscores.
_INSTRUCTIONS = {
    name: {"bmi": "bmi1", "lzcnt": "abm", "sse3": "pni"}.get(name, name.replace(".", ""))
    for name in """avx avx2 avx512bf16 avx512bitalg avx512bw avx512cd avx512dq avx512f avx512fp16
    avx512ifma avx512vbmi avx512vbmi2 avx512vl avx512vnni avx512vpopcntdq avxvnni bmi bmi2 f16c fma
    fma4 gfni lzcnt movbe popcnt sse3 sse4.1 sse4.2 sse4a ssse3 xop""".split()
}
# By the width of a vector and the extension that brings it, the best first.
_DOT_PRODUCTS = {
    512: {"avx512vnni": "x86.avx512.vpdpbusd.512", "avx512bw": "x86.avx512.pmaddw.d.512"},
    256: {"avxvnni": "x86.avx512.vpdpbusd.256", "avx2": "x86.avx2.pmadd.wd"},
    128: {"sse2": "x86.sse2.pmadd.wd"},
}
_CUDA_LIBRARIES = {
    "libcuda.so.1": "It comes with NVIDIA's driver",
    "libcudart.so.13": 'Install CUDA 13, or the `cuda` extra: pip install ".[cuda]"',
}


class Registers(NamedTuple):
    """A CPU's vector registers."""

    bits: int
    number: int
    dot_product: str = ""  # LLVM's name for an instruction that sums products of small integers


def resolve(target: TargetLike) -> Target:
    """The target to build for. Only a bare name is filled in from this machine."""
    if not isinstance(target, str | Mapping | Target):
        raise TypeError(f"target must be a name, a dict or a tvm.target.Target, not {target!r}")
    config: Any = dict(target) if isinstance(target, Mapping) else target
    if isinstance(config, str) and config == "llvm":
        config = _this_cpu()
    elif _leaves_gpu_open(config) and not has_cuda_device():
        # TVM would guess sm_50, which current CUDA compilers reject.
        raise RuntimeError(
            f"{why_no_gpu()}. To build for another machine, name its architecture, "
            'as in target={"kind": "cuda", "arch": "sm_90"}'
        )
    try:
        resolved = config if isinstance(config, Target) else Target(config)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"unknown target {target!r}: {error}") from None
    _check_buildable(resolved)
    return resolved


def is_gpu(target: Target) -> bool:
    return "gpu" in target.keys


def registers(target: Target) -> Registers:
    # TVM's `llvm_get_vector_width` gives the same answer for every x86 target.
    features = set(map(str, codegen.llvm_get_cpu_features(target)))
    if "avx512f" in features:
        bits, number = 512, 32
    elif "avx" in features:
        bits, number = 256, 16
    else:
        bits, number = 128, 32 if "neon" in features else 16
    dots = (name for feature, name in _DOT_PRODUCTS[bits].items() if feature in features)
    return Registers(bits, number, next(dots, ""))


def instructions(target: Target) -> list[str]:
    """The extensions of x86 that code for this target's host may use."""
    host = target.host or target
    features = map(str, codegen.llvm_get_cpu_features(host)) if host.kind.name == "llvm" else ()
    return sorted(_INSTRUCTIONS.keys() & {*features})


def lacking(features: Iterable[str]) -> list[str]:
    """Those of these extensions that this machine is known not to have."""
    flags = {flag.replace("_", "") for flag in _x86_flags()}
    return sorted(each for each in features if flags and _INSTRUCTIONS.get(each, each) not in flags)


def has_cuda_device() -> bool:
    """TVM does not look for CUDA's runtime where pip puts it, so that is loaded here if need be."""
    if tvm.get_global_func("device_api.cuda", allow_missing=True) is None:
        with contextlib.suppress(ImportError, OSError, RuntimeError):
            importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cudart")
            runtime = Path(tvm.__file__).with_name("lib") / "libtvm_runtime_cuda.so"
            ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL)
    return bool(tvm.cuda().exist)


def why_no_gpu() -> str:
    """TVM says nothing when it cannot load its CUDA runtime."""
    for library, advice in _CUDA_LIBRARIES.items():
        try:
            ctypes.CDLL(library)
        except OSError:
            return f"no CUDA device was found: {library} cannot be loaded. {advice}"
    return "no CUDA device was found, though the driver and the runtime are installed"


def _leaves_gpu_open(config: Any) -> bool:
    if isinstance(config, dict):
        return config.get("kind") == "cuda" and "arch" not in config
    return isinstance(config, str) and config == "cuda"


def _this_cpu() -> dict[str, Any]:
    config: dict[str, Any] = {"kind": "llvm", "mcpu": str(codegen.llvm_get_system_cpu())}
    # LLVM goes by the model's name, but a virtual machine may withhold some of its features.
    if absent := lacking(_INSTRUCTIONS):
        config["mattr"] = [f"-{feature}" for feature in absent]
    return config


def _x86_flags() -> set[str]:
    try:
        with open("/proc/cpuinfo") as lines:
            return next((set(line.split()) for line in lines if line.startswith("flags")), set())
    except OSError:
        return set()


def _check_buildable(target: Target) -> None:
    kind = target.kind.name
    if tvm.get_global_func(f"target.build.{kind}", allow_missing=True) is None:
        raise ValueError(f"this installation of TVM cannot generate code for the target {kind!r}")
    if kind == "llvm" and (cpu := target.attrs.get("mcpu")):
        triple = target.attrs.get("mtriple") or codegen.llvm_get_system_triple()
        # TVM would only log this, and go on with a generic CPU.
        if not codegen.llvm_is_valid_cpu(cpu, triple):
            raise ValueError(f"unknown target: LLVM has no CPU named {str(cpu)!r} for {triple}")
