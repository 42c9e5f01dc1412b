"""Estimates of size and arithmetic, and of what TVM's fusion will make of a value."""

import contextlib
import functools
import math
from collections.abc import Sequence

import tvm
from tvm import relax, tirx

from relax_cse.analysis import types
from relax_cse.analysis.effects.calls import Calls
from relax_cse.ir.ffi import items
from relax_cse.ir.graph import CALL, TUPLE, Node
from relax_cse.ops.facts import Work, facts_of, lookup
from relax_cse.sizes.arithmetic import nominal
from relax_cse.support import trampoline
from relax_cse.support.trampoline import Recursive

CHEAP = (Work.RESHAPE, Work.MOVE, Work.ELEMENTWISE)
_BY_PATTERN = {0: Work.ELEMENTWISE, 1: Work.ELEMENTWISE, 2: Work.MOVE, 3: Work.REDUCE}


def size_in_bytes(ty: tvm.ir.Type) -> int:
    """Of a tensor, or of a flat tuple of them. A size that is not known counts as nothing."""
    parts = items(ty.fields) if type(ty) is tvm.ir.TupleType else [ty]
    return sum((_elements(part) * types.bits(types.dtype_of(part)) + 7) // 8 for part in parts)


def _elements(ty: tvm.ir.Type) -> int:
    sizes = types.extents(ty) if type(ty) is relax.TensorType else None
    return 0 if sizes is None else math.prod(map(nominal, sizes))


class Costs:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._kernel_work = functools.cache(_kernel_work)
        self._kernel_flops = functools.cache(_kernel_flops)
        self._read_bytes: dict[Node, int] = {}

    def work(self, node: Node) -> Work:
        if node.op == "relax.call_tir" and (kernel := self._calls.invocation(node).callee.kernel):
            return self._kernel_work(kernel)
        if node.op == "relax.matmul" and any(_is_vector(each.ty) for each in node.operands):
            return Work.REDUCE
        return facts_of(node.op).work

    def flops(self, call: Node) -> int:
        """The arithmetic of an op or a kernel, with one operation for each elementwise function."""
        op, work = call.op or "", self.work(call)
        if kernel := self._calls.invocation(call).callee.kernel:
            return self._kernel_flops(kernel)
        if work in (Work.RESHAPE, Work.MOVE) or op == "relax.split" or lookup(op) is None:
            return 0
        shapes = [[*map(nominal, types.extents(each.ty) or [0])] for each in call.operands]
        if op == "relax.matmul":
            return 2 * _elements(call.ty) * shapes[0][-1]
        if op.startswith("relax.nn.conv"):
            is_transposed = op.endswith("transpose")
            outer = call.expr.attrs.kernel_layout.find("I" if is_transposed else "O")
            taps = math.prod(shapes[1]) // max(1, shapes[1][outer])
            return 2 * taps * _elements(call.operands[0].ty if is_transposed else call.ty)
        if op.startswith("relax.nn.attention") and len(shapes[1]) > 1:
            return 2 * (math.prod(shapes[0]) + _elements(call.ty)) * shapes[1][1]
        return max(_elements(each.ty) for each in (call, *call.operands[:1]))

    def is_free_to_repeat(self, node: Node, users: Sequence[Node]) -> bool:
        """Whether `node` cheaply enlarges its operands, and would fuse into all of its `users`.

        Then it is never stored. With more users it would be, at its full size.
        """
        return (
            node.is_block_local
            and self.work(node) in CHEAP
            and all(each.kind is TUPLE or self._fuses(each) for each in (node, *users))
            and size_in_bytes(node.ty) > trampoline.run(self._largest_read(node))
        )

    def _fuses(self, node: Node) -> bool:
        is_opaque = facts_of(node.op).indexes or is_unfusable_reshape(node)
        return self.work(node) is not Work.OTHER and not is_opaque

    def _largest_read(self, node: Node) -> Recursive[int]:
        """The size of the largest tensor from which a run of cheap ops makes `node`."""
        node = node.definition
        if node not in self._read_bytes:
            if node.kind is TUPLE or (node.kind is CALL and self.work(node) in CHEAP):
                sizes = []
                for operand in node.operands if facts_of(node.op).reads_first else ():
                    sizes.append((yield self._largest_read(operand)))
                self._read_bytes[node] = max(sizes, default=0)
            else:
                self._read_bytes[node] = size_in_bytes(node.ty)
        return self._read_bytes[node]


def is_unfusable_reshape(node: Node) -> bool:
    return facts_of(node.op).fuses_only_if_static and types.static_extents(node.ty) is None


def _is_vector(ty: tvm.ir.Type) -> bool:
    return getattr(ty, "ndim", None) == 1


def _kernel_work(kernel: tirx.PrimFunc) -> Work:
    if type(kernel.body) is not tvm.s_tir.SBlockRealize:
        return Work.OTHER
    with tvm.transform.PassContext():  # hidden from the caller's instruments
        annotated = relax.transform.AnnotateTIROpPattern()(tvm.IRModule({"kernel": kernel}))
    return _BY_PATTERN.get(int(annotated["kernel"].attrs["op_pattern"]), Work.OTHER)


def _kernel_flops(kernel: tirx.PrimFunc) -> int:
    with contextlib.suppress(RuntimeError, TypeError, ValueError):  # it knows only plain loops
        return max(0, int(tvm.s_tir.analysis.estimate_tir_flops(tvm.IRModule({"kernel": kernel}))))
    return 0
