"""A 3 x 3 convolution as 16 matmuls: Winograd's F(2, 3) along both axes.

A square of 2 x 2 results then takes 16 products instead of 36. Larger squares save more, but lose
digits. The transforms subtract inputs from one another, and so make NaNs of infinities. A square
with a result that is not finite is therefore worked out again, tap by tap.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from relax_cse.backend.cpu.kernels import matmul
from relax_cse.backend.cpu.kernels.code import (
    ZERO,
    Code,
    Index,
    ceil_div,
    choice,
    extent_from,
    most,
)
from relax_cse.backend.cpu.kernels.convolution import Window, unravelled, windows_of
from relax_cse.backend.cpu.kernels.operands import Operand, Output
from relax_cse.backend.cpu.kernels.panels import Packed
from relax_cse.backend.cpu.kernels.tile import Tile
from relax_cse.backend.tir.fences import opaque
from relax_cse.sizes.arithmetic import Size

PLACES = 16
_MAX_SQUARES = 56  # of a task
_WIDEST_VECTOR = 16  # lanes
_SMALLEST = float(np.finfo("float32").tiny)
_CHANNELS = range(32, 1025)  # with fewer the transforms cost more than they save


class Weights(NamedTuple):
    spread: Packed  # of `transformed`
    signs: Any  # the constant that `signs` fills


def pays(code: Code, windows: Sequence[Window], inputs: int, outputs: int) -> bool:
    is_plain = [(each.taps, each.stride, each.dilation) for each in windows] == [(3, 1, 1)] * 2
    # On a tiny image, the time goes to reading the weights, of which there are now more.
    # The wider the vectors, the more results it takes to make up for that.
    side = math.isqrt(7 * max(code.lanes, 8))
    is_wide = all(type(each.count) is not int or each.count >= side for each in windows)
    return is_plain and is_wide and inputs in _CHANNELS and outputs >= _CHANNELS.start


def transformed(weights: Any) -> Any:
    """From (tap, input, output) to (place, input, output)."""
    one = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
    return np.tensordot(np.kron(one, one), weights, 1).astype("float32")


def signs(weights: Any) -> Any:
    """Of (tap, input, output), flat, and with room to read a last vector whole.

    What a tap makes of an infinity depends on its sign, which the transform may round away.
    """
    return np.pad(np.sign(weights).astype("int8").ravel(), (0, _WIDEST_VECTOR))


def _spread(a: Any, b: Any, c: Any, d: Any) -> list[Any]:
    return [a - c, b + c, c - b, b - d]


def _gather(a: Any, b: Any, c: Any, d: Any) -> list[Any]:
    return [a + b + c, b - c - d]


def _along_both(code: Code, transform: Callable[..., list[Any]], square: list[Any]) -> list[Any]:
    rows = [[*map(code.let, transform(*square[at : at + 4]))] for at in range(0, PLACES, 4)]
    columns = [transform(*column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


def convolution(
    code: Code,
    images: Size,
    windows: Sequence[Window],
    channels: tuple[int, int],
    image: Operand,
    weights: Weights,
    output: Output,
) -> None:
    """The axes are (image, row, column, channel). For `image`, a group of one comes first."""
    (inputs, outputs), counts = channels, [ceil_div(each.count, 2) for each in windows]
    patches = [
        each._replace(count=count, taps=4, stride=2, after=1)
        for each, count in zip(windows, counts, strict=True)
    ]
    left, tile = windows_of(image, patches, inputs), Tile.of(code, outputs)
    sizes = matmul.Sizes(1, images * math.prod(counts), inputs, outputs)
    most_rows, panels_each = matmul.block(
        sizes, tile, left._replace(cycles=1), weights.spread, _MAX_SQUARES
    )
    panels, pitch = ceil_div(outputs, tile.width), panels_each * tile.width
    down, across = ceil_div(sizes.rows, most_rows), ceil_div(panels, panels_each)
    rows_each = code.let(ceil_div(ceil_div(sizes.rows, most(down, 1)), tile.height) * tile.height)
    line = matmul.odd_pitch(inputs)
    given, made = (matmul.odd_pitch(most_rows * each) for each in (line, pitch))
    code.flops = 18 * images * math.prod(each.count for each in windows) * inputs * outputs

    with code.tasks(down * across, code.flops // 16) as task:
        group, block = unravelled(code, task, [down])
        top, first_panel = code.let(block * rows_each), code.let(group * panels_each)
        rows = code.let(extent_from(sizes.rows, rows_each, top))
        values, sums = code.scratch(PLACES * given), code.scratch(PLACES * made)
        patch = code.scratch(PLACES * inputs + code.lanes)
        code.clear(patch, code.lanes, PLACES * inputs)  # stale bits could be denormal, and so slow
        with code.loop(rows) as row:
            left.fill(code, patch, 0, 0, code.let(top + row))
            with code.loop(ceil_div(inputs, code.lanes)) as vector:
                at = vector * code.lanes
                square = [code.let(patch[code.vector(n * inputs + at)]) for n in range(PLACES)]
                for n, value in enumerate(_along_both(code, _spread, square)):
                    code.store(values, code.vector(n * given + row * line + at), value)

        packed = code.buffer(weights.spread.tensor)
        own_panels = extent_from(panels, panels_each, first_panel)
        with code.loop(PLACES) as place, code.loop(code.let(own_panels)) as panel:
            base = code.let((place * panels + first_panel + panel) * inputs * tile.width)
            # After its last panel, a task goes on to its first at the next place.
            skipped = choice(panel + 1 < own_panels, 1, panels - own_panels + 1)
            following = code.let(base + skipped * inputs * tile.width)
            ahead = weights.spread.prefetcher(code, following, inputs, most_rows // tile.height)
            corner = code.let(place * made + panel * tile.width)
            tile.multiply(
                code,
                rows,
                inputs,
                lambda row: lambda k: values[place * given + row * line + k],
                lambda k, column: packed[code.vector(base + k * tile.width + column)],
                lambda row, column, total: code.store(
                    sums, code.vector(corner + row * pitch + column), total
                ),
                ahead,
            )

        first, results = code.let(first_panel * tile.width), code.scratch(4 * pitch)
        count = code.let(extent_from(outputs, pitch, first))
        with code.loop(rows) as row:
            zeros, lanes = code.scratch(code.lanes), code.vector(0)  # unless a result is not finite
            code.clear(zeros, code.lanes)
            with code.loop(ceil_div(count, code.lanes)) as vector:
                at = vector * code.lanes
                square = [
                    code.let(sums[code.vector(n * made + row * pitch + at)]) for n in range(PLACES)
                ]
                for n, value in enumerate(map(code.let, _along_both(code, _gather, square))):
                    code.store(results, code.vector(n * pitch + at), value)
                    code.store(zeros, lanes, zeros[lanes] + (value - opaque(value, 1)))
            with code.when(tirx.isnan(code.folded(zeros, code.lanes))):
                left.fill(code, patch, 0, 0, code.let(top + row))
                _directly(code, channels, weights, patch, first, count, results, pitch)
            number, y, x = unravelled(code, top + row, counts)
            with (
                code.loop(extent_from(windows[0].count, 2, 2 * y)) as i,
                code.loop(extent_from(windows[1].count, 2, 2 * x)) as j,
            ):

                def result(at: Index, lane: Index) -> Any:
                    return results[(2 * i + j) * pitch + at + lane]

                pixel = number, 2 * y + i, 2 * x + j
                output.write(code, pixel, first, count, result, math.gcd(outputs, pitch))


def _directly(
    code: Code,
    channels: tuple[int, int],
    weights: Weights,
    patch: Any,
    first: Index,
    count: Index,
    results: Any,
    pitch: int,
) -> None:
    """The square of `results` of a `patch`, for `count` output channels from `first` on."""
    (inputs, outputs), width = channels, Tile.of(code, channels[1]).width
    spread, tap_signs = code.buffer(weights.spread.tensor), code.buffer(weights.signs)
    code.clear(results, 4 * pitch)
    with code.loop(ceil_div(count, code.lanes)) as vector, code.loop(9) as tap:
        at, i, j = code.let(vector * code.lanes), code.let(tap // 3), code.let(tap % 3)
        panel, column = code.let((first + at) // width), code.let((first + at) % width)
        with code.loop(inputs) as k:

            def place(y: Index, x: Index) -> Any:
                number = (4 * y + x) * ceil_div(outputs, width) + panel
                return spread[code.vector((number * inputs + k) * width + column)]

            rounded = _tap(i, lambda y: _tap(j, lambda x: place(y, x)))
            sign = tap_signs[code.vector((tap * inputs + k) * outputs + first + at)]
            magnitude = tirx.max(tirx.abs(rounded), tirx.Broadcast(ZERO + _SMALLEST, code.lanes))
            weight = code.let(sign.astype(str(rounded.ty.dtype)) * magnitude)
            with code.loop(4) as n:
                pixel = patch[(4 * (n // 2 + i) + n % 2 + j) * inputs + k]
                total = code.vector(n * pitch + at)
                code.store(results, total, results[total] + pixel * weight)


def _tap(index: Index, place: Callable[[Index], Any]) -> Any:
    """Undoes `transformed` along one axis. The taps are places 0, 1 less 2, and 3."""
    is_middle = tirx.EQ(index, tirx.const(1, "int64"))
    return place(index + index // 2) - place(2) * choice(is_middle, ZERO + 1, ZERO)
