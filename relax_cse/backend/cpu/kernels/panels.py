"""A constant right operand, stored in the order in which the tiles of a matmul read it."""

from typing import Any, NamedTuple

from tvm import relax, tirx

from relax_cse.analysis import types
from relax_cse.backend.cpu.kernels.code import Code, Index, ceil_div, extent_from, least, most
from relax_cse.backend.cpu.kernels.operands import Strided
from relax_cse.backend.cpu.kernels.tile import Ahead
from relax_cse.sizes.arithmetic import Size

_LINE_BYTES = 64


class Packed(NamedTuple):
    """Its axes are (batch, panel, depth, column). A uint16 is a bfloat16, and an int32 a word."""

    tensor: relax.Expr
    is_shared: bool  # by the whole batch
    is_cached: bool = False  # from the last step of a loop, so that prefetching only costs time

    @property
    def has_words(self) -> bool:
        return types.dtype_of(self.tensor.ty) == "int32"

    @property
    def itemsize(self) -> int:
        return types.bits(types.dtype_of(self.tensor.ty)) // 8

    @property
    def width(self) -> int:
        return int(self.tensor.ty.shape.values[-1])

    def load(self, code: Code, index: Index) -> Any:
        """An element or a vector, widened if it is stored narrow."""
        value = code.buffer(self.tensor)[index]
        dtype, separator, lanes = str(value.ty.dtype).partition("x")
        vector = separator + lanes
        if dtype == "uint16":
            return tirx.reinterpret(f"float32{vector}", value.astype(f"uint32{vector}") << 16)
        return value.astype(f"float32{vector}") if dtype == "float16" else value

    def prefetcher(self, code: Code, base: Index, depth: Index, tiles: Index) -> Ahead | None:
        """Asks for `depth` rows of the panel at `base`, evenly over the steps of so many tiles.

        Memory could not keep up with the first tile alone.
        """
        if self.is_cached:
            return None
        stride, line = code.let(ceil_div(self.width, most(tiles, 1))), _LINE_BYTES // self.itemsize

        def ahead(tile: Index, k: Index) -> None:
            for offset in range(0, stride if type(stride) is int else self.width, line):
                code.prefetch(code.buffer(self.tensor), base + (tile * depth + k) * stride + offset)

        return ahead


def pack(weights: Any, panels: Any) -> None:
    """From (batch, depth, column) into (batch, panel, depth, column), filled up with zeros."""
    width = panels.shape[-1]
    for panel in range(panels.shape[1]):
        part = weights[..., panel * width : (panel + 1) * width]
        panels[:, panel, :, : part.shape[-1]], panels[:, panel, :, part.shape[-1] :] = part, 0


def pack_when_run(code: Code, weights: Strided, shape: list[int], columns: int) -> None:
    """As `pack`, in a kernel."""
    batch, panels, depth, width = shape
    with code.tasks(batch * panels, batch * panels * depth * width) as task, code.loop(depth) as k:
        own, first = weights.fixed(code, [task // panels, k]), code.let(task % panels * width)
        start = code.let((task * depth + k) * width)
        code.clear(code.buffer(None), width, start)
        with code.loop(extent_from(columns, width, first)) as column:
            code.store(code.buffer(None), start + column, own.load(code, first + column, 0))


def look_up(code: Code, count: Size, indices: Strided, table: Packed, columns: int) -> None:
    """The columns of a packed matrix that `indices` name, as rows. An index is clipped."""
    depth, width = int(table.tensor.ty.shape.values[2]), table.width
    with code.tasks(count, count * depth * 4) as row:
        column = code.let(most(least(indices.load(code, row, 0).astype("int64"), columns - 1), 0))
        start = code.let(column // width * depth * width + column % width)
        with code.loop(depth) as k:
            code.store(code.buffer(None), row * depth + k, table.load(code, start + k * width))
