"""Keeps long sums accurate. TVM adds in the dtype of the terms, one after another."""

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from relax_cse.analysis.types import dtype_of
from relax_cse.backend.tir.stages import Stage, copy, factors, size, with_body
from relax_cse.ir.ffi import collect, handle, substitute, variables, with_fields
from relax_cse.ops import table

# A float32 sum of this many equal terms is off by about 1e-4. Those of products mostly cancel.
_LONG, LONG_CONTRACTION = 1 << 13, 1 << 16


def is_narrow(dtype: str) -> bool:
    return "float" in dtype and tvm.DataType(dtype).bits < 32


def _in_float32(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """Legalises an op that sums. One on narrow floats becomes one on float32, rounded once."""
    results = getattr(call.ty, "fields", [call.ty])
    if not any(is_narrow(dtype_of(ty)) for ty in results):
        return call.op.get_attr("FLegalize")(builder, call)
    args, attrs = call.args, call.attrs
    if hasattr(attrs, "out_dtype"):  # the weights stay narrow
        attrs = with_fields(attrs, out_dtype="float32")
    else:
        args = [*map(_widened, args)]
    wide = builder.emit(relax.Call(call.op, args, attrs))
    if not isinstance(call.ty, tvm.ir.TupleType):
        return relax.op.astype(wide, dtype_of(call.ty))
    return relax.Tuple([relax.op.astype(wide[i], dtype_of(ty)) for i, ty in enumerate(results)])


def _widened(value: relax.Expr) -> relax.Expr:
    if isinstance(value, relax.Tuple):
        return relax.Tuple([*map(_widened, value.fields)])
    return relax.op.astype(value, "float32") if is_narrow(dtype_of(value.ty)) else value


LEGALIZERS = {name: _in_float32 for name, facts in table.BUILT_IN.items() if facts.sums}


def with_wide_sums(kernel: tirx.PrimFunc, any_length: bool) -> tirx.PrimFunc:
    """Add up long float32 sums in float64. `kernel` must be regular, and may be changed in place.

    If `any_length`, a sum of symbolic length counts as long, unless it is a matrix product.
    """
    stages = map(Stage, collect(kernel.body, s_tir.SBlock))
    if not any(_is_long_sum(stage, any_length) for stage in stages):
        return kernel
    sch = s_tir.Schedule(kernel)
    blocks = sch.get_child_blocks(sch.get_sblock("root"))
    wide = []
    for block in [each for each in blocks if _is_long_sum(Stage(sch.get(each)), any_length)]:
        sch.cache_write(block, 0, "global")
        sch.unsafe_set_dtype(block, 0, "float64")
        wide.append(sch.get(block).writes[0].source)

    def unrounded(store: Any) -> Any:
        """The primitive leaves `total = float64(float32(total) + term)`."""
        if not any(map(store.buffer.same_as, wide)):
            return store
        inner: Any = getattr(store.value, "value", None)
        is_update = isinstance(inner, tirx.Add)
        total = (
            inner.a.value + inner.b.astype("float64")
            if is_update
            else tvm.sym.Analyzer().simplify(store.value)
        )
        return tirx.BufferStore(store.buffer, total, store.indices)

    kernel = sch.mod["main"]
    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.BufferStore, unrounded)))


def _is_long_sum(stage: Stage, any_length: bool) -> bool:
    store = stage.block.body
    if not stage.reduced or not isinstance(store, tirx.BufferStore):
        return False
    if not isinstance(store.value, tirx.Add) or str(store.value.ty.dtype) != "float32":
        return False
    if not getattr(store.value.a, "source", store).same_as(store.buffer):
        return False
    lengths = [*map(size, stage.reduced)]
    is_matrix = factors(stage) is not None and any(size(axis) != 1 for axis in stage.spatial)
    if None in lengths and any_length and not is_matrix:
        return True
    return math.prod(filter(None, lengths)) > (LONG_CONTRACTION if is_matrix else _LONG)


def with_sums_started(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM starts a reduction within its first step, so one of no steps gives stale memory.

    This is for regular kernels that get no schedule, since every schedule does the same.
    """
    stages = map(Stage, collect(kernel.body, s_tir.SBlock))
    if all(size(axis) for stage in stages for axis in stage.reduced):
        return kernel
    sch = s_tir.Schedule(copy(kernel))
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        if not all(map(size, Stage(sch.get(block)).reduced)):
            sch.decompose_reduction(block, sch.get_loops(block)[0])
    return sch.mod["main"]


def with_varying_sums_started(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """The same for a reduction whose length depends on data, as in `roi_align`.

    TVM nests its loops and its block in another block, and no schedule applies to that.
    """

    def started(outer: s_tir.SBlock) -> s_tir.SBlock:
        nest, loops = outer.body, list[tirx.For]()
        while isinstance(nest, tirx.For):
            nest, loops = nest.body, [*loops, nest]
        is_varying = collect([loop.extent for loop in loops], tvm.ir.TensorLoad)
        if not (is_varying and isinstance(nest, s_tir.SBlockRealize) and nest.block.init):
            return outer
        axes = zip(nest.block.iter_vars, nest.iter_values, strict=True)
        start = substitute(nest.block.init, {handle(axis.var): value for axis, value in axes})
        if variables(start) & {handle(loop.loop_var) for loop in loops}:
            return outer
        return with_body(outer, tirx.SeqStmt([start, outer.body]))

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (s_tir.SBlock, started)))
