"""Seeded arguments for a function, as NumPy arrays and plain Python values."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_cse.analysis.facts import facts_of
from relax_cse.backend.indices import Use, indexed_extents
from relax_cse.ir import blocks
from relax_cse.ir.ffi import collect, handle, op_name
from relax_cse.ir.program import SIZE_RANGES

# The first symbolic size in each trial. Floats are of both signs, then positive, then negative,
# which gets past a `log` and to both sides of most tests of the data. Then values are spread over
# many magnitudes, and last they are zero wherever they may be.
_FIRST_SIZES = (5, 16, 3, 7, 2)
_WIDE, _ZEROS = 3, 4
_MAX_FLAGS = 5  # all settings of this many are tried, and as many settings of more
_MAX_INTEGER = 100  # for an index, unless all that happens to it is known
_WIDEST_INTEGER = 1000  # products of a few such do not overflow 32 bits


class Case(NamedTuple):
    arguments: tuple[Any, ...]
    flags: tuple[bool, ...] = ()  # the values of the boolean scalars among them


class UnknownTypeError(Exception):
    """There is no telling what a parameter expects."""


def generate(mod: tvm.IRModule, name: str, seed: int, sizes: Mapping[str, int]) -> Iterator[Case]:
    function = mod[name]
    extents = indexed_extents(mod, function)
    divides = _may_divide(mod)
    for trial, first in enumerate(_FIRST_SIZES):
        rng = np.random.default_rng([seed, trial])
        maker = _Maker(rng, trial, _sizes(function, first, sizes), divides)
        values = [maker.value(param, extents[handle(param)]) for param in function.params]
        for flags in _settings(maker.flags):
            pending = iter(flags)
            yield Case(tuple(_with_flags(value, pending) for value in values), flags)


def symbols(function: relax.Function) -> list[Any]:
    found = collect(list(function.params), tvm.ir.Var)
    return [*{handle(var): var for var in found if _is_size(var)}.values()]


def _is_size(var: Any) -> bool:
    return isinstance(var.ty, tvm.ir.PrimType) and "int" in str(var.ty.dtype)


def _sizes(function: relax.Function, first: int, given: Mapping[str, int]) -> dict[int, int]:
    """Distinct, so that a mix-up of two shows, and within any bounds that the function states."""
    lower, upper = (function.attrs.get(f"tir_var_{end}_bound", {}) for end in ("lower", "upper"))
    ranges, sizes = function.attrs.get(SIZE_RANGES, {}), {}
    for index, symbol in enumerate(symbols(function)):
        name, size = symbol.name, first + 2 * index
        low, high = ranges.get(name, (lower.get(name, 0), upper.get(name, math.inf)))
        sizes[handle(symbol)] = given.get(name, int(min(max(size, int(low)), float(high))))
    return sizes


def _may_divide(mod: tvm.IRModule) -> bool:
    """Whether some integer may be divided by one that is not a constant."""
    for function in mod.functions.values():
        for node in collect(function, relax.Call, tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod):
            if isinstance(node, relax.Call):
                divisor = node.args[1] if facts_of(op_name(node)).divides else None
                divisor = None if isinstance(divisor, tvm.ir.GenericConst) else divisor
            else:
                divisor = node.b if collect(node.b, tvm.ir.TensorLoad) else None
            if divisor is not None and "int" in str(divisor.ty.dtype):
                return True
    return False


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


class _Maker:
    def __init__(
        self, rng: np.random.Generator, trial: int, sizes: dict[int, int], divides: bool
    ) -> None:
        self._rng, self._trial, self._sizes, self._divides = rng, trial, sizes, divides
        self._unknown_size = _FIRST_SIZES[trial]
        self.flags = 0

    def value(self, param: relax.Var, uses: list[Use]) -> Any:
        limit = self._safe_indices(uses) if uses else None
        if handle(param) in self._sizes:
            size = self._sizes[handle(param)]
            return size if limit is None else min(size, limit[-1])
        try:
            return self._of_type(param.ty, limit)
        except UnknownTypeError:
            raise UnknownTypeError(f"no value can be made up for `{param.name}`") from None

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
            self.flags += 1
            return _Flag(shape)
        array = np.asarray(self._draw(shape or (), dtype, limit)).astype(dtype)
        return array.item() if shape is None else array

    def _draw(self, shape: tuple[int, ...], dtype: str, limit: range | None) -> Any:
        rng, trial = self._rng, self._trial
        if dtype == "bool":
            return rng.random(shape) < 0.5
        if "float" in dtype:
            return self._floats(shape, dtype)
        if "int" not in dtype:
            raise UnknownTypeError
        largest = int(ml_dtypes.iinfo(dtype).max)  # type: ignore[no-untyped-call]
        if limit is not None:
            low, high = min(limit[0], largest), min(limit[-1], largest)
            values = rng.integers(low, high + 1, shape) if trial != _ZEROS else np.full(shape, low)
            return np.where(rng.random(shape) < 0.2, high, values) if trial == _WIDE else values
        low = int(self._divides)
        if trial == _ZEROS:
            return np.full(shape, low)
        # A single integer may count the steps of a recursion.
        is_wide = trial == _WIDE and np.prod(shape) > 1
        values = rng.integers(low, min(largest, _WIDEST_INTEGER) + 1 if is_wide else 10, shape)
        is_signed = (trial == 2 or is_wide) and not dtype.startswith("u")
        return values * rng.choice([-1, 1], shape) if is_signed else values

    def _floats(self, shape: tuple[int, ...], dtype: str) -> Any:
        rng, trial = self._rng, self._trial
        if trial == 0:
            return rng.standard_normal(shape, np.float32 if dtype != "float64" else np.float64)
        if trial == _ZEROS:
            return np.zeros(shape)
        if trial == _WIDE:
            return 10 ** rng.uniform(-3, 2, shape) * rng.choice([-1, -1, 0, 1, 1], shape)
        return rng.uniform(0.05, 1, shape) * (1 if trial == 1 else -1)

    def _shape(self, values: Any, ndim: int) -> tuple[int, ...]:
        if values is None:
            return (self._unknown_size,) * (1 if ndim < 0 else ndim)
        shape = [*map(self._evaluate, values)]
        if any(size is None or size < 0 for size in shape):
            raise UnknownTypeError
        return tuple(size or 0 for size in shape)

    def _evaluate(self, extent: Any) -> int | None:
        if extent is None:
            return None
        constants = {
            handle(var): tirx.IntImm(var.ty.dtype, self._sizes[handle(var)])
            for var in collect(extent, tvm.ir.Var)
            if handle(var) in self._sizes
        }
        if constants:
            extent = tvm.sym.Analyzer().simplify(blocks.substitute(extent, constants))
        return int(extent.value) if isinstance(extent, tirx.IntImm) else None
