"""Attention in tiles, with a running softmax, so that the scores never go through memory.

The vectors run along the queries. The keys and the values are then read where they lie, one scalar
at a time, and a maximum or a sum over keys needs no step across the lanes of a vector.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import tirx

from relax_cse.backend.cpu.kernels import rows
from relax_cse.backend.cpu.kernels.code import ZERO, Code, Index, ceil_div, least
from relax_cse.backend.cpu.kernels.operands import (
    Operand,
    Output,
    Strided,
    fixed,
    load,
    mapped,
    tensors,
)
from relax_cse.backend.cpu.kernels.tile import Tile
from relax_cse.backend.cpu.vector_math import exp_of_negative
from relax_cse.backend.tir.fences import opaque
from relax_cse.sizes.arithmetic import Size, equal

_KEYS = 96  # of a block
_FEW = 4  # queries, which would leave most of a tile empty
_LOW = tirx.const(-math.inf, "float32")
# A score below the first weighs nothing beside one above the second.
_HIDDEN, _SEEN = -1e30, -1e20
# A block is skipped only if the squares of its queries, keys and values sum to less. Then all are
# finite, and by Cauchy-Schwarz no product of a query and a key is larger.
_TAME = 1e18


class Sizes(NamedTuple):
    batch: Size
    queries: Size
    keys: Size
    depth: Size  # of a query
    width: Size  # of a value


class Scores(NamedTuple):
    """`function(product, *masks)` is a score. The masks have the axes (batch, key, query)."""

    function: Callable[..., Any]
    masks: list[Operand]
    guard: str | None


def attention(
    code: Code,
    sizes: Sizes,
    query: Operand,
    keys: Strided,
    values: Strided,
    scores: Scores,
    output: Output,
) -> None:
    """The axes are (batch, depth, query), (batch, key, depth), (batch, width, key), and for the
    output (batch, query, width). One stride leads along the last axis of the keys and the values.
    """
    code.flops = 2 * sizes.batch * sizes.queries * sizes.keys * (sizes.depth + sizes.width)
    operands = code, sizes, query, keys, values, scores, output
    code.either(
        sizes.queries <= _FEW, lambda: _one_by_one(*operands), lambda: _in_panels(*operands)
    )


def _one_by_one(
    code: Code,
    sizes: Sizes,
    query: Operand,
    keys: Strided,
    values: Strided,
    scores: Scores,
    output: Output,
) -> None:
    """For a decoder's step. The vectors run along a key, along the scores, and along a value."""
    with code.tasks(sizes.batch * sizes.queries, code.flops // 8) as task:
        batch, row = code.let(task // sizes.queries), code.let(task % sizes.queries)

        def own(operand: Operand) -> Any:
            return fixed(code, mapped(operand, lambda x: x.permuted([0, 2, 1])), batch, row)

        weights, asked, masks = code.scratch(sizes.keys), own(query), [*map(own, scores.masks)]
        with code.loop(sizes.keys) as key:
            given = keys.fixed(code, [batch, key])
            product = rows.total(
                code, sizes.depth, lambda *at: load(code, asked, *at) * load(code, given, *at)
            )
            code.store(weights, key, product)

        def update(value: Callable[[Index, Index], Any]) -> None:
            code.across(sizes.keys, lambda at, i: code.store(weights, at + i, value(at, i)))

        def weight(at: Index, lane: Index) -> Any:
            return weights[at + lane]

        def score(*at: Index) -> Any:
            read = (load(code, mask, *at).astype("float32") for mask in masks)
            return scores.function(opaque(weight(*at), 1), *read)

        update(score)
        peak = rows.total(code, sizes.keys, weight, tirx.max, -math.inf)
        base = code.let(tirx.Select(peak > _LOW, peak, ZERO))
        update(lambda *at: code.computed(exp_of_negative(weight(*at) - base)))
        total, sums = rows.total(code, sizes.keys, weight), code.scratch(sizes.width)
        code.across(sizes.width, lambda at, lane: code.store(sums, at + lane, ZERO))

        def guarded(key: Index) -> Any:
            return _guarded(weights[key], total, scores.guard, ZERO)

        _weigh(code, sizes, values.fixed(code, [batch]), guarded, sums)
        divisor = code.let(_divisor(_guarded(total, total, scores.guard, ZERO + 1), sizes))
        output.write(code, (batch, row), 0, sizes.width, lambda at, lane: sums[at + lane] / divisor)


def _weigh(
    code: Code, sizes: Sizes, values: Strided, weight: Callable[[Index], Any], sums: Any
) -> None:
    """Adds the values to `sums`, for one query."""
    with code.loop(sizes.keys) as key:
        value, factor = values.permuted([1, 0]).fixed(code, [key]), code.let(weight(key))

        def add(at: Index, lane: Index) -> None:
            code.store(sums, at + lane, sums[at + lane] + factor * load(code, value, at, lane))

        code.across(sizes.width, add)


def _guarded(value: Any, total: Any, guard: str | None, other: Any) -> Any:
    """`other` in a row whose weights the guard makes zero, going by their `total`."""
    if guard is None:
        return value
    is_kept = total > ZERO if guard == "nan" else tirx.Not(opaque(tirx.EQ(total, ZERO), 1))
    return tirx.Select(is_kept, value, other)


def _divisor(total: Any, sizes: Sizes) -> Any:
    """Over no keys, the result is a sum of nothing, and so zero."""
    return total if type(sizes.keys) is int else tirx.Select(sizes.keys > 0, total, ZERO + 1)


def _sum_of_squares(code: Code, matrix: Strided, start: Index, count: Index, length: Size) -> Any:
    """Of `count` rows from `start`. The vectors run along whichever axis is contiguous."""
    (top, height), (left, width) = (start, count), (0, length)
    if len(matrix.axes[0]) == 1 and equal(matrix.stride(0), 1):
        matrix = matrix.permuted([1, 0])
        (top, height), (left, width) = (0, length), (start, count)
    partial = code.scratch(code.lanes)
    code.clear(partial, code.lanes)
    with code.loop(height) as row:
        own = matrix.fixed(code, [top + row])

        def add(at: Index, lane: Index) -> None:
            value = code.let(load(code, own, left + at, lane))
            code.store(partial, lane, partial[lane] + value * value)

        code.across(width, add)
    return code.let(code.folded(partial, code.lanes))


def _in_panels(
    code: Code,
    sizes: Sizes,
    query: Operand,
    keys: Strided,
    values: Strided,
    scores: Scores,
    output: Output,
) -> None:
    tile = Tile.of(code, sizes.queries)
    if tile.vectors == 3:  # a row of the tile is folded in halves
        tile = Tile.with_vectors(code, 2)
    panels, width = ceil_div(sizes.queries, tile.width), tile.width
    with code.tasks(sizes.batch * panels, code.flops // 16) as task:
        batch, first = code.let(task // panels), code.let(task % panels * width)
        is_whole = type(sizes.queries) is int and sizes.queries % width == 0
        count = width if is_whole else code.let(least(width, sizes.queries - first))
        state = _Panel(code, tile, sizes, scores, first, count)
        state.gather(state.queries, fixed(code, query, batch), 0, sizes.depth)
        masks = [fixed(code, each, batch) for each in scores.masks]
        with code.loop(ceil_div(sizes.keys, _KEYS)) as block:
            start = code.let(block * _KEYS)
            state.attend(keys.fixed(code, [batch]), values.fixed(code, [batch]), masks, start)
        state.normalise(values.fixed(code, [batch]))
        with code.loop(count) as row:
            output.write(
                code,
                (batch, first + row),
                0,
                sizes.width,
                lambda at, lane: state.sums[(at + lane) * width + row],
            )


class _Panel:
    """One tile's width of queries. Every buffer has a column for each."""

    def __init__(
        self, code: Code, tile: Tile, sizes: Sizes, scores: Scores, first: Index, count: Index
    ) -> None:
        self._code, self._tile, self._sizes, self._scores = code, tile, sizes, scores
        self._first, self._count, self._width = first, count, tile.width
        self.queries, self.sums, self._block = (
            code.scratch(n * tile.width) for n in (sizes.depth, sizes.width, _KEYS)
        )
        self._peak, self._total = code.scratch(tile.width), code.scratch(tile.width)
        self._set(self._peak, 0, lambda _: _LOW)
        self._set(self._total, 0, lambda _: ZERO)
        with code.loop(sizes.width) as row:
            self._set(self.sums, row, lambda _: ZERO)

    def gather(self, buffer: Any, operand: Operand, start: Index, rows: Index) -> None:
        """Beyond the last query it repeats that, so that a tile is hidden if its real part is."""
        code, count, width = self._code, self._count, self._width
        with code.loop(rows) as row:
            own, offset = fixed(code, operand, start + row), row * width

            def copy(at: Index, lane: Index) -> None:
                code.store(
                    buffer,
                    offset + at + lane,
                    load(code, own, self._first + at, lane).astype("float32"),
                )

            code.across(count, copy)
            with code.loop(width - count) as rest:
                code.store(buffer, offset + count + rest, buffer[offset + count - 1])

    def attend(self, keys: Strided, values: Strided, masks: list[Operand], start: Index) -> None:
        code, width, block = self._code, self._width, self._block
        count = code.let(least(_KEYS, self._sizes.keys - start))
        readers = [self._reader(mask, start, count) for mask in masks]

        def score(product: Any, key: Index, lane: Index) -> Any:
            return self._scores.function(opaque(product, 1), *(read(key, lane) for read in readers))

        is_needed = self._is_needed(score, keys, values, start, count) if masks else True
        with code.when(is_needed):
            self._product(keys, start, count, 0, self._sizes.depth, self.queries, block, None)
            peak, base, decay = (code.scratch(width) for _ in range(3))
            self._set(peak, 0, lambda lane: self._peak[lane])
            with code.loop(count) as key:
                self._set(block, key, lambda lane: score(block[key * width + lane], key, lane))
                self._set(peak, 0, lambda lane: tirx.max(block[key * width + lane], peak[lane]))
            # While all that a query has seen is hidden, its weights are zeros, and not NaNs.
            self._set(base, 0, lambda lane: tirx.Select(peak[lane] > _LOW, peak[lane], ZERO))
            self._set(
                decay, 0, lambda lane: code.computed(exp_of_negative(self._peak[lane] - base[lane]))
            )
            self._set(self._peak, 0, lambda lane: peak[lane])
            self._set(self._total, 0, lambda lane: self._total[lane] * decay[lane])
            with code.loop(count) as key:
                self._set(
                    block,
                    key,
                    lambda lane: code.computed(
                        exp_of_negative(block[key * width + lane] - base[lane])
                    ),
                )
                self._set(
                    self._total, 0, lambda lane: self._total[lane] + block[key * width + lane]
                )
            self._product(values, 0, self._sizes.width, start, count, block, self.sums, decay)

    def normalise(self, values: Strided) -> None:
        code, sizes, total, guard = self._code, self._sizes, self._total, self._scores.guard
        # Weights of zero still pass on the NaNs of the values, and make NaNs of their infinities.
        blank = code.scratch(sizes.width) if guard == "nan" else None
        if blank is not None:  # the weights were NaNs, so the sums do not show which those are
            code.across(sizes.width, lambda at, lane: code.store(blank, at + lane, ZERO))
            dropped = rows.total(
                code, self._width, lambda at, i: _guarded(ZERO, total[at + i], guard, ZERO + 1)
            )
            with code.when(dropped > ZERO):
                _weigh(code, sizes, values, lambda _: opaque(ZERO, 1), blank)
        with code.loop(sizes.width) as row:

            def mean(lane: Index) -> Any:
                own = self.sums[row * self._width + lane]
                other = own if blank is None else blank[row]
                return _guarded(own / _divisor(total[lane], sizes), total[lane], guard, other)

            self._set(self.sums, row, mean)

    def _reader(self, mask: Operand, start: Index, count: Index) -> Callable[[Index, Index], Any]:
        code = self._code
        if not any(
            (each.axes[1] and not equal(each.stride(1), 0)) or len(each.axes[1]) > 1
            for each in tensors(mask)
        ):
            return lambda key, _: load(code, fixed(code, mask, start + key), 0, 0).astype("float32")
        buffer = code.scratch(_KEYS * self._width)
        self.gather(buffer, mask, start, count)
        return lambda key, lane: buffer[key * self._width + lane]

    def _is_needed(
        self, score: Callable[..., Any], keys: Strided, values: Strided, start: Index, count: Index
    ) -> Any:
        """Whether the block may change a result. A NaN or an infinity does, even under a mask."""
        code, sizes = self._code, self._sizes
        squares = code.scratch(1)
        code.store(squares, 0, ZERO + math.inf)
        with code.when(self._is_hidden(score, count)):
            queries = rows.total(
                code, sizes.depth * self._width, lambda at, i: (x := self.queries[at + i]) * x
            )
            of_keys = _sum_of_squares(code, keys, start, count, sizes.depth)
            of_values = _sum_of_squares(code, values.permuted([1, 0]), start, count, sizes.width)
            code.store(squares, 0, queries + of_keys + of_values)
        return tirx.Not(opaque(squares[0] < _TAME, 1))

    def _is_hidden(self, score: Callable[..., Any], count: Index) -> Any:
        """Whether the masks hide the whole block from queries that have all seen something.

        A score is monotonic in its product, so the two extremes of that stand for all.
        """
        code = self._code
        visible = code.scratch(self._width)
        self._set(visible, 0, lambda lane: tirx.Select(self._peak[lane] > _SEEN, ZERO, ZERO + 1))
        with code.loop(count) as key:

            def updated(lane: Index) -> Any:
                low, high = (score(ZERO + end, key, lane) < _HIDDEN for end in (-_TAME, _TAME))
                return tirx.Select(low, tirx.Select(high, visible[lane], ZERO + 1), ZERO + 1)

            self._set(visible, 0, updated)
        return tirx.EQ(code.folded(visible, self._width), ZERO)

    def _product(
        self,
        left: Strided,
        top: Index,
        rows: Index,
        start: Index,
        depth: Index,
        right: Any,
        target: Any,
        decay: Any,
    ) -> None:
        code, width = self._code, self._width

        def row_at(row: Index) -> Callable[[Index], Any]:
            offset = left.fixed(code, [top + row]).offset
            return lambda k: code.buffer(left.tensor)[offset + (start + k) * left.stride(1)]

        def finish(row: Index, column: int, total: Any) -> None:
            at = code.vector(row * width + column)
            code.store(
                target,
                at,
                total if decay is None else target[at] * decay[code.vector(column)] + total,
            )

        self._tile.multiply(
            code,
            rows,
            depth,
            row_at,
            lambda k, column: right[code.vector(k * width + column)],
            finish,
        )

    def _set(self, buffer: Any, row: Index, value: Callable[[Index], Any]) -> None:
        with self._code.each_lane(self._width) as lane:
            self._code.store(buffer, row * self._width + lane, value(lane))
