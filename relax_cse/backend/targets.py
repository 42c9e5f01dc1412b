"""What a target argument means, and what the schedules need to know of a CPU."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import tvm
from tvm.target import Target, codegen

TargetLike: TypeAlias = str | Mapping[str, Any] | Target


class Registers(NamedTuple):
    """A CPU's vector registers."""

    bits: int
    number: int


def resolve(target: TargetLike) -> Target:
    """The target to build for. Only a bare name is filled in from this machine."""
    if not isinstance(target, str | Mapping | Target):
        raise TypeError(f"target must be a name, a dict or a tvm.target.Target, not {target!r}")
    config: Any = dict(target) if isinstance(target, Mapping) else target
    if isinstance(config, str) and config == "llvm":
        config = _this_cpu()
    elif _leaves_gpu_open(config) and not tvm.cuda().exist:
        # TVM would guess sm_50, which current CUDA compilers reject.
        raise RuntimeError(
            "no CUDA device was found. To build for another machine, name its architecture, "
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
        return Registers(512, 32)
    if "avx" in features:
        return Registers(256, 16)
    return Registers(128, 32 if "neon" in features else 16)


def _leaves_gpu_open(config: Any) -> bool:
    if isinstance(config, dict):
        return config.get("kind") == "cuda" and "arch" not in config
    return isinstance(config, str) and config == "cuda"


def _this_cpu() -> dict[str, Any]:
    config: dict[str, Any] = {"kind": "llvm", "mcpu": str(codegen.llvm_get_system_cpu())}
    # LLVM goes by the model's name, but a virtual machine may withhold some of its features.
    if (flags := _x86_flags()) and (absent := {"avx", "avx2", "avx512f", "fma"} - flags):
        config["mattr"] = [f"-{feature}" for feature in sorted(absent)]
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
