"""Matmuls of a few rows, whose time goes into reading the right operand.

It is read once, in the order in which it is stored. If it is narrow or quantised, it is widened in
registers. The axes are those of `matmul`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from relax_cse.backend.cpu.kernels.code import Code, Index, ceil_div, extent_from, least
from relax_cse.backend.cpu.kernels.matmul import Sizes
from relax_cse.backend.cpu.kernels.operands import (
    Operand,
    Output,
    bulk,
    fixed,
    load,
    mapped,
    phases,
    sharing,
)
from relax_cse.sizes.arithmetic import equal, nominal

_ROWS = 4  # that meet each weight while it is in a register
_STREAMS = 8  # rows of the right operand that are read side by side
_TASKS = 8


def most_rows(right: Operand) -> int:
    """Up to which this is faster than copying `right` into panels."""
    return 4 if sharing(bulk(right), 2) == 1 else 16 if sharing(bulk(right), 1) else 0


def matmul(code: Code, sizes: Sizes, left: Operand, right: Operand, output: Output) -> None:
    code.flops, is_across = 2 * math.prod(sizes), sharing(bulk(right), 2) == 1
    narrowest, widest = (256, 1024) if is_across else (32, 256)
    columns, batch = nominal(sizes.columns), sizes.batch if type(sizes.batch) is int else 1
    width = min(max(ceil_div(columns * batch, _TASKS), narrowest), widest, max(columns, 1))
    width = ceil_div(width, code.lanes) * code.lanes
    groups = ceil_div(sizes.columns, width)
    with code.tasks(sizes.batch * groups, math.prod(sizes) // 2) as task:
        number, first = code.let(task // groups), code.let(task % groups * width)
        count, sums = (
            code.let(extent_from(sizes.columns, width, first)),
            code.scratch(sizes.rows * width),
        )
        own = fixed(code, left, number), fixed(code, right, number)
        (_add_rows if is_across else _dots)(code, sizes, *own, first, count, sums, width)
        with code.loop(sizes.rows) as row:
            output.write(
                code, (number, row), first, count, lambda at, lane: sums[row * width + at + lane]
            )


def _add_rows(
    code: Code,
    sizes: Sizes,
    left: Operand,
    right: Operand,
    first: Index,
    count: Index,
    sums: Any,
    pitch: Index,
) -> None:
    """Vectors along the columns. Each row of sums gains multiples of the rows of `right`."""
    code.clear(sums, sizes.rows * pitch)

    def add(k: Index, streams: int) -> None:
        owns = [fixed(code, right, k + each) for each in range(streams)]
        factors = code.scratch(sizes.rows * streams)
        with code.loop(sizes.rows) as row:
            for each in range(streams):
                value = load(code, fixed(code, left, row), k + each, 0)
                code.store(factors, row * streams + each, value)

        def part(at: Index, lanes: int) -> None:
            weights = [_vector(code, lanes, _loader(code, own, first + at)) for own in owns]
            with code.loop(sizes.rows) as row, code.each_lane(lanes) as lane:
                terms = (factors[row * streams + i] * w[lane] for i, w in enumerate(weights))
                place = row * pitch + at + lane
                code.store(sums, place, sum(terms, sums[place]))

        _in_vectors(code, count, part)

    with code.loop(sizes.depth // _STREAMS) as k:
        add(k * _STREAMS, _STREAMS)
    with code.loop(sizes.depth % _STREAMS) as k:
        add(sizes.depth // _STREAMS * _STREAMS + k, 1)


def _dots(
    code: Code,
    sizes: Sizes,
    left: Operand,
    right: Operand,
    first: Index,
    count: Index,
    sums: Any,
    pitch: Index,
) -> None:
    """Vectors along the depth. Where one word holds several weights, each lane takes one word."""
    period = sharing(bulk(right), 0) or 1
    words, turned = sizes.depth // period, mapped(right, lambda x: x.permuted([1, 0]))
    sorted_left = code.scratch(sizes.rows * sizes.depth)  # by row, place in the word, and word
    with code.loop(sizes.rows) as row:
        for place, own in enumerate(phases(code, fixed(code, left, row), period)):

            def copy(at: Index, lane: Index, place: int = place, own: Operand = own) -> None:
                start = (row * period + place) * words
                code.store(sorted_left, start + at + lane, load(code, own, at, lane))

            code.across(words, copy)

    def tile(top: Index, height: int, column: Index) -> None:
        totals = {(i, j): code.scratch(code.lanes) for i in range(height) for j in range(breadth)}
        for total in totals.values():
            code.clear(total, code.lanes)
        # Beyond the last column it repeats that.
        columns = (first + least(column + j, count - 1) for j in range(breadth))
        owns = [phases(code, fixed(code, turned, each), period) for each in columns]

        def part(at: Index, lanes: int) -> None:
            for place in range(period):
                weights = [_vector(code, lanes, _loader(code, own[place], at)) for own in owns]
                for (i, j), total in totals.items():
                    start = ((top + i) * period + place) * words + at
                    with code.each_lane(lanes) as lane:
                        term = sorted_left[start + lane] * weights[j][lane]
                        code.store(total, lane, total[lane] + term)

        _in_vectors(code, words, part)
        for (i, j), total in totals.items():
            code.store(sums, (top + i) * pitch + column + j, code.folded(total, code.lanes))

    is_roomy = code.registers.number >= 32 or equal(sizes.rows, 1)
    breadth = 4 if is_roomy and period <= 2 else 2
    with code.loop(ceil_div(count, breadth)) as step:
        if type(sizes.rows) is not int or sizes.rows >= _ROWS:
            with code.loop(sizes.rows // _ROWS) as group:
                tile(group * _ROWS, _ROWS, step * breadth)
        done = sizes.rows // _ROWS * _ROWS
        if type(sizes.rows) is not int:
            with code.loop(sizes.rows % _ROWS) as row:
                tile(done + row, 1, step * breadth)
        elif sizes.rows % _ROWS:
            tile(done, sizes.rows % _ROWS, step * breadth)


def _in_vectors(code: Code, count: Index, body: Callable[[Index, int], None]) -> None:
    """As `Code.across`, for a body of several statements. It is told how many lanes it has."""
    with code.loop(count // code.lanes) as vector:
        body(vector * code.lanes, code.lanes)
    if type(count) is not int or count % code.lanes:
        with code.loop(count % code.lanes) as rest:
            body(count // code.lanes * code.lanes + rest, 1)


def _loader(code: Code, operand: Operand, start: Index) -> Callable[[Index], Any]:
    return functools.partial(load, code, operand, start)


def _vector(code: Code, lanes: int, element: Callable[[Index], Any]) -> Any:
    """In a register."""
    buffer = code.scratch(lanes)
    with code.each_lane(lanes) as lane:
        code.store(buffer, lane, element(lane))
    return buffer
