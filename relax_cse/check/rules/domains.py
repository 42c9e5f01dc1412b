"""What a dtype, an element or an attribute may be in an instance."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from relax_cse.check.rules.elementwise import Array
from relax_cse.ops.facts import facts_of

DTYPES = """float32 int32 bool float16 int8 uint8 int64 float64 bfloat16 int16 uint16 uint32
uint64""".split()
MAX_RANK = 4

_ROUND = 0, 1, -1, 2, -2, 3, 7, 100


class Unbounded(list[Any]):
    """A few of endlessly many values, which is enough for a test and not for a proof."""


def has_kernel(op: str, dtype: str) -> bool:
    """TVM gives some calls a type, and then cannot build them."""
    return not (op in ("relax.negative", "relax.sign") and dtype.startswith("uint"))


@functools.cache
def edges(dtype: str) -> Array:
    """The values at which arithmetic in `dtype` departs from that of numbers."""
    if dtype == "bool":
        return np.array([False, True])
    if "int" in dtype:
        ends = np.iinfo(dtype)
        halves = [2**bits + step for bits in (7, 8, 11, 15, 16, 24, 31, 32, 53) for step in (0, 1)]
        values = [*_ROUND, ends.min, ends.min + 1, ends.max, ends.max - 1, ends.max // 2 + 1]
        return np.array([x for x in (*values, *halves) if ends.min <= x <= ends.max], dtype)
    limits: Any = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    largest, step = float(limits.max), float(limits.eps)
    sizes = [0.0, math.inf, largest, 2 * largest**0.5, 1 / step, 1 + step, step / 2, 0.5, 2.5, 0.1]
    sizes += [float(limits.tiny), float(limits.smallest_subnormal), 1 / 3, 1.5, 257, 2049]
    return np.array([*_ROUND, math.nan, *sizes, *(-size for size in sizes[:10])]).astype(dtype)


def edge_values(rng: np.random.Generator, shape: Sequence[int], dtype: str) -> Array:
    return np.asarray(edges(dtype)[rng.integers(len(edges(dtype)), size=shape)])


def tame_values(rng: np.random.Generator, shape: Sequence[int], dtype: str) -> Array:
    """Of both signs, mostly unlike one another, and far from overflow."""
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    signs = 1 if dtype.startswith("u") else rng.choice([-1, 1], shape)
    sizes = rng.integers(1, 12, shape) if "int" in dtype else rng.uniform(0.25, 3, shape)
    return np.asarray(signs * sizes).astype(dtype)


def round_number(rng: np.random.Generator, dtype: str) -> float:
    numbers = [0, 1, 2, 3, *(() if dtype.startswith("u") else [-1])]
    return float(rng.choice(numbers + [0.5, -0.0] * ("float" in dtype)))


def attribute_values(op: str, field: str, usual: Any, shape: Sequence[Any]) -> list[Any]:
    """`shape` is that of the first operand, and `usual` is a value that the field may have."""
    rank, axes = len(shape), facts_of(op).axes
    if field == "dtype":
        return DTYPES
    if axes is not None and field == axes.field:
        count = rank + axes.of_result
        if op == "relax.permute_dims":
            return [*map(list, itertools.permutations(range(rank)))]
        if facts_of(op).mixes_rows and isinstance(usual, list):
            return [[*range(first, rank)] for first in range(rank)]
        if not isinstance(usual, list) and not axes.is_set:
            return [*range(count)]
        sets = (itertools.combinations(range(count), size) for size in range(count + 1))
        return [*map(list, itertools.chain(*sets))]
    if isinstance(usual, bool):
        return [False, True]
    if field == "pad_width":
        widths = [0, 0], [1, 0], [0, 2], [1, 1]
        inner = (
            [0] * (2 * first) + pair * (rank - first) for first in range(rank) for pair in widths
        )
        return Unbounded(inner)
    if field == "repeats":
        return Unbounded([[1] * rank, [1], [2], [2] * rank] if isinstance(usual, list) else [1, 2])
    if field == "indices_or_sections":
        return Unbounded([2, [1], [1, 2]])
    if isinstance(usual, float):
        return Unbounded([1e-5, 0.25] if field == "epsilon" else [usual, 0.0, 1.0, 0.5, -2.0])
    return Unbounded([usual, 0, 1, 2] if isinstance(usual, int) else [usual])
