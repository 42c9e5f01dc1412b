"""Convolutions of images whose channels come last."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tvm import tirx

from relax_cse.backend.cpu.kernels.code import ZERO, Code, Index, ceil_div, least
from relax_cse.backend.cpu.kernels.matmul import Gathered, copy_cycles
from relax_cse.backend.cpu.kernels.operands import (
    Inexpressible,
    Operand,
    Output,
    Run,
    Strided,
    fixed,
    joined,
    load,
    product,
)
from relax_cse.sizes.arithmetic import Size

_ROWS = 8  # of a depthwise task


class Window(NamedTuple):
    """How the kernel moves along one axis of the image."""

    length: Size
    count: Size  # type: ignore[assignment]  # of results
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def reach(self, count: Index) -> Index:
        """How many places so many results read."""
        return (count - 1) * self.stride + (self.taps - 1) * self.dilation + 1


def unravelled(code: Code, index: Index, lengths: Sequence[Size]) -> list[Index]:
    """An index for each of `lengths`, after one for all that lies outside them."""
    found = []
    for length in reversed(lengths):
        found.append(code.let(index % length))
        index = index // length
    return [code.let(index), *found[::-1]]


def windows_in_place(image: Strided, windows: Sequence[Window]) -> Strided:
    """As `windows_of`, where nothing is padded. Then windows are only strides that overlap."""
    group, number, *pixel, channel = image.axes
    if any(len(runs) > 1 for runs in pixel):
        raise Inexpressible
    steps = [*zip(windows, (image.stride(2 + axis) for axis in range(len(pixel))), strict=True)]
    results = [Run(window.count, product([step, window.stride])) for window, step in steps]
    taps = [Run(window.taps, product([step, window.dilation])) for window, step in steps]
    return replace(image, axes=(group, joined([*number, *results]), joined([*taps, *channel])))


def windows_of(
    image: Operand, windows: Sequence[Window], channels: int, dtype: str | None = None
) -> Gathered:
    """A row for each result, by tap and channel. The axes are (group, image, ..., channel)."""
    fill = functools.partial(_gather_window, image, windows, channels)
    return Gathered(fill, copy_cycles(image), dtype)


def _gather_window(
    image: Operand,
    windows: Sequence[Window],
    channels: int,
    code: Code,
    scratch: Any,
    offset: Index,
    group: Index,
    row: Index,
) -> None:
    number, *result = unravelled(code, row, [window.count for window in windows])

    def gather(axis: int, own: Operand, start: Index, inside: list[Any]) -> None:
        if axis == len(windows):
            _copy(code, scratch, start, own, 0, channels, inside)
            return
        window = windows[axis]
        with code.loop(window.taps) as tap:
            place = code.let(result[axis] * window.stride + tap * window.dilation - window.before)
            if window.before:
                inside = [*inside, place >= 0]
            if window.after:
                inside = [*inside, place < window.length]
            step = math.prod(inner.taps for inner in windows[axis + 1 :]) * channels
            gather(axis + 1, fixed(code, own, place), start + tap * step, inside)

    gather(0, fixed(code, image, group, number), offset, [])


def _copy(
    code: Code,
    scratch: Any,
    offset: Index,
    pixel: Operand,
    first: Index,
    count: Index,
    inside: list[Any],
    step: int = 1,
) -> None:
    """Some channels of a pixel, or zeros if it lies outside the image."""
    tests = [each for each in inside if each is not True]
    is_inside = (
        False if any(each is False for each in tests) else tirx.all(*tests) if tests else True
    )
    with code.when(is_inside):
        code.across(
            count,
            lambda at, lane: code.store(
                scratch, offset + at + lane, load(code, pixel, first + at, lane)
            ),
            step,
        )
    with code.when(not is_inside if type(is_inside) is bool else tirx.Not(is_inside)):
        zero = tirx.const(0, scratch.dtype)
        code.across(count, lambda at, lane: code.store(scratch, offset + at + lane, zero), step)


def depthwise(
    code: Code,
    images: Size,
    windows: Sequence[Window],
    channels: int,
    group_size: int,
    image: Operand,
    weights: Operand,
    output: Output,
) -> None:
    """The axes are (image, row, column, channel), and (tap, channel) for the weights.

    It also takes groups of a few channels that lie within a vector. Each tap then has a row of
    weights for each channel of a group.

    A task copies some rows of a few channels to where they are padded and adjacent. A tile is then
    some results of one row, with the vectors along the channels.
    """
    down, across = windows
    width = code.lanes * (2 if channels % (2 * code.lanes) == 0 and group_size == 1 else 1)
    results = min((code.registers.number - 4) * code.lanes // width, 12)
    if type(across.count) is int:
        results = ceil_div(across.count, ceil_div(across.count, results))
    tiles, taps = ceil_div(across.count, results), down.taps * across.taps * group_size
    bands, groups, line = (
        ceil_div(down.count, _ROWS),
        ceil_div(channels, width),
        across.reach(tiles * results),
    )
    rows_each = ceil_div(down.count, bands) if type(bands) is int else _ROWS
    code.flops = 2 * images * down.count * across.count * channels * taps
    with code.tasks(images * bands * groups, code.flops // 8) as task:
        number, band, group = unravelled(code, task, [bands, groups])
        first, top = code.let(group * width), code.let(band * rows_each)
        count = width if channels % width == 0 else code.let(least(width, channels - first))
        rows = code.let(least(rows_each, down.count - top))
        own, patch = code.scratch(taps * width), code.scratch(down.reach(rows_each) * line * width)
        sums = code.scratch(tiles * results * width)
        if channels % width:  # stale bits could be denormal, and so slow
            code.clear(own, taps * width)
            code.clear(patch, down.reach(rows_each) * line * width)
        with code.loop(taps) as tap:
            _copy(code, own, tap * width, fixed(code, weights, tap), first, count, [])
        with code.loop(down.reach(rows)) as y, code.loop(line) as x:
            place = top * down.stride + y - down.before, x - across.before
            inside = [
                place[0] >= 0,
                place[0] < down.length,
                place[1] >= 0,
                place[1] < across.length,
            ]
            _copy(
                code,
                patch,
                (y * line + x) * width,
                fixed(code, image, number, *place),
                first,
                count,
                inside,
            )
        with code.loop(rows) as row:
            with code.loop(tiles) as tile:
                corner = code.let(
                    (row * down.stride * line + tile * results * across.stride) * width
                )
                totals = _tile(code, windows, patch, corner, line, own, results, width, group_size)
                for x, total in enumerate(totals):
                    for column in range(0, width, code.lanes):
                        at = code.vector((tile * results + x) * width + column)
                        code.store(sums, at, total[code.vector(column)])
            with code.loop(across.count) as x:
                output.write(
                    code,
                    (number, top + row, x),
                    first,
                    count,
                    lambda at, lane: sums[x * width + at + lane],
                )


def _tile(
    code: Code,
    windows: Sequence[Window],
    patch: Any,
    corner: Index,
    line: Index,
    weights: Any,
    results: int,
    width: int,
    group_size: int,
) -> list[Any]:
    """The sums of some neighbouring results, in registers."""
    down, across = windows
    places = [(x, column) for x in range(results) for column in range(0, width, code.lanes)]
    totals = [code.scratch(width) for _ in range(results)]
    for x, column in places:
        code.store(totals[x], code.vector(column), tirx.Broadcast(ZERO, code.lanes))
    with code.loop(down.taps) as i, code.loop(across.taps) as j:
        start = code.let(corner + (i * down.dilation * line + j * across.dilation) * width)
        first_row = code.let((i * across.taps + j) * group_size)
        for x, column in places:
            at = code.vector(column)
            pixel = patch[code.vector(start + x * across.stride * width + column)]
            total = totals[x][at]
            for k in range(group_size):
                weight = weights[code.vector((first_row + k) * width + column)]
                sources = [lane - lane % group_size + k for lane in range(code.lanes)]
                total += (tirx.Shuffle([pixel], sources) if group_size > 1 else pixel) * weight
            code.store(totals[x], at, total)
    return totals
