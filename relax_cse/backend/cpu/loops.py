"""The CPU rules for elementwise stages and for reductions."""

import math
import re
from typing import Any

import tvm
from tvm import s_tir, tirx

from relax_cse.backend.targets import Registers
from relax_cse.backend.tir.stages import Stage, mentions, size, volume
from relax_cse.ir.ffi import collect, handle, op_name

# Waking the threads costs about as much as this many operations on single elements.
_WORTH_THREADS = 1 << 17
# Enough iterations for any number of threads to get nearly equal shares.
_TASKS = 256
_FEW_TASKS = 8
_SOFTMAX_MAXIMUM = re.compile(r"T_softmax_maxelem\d*$")
_VECTOR_DTYPES = {"float32", "float64", "int8", "uint8", "int32", "int64"}
# TVM marks these as vectorisable, and then has no code for a vector of them.
SCALAR_ONLY = {"tirx.cosh", "tirx.sinh"}


def elementwise(sch: s_tir.Schedule, block: Any, registers: Registers, threads: bool) -> None:
    if loops := list(sch.get_loops(block)):
        outer = loops[:-1] + vectorize(sch, loops[-1], Stage(sch.get(block)), registers)
        if threads:
            _parallelize(sch, outer)


def reduction(sch: s_tir.Schedule, block: Any, registers: Registers, threads: bool) -> None:
    """Each vector lane accumulates one result, so the loops that reduce go outside the lanes."""
    stage = Stage(sch.get(block))
    if _has_long_rows(stage, registers):
        # Lanes along a row keep partial results, which a second and smaller stage combines.
        _, lane = sch.split(sch.get_loops(block)[-1], [None, lanes(stage, registers)])
        _accumulate(sch, sch.rfactor(lane, len(stage.stores[0].indices)), registers, threads)
        threads = threads and _work(Stage(sch.get(block))) >= _WORTH_THREADS
    _accumulate(sch, block, registers, threads)


def _accumulate(sch: s_tir.Schedule, block: Any, registers: Registers, threads: bool) -> None:
    stage = Stage(sch.get(block))
    spatial, reduced = _loops_by_kind(sch, block)
    if not spatial or not reduced:
        return
    extent = static_extent(sch, spatial[-1])
    width = _width(extent, lanes(stage, registers))
    outer, inner = sch.split(spatial[-1], [None, width])
    sch.reorder(*spatial[:-1], outer, *reduced, inner)
    # LLVM keeps sums in registers only if their number is a power of two.
    if width > 1 and width.bit_count() == 1 and _has_vector_form(stage):
        sch.vectorize(inner)
    if threads:
        _parallelize(sch, [*spatial[:-1], outer])
    sch.decompose_reduction(block, reduced[0])


def _loops_by_kind(sch: s_tir.Schedule, block: Any) -> tuple[list[Any], list[Any]]:
    """The spatial loops and the reducing ones, which `rfactor` leaves in no set order."""
    loops = list(sch.get_loops(block))
    realize = sch.get(loops[-1]).body
    reducing = {
        handle(value)
        for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True)
        if axis.iter_type == tirx.IterVar.CommReduce
    }
    reduced = [loop for loop in loops if handle(sch.get(loop).loop_var) in reducing]
    return [loop for loop in loops if not any(map(loop.same_as, reduced))], reduced


def _has_long_rows(stage: Stage, registers: Registers) -> bool:
    """Whether the stage combines whole vectors' worth of adjacent elements, in any order."""
    body, axis, width = stage.block.body, stage.axes[-1], lanes(stage, registers)
    if not isinstance(body, tirx.BufferStore):
        return False
    # The order decides whether a maximum is NaN. But a NaN spoils its row of a softmax either way.
    if not isinstance(body.value, tirx.Add) and not _SOFTMAX_MAXIMUM.match(stage.block.name_hint):
        return False
    extent = size(axis) or 0
    along = [load for load in stage.loads if mentions(load.indices, axis)]
    return (
        axis.iter_type == tirx.IterVar.CommReduce
        and extent >= 4 * width
        and extent % width == 0
        and all(load.indices[-1].same_as(axis.var) for load in along)
        and _has_vector_form(stage)
    )


