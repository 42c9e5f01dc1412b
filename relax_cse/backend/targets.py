"""What a target argument means, and what the schedules need to know of a CPU."""

import platform
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import tvm
from tvm.target import Target, codegen

from relax_cse.runtime.host import INSTRUCTIONS, has_cuda_device, lacking, why_no_gpu

TargetLike: TypeAlias = str | Mapping[str, Any] | Target

# By the width of a vector and the extension that brings it, the best first.
_DOT_PRODUCTS = {
    512: {"avx512vnni": "x86.avx512.vpdpbusd.512", "avx512bw": "x86.avx512.pmaddw.d.512"},
    256: {"avxvnni": "x86.avx512.vpdpbusd.256", "avx2": "x86.avx2.pmadd.wd"},
    128: {"sse2": "x86.sse2.pmadd.wd"},
}


class Registers(NamedTuple):
    """A CPU's vector registers."""

    bits: int
    number: int
    dot_product: str = ""  # LLVM's name for an instruction that sums products of small integers
    widens_float16: bool = False  # in one instruction

    @property
    def integers_in_word(self) -> int:
        """Four are unsigned bytes on the left and signed ones on the right. Two are int16."""
        return 4 if "vpdpbusd" in self.dot_product else 2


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


def architecture(target: Target) -> str:
    """That of the CPU which runs the library, as `platform.machine` would name it."""
    triple = (target.host or target).attrs.get("mtriple")
    name = str(triple).partition("-")[0] if triple else platform.machine()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def registers(target: Target) -> Registers:
    # TVM's `llvm_get_vector_width` gives the same answer for every x86 target.
    features = set(map(str, codegen.llvm_get_cpu_features(target)))
    if "avx512f" in features:
        bits, number = 512, 32
    elif "avx" in features:
        bits, number = 256, 16
    else:
        bits, number = 128, 32 if architecture(target) == "aarch64" else 16
    dots = (name for feature, name in _DOT_PRODUCTS[bits].items() if feature in features)
    widens_float16 = "f16c" in features or architecture(target) == "aarch64"
    return Registers(bits, number, next(dots, ""), widens_float16)


def instructions(target: Target) -> list[str]:
    """The extensions of x86 that code for this target's host may use."""
    host = target.host or target
    features = map(str, codegen.llvm_get_cpu_features(host)) if host.kind.name == "llvm" else ()
    return sorted(INSTRUCTIONS.keys() & {*features})


def _leaves_gpu_open(config: Any) -> bool:
    if isinstance(config, dict):
        return config.get("kind") == "cuda" and "arch" not in config
    return isinstance(config, str) and config == "cuda"


def _this_cpu() -> dict[str, Any]:
    config: dict[str, Any] = {"kind": "llvm", "mcpu": str(codegen.llvm_get_system_cpu())}
    # LLVM goes by the model's name, but a virtual machine may withhold some of its features.
    if absent := lacking(INSTRUCTIONS):
        config["mattr"] = [f"-{feature}" for feature in absent]
    return config


def _check_buildable(target: Target) -> None:
    kind = target.kind.name
    if tvm.get_global_func(f"target.build.{kind}", allow_missing=True) is None:
        raise ValueError(f"this installation of TVM cannot generate code for the target {kind!r}")
    if kind == "llvm" and (cpu := target.attrs.get("mcpu")):
        triple = target.attrs.get("mtriple") or codegen.llvm_get_system_triple()
        # TVM would only log this, and go on with a generic CPU.
        if not codegen.llvm_is_valid_cpu(cpu, triple):
            raise ValueError(f"unknown target: LLVM has no CPU named {str(cpu)!r} for {triple}")
