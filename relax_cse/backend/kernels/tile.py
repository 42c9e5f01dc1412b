"""The inner tile of matmul, convolution and attention: rows of sums that stay in registers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import tirx

from relax_cse.backend.kernels.code import Code, Index
from relax_cse.backend.targets import Registers
from relax_cse.sizes.arithmetic import Size

_IN_FLIGHT = 8  # two multiply-add units with a latency of four cycles need so many sums


class Tile(NamedTuple):
    height: int
    vectors: int
    width: int
    dtype: str  # an int32 holds several small integers, whose products are summed at once

    @classmethod
    def of(cls, code: Code, columns: Size, dtype: str = "float32") -> "Tile":
        """As large as leaves a register for each vector of a step, and one for a scalar."""
        vectors = 4 if code.registers.number >= 32 else 2
        while type(columns) is int and vectors > 1 and columns <= vectors // 2 * code.lanes:
            vectors //= 2
        spare = 1 if code.registers.bits > 128 or code.registers.number >= 32 else 4  # without FMA
        spare += dtype == "int32" and integers_in_word(code.registers) == 2  # for the products
        height = min((code.registers.number - spare) // vectors - 1, 8)
        return cls(height, vectors, vectors * code.lanes, dtype)

    def multiply(
        self,
        code: Code,
        rows: Index,
        depth: Index,
        left: Callable[[Index], Callable[[Index], Any]],
        right: Callable[[Index, int], Any],
        finish: Callable[[Index, int, Any], None],
        ahead: Callable[[Index], None] | None = None,
    ) -> None:
        """`finish(row, column, sum)` with the sums over k of `left(row)(k) * right(k, column)`.

        Those of `left` are scalars, and the others are the vectors that start at `column`.
        """

        zero = tirx.const(0, self.dtype)

        def add_product(total: Any, a: Any, b: Any) -> Any:
            return total + a * b if self.dtype == "float32" else _add_dot(code, total, a, b)

        def tile(first: Index, height: int) -> None:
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
                    ahead(k)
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
                    finish(first + row, column, sum(others, first_sum))

        with code.loop(rows // self.height) as number:
            tile(number * self.height, self.height)
        done = code.let(rows // self.height * self.height)
        if type(rows) is int:
            for height in filter(None, [rows - done]):
                tile(done, height)
            return
        # The rest, by the bits of their number.
        for height in (each for each in (4, 2, 1) if each < self.height):
            with code.when((rows - done) // height % 2 == 1):
                tile(done + (rows - done) // (2 * height) * (2 * height), height)


def integers_in_word(registers: Registers) -> int:
    """Four are unsigned bytes on the left and signed ones on the right. Two are int16."""
    return 4 if "vpdpbusd" in registers.dot_product else 2


def _add_dot(code: Code, total: Any, a: Any, b: Any) -> Any:
    count, name = integers_in_word(code.registers), f"llvm.{code.registers.dot_product}"
    small = [tirx.reinterpret(f"int{32 // count}x{count * code.lanes}", each) for each in (a, b)]
    if count == 4:
        return tirx.call_llvm_pure_intrin(str(total.ty.dtype), name, total, *small)
    return total + tirx.call_llvm_pure_intrin(str(total.ty.dtype), name, *small)
