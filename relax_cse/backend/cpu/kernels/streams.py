"""Kernels whose time goes into moving their operands: concatenations and long reductions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from relax_cse.backend.cpu.kernels import rows
from relax_cse.backend.cpu.kernels.code import Code, Index, ceil_div, extent_from, least, most
from relax_cse.backend.cpu.kernels.operands import Operand, Strided, fixed, load
from relax_cse.sizes.arithmetic import Size, equal

_PIECES = 4  # of each operand, so that threads have work even if there is one row
_TERMS = 64  # that one lane adds up in float32, before the sum goes on in float64
_COLUMNS = 256


def concat(code: Code, outer: Size, inner: Size, pieces: Sequence[tuple[Size, Strided]]) -> None:
    """Each has its length, and the axes (outer, length, inner)."""
    pitch = sum(length for length, _ in pieces) * inner
    with code.tasks(outer * _PIECES, outer * pitch // 4) as task:
        row, piece = code.let(task // _PIECES), code.let(task % _PIECES)
        place = code.let(row * pitch)
        for length, x in pieces:
            own = x.fixed(code, [row])
            if len((flat := own.reshaped([length * inner])).axes[0]) <= 1:
                each = ceil_div(length * inner, _PIECES * code.lanes) * code.lanes
                start = code.let(piece * each)
                _copy(code, flat, start, _within(length * inner, each, start), place)
            else:
                start = code.let(piece * (each := ceil_div(length, _PIECES)))
                with code.loop(_within(length, each, start)) as step:
                    at = start + step
                    _copy(code, own.fixed(code, [at]), 0, inner, place + at * inner)
            place = code.let(place + length * inner)


def _within(total: Size, each: Size, start: Index) -> Index:
    """As `extent_from`, where a part may start beyond the end."""
    return most(least(each, total - start), 0)


def _copy(code: Code, x: Strided, first: Index, count: Index, place: Index) -> None:
    def body(at: Index, lane: Index) -> None:
        code.store(code.buffer(None), place + first + at + lane, x.load(code, first + at, lane))

    code.across(code.let(count), body)


def total(code: Code, outer: Size, length: Size, inner: Size, x: Operand, is_mean: bool) -> None:
    """Over the second of the axes (outer, length, inner), or of the first two if `inner` is 1."""
    code.flops = outer * length * inner

    def finished(value: Any) -> Any:
        count = (tirx.const(0, "int64") + length).astype("float64")
        return (value / count if is_mean else value).astype("float32")

    if equal(inner, 1):
        _of_rows(code, outer, length, x, finished)
        return
    groups = ceil_div(inner, _COLUMNS)
    with code.tasks(outer * groups, code.flops // 4) as task:
        row, first = code.let(task // groups), code.let(task % groups * _COLUMNS)
        count = code.let(extent_from(inner, _COLUMNS, first))
        short, long = code.scratch(_COLUMNS), code.scratch(_COLUMNS, "float64")

        def add(sums: Any, term: rows.Row) -> None:
            code.across(count, lambda at, i: code.store(sums, at + i, sums[at + i] + term(at, i)))

        code.clear(long, _COLUMNS)
        with code.loop(ceil_div(length, _TERMS)) as block:
            code.clear(short, _COLUMNS)
            with code.loop(extent_from(length, _TERMS, block * _TERMS)) as step:
                own = fixed(code, x, row, block * _TERMS + step)
                add(short, lambda at, lane: load(code, own, first + at, lane))
            add(long, lambda at, lane: short[at + lane].astype("float64"))
        with code.loop(count) as column:
            code.store(code.buffer(None), row * inner + first + column, finished(long[column]))


def extreme(code: Code, outer: Size, length: Size, x: Operand, is_max: bool) -> None:
    """Over the second of two axes. As TVM's, it starts from the furthest finite number."""
    code.flops, furthest = outer * length, float(np.finfo("float32").max)
    combine, start = (tirx.max, -furthest) if is_max else (tirx.min, furthest)
    _of_rows(code, outer, length, x, lambda value: value, combine, start)


def _of_rows(
    code: Code,
    outer: Size,
    length: Size,
    x: Operand,
    finished: Callable[[Any], Any],
    combine: Any = tirx.Add,
    start: float = 0.0,
) -> None:
    chunks = ceil_div(length, each := _TERMS * rows.WAYS * code.lanes)
    partial = code.scratch(most(outer * chunks, 1))
    with code.tasks(outer * chunks, code.flops // 4) as task:
        own, first = fixed(code, x, task // chunks), code.let(task % chunks * each)
        count = code.let(extent_from(length, each, first))
        found = rows.total(
            code, count, lambda at, i: load(code, own, first + at, i), combine, start
        )
        code.store(partial, task, found)
    with code.loop(outer) as row:
        code.store(whole := code.scratch(1, "float64"), 0, tirx.const(start, "float64"))
        with code.loop(chunks) as chunk:
            code.store(whole, 0, combine(whole[0], partial[row * chunks + chunk].astype("float64")))
        code.store(code.buffer(None), row, finished(whole[0]).astype("float32"))
