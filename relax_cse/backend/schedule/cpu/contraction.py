"""The CPU rule for matmuls and convolutions.

Threads share out panels of columns. Each packs its panel of the wide operand, unless that can be
read where it lies. Then for each tile of rows it sums in registers, applies the epilogue and writes
the tile back.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from relax_cse.backend.schedule.cpu import loops
from relax_cse.backend.schedule.cpu.tiles import Tile, factors
from relax_cse.backend.schedule.stages import Stage, mentions, volume
from relax_cse.backend.targets import Registers
from relax_cse.ir.ffi import handle, op_name, substitute

# With fewer panels than this, threads share the rows of a panel too.
_PANELS = 4
# A panel that so many tiles read is worth copying to where it is contiguous.
_REUSE = 8
_CLAMP = "relax_cse.clamp_rows"
_IF = "prim.if_then_else"


def contraction(
    sch: s_tir.Schedule, block: Any, tile: Tile, epilogue: Any, registers: Registers, threads: bool
) -> None:
    """`epilogue` is the elementwise block that alone reads the result, or None."""
    stage = Stage(sch.get(block))
    sharing = [axis for axis in stage.spatial if not mentions(tile.wide.indices, axis)]

    pack, padded_rows, write_back = _pad(sch, block, stage, tile)
    panel_count = volume(a for a in stage.spatial if mentions(tile.wide.indices, a)) // tile.width
    is_reused = panel_count >= _PANELS and volume(sharing) >= _REUSE * tile.height
    if pack is None and (tile.is_strided or is_reused):
        pack = sch.cache_read(block, _read_index(sch, block, tile.wide_side), "global")
    if pack is not None:
        _put_last(
            sch, block, ("read", _read_index(sch, block, tile.wide_side)), tile.wide, tile.columns
        )
    if padded_rows is not None:
        sch.compute_inline(padded_rows)
        sch.annotate(block, _CLAMP, 1)
    if write_back is not None and epilogue is not None:
        sch.compute_inline(write_back)
    write_back = epilogue or write_back or sch.cache_write(block, 0, "global")
    _put_last(sch, block, ("write", 0), stage.stores[0], tile.columns)

    panels, tiles, summed = _tile(sch, block, stage, tile)
    sch.reverse_compute_at(write_back, tiles[-1], preserve_unit_loops=True)
    _vectorize_copy(sch, write_back, registers)
    if pack is not None and panel_count >= _PANELS:
        sch.compute_at(pack, panels[-1], preserve_unit_loops=True)
        _pack_in_vectors(sch, pack, tile, registers)
        shared = panels
    else:
        if pack is not None:
            _pack_in_vectors(sch, pack, tile, registers)
        shared = panels + tiles
    if threads:
        loops.share(sch, shared)
    sch.decompose_reduction(block, summed)


def with_clamped_rows(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Let the rows beyond the last repeat it, where `pad_einsum` has them read zero.

    Their sums are thrown away either way, and this takes a branch out of the innermost loop.
    """

    def clamp(call: Any) -> Any:
        if op_name(call) != _IF or not isinstance(call.args[0], tirx.LT):
            return call
        row, count, load = call.args[0].a, call.args[0].b, call.args[1]
        return substitute(load, {handle(row): tirx.min(row, count - 1)})

    def in_block(block: Any) -> Any:
        is_marked = _CLAMP in block.annotations
        return tvm_ffi.structural_map(block, (tvm.ir.Call, clamp)) if is_marked else block

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (s_tir.SBlock, in_block)))


def _read_index(sch: s_tir.Schedule, block: Any, side: int) -> int:
    """The place of a factor among the block's reads, which each primitive may change."""
    loads = factors(Stage(sch.get(block)))
    assert loads is not None
    return [each.source.same_as(loads[side].source) for each in sch.get(block).reads].index(True)


def _pad(sch: s_tir.Schedule, block: Any, stage: Stage, tile: Tile) -> tuple[Any, Any, Any]:
    """Round the axes up to whole tiles. Returns the blocks that pad and unpad, where needed."""
    steps = [1] * len(stage.axes)
    if tile.pads_columns:
        steps[stage.position(tile.columns)] = tile.width
    if tile.pads_rows and not tile.slides:
        steps[stage.position(tile.rows)] = tile.height
    if max(steps) == 1:
        return None, None, None
    sch.pad_einsum(block, steps)

    def producer(side: int, axis: Any) -> Any:
        if axis is None or steps[stage.position(axis)] == 1:
            return None
        buffer = sch.get(block).reads[_read_index(sch, block, side)].source
        return next(
            each
            for each in sch.get_producers(block)
            if sch.get(each).writes[0].source.same_as(buffer)
        )

    pack, rows = producer(tile.wide_side, tile.columns), producer(1 - tile.wide_side, tile.rows)
    return pack, rows, sch.get_consumers(block)[0]


def _put_last(sch: s_tir.Schedule, block: Any, buffer: Any, access: Any, axis: Any) -> None:
    """Lay a scratch buffer out so that `axis` runs through adjacent elements."""
    at = [index.same_as(axis.var) for index in access.indices].index(True)
    if at != len(access.indices) - 1:
        order = tirx.IndexMap.from_func(
            lambda *indices: [*indices[:at], *indices[at + 1 :], indices[at]],
            ndim=len(access.indices),
        )
        sch.transform_layout(block, buffer, order)


def _tile(
    sch: s_tir.Schedule, block: Any, stage: Stage, tile: Tile
) -> tuple[list[Any], list[Any], Any]:
    """Returns the loops over panels, those over a panel's tiles, and the first that sums."""
    panels: list[Any] = []
    tiles: list[Any] = []
    summed, rows = [], []
    for axis, loop in zip(stage.axes, sch.get_loops(block), strict=True):
        if axis.same_as(tile.columns):
            loop, vectors, lanes = sch.split(loop, [None, tile.vectors, tile.lanes])
        elif axis.same_as(tile.rows):
            loop, *rows = sch.split(loop, [None, tile.height])
        if axis.iter_type == tirx.IterVar.CommReduce:
            summed.append(loop)
        else:
            (panels if mentions(tile.wide.indices, axis) else tiles).append(loop)
    if not tiles:
        tiles = [sch.add_unit_loop(summed[0])]
    sch.reorder(*panels, *tiles, *summed, *rows, vectors, lanes)
    for loop in *rows, vectors:
        sch.unroll(loop)
    sch.vectorize(lanes)
    return panels, tiles, summed[0]


def _vectorize_copy(sch: s_tir.Schedule, block: Any, registers: Registers) -> None:
    loops.vectorize(sch, sch.get_loops(block)[-1], Stage(sch.get(block)), registers)


def _pack_in_vectors(sch: s_tir.Schedule, pack: Any, tile: Tile, registers: Registers) -> None:
    """Write whole vectors, even if their elements have to be read one by one."""
    own = list(sch.get_loops(pack))[-len(tile.wide.indices) :]
    at = [index.same_as(tile.columns.var) for index in tile.wide.indices].index(True)
    sch.reorder(*own[:at], *own[at + 1 :], own[at])
    _vectorize_copy(sch, pack, registers)
