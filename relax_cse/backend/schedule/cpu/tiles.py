"""Recognises matmuls and convolutions, and picks the tile of results to hold in registers."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from relax_cse.backend.schedule.cpu.loops import lanes
from relax_cse.backend.schedule.stages import Stage, mentions, size, volume
from relax_cse.backend.targets import Registers
from relax_cse.sizes.arithmetic import NOMINAL_SIZE

# Two multiply-add units with a latency of four cycles need this many independent sums.
_IN_FLIGHT = 8
# TVM puts a larger tile on the heap, where LLVM cannot always tell that registers may stand in.
_STACK_BYTES = 1024
_MAX_ROWS = 14
_MAX_VECTORS = 4


@dataclass(frozen=True)
class Tile:
    """`height` by `width` results. Each step of the sum multiplies one row of `wide`, held in
    vectors, by each of `height` elements of `tall`."""

    wide: Any  # a load
    tall: Any
    wide_side: int  # 0 if `wide` is the left factor, else 1
    columns: Any  # an axis that only `wide` has
    rows: Any  # an axis that only `tall` has, if there is one
    lanes: int  # a power of two, since LLVM keeps no other vector in registers
    vectors: int
    height: int

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def pads_columns(self) -> bool:
        return _is_ragged(self.columns, self.width)

    @property
    def pads_rows(self) -> bool:
        return self.rows is not None and _is_ragged(self.rows, self.height)

    @property
    def slides(self) -> bool:
        return not _are_plain(self.wide, self.tall)

    @property
    def is_strided(self) -> bool:
        return not _runs_along(self.wide, self.columns)


def factors(stage: Stage) -> tuple[Any, Any] | None:
    """The loads `a` and `b`, if the stage is `c += a * b`."""
    body = stage.block.body
    if not stage.reduced or not isinstance(body, tirx.BufferStore):
        return None
    if not isinstance(body.value, tirx.Add) or not isinstance(body.value.b, tirx.Mul):
        return None
    total, product = body.value.a, body.value.b
    a, b = (each.value if isinstance(each, tirx.Cast) else each for each in (product.a, product.b))
    if len(stage.loads) != 3 or not all(isinstance(x, tvm.ir.TensorLoad) for x in (total, a, b)):
        return None
    return (a, b) if total.source.same_as(body.buffer) and not a.source.same_as(b.source) else None


def choose(stage: Stage, registers: Registers) -> Tile | None:
    """The cheapest tile, or None if the stage is no contraction or no tile would pay."""
    loads = factors(stage)
    if loads is None:
        return None
    full = lanes(stage, registers)
    tiles = [
        tile for side in (0, 1) for tile in _candidates(stage, loads, side, full, registers.number)
    ]
    return min(tiles, key=lambda tile: _cycles(stage, tile), default=None)


def _candidates(stage: Stage, loads: Any, side: int, full: int, registers: int) -> Iterator[Tile]:
    wide, tall = loads[side], loads[1 - side]
    columns, rows = _own_axis(stage, wide, tall), _own_axis(stage, tall, wide)
    if columns is None:
        return
    if [mentions(index, columns) for index in wide.indices].count(True) != 1:
        return
    if not any(index.same_as(columns.var) for index in wide.indices):
        return
    if rows is None and not _runs_along(wide, columns):
        return  # each element is used once, so packing it would cost more than the sum
    can_pad = _are_plain(wide, tall)
    heights = range(1, 2 if rows is None else _MAX_ROWS + 1)
    item_bytes = stage.stores[0].value.ty.dtype.itemsize
    powers = [1 << power for power in range(full.bit_length())]
    for width, vectors, height in itertools.product(powers, range(1, _MAX_VECTORS + 1), heights):
        is_on_stack = width * vectors * height * item_bytes < _STACK_BYTES
        if vectors * (height + 1) + 1 > registers or not is_on_stack:
            continue
        tile = Tile(wide, tall, side, columns, rows, width, vectors, height)
        if can_pad or not (tile.pads_columns or (tile.pads_rows and size(rows) is not None)):
            yield tile


def _cycles(stage: Stage, tile: Tile) -> float:
    """A rough cost for each result: its share of the sums, the packing and the writing back."""
    vectors = tile.vectors
    step = max(vectors * tile.height, vectors * 2 + tile.height, _IN_FLIGHT) / 2
    step += (vectors + tile.height) / 8  # loads are not quite free
    waste = _waste(tile.columns, tile.width) * _waste(tile.rows, tile.height)
    depth = volume(stage.reduced)
    cycles = depth * waste * step / (tile.width * tile.height)
    reuse = volume(axis for axis in stage.spatial if not mentions(tile.wide.indices, axis))
    if tile.is_strided:
        cycles += depth / reuse
    if tile.pads_columns:
        cycles += 1 + depth / (reuse * 4)
    if tile.pads_rows:
        cycles *= 1.1  # each row needs an address of its own
    return cycles + (0 if _runs_along(stage.stores[0], tile.columns) else 1)


def _are_plain(*loads: Any) -> bool:
    """Whether each index is just an axis, as `pad_einsum` needs. A sliding window's is not."""
    indices = [index for load in loads for index in load.indices]
    return all(isinstance(index, tvm.ir.Var | tirx.IntImm) for index in indices)


def _own_axis(stage: Stage, load: Any, other: Any) -> Any:
    own = [
        axis
        for axis in stage.spatial
        if mentions(load.indices, axis) and not mentions(other.indices, axis)
    ]
    return own[-1] if own else None


def _runs_along(access: Any, axis: Any) -> bool:
    moving = [index for index in access.indices if not isinstance(index, tirx.IntImm)]
    return bool(moving[-1].same_as(axis.var))


def _is_ragged(axis: Any, step: int) -> bool:
    extent = size(axis)
    return step > 1 and (extent is None or extent % step != 0)


def _waste(axis: Any, step: int) -> float:
    if axis is None:
        return 1
    extent = size(axis)
    if extent is None:
        return 1 + (step - 1) / NOMINAL_SIZE
    return -(-extent // step) * step / extent
