"""Gives each kernel of a module the best schedule that works on it, and says which that was."""

import math

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.target import Target

from relax_cse.analysis.kernels import kernel_facts
from relax_cse.backend import fallbacks, targets
from relax_cse.backend.build_report import KernelReport, failure
from relax_cse.backend.cpu import schedule as cpu
from relax_cse.backend.gpu import rules as gpu
from relax_cse.backend.gpu.launches import with_safe_launches
from relax_cse.backend.gpu.precision import marked_as_exact
from relax_cse.backend.tir import sums
from relax_cse.backend.tir.fences import with_fences, with_wrapping
from relax_cse.backend.tir.stages import RULE, copy, irregularity, is_regular, with_nests
from relax_cse.ir.ffi import collect

_Scheduled = tuple[tirx.PrimFunc, list[str], str]  # the kernel, its rules, and a note


def schedule_kernels(
    mod: tvm.IRModule, target: Target, enabled: bool, fast_math: bool = False
) -> tuple[tvm.IRModule, list[KernelReport]]:
    """A GPU runs nothing without threads, so it gets a basic schedule even if not `enabled`."""
    result, reports = mod.clone(), []
    for var, kernel in mod.functions_items():
        if isinstance(kernel, tirx.PrimFunc) and not is_scalar_function(kernel):
            result[var], rules, note = schedule_kernel(
                str(var.name_hint), kernel, target, enabled, fast_math
            )
            reports.append(KernelReport(str(var.name_hint), tuple(rules), note))
    return result, reports


def schedule_kernel(
    name: str, kernel: tirx.PrimFunc, target: Target, enabled: bool, fast_math: bool = False
) -> _Scheduled:
    target = kernel.attrs.get("target", target)
    is_gpu = targets.is_gpu(target)
    is_ours = not kernel.attrs.get("tirx.is_scheduled") and is_regular(kernel)
    with target:
        if is_ours:
            kernel = sums.with_wide_sums(copy(kernel), any_length=not is_gpu)
            kernel = with_fences(kernel)
        elif not kernel.attrs.get("tirx.is_scheduled"):
            kernel = sums.with_varying_sums_started(kernel)
        scheduled, rules, note = _schedule(name, kernel, target, enabled)
    if is_ours:
        scheduled = scheduled if rules else sums.with_sums_started(scheduled)
        scheduled = with_wrapping(scheduled, target.kind.name == "llvm")
    if is_gpu:
        scheduled = with_safe_launches(scheduled)
        if target.kind.name == "cuda" and not fast_math:
            scheduled = marked_as_exact(scheduled)
    elif not (is_ours or rules):
        scheduled = _skipped_if_empty(_without_scopes(scheduled))
    return scheduled.with_attr("tirx.is_scheduled", True) if rules else scheduled, rules, note


def is_scalar_function(kernel: tirx.PrimFunc) -> bool:
    """One that the host runs on numbers alone, such as a check of sizes, is no kernel."""
    is_on_host = bool(kernel.attrs.get("tirx.is_host_func"))
    return is_on_host and all(isinstance(each.ty, tvm.ir.PrimType) for each in kernel.params)


def _without_scopes(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM marks hand-written kernels with a pragma that it then warns of as unknown."""
    rule = tirx.AttrStmt, lambda each: each.body if each.attr_key == "pragma_scope" else each
    return kernel.with_body(tvm_ffi.structural_map(kernel.body, rule))


def _skipped_if_empty(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """A kernel with nothing to write does nothing. TVM's scans write a first element regardless."""
    facts = kernel_facts(kernel)
    if facts.barrier or facts.asserts or not isinstance(kernel.body, s_tir.SBlockRealize):
        return kernel
    shapes = [getattr(kernel.params[index].ty, "shape", ()) for index in facts.writes]
    counts = [math.prod(size.astype("int64") for size in shape) for shape in shapes]
    if not counts or any(isinstance(n, int | tirx.IntImm) and int(n) > 0 for n in counts):
        return kernel
    return with_nests(kernel, [tirx.IfThenElse(sum(counts) > 0, kernel.body.block.body, None)])


def _schedule(name: str, kernel: tirx.PrimFunc, target: Target, enabled: bool) -> _Scheduled:
    if kernel.attrs.get("tirx.is_scheduled"):
        return kernel, [str(kernel.attrs.get(RULE, "its own"))], ""
    if kernel.attrs.get("tirx.is_host_func") or not collect(kernel.body, tirx.BufferStore):
        return kernel, [], "it leaves its work to the host or to other code"
    if targets.is_gpu(target):
        if not gpu.needs_threads(kernel):
            return kernel, ["its own"], ""
        return _for_gpu(kernel, target, enabled)
    if not enabled:
        return kernel, [], "scheduling is off"
    if target.kind.name != "llvm":
        return kernel, [], f"there are no rules for the target {target.kind.name}"
    return _for_cpu(name, kernel, target)


def _for_cpu(name: str, kernel: tirx.PrimFunc, target: Target) -> _Scheduled:
    if reason := irregularity(kernel):
        return kernel, [], reason
    try:
        return *cpu.schedule(copy(kernel), targets.registers(target)), ""
    except Exception as error:  # TVM's primitives refuse with errors of many types
        note = failure("scheduling", error)
    fallbacks.warn(f"`{name}` is built without a schedule: {note}")
    return kernel, [], note


def _for_gpu(kernel: tirx.PrimFunc, target: Target, enabled: bool) -> _Scheduled:
    notes = [reason] if (reason := irregularity(kernel)) else []
    for name, attempt in gpu.attempts(kernel, target, enabled):
        try:
            if (scheduled := attempt()) is not None:
                return scheduled, [name], "; ".join(notes)
        except Exception as error:  # dlight's rules assert what they assume
            notes.append(failure(f"the {name} rule", error))
    return kernel, [], "; ".join(notes)
