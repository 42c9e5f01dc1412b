"""The passes that take a module to the form that TVM's code generator reads, in order."""

import math
from collections.abc import Iterator

import tvm
from tvm import relax, tirx
from tvm.relax import transform
from tvm.target import Target

from relax_cse.analysis import types
from relax_cse.analysis.effects.calls import needs_kernel
from relax_cse.backend import fallbacks, targets
from relax_cse.backend.build_report import BuildReport, failure
from relax_cse.backend.graph import closures, kernel_fusion, narrow, transposes, workarounds
from relax_cse.backend.schedule import sums
from relax_cse.backend.schedule.scheduling import is_scalar_function, schedule_kernels
from relax_cse.ir import blocks
from relax_cse.ir.ffi import op_name
from relax_cse.pipeline.optimize import Optimize
from relax_cse.support.isolation import ChildError, isolated
from relax_cse.support.tvm_lock import BUILDING

_TIMEOUT = 3600.0


def lower(
    mod: tvm.IRModule, target: Target, *, optimize: bool | tvm.transform.Pass, schedule: bool
) -> tuple[tvm.IRModule, BuildReport]:
    return from_kernels(*as_kernels(mod, target, optimize, schedule), target, schedule)


def as_kernels(
    mod: tvm.IRModule, target: Target, optimize: bool | tvm.transform.Pass, fuse: bool
) -> tuple[tvm.IRModule, list[str]]:
    """The first half: calls of kernels that have no schedule yet, and notes for the report."""
    if optimize is not False:
        mod = (Optimize() if optimize is True else optimize)(mod)
    with BUILDING, target:
        mod = _to_kernels(mod, fuse)
        return _fused(mod) if fuse else (mod, [])


def from_kernels(
    mod: tvm.IRModule, notes: list[str], target: Target, schedule: bool
) -> tuple[tvm.IRModule, BuildReport]:
    with BUILDING, target:
        mod, kernels = schedule_kernels(mod, target, schedule)
        mod = _to_allocations(mod)
        launches, planned_bytes = _count(mod)
        if targets.is_gpu(target):
            mod = transform.RewriteCUDAGraph()(mod)
        mod = _to_builtins(mod)
    return mod, BuildReport(str(target), tuple(kernels), launches, planned_bytes, tuple(notes))


def obstacle(mod: tvm.IRModule) -> str | None:
    """Why some op of `mod` cannot be made a kernel, if one cannot. Most builds that fail do so."""

    def job() -> Iterator[None]:
        with targets.resolve("llvm"):
            _to_kernels(mod, schedule=False)
        yield None

    try:
        return next(isolated(job, _TIMEOUT))
    except ChildError as error:
        return f"lowering it {error}"


def _to_kernels(mod: tvm.IRModule, schedule: bool) -> tvm.IRModule:
    mod = workarounds.separate_branch_symbols(mod)
    mod = closures.lift_local_functions(mod)
    mod = relax.backend.DispatchSampling()(mod)
    mod = workarounds.safe_scans(mod)
    mod = relax.backend.DispatchSortScan()(mod)
    if schedule:
        mod = transposes.absorb_transposes(mod)
    legalizers = sums.LEGALIZERS | workarounds.LEGALIZERS
    is_gpu = targets.is_gpu(Target.current())
    mod = transform.LegalizeOps(legalizers if is_gpu else narrow.legalizers(legalizers))(mod)
    _check_legalised(mod)
    mod = kernel_fusion.merge_groups(mod)
    # Views are made before fusing, so that the same tensors share storage as in TVM's own build.
    return transform.ToNonDataflow()(transform.RewriteDataflowReshape()(mod))


def _fused(mod: tvm.IRModule) -> tuple[tvm.IRModule, list[str]]:
    try:
        mod, notes = kernel_fusion.fuse(mod)
    except Exception as error:  # it asserts much about kernels, and the program is right without it
        notes = [failure("Fusing", error)]
    for note in notes:
        fallbacks.warn(note)
    return mod, notes


def _check_legalised(mod: tvm.IRModule) -> None:
    """`LegalizeOps` passes over what it cannot do, which would fail later for no clear reason."""
    for var, function in mod.functions_items():
        if isinstance(function, relax.Function) and "Codegen" in function.attrs:
            raise ValueError(
                f"`{var.name_hint}` is marked for another compiler. Apply RunCodegen first"
            )
    for var, function in blocks.relax_functions(mod):
        for binding in blocks.all_bindings(function):
            if needs_kernel(op_name(call := binding.value)):
                given = ", ".join(str(arg.ty) for arg in call.args)
                raise ValueError(
                    f"TVM has no kernel for {op_name(call)}({given}) -> {call.ty}, which is "
                    f"`{binding.var.name}` in `{var.name_hint}`. If a shape or dtype there is "
                    "unknown, state it with R.match_cast"
                )


def _to_allocations(mod: tvm.IRModule) -> tvm.IRModule:
    mod = transform.ToNonDataflow()(mod)
    mod = transform.RemovePurityChecking()(mod)
    mod = transform.CallTIRRewrite()(mod)
    return workarounds.plan_memory(mod)


def _to_builtins(mod: tvm.IRModule) -> tvm.IRModule:
    mod = transform.LowerAllocTensor()(mod)
    mod = transform.KillAfterLastUse()(mod)
    mod = transform.LowerRuntimeBuiltin()(mod)
    mod = transform.ComputePrimValue()(mod)
    mod = transform.VMShapeLower()(mod)
    return transform.AttachGlobalSymbol()(mod)


def _count(mod: tvm.IRModule) -> tuple[int, int]:
    """The calls of kernels, and the bytes that allocations of fixed size ask for."""
    launches = total = 0
    for _, function in blocks.relax_functions(mod):
        for call in (binding.value for binding in blocks.all_bindings(function)):
            if not isinstance(call, relax.Call):
                continue
            if isinstance(call.op, tvm.ir.GlobalVar):
                callee = mod[call.op]
                launches += isinstance(callee, tirx.PrimFunc) and not is_scalar_function(callee)
            name = op_name(call)
            launches += name == "relax.vm.call_tir_dyn"
            if name == "relax.memory.alloc_storage":
                total += _elements(call.args[0])
            elif name == "relax.builtin.alloc_tensor":
                total += _elements(call.args[0]) * call.ty.dtype.dtype.itemsize
    return launches, total


def _elements(shape: relax.Expr) -> int:
    sizes = types.static_extents(shape) if isinstance(shape, relax.ShapeExpr) else None
    return 0 if sizes is None else math.prod(sizes)
