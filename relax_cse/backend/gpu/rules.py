"""Schedules a kernel for a GPU with TVM's rules, trying the next where one fails."""

import functools
from collections.abc import Callable, Iterator

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from relax_cse.backend.tir.stages import (
    copy,
    is_independent,
    is_regular,
    nests,
    with_nests,
    without_unit_reductions,
)
from relax_cse.ir.ffi import collect

Attempt = Callable[[], tirx.PrimFunc | None]

_THREADS = 128
_SHUFFLED_DTYPES = {"float16", "float32", "float64", "int32", "int64", "uint32", "uint64"}
_RULES = {
    "matmul": dlight.gpu.Matmul,
    "gemv": dlight.gpu.GEMV,
    "reduction": dlight.gpu.Reduction,
    "general reduction": dlight.gpu.GeneralReduction,
    "fallback": dlight.gpu.Fallback,
}


def attempts(kernel: tirx.PrimFunc, target: Target, tuned: bool) -> Iterator[tuple[str, Attempt]]:
    """Ways to schedule the kernel, best first. One gives None if it does not apply."""
    target = _with_memory_limit(target)
    if is_regular(kernel):
        plain = without_unit_reductions(kernel)
        for name in _rules_for(plain) if tuned else ["fallback"]:
            yield name, functools.partial(_apply, _RULES[name](), plain, target)
    is_parallel = all(is_independent(part) for part in _parts(kernel) if _is_on_host(part))
    name = "thread per element" if is_parallel else "one thread"
    yield name, lambda: _checked(_launch_each_part(kernel), target)


def _rules_for(kernel: tirx.PrimFunc) -> list[str]:
    # TVM combines other types across threads with no barrier, as if a warp still ran in lockstep.
    blocks = [block for block in collect(kernel.body, s_tir.SBlock) if block.init is not None]
    dtypes = {str(region.source.dtype) for block in blocks for region in block.writes}
    return [*_RULES] if dtypes <= _SHUFFLED_DTYPES else ["matmul", "fallback"]


def needs_threads(kernel: tirx.PrimFunc) -> bool:
    """Whether some part of the kernel would run on the host. TVM's sorts are only partly bound."""
    return any(map(_is_on_host, _parts(kernel)))


def _parts(kernel: tirx.PrimFunc) -> list[tirx.Stmt]:
    return nests(kernel) if isinstance(kernel.body, s_tir.SBlockRealize) else [kernel.body]


def _is_on_host(part: tirx.Stmt) -> bool:
    return bool(collect(part, tirx.BufferStore)) and not _has_threads(part)


def _has_threads(body: tirx.Stmt) -> bool:
    return any(
        node.kind == tirx.ForKind.THREAD_BINDING
        if isinstance(node, tirx.For)
        else node.attr_key == "thread_extent"
        for node in collect(body, tirx.For, tirx.AttrStmt)
    )


def _with_memory_limit(target: Target) -> Target:
    """Without one, dlight logs a warning for each kernel. Every CUDA device has this much."""
    if target.kind.name != "cuda" or "max_shared_memory_per_block" in target.attrs:
        return target
    return Target({**target.export(), "max_shared_memory_per_block": 48 << 10})


def _apply(rule: dlight.ScheduleRule, kernel: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    sch = rule.apply(copy(kernel), target, False)
    if sch is None:
        return None
    return _checked((sch[0] if isinstance(sch, list) else sch).mod["main"], target)


def _checked(kernel: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """A rule may give a kernel that only fails when lowered, or when launched."""
    if needs_threads(kernel):
        raise ValueError("it left a stage on the host")  # which TVM would let through
    mod = tvm.IRModule({"main": kernel.with_attr("global_symbol", "main")})
    mod = tirx.transform.BindTarget(target.with_host(target.host or "llvm"))(mod)
    lower, _, _ = tirx.get_tir_pipeline("default")
    limit = dlight.analysis.get_max_shared_memory_per_block(target)
    for function in lower(mod).functions.values():
        shared = [
            node.buffer
            for node in collect(function.body, tirx.AllocBuffer)
            if node.buffer.scope() == "shared"
        ]
        if sum(map(_bytes, shared)) > limit:
            raise ValueError("it needs more shared memory than the target has")
    return kernel


def _bytes(buffer: tirx.Buffer) -> int:
    total = (int(buffer.dtype.bits) * int(buffer.dtype.lanes) + 7) // 8
    for extent in buffer.shape:
        total *= int(extent)
    return total


def _launch_each_part(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    def launch(part: tirx.Stmt) -> tirx.Stmt:
        if not _is_on_host(part):
            return part
        return _on_many_threads(part) if is_independent(part) else _on_one_thread(part)

    parts = [*map(launch, _parts(kernel))]
    has_root = isinstance(kernel.body, s_tir.SBlockRealize)
    return with_nests(kernel, parts) if has_root else kernel.with_body(*parts)


def _on_many_threads(nest: tirx.Stmt) -> tirx.Stmt:
    """By hand, since TVM's `bind` refuses a block that reads what it writes."""
    while isinstance(nest, tirx.For):
        nest = nest.body
    group, thread = tvm.ir.Var("group", "int64"), tvm.ir.Var("thread", "int64")
    index, total = group * _THREADS + thread, tirx.IntImm("int64", 1)
    values = []
    for axis in reversed(nest.block.iter_vars):
        extent = axis.dom.extent.astype("int64")
        values.append((index // total % extent).astype(axis.var.ty.dtype))
        total = total * extent
    body = s_tir.SBlockRealize(values[::-1], index < total, nest.block)
    threads = _bound(thread, tirx.IntImm("int64", _THREADS), "threadIdx.x", body)
    return _bound(group, tirx.ceildiv(total, _THREADS), "blockIdx.x", threads)


def _on_one_thread(body: tirx.Stmt) -> tirx.Stmt:
    """In its own order, which is slow but right whatever it does."""
    for tag in "threadIdx.x", "blockIdx.x":
        body = _bound(tvm.ir.Var("unit", "int32"), tirx.IntImm("int32", 1), tag, body)
    return body


def _bound(var: tvm.ir.Var, extent: tvm.ir.Expr, tag: str, body: tirx.Stmt) -> tirx.Stmt:
    thread = tirx.IterVar(None, tvm.ir.Var(tag, var.ty), tirx.IterVar.ThreadIndex, tag)
    zero = tirx.IntImm(var.ty.dtype, 0)
    return tirx.For(var, zero, extent, tirx.ForKind.THREAD_BINDING, body, thread)
