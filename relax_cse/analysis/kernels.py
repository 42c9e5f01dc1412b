"""The facts about a PrimFunc, read from its body rather than taken on trust."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_cse.ir.ffi import collect, handle, items, op_name
from relax_cse.ops.facts import Facts, lookup, pick
from relax_cse.ops.reasons import Reason

_PURE = 1  # the highest TCallEffectKind whose result depends on the arguments alone

# Intrinsics that call a function by name, whatever purity they claim for it.
_CALLS_BY_NAME = {
    "tirx.call_extern",
    "tirx.call_pure_extern",
    "tirx.tvm_call_cpacked",
    "tirx.tvm_call_packed",
}
# These only describe a buffer. What matters is the call that the description goes to.
_DESCRIBES = {"tirx.tvm_access_ptr", "tirx.tvm_stack_make_array", "tirx.tvm_stack_make_shape"}
_HINTS = {"tirx.prefetch", "tirx.relax_cse_held"}  # these change speed alone
# TVM calls these opaque, but they reach nothing beyond their arguments.
_SELF_CONTAINED = tuple(
    f"tirx.{prefix}"
    for prefix in """assume break_loop continue_loop masked_ mma_ simdgroup_ thread_return tvm_bmma_
    tvm_fill_fragment tvm_load_matrix_sync tvm_mma_ tvm_storage_sync tvm_store_matrix_sync
    tvm_thread_allreduce tvm_warp_""".split()
)


def is_pure_intrinsic(callee: relax.Expr) -> bool:
    if type(callee) is not tvm.ir.Op or callee.name in _CALLS_BY_NAME:
        return False
    effect = callee.get_attr("TCallEffectKind")
    if effect is None:
        return callee.name in ("tirx.ctpop", "tirx.isfinite", "tirx.isinf")  # TVM left them out
    return int(effect) <= _PURE


def kernel_facts(kernel: tirx.PrimFunc) -> Facts:
    scan = _Scan()
    for node in collect(kernel.body, *_HANDLERS):
        _HANDLERS[type(node)](scan, node)
    pending = list(scan.written & scan.sources.keys())
    while pending:
        sources = _addresses(scan.sources[pending.pop()]) - scan.written
        scan.written |= sources
        pending += sources & scan.sources.keys()
    params = items(kernel.params)
    writes = tuple(index for index, param in enumerate(params) if handle(param) in scan.written)
    return Facts(scan.barrier, writes, asserts=scan.asserts)


def kernel_may_trap(kernel: tirx.PrimFunc) -> bool:
    """Whether its data may decide an address, a divisor or how long it runs."""
    body = kernel.body
    if collect(body, tirx.While, tirx.Bind, tirx.AssertStmt):
        return True
    deciders = [each.indices for each in collect(body, tvm.ir.TensorLoad, tirx.BufferStore)]
    deciders += [each.b for each in collect(body, tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)]
    deciders += [[each.min, each.extent] for each in collect(body, tirx.For)]
    deciders += [each.iter_values for each in collect(body, tvm.s_tir.SBlockRealize)]
    return bool(collect(deciders, tvm.ir.TensorLoad))


class _Scan:
    def __init__(self) -> None:
        self.barrier: Reason | None = None
        self.asserts = False
        self.written: set[int] = set()
        self.sources: defaultdict[int, list[Any]] = defaultdict(list)  # what a name points into

    def store(self, store: tvm.tirx.BufferStore) -> None:
        self.written.add(handle(store.buffer))

    def alias(self, name: Any, target: Any) -> None:
        self.sources[handle(name)].append(target)

    def call(self, call: relax.Call) -> None:
        name = op_name(call)
        if name in _DESCRIBES or name in _HINTS or is_pure_intrinsic(call.op):
            return
        args = items(call.args)
        if name.startswith(_SELF_CONTAINED):
            self.written |= _addresses(args)
        elif name in _CALLS_BY_NAME and (facts := lookup(getattr(args[0], "value", ""))):
            self.barrier = self.barrier or facts.barrier
            self.written |= _addresses(pick(args[1:], facts.writes))
        else:
            self.unknown(call)

    def unknown(self, call: relax.Call) -> None:
        self.barrier = Reason.UNKNOWN
        self.written |= _addresses(call.args)


_HANDLERS: dict[type, Callable[[_Scan, Any], None]] = {
    tirx.BufferStore: _Scan.store,
    tirx.AssertStmt: lambda scan, _: setattr(scan, "asserts", True),
    tvm.ir.Call: _Scan.call,
    tirx.TilePrimitiveCall: _Scan.unknown,
    tirx.DeclBuffer: lambda scan, decl: scan.alias(decl.buffer, decl.data),
    tirx.Bind: lambda scan, bind: scan.alias(bind.var, bind.value),
    tvm.s_tir.MatchBufferRegion: lambda scan, match: scan.alias(match.buffer, match.source),
}


def _addresses(part: Any) -> set[int]:
    """The buffers and pointers that `part` exposes, as opposed to those it merely loads from."""
    found: set[int] = set()

    def visit_call(call: relax.Call) -> None:
        if op_name(call) == "tirx.address_of":
            found.add(handle(getattr(call.args[0], "source", call.args[0])))

    tvm_ffi.structural_walk(
        part,
        [
            (tvm.ir.TensorLoad, lambda _: tvm_ffi.WalkResult.SKIP),
            (tvm.ir.Call, visit_call),
            (tvm.ir.Var, lambda var: found.add(handle(var))),
        ],
        order="pre",
    )
    return found