def vectorize(sch: s_tir.Schedule, loop: Any, stage: Stage, registers: Registers) -> list[Any]:
    """Vectorise an innermost loop, and return what is left of it.

    Where TVM would fall back on scalars, the loop is left to LLVM, which can mask and peel.
    """
    extent, full = static_extent(sch, loop), lanes(stage, registers)
    if extent is None or not _has_vector_form(stage):
        return [loop]
    width = _width(extent, full)
    if extent % width or width == 1:
        return [loop]
    outer, inner = sch.split(loop, [None, width])
    sch.vectorize(inner)
    return [outer]


def _parallelize(sch: s_tir.Schedule, loops: list[Any]) -> None:
    """Share the outermost of `loops` between threads."""
    count, tasks = 0, 1
    # Fusing the innermost loop would put a division into each of its iterations.
    while count < len(loops) and tasks < (_TASKS if count < len(loops) - 1 else 2):
        tasks *= static_extent(sch, loops[count]) or 2
        count += 1
    if tasks > 1:
        share(sch, loops[:count])


def share(sch: s_tir.Schedule, loops: list[Any]) -> None:
    """Fuse nested loops into one that threads share, or as many of them as TVM can.

    It multiplies out an inner extent such as `2 * n + 1`, and then fails to divide by it again.
    """
    groups: list[list[Any]] = [[]]
    for loop in loops:
        if _has_sum(sch.get(loop).extent):
            groups.append([])
        groups[-1].append(loop)

    def is_enough(group: list[Any]) -> bool:
        return math.prod(static_extent(sch, loop) or 1 for loop in group) >= _FEW_TASKS

    sch.parallel(sch.fuse(*next(filter(is_enough, groups), groups[min(1, len(groups) - 1)])))


def _has_sum(extent: Any) -> bool:
    if isinstance(extent, tirx.Mul):
        return _has_sum(extent.a) or _has_sum(extent.b)
    return isinstance(extent, tirx.Add | tirx.Sub)


def is_worth_threads(stage: Stage, largest: int) -> bool:
    """A stage of unknown size is, unless it is far smaller than its kernel's `largest`."""
    is_symbolic = any(size(axis) is None for axis in stage.axes)
    return _work(stage) >= _WORTH_THREADS or (is_symbolic and 8 * volume(stage.axes) >= largest)


def _work(stage: Stage) -> int:
    calls = len(collect(stage.block.body, tvm.ir.Call))
    return volume(stage.axes) * (len(stage.loads) + 8 * calls)


def lanes(stage: Stage, registers: Registers) -> int:
    bits = int(stage.stores[0].value.ty.dtype.bits)
    return registers.bits // max(bits, 32)


def static_extent(sch: s_tir.Schedule, loop: Any) -> int | None:
    extent = sch.get(loop).extent
    return int(extent.value) if isinstance(extent, tirx.IntImm) else None


def _width(extent: int | None, full: int) -> int:
    """A whole vector, unless only a half or a quarter of one divides the loop."""
    if extent is None:
        return full
    divisors = [part for part in (full, full // 2, full // 4) if part > 1 and extent % part == 0]
    return divisors[0] if divisors else min(extent, full)


def _has_vector_form(stage: Stage) -> bool:
    values = [*stage.loads, *(store.value for store in stage.stores)]
    calls = collect(stage.block.body, tvm.ir.Call)
    # TVM makes scalars again of lanes that branch apart, and then fails on what it has begun.
    conditions = [call.args[0] for call in calls if op_name(call) == "prim.if_then_else"]
    last = [*stage.spatial[-1:], *stage.reduced[-1:]]
    if any(mentions(conditions, axis) for axis in last) or collect(conditions, tvm.ir.TensorLoad):
        return False
    called = {*map(op_name, calls)}
    is_plain = all(str(value.ty.dtype) in _VECTOR_DTYPES for value in values)
    return is_plain and called.isdisjoint(SCALAR_ONLY)
