"""A kernel as a list of stages: loop nests that each fill their own buffers, in order."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from relax_cse.analysis.kernels import is_pure_intrinsic, kernel_facts
from relax_cse.ir.ffi import collect, handle, structural_equal
from relax_cse.sizes.arithmetic import NOMINAL_SIZE

RULE = "relax_cse.rule"  # the attribute that names what has generated a kernel


class Stage:
    """A snapshot of one block. A primitive that changes the block makes it stale."""

    def __init__(self, block: s_tir.SBlock) -> None:
        self.block = block
        self.axes = list(block.iter_vars)
        self.spatial = [axis for axis in self.axes if axis.iter_type == tirx.IterVar.DataPar]
        self.reduced = [axis for axis in self.axes if axis.iter_type == tirx.IterVar.CommReduce]

    @functools.cached_property
    def stores(self) -> list[Any]:
        return collect(self.block.body, tirx.BufferStore)

    @functools.cached_property
    def outputs(self) -> set[int]:
        return {handle(store.buffer) for store in self.stores}

    @functools.cached_property
    def loads(self) -> list[Any]:
        return collect(self.block.body, tvm.ir.TensorLoad)

    def loads_from(self, producer: "Stage") -> list[Any]:
        return [load for load in self.loads if handle(load.source) in producer.outputs]

    def position(self, axis: Any) -> int:
        return next(index for index, each in enumerate(self.axes) if each.same_as(axis))


def copy(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """A schedule edits its kernel in place, and so every other that shares a statement with it."""
    return s_tir.renew_defs(kernel)


def size(axis: Any) -> int | None:
    extent = axis.dom.extent
    return int(extent.value) if isinstance(extent, tirx.IntImm) else None


def volume(axes: Iterable[Any]) -> int:
    return math.prod(size(axis) or NOMINAL_SIZE for axis in axes)


def mentions(expr: Any, axis: Any) -> bool:
    return any(var.same_as(axis.var) for var in collect(expr, tvm.ir.Var))


def factors(stage: Stage) -> tuple[Any, Any] | None:
    """The loads `a` and `b`, if the stage is `c += a * b`, with or without casts of those."""
    body = stage.block.body
    if not stage.reduced or not isinstance(body, tirx.BufferStore):
        return None
    if not isinstance(body.value, tirx.Add) or not isinstance(body.value.b, tirx.Mul):
        return None
    total, product = body.value.a, body.value.b
    a, b = (each.value if isinstance(each, tirx.Cast) else each for each in (product.a, product.b))
    if len(stage.loads) != 3 or not all(isinstance(x, tvm.ir.TensorLoad) for x in (total, a, b)):
        return None
    is_update = total.source.same_as(body.buffer)
    return (a, b) if is_update and not structural_equal(a, b) else None


def is_regular(kernel: tirx.PrimFunc) -> bool:
    return irregularity(kernel) is None


def irregularity(kernel: tirx.PrimFunc) -> str | None:
    """Why the kernel's loops and stages may not be rearranged, if there is a reason.

    TVM's primitives trust a block's annotations, which a kernel written by hand may get wrong.
    """
    if not isinstance(kernel.body, s_tir.SBlockRealize):
        return "it has no blocks"
    if kernel_facts(kernel).barrier is not None:
        return "it calls code that may have effects"
    read: set[int] = set()
    written: set[int] = set()
    for nest in nests(kernel):
        stage = stage_of(nest)
        if stage is None:
            return "its loops are not plain nests around single blocks"
        if any(size(axis) == 0 for axis in stage.axes):
            return "it has an empty loop"
        own = [load for load in stage.loads if handle(load.source) in stage.outputs]
        indices = stage.stores[0].indices
        accumulates = stage.block.init is not None and all(
            structural_equal(load.indices, indices) for load in own
        )
        if stage.outputs & (read | written) or (own and not accumulates):
            return "it updates a buffer in place"
        if not all(_covers_once(store, stage) for store in stage.stores):
            return "it does not write each element from one iteration"
        read |= {handle(load.source) for load in stage.loads}
        written |= stage.outputs
    return None


def without_unit_reductions(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Spell a reduction over one element as the elementwise stage that it is.

    dlight drops its axis but keeps its initialiser. It may then inline the next stage into both
    that and the update, so that the next stage is applied twice.
    """

    def rewrite(block: s_tir.SBlock) -> s_tir.SBlock:
        stage, store = Stage(block), block.body
        if not isinstance(block.init, tirx.BufferStore) or not isinstance(store, tirx.BufferStore):
            return block
        if any(size(axis) != 1 for axis in stage.reduced):
            return block

        def initial(load: Any) -> Any:
            return block.init.value if load.source.same_as(store.buffer) else load

        axes = [tirx.IterVar(axis.dom, axis.var, tirx.IterVar.DataPar) for axis in stage.axes]
        body = tvm_ffi.structural_map(store, (tvm.ir.TensorLoad, initial))
        return s_tir.SBlock(axes, block.reads, block.writes, block.name_hint, body)

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (s_tir.SBlock, rewrite)))


