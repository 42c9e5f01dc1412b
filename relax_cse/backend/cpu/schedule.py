"""Schedules a kernel for a CPU: merges the stages that should be one, then gives each its rule."""

from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from relax_cse.backend.cpu import loops
from relax_cse.backend.cpu.vector_math import MAX_COPIES, copies, with_vector_math
from relax_cse.backend.targets import Registers
from relax_cse.backend.tir.stages import (
    Stage,
    factors,
    mentions,
    size,
    volume,
    without_unit_reductions,
)
from relax_cse.ir.ffi import collect, handle, structural_equal

# Inlining copies an expression for each use, so a chain of them could grow exponentially.
_MAX_INLINED_NODES = 200  # in one stage, since TVM's simplifier is far from linear in them


def schedule(kernel: tirx.PrimFunc, registers: Registers) -> tuple[tirx.PrimFunc, list[str]]:
    """The scheduled kernel and the rules that made it. `kernel` must be regular."""
    sch = s_tir.Schedule(without_unit_reductions(kernel), error_render_level="fast")
    blocks = _inline(sch, [info.block_rv for info in dlight.normalize_prim_func(sch)])
    for block in blocks:
        if not sch.get_loops(block):
            sch.add_unit_loop(block)  # `rfactor` fails beside a block that has no loop
    largest = max(volume(Stage(sch.get(block)).axes) for block in blocks)
    rules = []
    for block in blocks:
        stage = Stage(sch.get(block))
        threads = loops.is_worth_threads(stage, largest)
        if stage.reduced:
            loops.reduction(sch, block, registers, threads)
            rules.append("reduction")
        else:
            loops.elementwise(sch, block, registers, threads)
            rules.append("elementwise")
    return with_vector_math(sch.mod["main"]), rules


def _inline(sch: s_tir.Schedule, blocks: list[Any]) -> list[Any]:
    """Inline each stage that costs no more inside its one consumer. Returns those that are left."""
    kept = []
    for block in reversed(blocks):  # consumers first, since several may turn out to be one
        consumer = _only_consumer(sch, block)
        if consumer is not None and _belongs_in(Stage(sch.get(block)), consumer):
            try:
                sch.compute_inline(block)
                continue
            except s_tir.ScheduleError:
                pass
        kept.append(block)
    return kept[::-1]


def _only_consumer(sch: s_tir.Schedule, block: Any) -> Stage | None:
    consumers = sch.get_consumers(block)
    params = {*map(handle, sch.mod["main"].params)}
    if len(consumers) != 1 or Stage(sch.get(block)).outputs & params:
        return None
    return Stage(sch.get(consumers[0]))


def _belongs_in(producer: Stage, consumer: Stage) -> bool:
    body = producer.block.body
    if producer.reduced or not isinstance(body, tirx.BufferStore) or factors(consumer):
        return False
    loads = consumer.loads_from(producer)
    added = len(loads) * len(collect(body.value, tvm.ir.Expr))
    if added + len(collect(consumer.block.body, tvm.ir.Expr)) > _MAX_INLINED_NODES:
        return False
    if copies(body.value) * copies(consumer.block.body) > MAX_COPIES:
        return False
    if isinstance(body.value, tvm.ir.TensorLoad | tirx.FloatImm | tirx.IntImm):
        return True
    # Anything else must be computed once for each element: no broadcast and no sliding window.
    indices = loads[0].indices
    axes = [axis for axis in consumer.axes if size(axis) != 1]
    return (
        all(structural_equal(load.indices, indices) for load in loads)
        and all(mentions(indices, axis) for axis in axes)
        and all(sum(mentions(index, axis) for axis in axes) <= 1 for index in indices)
    )
