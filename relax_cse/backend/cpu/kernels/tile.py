"""The inner tile of matmul, convolution and attention: rows of sums that stay in registers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import tirx

from relax_cse.backend.cpu.kernels.code import Code, Index, ceil_div
from relax_cse.backend.tir.fences import wrapping
from relax_cse.sizes.arithmetic import Size

_IN_FLIGHT = 8  # two multiply-add units with a latency of four cycles need so many sums

Ahead = Callable[[Index, Index], None]  # is told the number of a tile, and a step in the depth


class Tile(NamedTuple):
    height: int
    vectors: int
    width: int
    dtype: str
    has_words: bool = False  # each int32 holds several small integers, which are multiplied at once

    @classmethod
    def of(cls, code: Code, columns: Size, has_words: bool = False) -> "Tile":
        """The one that covers `columns` in the least time."""
        widest = 4 if code.registers.number >= 32 else 2

        def cycles(vectors: int) -> float:
            """Each step also loads a scalar for each row, which narrow tiles cannot hide."""
            panels = (
                ceil_div(columns, vectors * code.lanes) if type(columns) is int else 1 / vectors
            )
            return float(panels * (vectors + 0.4))

        return cls.with_vectors(code, min(range(widest, 0, -1), key=cycles), has_words)

    @classmethod
    def with_vectors(cls, code: Code, vectors: int, has_words: bool = False) -> "Tile":
        """As high as leaves a register for each vector of a step, and one for a scalar."""
        spare = 1 if code.registers.bits > 128 or code.registers.number >= 32 else 4  # without FMA
        spare += has_words and code.registers.integers_in_word == 2  # for the products
        height = min((code.registers.number - spare) // vectors - 1, 8)
        dtype = "int32" if has_words else code.dtype
        return cls(height, vectors, vectors * code.lanes, dtype, has_words)

    def add(self, a: Any, b: Any) -> Any:
        """Sums of words are too short to overflow."""
        return wrapping(tirx.Add(a, b)) if self.dtype == "int32" and not self.has_words else a + b

    def multiply(
        self,
        code: Code,
        rows: Index,
        depth: Index,
        left: Callable[[Index], Callable[[Index], Any]],
        right: Callable[[Index, int], Any],
        finish: Callable[[Index, int, Any], None],
        ahead: Ahead | None = None,
    ) -> None:
        """`finish(row, column, sum)` with the sums over k of `left(row)(k) * right(k, column)`.

        Those of `left` are scalars, and the others are the vectors that start at `column`.
        """

        zero = tirx.const(0, self.dtype)

        def add_product(total: Any, a: Any, b: Any) -> Any:
            if self.has_words:
                return _add_dot(code, total, a, b)
            return self.add(total, wrapping(tirx.Mul(a, b)) if self.dtype == "int32" else a * b)

        def tile(first: Index, height: int) -> None:
            number = code.let(first // self.height)
            readers = [left(first + row) for row in range(height)]
            # Steps that do not wait on one another.
            ways = max(_IN_FLIGHT // (height * self.vectors), 1)
            sums = [[code.scratch(self.width, self.dtype) for _ in readers] for _ in range(ways)]
            columns = range(0, self.width, code.lanes)
            for total in (each for way in sums for each in way):
                for column in columns:
                    code.store(total, code.vector(column), tirx.Broadcast(zero, code.lanes))

            def step(k: Index, totals: list[Any]) -> None:
                vectors = [code.let(right(k, column)) for column in columns]
                if ahead:
                    ahead(number, k)
                for total, read in zip(totals, readers, strict=True):
                    scalar = tirx.Broadcast(read(k), code.lanes)
                    for at, vector in zip(map(code.vector, columns), vectors, strict=True):
                        code.store(total, at, add_product(total[at], scalar, vector))

            with code.loop(depth // ways) as k:
                for way, totals in enumerate(sums):
                    step(k * ways + way, totals)
            if ways > 1:
                with code.loop(depth % ways) as k:
                    step(depth // ways * ways + k, sums[0])
            for row in range(height):
                for column in columns:
                    first_sum, *others = (way[row][code.vector(column)] for way in sums)
                    finish(first + row, column, functools.reduce(self.add, others, first_sum))

        with code.loop(rows // self.height) as whole:
            tile(whole * self.height, self.height)
        done = code.let(rows // self.height * self.height)
        if type(rows) is int:
            for height in filter(None, [rows - done]):
                tile(done, height)
            return
        # The rest, by the bits of their number.
        for height in (each for each in (4, 2, 1) if each < self.height):
            with code.when((rows - done) // height % 2 == 1):
                tile(done + (rows - done) // (2 * height) * (2 * height), height)


def _add_dot(code: Code, total: Any, a: Any, b: Any) -> Any:
    count, name = code.registers.integers_in_word, f"llvm.{code.registers.dot_product}"
    small = [tirx.reinterpret(f"int{32 // count}x{count * code.lanes}", each) for each in (a, b)]
    if count == 4:
        return tirx.call_llvm_pure_intrin(str(total.ty.dtype), name, total, *small)
    return total + tirx.call_llvm_pure_intrin(str(total.ty.dtype), name, *small)