def is_independent(nest: Any) -> bool:
    """Whether each iteration writes an element of its own, and reads no other of that buffer."""
    stage = stage_of(nest)
    if stage is None or stage.reduced or len(stage.stores) != 1:
        return False
    if not all(is_pure_intrinsic(call.op) for call in collect(nest, tvm.ir.Call)):
        return False
    (store,) = stage.stores
    moving = [
        _without_offset(index, stage)
        for index in store.indices
        if any(mentions(index, axis) for axis in stage.axes)
    ]
    own = stage.loads_from(stage)
    axes = [axis for axis in stage.axes if size(axis) != 1]
    return {*map(handle, moving)} >= {handle(axis.var) for axis in axes} and all(
        structural_equal(load.indices, store.indices) for load in own
    )


def _without_offset(index: Any, stage: Stage) -> Any:
    if isinstance(index, tirx.Add):
        for part, offset in (index.a, index.b), (index.b, index.a):
            if not any(mentions(offset, axis) for axis in stage.axes):
                return part
    return index


def nests(kernel: tirx.PrimFunc) -> list[Any]:
    body = kernel.body.block.body
    return list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]


def with_nests(kernel: tirx.PrimFunc, new: list[Any]) -> tirx.PrimFunc:
    root = with_body(kernel.body.block, tirx.SeqStmt(new) if len(new) > 1 else new[0])
    return kernel.with_body(s_tir.SBlockRealize(kernel.body.iter_values, True, root))


def with_body(block: s_tir.SBlock, body: tirx.Stmt) -> s_tir.SBlock:
    return s_tir.SBlock(
        block.iter_vars,
        block.reads,
        block.writes,
        block.name_hint,
        body,
        block.init,
        alloc_buffers=block.alloc_buffers,
        match_buffers=block.match_buffers,
        annotations=block.annotations,
    )


def stage_of(nest: Any) -> Stage | None:
    """The stage that `nest` is, if it has one serial loop for each axis of a leaf block."""
    loops = {}
    while isinstance(nest, tirx.For):
        if nest.kind != tirx.ForKind.SERIAL or not _is(nest.min, 0) or nest.step is not None:
            return None
        loops[handle(nest.loop_var)] = nest.extent
        nest = nest.body
    if not isinstance(nest, s_tir.SBlockRealize) or not _is(nest.predicate, 1):
        return None
    stage = Stage(nest.block)
    for axis, value in zip(stage.axes, nest.iter_values, strict=True):
        extent = loops.pop(handle(value), None)
        whole = extent is not None and structural_equal(extent, axis.dom.extent)
        if not _is(axis.dom.min, 0) or not (whole or (_is(value, 0) and size(axis) == 1)):
            return None
    statements = collect(stage.block.body, tirx.Stmt)
    is_plain = (
        all(isinstance(each, tirx.BufferStore | tirx.Bind | tirx.SeqStmt) for each in statements)
        and all(_is(extent, 1) for extent in loops.values())
        and len(stage.spatial) + len(stage.reduced) == len(stage.axes)
        and not (stage.block.match_buffers or stage.block.alloc_buffers)
    )
    return stage if is_plain and stage.stores else None


def _covers_once(store: Any, stage: Stage) -> bool:
    indices = [index for index in store.indices if not _is(index, 0)]
    wanted = {handle(axis.var) for axis in stage.spatial if size(axis) != 1}
    units = {handle(axis.var) for axis in stage.axes if size(axis) == 1}
    found = [key for key in map(handle, indices) if key not in units]
    finishes = stage.block.init is not None or not stage.reduced
    return finishes and sorted(found) == sorted(wanted)


def _is(expr: Any, value: int) -> bool:
    return isinstance(expr, tirx.IntImm) and expr.value == value
