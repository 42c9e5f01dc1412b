"""Schedules a kernel for a GPU with TVM's rules, trying the next where one fails."""

import functools
from collections.abc import Callable, Iterator

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from relax_cse.backend.stages import is_regular, nests, updates_independently, with_nests
from relax_cse.ir.ffi import collect

Attempt = Callable[[], tirx.PrimFunc | None]

_THREADS = 128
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
        for name in _RULES if tuned else ["fallback"]:
            yield name, functools.partial(_apply, _RULES[name](), kernel, target)
    elif updates_independently(kernel):
        yield "in place", lambda: _checked(_on_many_threads(kernel), target)
    yield "one thread", lambda: _checked(_on_one_thread(kernel), target)


def has_threads(body: tirx.Stmt) -> bool:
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
    sch = rule.apply(kernel, target, False)
    if sch is None:
        return None
    return _checked((sch[0] if isinstance(sch, list) else sch).mod["main"], target)


def _checked(kernel: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """A rule may give a kernel that only fails when lowered, or when launched."""
    if isinstance(kernel.body, s_tir.SBlockRealize) and not all(map(has_threads, nests(kernel))):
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


def _on_many_threads(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """One element for each thread. TVM's `bind` refuses a block that reads what it writes."""
    sch = s_tir.Schedule(kernel)
    (block,) = sch.get_child_blocks(dlight.analysis.get_root_block(sch))
    sch.split(sch.fuse(*sch.get_loops(block)), [None, _THREADS])
    (grid,) = nests(sch.mod["main"])
    threads = _bound(grid.body.loop_var, grid.body.extent, "threadIdx.x", grid.body.body)
    return with_nests(sch.mod["main"], [_bound(grid.loop_var, grid.extent, "blockIdx.x", threads)])


def _bound(var: tvm.ir.Var, extent: tvm.ir.Expr, tag: str, body: tirx.Stmt) -> tirx.Stmt:
    thread = tirx.IterVar(None, tvm.ir.Var(tag, var.ty), tirx.IterVar.ThreadIndex, tag)
    zero = tirx.IntImm(var.ty.dtype, 0)
    return tirx.For(var, zero, extent, tirx.ForKind.THREAD_BINDING, body, thread)


def _on_one_thread(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """The kernel in its own order, which is slow but right whatever it does."""

    def launch(body: tirx.Stmt) -> tirx.Stmt:
        for tag in "threadIdx.x", "blockIdx.x":
            body = _bound(tvm.ir.Var("unit", "int32"), tirx.IntImm("int32", 1), tag, body)
        return body

    if not isinstance(kernel.body, s_tir.SBlockRealize):
        return kernel.with_body(launch(kernel.body))
    return with_nests(kernel, [*map(launch, nests(kernel))])
