"""Matmul, and convolution as a matmul whose rows are gathered windows.

A task is a block of rows by a few panels of columns. For each stretch of the depth, it holds one
panel in the first cache and runs every tile of rows past it. The epilogue then goes over the block.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import tirx

from relax_cse.analysis import types
from relax_cse.backend.kernels.code import Code, Index, choice, most, parts, share
from relax_cse.backend.kernels.operands import (
    COUNT,
    Apply,
    Operand,
    Output,
    Strided,
    bulk,
    fixed,
    load,
    mapped,
    phases,
    sharing,
    tensors,
)
from relax_cse.backend.kernels.tile import Tile
from relax_cse.sizes.arithmetic import Size, equal, nominal

_PANEL_BYTES = 24 << 10  # of a first cache of 32 KiB or more
_MAX_ROWS, _MAX_COLUMNS = 144, 256  # of a block, whose operands then fit a second of 512 KiB
_LEAD = 16  # steps, by which a prefetch runs ahead of a stream
_THREADS = 2, 4, 8  # for each of which the tasks should come out even


class Sizes(NamedTuple):
    batch: Size
    rows: Size
    depth: Size
    columns: Size


class Gathered(NamedTuple):
    """Rows that `fill(code, scratch, offset, batch, row)` copies out."""

    fill: Callable[[Code, Any, Index, Index, Index], None]
    cycles: float  # for each element
    dtype: str = "float32"


class Packed(NamedTuple):
    """A constant that `pack` has filled."""

    tensor: Any
    is_shared: bool  # by the whole batch


def pack(weights: Any, panels: Any) -> None:
    """From (batch, depth, column) into (batch, panel, depth, column), filled up with zeros."""
    width = panels.shape[-1]
    for panel in range(panels.shape[1]):
        part = weights[..., panel * width : (panel + 1) * width]
        panels[:, panel, :, : part.shape[-1]], panels[:, panel, :, part.shape[-1] :] = part, 0


def rows_of(operand: Operand, depth: Size) -> Strided | Gathered:
    """The left operand is read where it lies, if one stride leads along each row."""
    if isinstance(operand, Strided) and len(operand.axes[2]) <= 1:
        return operand

    def fill(code: Code, scratch: Any, offset: Index, batch: Index, row: Index) -> None:
        own = fixed(code, operand, batch, row)
        code.across(
            depth, lambda k, lane: code.store(scratch, offset + k + lane, load(code, own, k, lane))
        )

    return Gathered(fill, copy_cycles(operand))


def copy_cycles(operand: Operand) -> float:
    """For each element, when it is copied along its last axis."""
    strides = [x.stride(-1) for x in tensors(operand) if x.tensor is not COUNT]
    return sum(0.15 if equal(each, 1) or equal(each, 0) else 1 for each in strides)


def matmul(
    code: Code, sizes: Sizes, left: Strided | Gathered, right: Operand | Packed, output: Output
) -> None:
    """The axes are (batch, row, depth), (batch, depth, column) and (batch, row, column)."""
    dtype = types.dtype_of(right.tensor.ty) if isinstance(right, Packed) else "float32"
    tile, code.flops = Tile.of(code, sizes.columns, dtype), 2 * math.prod(sizes)
    most_rows, panels_each = block(sizes, tile, left, right, _MAX_ROWS)
    panels, pitch = parts(sizes.columns, tile.width), panels_each * tile.width
    down, across = parts(sizes.rows, most_rows), parts(panels, panels_each)
    rows_each = code.let(parts(parts(sizes.rows, most(down, 1)), tile.height) * tile.height)
    unit = code.lanes * _period(right) or 1  # so that each stretch starts a vector of `right`
    longest = max(_PANEL_BYTES // (4 * tile.width) // unit, 1) * unit
    stretches, lead = parts(sizes.depth, longest), sizes.depth
    if isinstance(right, Packed):  # one tile of rows uses each weight once, so they stream past
        is_thin = sizes.rows <= tile.height
        stretches, lead = choice(is_thin, 1, stretches), choice(is_thin, _LEAD, lead)
    depth_each = code.let(parts(parts(sizes.depth, most(stretches, 1)), unit) * unit)
    is_one_stretch = equal(stretches, 1)

    with code.tasks(sizes.batch * down * across, math.prod(sizes) // 8) as task:
        batch, place = code.let(task // (down * across)), task % (down * across)
        # Each thread gets tasks that follow one another, and so a part of the larger operand.
        is_tall = nominal(sizes.rows) > nominal(sizes.columns)
        band, group = _divmod(place, across) if is_tall else _divmod(place, down)[::-1]
        top, first_panel = code.let(band * rows_each), code.let(group * panels_each)
        rows = code.let(share(sizes.rows, rows_each, top))
        own_panels = code.let(share(panels, panels_each, first_panel))
        sums = code.scratch(most_rows * pitch, dtype)
        if not is_one_stretch:
            code.clear(sums, rows * pitch)
        row_at = _left(code, sizes, left, batch, top, rows, most_rows)
        copy = None if isinstance(right, Packed) else code.scratch(longest * tile.width)
        with code.loop(stretches) as stretch, code.loop(own_panels) as panel:
            start = code.let(stretch * depth_each)
            depth, ahead = code.let(share(sizes.depth, depth_each, start)), None
            if isinstance(right, Packed):
                number = (0 if right.is_shared else batch * panels) + first_panel + panel
                buffer = code.buffer(right.tensor)
                base = code.let((number * sizes.depth + start) * tile.width)
                ahead = prefetcher(code, buffer, base + code.let(lead) * tile.width, tile)
            else:
                buffer, base = copy, 0
                span = _Span(start, depth, code.let((first_panel + panel) * tile.width))
                (_turn if _period(right) else _copy)(
                    code, copy, fixed(code, right, batch), sizes.columns, tile.width, span
                )

            def finish(row: Index, column: int, total: Any) -> None:
                at = code.vector(row * pitch + panel * tile.width + column)
                code.store(sums, at, total if is_one_stretch else sums[at] + total)

            tile.multiply(
                code,
                rows,
                depth,
                lambda row: row_at(row, start),
                lambda k, column: buffer[code.vector(base + k * tile.width + column)],
                finish,
                ahead,
            )
        first = code.let(first_panel * tile.width)
        count = code.let(share(sizes.columns, pitch, first))
        step = math.gcd(sizes.columns, pitch) if type(sizes.columns) is int else 1
        with code.loop(rows) as row:
            output.write(
                code,
                (batch, top + row),
                first,
                count,
                lambda at, lane: sums[row * pitch + at + lane],
                step,
            )


def _divmod(index: Index, count: Index) -> tuple[Index, Index]:
    return index // count, index % count


def _left(
    code: Code,
    sizes: Sizes,
    left: Strided | Gathered,
    batch: Index,
    top: Index,
    rows: Index,
    most_rows: int,
) -> Callable[[Index, Index], Callable[[Index], Any]]:
    """For a row of the block and a start in the depth, a function from a step to the element."""
    if isinstance(left, Gathered):
        # Rows that are a power of two apart would compete for the same lines of the cache.
        pitch = parts(sizes.depth, 32) * 32 + 16
        buffer, stride = code.scratch(most_rows * pitch, left.dtype), 1
        with code.loop(rows) as each:
            left.fill(code, buffer, code.let(each * pitch), batch, code.let(top + each))
    else:
        buffer, stride = code.buffer(left.tensor, left.dtype), left.stride(2)

    def row_at(row: Index, start: Index) -> Callable[[Index], Any]:
        offset = (
            row * pitch
            if isinstance(left, Gathered)
            else left.fixed(code, (batch, top + row)).offset
        )
        return lambda k: buffer[offset + (start + k) * stride]

    return row_at


class _Span(NamedTuple):
    """Of one panel."""

    start: Index
    depth: Index
    first_column: Index


def _period(right: Operand | Packed) -> int:
    """As `sharing` along the depth, if `right` is worked out and is stored that way. Else 0."""
    is_lazy = isinstance(right, Apply) and sharing(bulk(right), -1) != 1
    return (is_lazy and sharing(bulk(right), -2)) or 0  # type: ignore[arg-type]


def _copy(code: Code, panel: Any, right: Operand, columns: Size, width: int, span: _Span) -> None:
    first, count = span.first_column, code.let(share(columns, width, span.first_column))
    step = math.gcd(columns, width) if type(columns) is int else 1
    with code.loop(span.depth) as k:
        own, offset = fixed(code, right, span.start + k), k * width
        if step < width:  # stale bits could be denormal, and so slow
            code.clear(panel, width, offset)

        def copy(at: Index, lane: Index) -> None:
            code.store(panel, offset + at + lane, load(code, own, first + at, lane))

        code.across(count, copy, step)


def _turn(code: Code, panel: Any, right: Operand, columns: Size, width: int, span: _Span) -> None:
    """Works out vectors along the depth, and scatters them."""
    period, turned = _period(right), mapped(right, lambda x: x.permuted([1, 0]))
    if type(columns) is not int or columns % width:
        code.clear(panel, span.depth * width)
    with code.loop(code.let(share(columns, width, span.first_column))) as column:
        own = phases(code, fixed(code, turned, span.first_column + column), period)

        def scatter(place: int, at: Index, lane: Index) -> None:
            value = load(code, own[place], span.start // period + at, lane)
            code.store(panel, ((at + lane) * period + place) * width + column, value)

        for place in range(period):
            code.across(span.depth // period, functools.partial(scatter, place))


def prefetcher(code: Code, buffer: Any, base: Index, tile: Tile) -> Callable[[Index], None]:
    """Brings the next panel to the second cache. To ask for one that is not there does no harm."""

    def ahead(k: Index) -> None:
        for column in range(0, tile.width, 16):
            address = tirx.address_of(buffer[base + k * tile.width + column])
            code.add(tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, 0, 2, 1)))

    return ahead


def block(
    sizes: Sizes, tile: Tile, left: Strided | Gathered, right: Operand | Packed, max_rows: int
) -> tuple[int, int]:
    """The rows and the panels of a task, for which the slowest thread is soonest done."""
    batch, rows, _, columns = (max(nominal(each), 1) for each in sizes)
    batch = batch if type(sizes.batch) is int else 1
    panels = parts(columns, tile.width)
    for_left = left.cycles if isinstance(left, Gathered) else 0.1
    for_right = 0.15 if isinstance(right, Packed) else 1 if _period(right) else copy_cycles(right)

    def cycles(shape: tuple[int, int]) -> float:
        height, each = shape
        tasks, width = batch * parts(rows, height) * parts(panels, each), each * tile.width
        one = (
            min(height, rows) * (width / (2 * tile.width / tile.vectors) + for_left)
            + width * for_right
        )
        return float(sum(parts(tasks, count) * one * count / count**0.5 for count in _THREADS))

    fewest = parts(rows, max_rows)
    downs = range(fewest, fewest + 8) if type(sizes.rows) is int else [fewest]
    heights = {parts(parts(rows, down), tile.height) * tile.height for down in downs}
    counts = range(1, min(panels, _MAX_COLUMNS // tile.width) + 1)
    choices: list[tuple[int, int]] = [*itertools.product(sorted(heights), counts)]
    return min(choices, key=cycles)
