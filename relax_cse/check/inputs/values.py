"""Draws the arguments of one call, as NumPy arrays and plain Python values."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from relax_cse.check.inputs import landmarks
from relax_cse.check.inputs.indices import Use, Uses
from relax_cse.ir.ffi import handle
from relax_cse.sizes.arithmetic import evaluated

# The first symbolic size in each trial. Floats are of both signs, then positive, then negative,
# which gets past a `log` and to both sides of most tests of the data. Then values are spread over
# many magnitudes, then they are zero wherever they may be, and last some are not finite.
FIRST_SIZES = (5, 16, 3, 7, 2, 2, 3)
_MASKS, _WIDE, ZEROS, NANS, _INFINITIES = 1, 3, 4, 5, 6
_MAX_FLAGS = 5  # all settings of this many are tried, and as many settings of more
_MAX_INTEGER = 100  # for an index, unless all that happens to it is known
_WIDEST_INTEGER = 1000  # products of a few such do not overflow 32 bits
TAME = 1e9  # a float beyond this overflows here or there, as sums are grouped


class Case(NamedTuple):
    arguments: tuple[Any, ...]
    flags: tuple[bool, ...] = ()  # the values of the boolean scalars among them
    sizes: tuple[int, ...] = ()  # of its symbols
    is_defined: bool = True  # it has no NaN, infinity or integer that is apt to overflow
    planted: tuple[float, ...] = ()  # the values that are there to make ties


class UnknownTypeError(Exception):
    """There is no telling what a parameter expects."""


def _settings(count: int) -> list[tuple[bool, ...]]:
    if count <= _MAX_FLAGS:
        return list(itertools.product((True, False), repeat=count))
    drawn = np.random.default_rng(0).random((2**_MAX_FLAGS - 2, count)) < 0.5
    return [(True,) * count, (False,) * count, *map(tuple, drawn.tolist())]


class _Flag(NamedTuple):
    shape: tuple[int, ...] | None  # None for a bare scalar


def _with_flags(value: Any, flags: Iterator[bool]) -> Any:
    if isinstance(value, _Flag):
        return next(flags) if value.shape is None else np.full(value.shape, next(flags))
    return tuple(_with_flags(each, flags) for each in value) if type(value) is tuple else value


class Generator:
    def __init__(
        self, rng: np.random.Generator, trial: int, sizes: dict[int, int], divides: bool
    ) -> None:
        self._rng, self._trial, self._sizes, self._divides = rng, trial, sizes, divides
        self._unknown_size = FIRST_SIZES[trial]
        self._flags, self._planted, self._is_count = 0, set[float](), False
        self.is_defined = True
        self.free: list[Any] = []  # the tensors so far in which any value is safe

    def cases(self, values: list[Any]) -> Iterator[Case]:
        """One for each setting of the flags among `values`."""
        sizes, planted = (*self._sizes.values(),), (*self._planted,)
        for flags in _settings(self._flags):
            pending = iter(flags)
            arguments = tuple(_with_flags(value, pending) for value in values)
            yield Case(arguments, flags, sizes, self.is_defined, planted)

    def value(self, param: relax.Var, uses: Uses) -> Any:
        indexed = uses.indexed[handle(param)]
        limit = self._safe_indices(indexed) if indexed else None
        if handle(param) in self._sizes:
            size = self._sizes[handle(param)]
            return size if limit is None else min(size, limit[-1])
        self._is_count = handle(param) in uses.counts
        try:
            return self._of_type(param.ty, limit)
        except UnknownTypeError:
            raise UnknownTypeError(f"no value can be made up for `{param.name}`") from None

    def plant(self, rows: list[landmarks.Row], is_exact: bool) -> None:
        for position, array in enumerate(self.free):
            is_float = "float" in array.dtype.name
            for place, row in enumerate(rows[: array.size]):
                value = landmarks.value_of(row, position, array.dtype.name)
                if value is None or (self._divides and not is_float and value in (0, -1)):
                    continue
                if is_float and (is_exact or abs(float(value)) <= TAME):
                    self._planted.add(float(value))
                    array.flat[place] = value
                elif not is_float:
                    self.is_defined &= abs(value) <= _WIDEST_INTEGER
                    array.flat[place] = value

    def plant_ends(self, start: int) -> bool:
        """Says whether there are any from `start` on. The least integer over -1 would trap."""
        for array in (each for each in self.free if "int" in each.dtype.name):
            ends = landmarks.ends(array.dtype.name, not self._divides)[start:]
            ends = [each for each in ends if each or not self._divides][: array.size]
            array.flat[: len(ends)] = np.array(ends, array.dtype)
            self.is_defined &= not ends
        return not self.is_defined

    def _safe_indices(self, uses: list[Use]) -> range:
        lows, highs = [], []
        for extent, (scale, offset, is_exact) in uses:
            # An unknown extent is at least 1, or no index at all would be safe.
            last = ((self._evaluate(extent) or 1) - 1 - offset) // scale
            lows.append(max(0, -(offset // scale)))
            highs.append(last if is_exact and self._trial == _WIDE else min(last, _MAX_INTEGER - 1))
        low = max(*lows, int(self._divides and min(highs) > 0))
        return range(low, max(low, min(highs)) + 1)

    def _of_type(self, ty: Any, limit: range | None) -> Any:
        if isinstance(ty, tvm.ir.TupleType):
            return tuple(self._of_type(field, limit) for field in ty.fields)
        if isinstance(ty, relax.ShapeType):
            return tvm_ffi.Shape(self._shape(ty.values, ty.ndim))
        if isinstance(ty, tvm.ir.PrimType):
            shape, dtype = None, str(ty.dtype)
        elif isinstance(ty, relax.TensorType):
            shape = self._shape(getattr(ty.shape, "values", None), ty.ndim)
            dtype = "float32" if ty.dtype is None else str(ty.dtype.dtype)
        else:
            raise UnknownTypeError
        if dtype == "bool" and np.prod(shape or ()) == 1:
            self._flags += 1
            return _Flag(shape)
        array = np.asarray(self._draw(shape or (), dtype, limit)).astype(dtype)
        is_safe = limit is None and not (self._is_count and "int" in dtype)
        if shape is not None and array.size and dtype != "bool" and is_safe:
            self.free.append(array)
        return array.item() if shape is None else array

    def _draw(self, shape: tuple[int, ...], dtype: str, limit: range | None) -> Any:
        rng, trial = self._rng, self._trial
        if dtype == "bool":
            return rng.random(shape) < 0.5
        if "float" in dtype:
            values = self._floats(shape, dtype)
            if (
                trial < NANS or limit is not None or not np.size(values)
            ):  # an index must be a number
                return values
            return self._spoiled(np.array(values))
        if "int" not in dtype:
            raise UnknownTypeError
        largest = int(ml_dtypes.iinfo(dtype).max)  # type: ignore[no-untyped-call]
        if limit is not None:
            low, high = min(limit[0], largest), min(limit[-1], largest)
            values = rng.integers(low, high + 1, shape) if trial != ZEROS else np.full(shape, low)
            return np.where(rng.random(shape) < 0.2, high, values) if trial == _WIDE else values
        low = int(self._divides)
        if trial == ZEROS:
            return np.full(shape, low)
        if trial == _MASKS and np.prod(shape) > 1:  # as an attention mask must be
            return np.maximum(rng.random(shape) < 0.8, low)
        # A single integer may count the steps of a recursion.
        is_wide = trial == _WIDE and np.prod(shape) > 1
        values = rng.integers(low, min(largest, _WIDEST_INTEGER) + 1 if is_wide else 10, shape)
        is_signed = (trial == 2 or is_wide) and not dtype.startswith("u")
        return values * rng.choice([-1, 1], shape) if is_signed else values

    def _floats(self, shape: tuple[int, ...], dtype: str) -> Any:
        rng, trial = self._rng, self._trial
        if trial in (0, NANS, _INFINITIES):
            return rng.standard_normal(shape, np.float32 if dtype != "float64" else np.float64)
        if trial == ZEROS:
            return np.where(np.arange(math.prod(shape)).reshape(shape) % 2, 0.0, -0.0)
        if trial == _WIDE:
            return 10 ** rng.uniform(-3, 2, shape) * rng.choice([-1, -1, 0, 1, 1], shape)
        return rng.uniform(0.05, 1, shape) * (1 if trial == 1 else -1)

    def _spoiled(self, values: Any) -> Any:
        """Few enough that some results stay finite."""
        self.is_defined = False
        places = self._rng.permutation(values.size)[: min(1 + values.size // 4, 4)]
        signs = self._rng.permutation([np.inf, -np.inf])
        values.flat[places] = np.nan if self._trial == NANS else np.resize(signs, len(places))
        return values

    def _shape(self, values: Any, ndim: int) -> tuple[int, ...]:
        if values is None:
            return (self._unknown_size,) * (1 if ndim < 0 else ndim)
        shape = [*map(self._evaluate, values)]
        if any(size is None or size < 0 for size in shape):
            raise UnknownTypeError
        return tuple(size or 0 for size in shape)

    def _evaluate(self, extent: Any) -> int | None:
        return None if extent is None else evaluated(extent, self._sizes)
