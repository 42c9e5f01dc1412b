"""Norms and softmax. Each row is finished while it is in the first cache."""

import math
from collections.abc import Callable
from typing import Any

from tvm import tirx

from relax_cse.backend.cpu.kernels.code import ZERO, Code, Index
from relax_cse.backend.cpu.kernels.operands import Operand, Output, fixed, load
from relax_cse.backend.cpu.vector_math import exp_of_negative
from relax_cse.backend.tir.fences import opaque
from relax_cse.sizes.arithmetic import Size

Row = Callable[[Index, Index], Any]  # from the start of a vector and a lane to an element
WAYS = 4  # vectors of partial results, which do not wait on one another


def normalise(
    code: Code, rows: Size, length: int, x: Operand, epsilon: float, centres: bool, output: Output
) -> None:
    """The weights are part of the epilogue."""
    with code.tasks(rows, rows * length) as row:
        own = fixed(code, x, row)

        def given(at: Index, lane: Index) -> Any:
            return load(code, own, at, lane)

        mean = code.let(total(code, length, given) / float(length)) if centres else None

        def centred(at: Index, lane: Index) -> Any:
            return given(at, lane) if mean is None else code.let(opaque(given(at, lane) - mean, 1))

        squares = total(code, length, lambda at, lane: (each := centred(at, lane)) * each)
        scale = code.let(1.0 / tirx.sqrt(squares / float(length) + epsilon))
        output.write(code, [row], 0, length, lambda at, lane: centred(at, lane) * scale)


def softmax(code: Code, rows: Size, length: Size, x: Operand, output: Output) -> None:
    with code.tasks(rows, rows * length * 2) as row:
        own, powers = fixed(code, x, row), code.scratch(length)
        # Whether or not a NaN counts as the maximum, it spoils its row.
        peak = total(code, length, lambda at, lane: load(code, own, at, lane), tirx.max, -math.inf)
        code.across(
            length,
            lambda at, lane: code.store(
                powers, at + lane, code.computed(exp_of_negative(load(code, own, at, lane) - peak))
            ),
        )
        scale = code.let(1.0 / total(code, length, lambda at, lane: powers[at + lane]))
        output.write(code, [row], 0, length, lambda at, lane: powers[at + lane] * scale)


def total(code: Code, length: Size, row: Row, combine: Any = tirx.Add, start: float = 0.0) -> Any:
    lanes, width = code.lanes, WAYS * code.lanes
    partial = code.scratch(width)

    def add(way: int, at: Index) -> None:
        with code.each_lane() as lane:
            code.store(
                partial, way * lanes + lane, combine(partial[way * lanes + lane], row(at, lane))
            )

    with code.each_lane(width) as lane:
        code.store(partial, lane, ZERO + start)
    with code.loop(length // width) as step:
        for way in range(WAYS):
            add(way, step * width + way * lanes)
    with code.loop(length % width // lanes) as step:
        add(0, length // width * width + step * lanes)
    code.folded(partial, width, combine)
    with code.loop(length % lanes) as rest:
        code.store(partial, 0, combine(partial[0], row(length // lanes * lanes + rest, 0)))
    return code.let(partial[0])
