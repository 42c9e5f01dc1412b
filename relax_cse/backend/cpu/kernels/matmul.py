"""Matmul, and convolution as a matmul whose rows are gathered windows.

A task is a block of rows by a few panels of columns. For each slice of the depth, it holds one
panel in the first cache and runs every tile of rows past it. The epilogue then goes over the block.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import tirx

from relax_cse.backend.cpu.kernels.code import Code, Index, ceil_div, choice, extent_from, most
from relax_cse.backend.cpu.kernels.operands import (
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
    swapped,
    tensors,
)
from relax_cse.backend.cpu.kernels.panels import Packed
from relax_cse.backend.cpu.kernels.tile import Ahead, Tile
from relax_cse.sizes.arithmetic import Size, equal, nominal

_PANEL_BYTES = 24 << 10  # of a first cache of 32 KiB or more
_MAX_ROWS, _MAX_COLUMNS = 144, 256  # of a block, whose operands then fit a second of 512 KiB
_LEAD_BYTES = 4 << 10  # by which a prefetch runs ahead of a stream
_FAR = 128  # elements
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
    dtype: str | None = None


def rows_of(operand: Operand, depth: Size) -> Strided | Gathered:
    """The left operand is read where it lies, if strides lead along each row."""
    if isinstance(operand, Strided):
        runs = operand.axes[2]
        if len(runs) <= 1 or equal(runs[-1].stride, 1):
            return operand
    return Gathered(functools.partial(_copy_row, operand, depth), copy_cycles(operand))


def _copy_row(
    operand: Operand, depth: Size, code: Code, scratch: Any, offset: Index, batch: Index, row: Index
) -> None:
    own = fixed(code, operand, batch, row)
    code.across(
        depth, lambda k, lane: code.store(scratch, offset + k + lane, load(code, own, k, lane))
    )


def copy_cycles(operand: Operand) -> float:
    """For each element, when it is copied along its last axis."""
    strides = [x.stride(-1) for x in tensors(operand) if x.tensor is not COUNT]
    return sum(0.15 if equal(each, 1) or equal(each, 0) else 1 for each in strides)


def matmul(
    code: Code, sizes: Sizes, left: Strided | Gathered, right: Operand | Packed, output: Output
) -> None:
    """The axes are (batch, row, depth), (batch, depth, column) and (batch, row, column)."""
    tile = Tile.of(code, sizes.columns, isinstance(right, Packed) and right.has_words)
    code.flops = 2 * math.prod(sizes) * (code.registers.integers_in_word if tile.has_words else 1)
    most_rows, panels_each = block(sizes, tile, left, right, _MAX_ROWS)
    panels, block_width = ceil_div(sizes.columns, tile.width), panels_each * tile.width
    is_by_columns = _is_stored_by_columns(sizes, output)
    pitch = block_width + code.lanes * is_by_columns  # or a column would lie in few cache sets
    down, across = ceil_div(sizes.rows, most_rows), ceil_div(panels, panels_each)
    rows_each = code.let(ceil_div(ceil_div(sizes.rows, most(down, 1)), tile.height) * tile.height)
    unit = code.lanes * _period(right) or 1  # so that each pass starts a vector of `right`
    longest = max(_PANEL_BYTES * code.lanes * 8 // (code.registers.bits * tile.width) // unit, 1)
    longest *= unit
    # One tile of rows uses each weight once, so they stream past.
    is_streamed = isinstance(right, Packed) and sizes.rows <= tile.height
    passes = choice(is_streamed, 1, ceil_div(sizes.depth, longest))
    depth_each = code.let(ceil_div(ceil_div(sizes.depth, most(passes, 1)), unit) * unit)
    is_one_pass = equal(passes, 1)
    soon_needed = _streams_of(output) if is_one_pass and not is_by_columns else []

    with code.tasks(sizes.batch * down * across, math.prod(sizes) // 8) as task:
        batch, place = code.let(task // (down * across)), task % (down * across)
        # Each thread gets tasks that follow one another, and so a part of the larger operand.
        is_tall = nominal(sizes.rows) > nominal(sizes.columns)
        band, group = _divmod(place, across) if is_tall else _divmod(place, down)[::-1]
        top, first_panel = code.let(band * rows_each), code.let(group * panels_each)
        rows = code.let(extent_from(sizes.rows, rows_each, top))
        own_panels = code.let(extent_from(panels, panels_each, first_panel))
        sums = code.scratch(most_rows * pitch, tile.dtype)
        if not is_one_pass:
            code.clear(sums, rows * pitch)
        row_at = _left(code, sizes, left, batch, top, rows, most_rows)
        is_copied = not isinstance(right, Packed) or right.itemsize == 2
        copy: Any = code.scratch(longest * tile.width) if is_copied else None
        with code.loop(passes) as number_of_pass, code.loop(own_panels) as panel:
            start = code.let(number_of_pass * depth_each)
            depth = code.let(extent_from(sizes.depth, depth_each, start))

            def finish(row: Index, column: int, total: Any) -> None:
                for x in soon_needed:
                    offset = x.fixed(code, (batch, top + row)).offset + column
                    code.prefetch(
                        code.buffer(x.tensor), offset + (first_panel + panel) * tile.width
                    )
                at = code.vector(row * pitch + panel * tile.width + column)
                code.store(sums, at, total if is_one_pass else tile.add(sums[at], total))

            def multiply(read: Callable[[Any], Any], base: Index, ahead: Any = None) -> None:
                tile.multiply(
                    code,
                    rows,
                    depth,
                    lambda row: row_at(row, start),
                    lambda k, column: read(code.vector(base + k * tile.width + column)),
                    finish,
                    ahead,
                )

            if isinstance(right, Packed):
                number = (0 if right.is_shared else batch * panels) + first_panel + panel
                base = code.let((number * sizes.depth + start) * tile.width)
                is_last = panel + 1 >= own_panels
                lead = _lead(sizes.depth, start, depth_each, own_panels, is_last) * tile.width
                lead = choice(is_streamed, _LEAD_BYTES // right.itemsize, lead)
                tiles = most(rows_each // tile.height, 1)
                ahead = right.prefetcher(code, code.let(base + lead), depth, tiles)
                _multiply_packed(code, right, base, depth, ahead, copy, is_streamed, multiply)
            else:
                span = _Span(start, depth, code.let((first_panel + panel) * tile.width))
                fill = _scatter if _period(right) else _copy
                fill(code, copy, fixed(code, right, batch), sizes.columns, tile.width, span)
                multiply(copy.__getitem__, 0)
        first = code.let(first_panel * tile.width)
        count = code.let(extent_from(sizes.columns, block_width, first))
        step = math.gcd(sizes.columns, block_width) if type(sizes.columns) is int else 1
        done = _Block(batch, top, rows, first, count, sums, pitch)
        if is_by_columns:
            _write_columns(code, done, output)
        else:
            _write_rows(code, done, output, step)


class _Block(NamedTuple):
    """The sums of one task."""

    batch: Index
    top: Index
    rows: Index
    first_column: Index
    columns: Index
    sums: Any
    pitch: int


def _write_rows(code: Code, done: _Block, output: Output, step: int) -> None:
    with code.loop(done.rows) as row:

        def value(at: Index, lane: Index) -> Any:
            return done.sums[row * done.pitch + at + lane]

        output.write(
            code, (done.batch, done.top + row), done.first_column, done.columns, value, step
        )


def _write_columns(code: Code, done: _Block, output: Output) -> None:
    turned = output.mapped(swapped)
    with code.loop(done.columns) as column:

        def value(at: Index, lane: Index) -> Any:
            return done.sums[(at + lane) * done.pitch + column]

        turned.write(code, (done.batch, done.first_column + column), done.top, done.rows, value)


def _lead(depth: Size, start: Index, depth_each: Index, panels: Index, is_last: Any) -> Index:
    """The packed rows from this slice of a panel to the one that is needed next.

    That is the next panel's, or the first panel's next slice, or else the next task's first.
    """
    has_more = start + depth_each < depth
    return choice(
        is_last, choice(has_more, depth_each - (panels - 1) * depth, depth - start), depth
    )


def _multiply_packed(
    code: Code,
    right: Packed,
    base: Index,
    depth: Index,
    ahead: Ahead | None,
    copy: Any,
    is_streamed: Any,
    multiply: Callable[..., None],
) -> None:
    """A narrow panel is widened in registers if it is used once, and else into `copy`."""

    def directly() -> None:
        multiply(functools.partial(right.load, code), base, ahead)

    def through_copy() -> None:
        with code.loop(depth * (right.width // code.lanes)) as vector:
            at = vector * code.lanes
            code.store(copy, code.vector(at), right.load(code, code.vector(base + at)))
        multiply(copy.__getitem__, 0, ahead)

    code.either(copy is None or is_streamed, directly, through_copy)


def _streams_of(output: Output) -> list[Strided]:
    """The result and any residual. A shallow product would wait for them as long as it computes."""
    return [
        x
        for x in (output.place, *tensors(output.epilogue))
        if x.tensor is not COUNT and x.axes[1] and not equal(x.stride(1), 0)
        if len(x.axes[2]) == 1 and equal(x.stride(2), 1)
    ]


def _is_stored_by_columns(sizes: Sizes, output: Output) -> bool:
    """Then the epilogue runs down the columns, and gathers from the cache instead of scattering."""
    place = output.place
    is_plain = all(len(x.axes[1]) <= 1 for x in (place, *tensors(output.epilogue)))
    is_turned = equal(place.stride(1), 1) and not equal(place.stride(2), 1)
    return is_plain and is_turned and nominal(sizes.rows) >= _FAR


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
        pitch = odd_pitch(sizes.depth)
        copy = code.scratch(most_rows * pitch, left.dtype)
        with code.loop(rows) as each:
            left.fill(code, copy, code.let(each * pitch), batch, code.let(top + each))
        return lambda row, start: lambda k: copy[row * pitch + start + k]
    if _is_far_apart(left):
        pitch, turned = odd_pitch(most_rows), left.permuted([0, 2, 1])
        copy = code.scratch(sizes.depth * pitch)
        with code.loop(sizes.depth) as step:
            own = turned.fixed(code, (batch, step))
            code.across(
                rows,
                lambda at, i: code.store(copy, step * pitch + at + i, own.load(code, top + at, i)),
            )
        return lambda row, start: lambda k: copy[(start + k) * pitch + row]
    buffer, offsets = code.buffer(left.tensor, left.dtype), None
    if len(left.axes[2]) > 1:  # a table is quicker than divisions
        offsets = code.scratch(sizes.depth, "int64")
        with code.loop(sizes.depth) as step:
            code.store(offsets, step, tirx.const(0, "int64") + left.along(2, step))

    def row_at(row: Index, start: Index) -> Callable[[Index], Any]:
        offset = left.fixed(code, (batch, top + row)).offset
        if offsets is None:
            return lambda k: buffer[offset + (start + k) * left.stride(2)]
        return lambda k: buffer[offset + offsets[start + k]]

    return row_at


def odd_pitch(length: Size) -> Size:
    """Rows that are a power of two apart would compete for the same lines of the cache."""
    return ceil_div(length, 32) * 32 + 16


def _is_far_apart(left: Strided) -> bool:
    """Whether it is stored by columns, so that each step in the depth is to a distant line."""
    is_by_columns = len(left.axes[1]) == 1 and equal(left.stride(1), 1)
    return is_by_columns and left.dtype is None and nominal(left.stride(2)) >= _FAR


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
    first, count = span.first_column, code.let(extent_from(columns, width, span.first_column))
    step = math.gcd(columns, width) if type(columns) is int else 1
    with code.loop(span.depth) as k:
        own, offset = fixed(code, right, span.start + k), k * width
        if step < width:  # stale bits could be denormal, and so slow
            code.clear(panel, width, offset)

        def copy(at: Index, lane: Index) -> None:
            code.store(panel, offset + at + lane, load(code, own, first + at, lane))

        code.across(count, copy, step)


def _scatter(
    code: Code, panel: Any, right: Operand, columns: Size, width: int, span: _Span
) -> None:
    """Works out vectors along the depth, and scatters them."""
    period, turned = _period(right), mapped(right, lambda x: x.permuted([1, 0]))
    if type(columns) is not int or columns % width:
        code.clear(panel, span.depth * width)
    with code.loop(code.let(extent_from(columns, width, span.first_column))) as column:
        own = phases(code, fixed(code, turned, span.first_column + column), period)

        def scatter(place: int, at: Index, lane: Index) -> None:
            value = load(code, own[place], span.start // period + at, lane)
            code.store(panel, ((at + lane) * period + place) * width + column, value)

        for place in range(period):
            code.across(span.depth // period, functools.partial(scatter, place))


def block(
    sizes: Sizes, tile: Tile, left: Strided | Gathered, right: Operand | Packed, max_rows: int
) -> tuple[int, int]:
    """The rows and the panels of a task, for which the slowest thread is soonest done."""
    batch, rows, _, columns = (max(nominal(each), 1) for each in sizes)
    batch = batch if type(sizes.batch) is int else 1
    panels = ceil_div(columns, tile.width)
    for_left = left.cycles if isinstance(left, Gathered) else 0.1
    for_right = 0.15 if isinstance(right, Packed) else 1 if _period(right) else copy_cycles(right)

    def cycles(shape: tuple[int, int]) -> float:
        height, each = shape
        tasks, width = batch * ceil_div(rows, height) * ceil_div(panels, each), each * tile.width
        one = (
            min(height, rows) * (width / (2 * tile.width / tile.vectors) + for_left)
            + width * for_right
        )
        return float(sum(ceil_div(tasks, count) * one * count / count**0.5 for count in _THREADS))

    fewest = ceil_div(rows, max_rows)
    downs = range(fewest, fewest + 8) if type(sizes.rows) is int else [fewest]
    heights = {ceil_div(ceil_div(rows, down), tile.height) * tile.height for down in downs}
    counts = range(1, min(panels, _MAX_COLUMNS // tile.width) + 1)
    choices: list[tuple[int, int]] = [*itertools.product(sorted(heights), counts)]
    return min(choices, key=cycles)
