"""Seeded arguments for a function, as NumPy arrays and plain Python values."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_cse.analysis.types import extents
from relax_cse.check.inputs import landmarks
from relax_cse.check.inputs.indices import Use, Uses, uses_of
from relax_cse.frontend.formulas import Unreadable, formula
from relax_cse.ir import ffi
from relax_cse.ir.ffi import collect, handle, op_name
from relax_cse.ir.program import SIZE_RANGES, USUAL_SIZES
from relax_cse.ir.read import all_bindings
from relax_cse.ops.facts import facts_of

# The first symbolic size in each trial. Floats are of both signs, then positive, then negative,
# which gets past a `log` and to both sides of most tests of the data. Then values are spread over
# many magnitudes, then they are zero wherever they may be, and last some are not finite.
_FIRST_SIZES = (5, 16, 3, 7, 2, 2, 3)
_MASKS, _WIDE, _ZEROS, _NANS, _INFINITIES = 1, 3, 4, 5, 6
# For models that take none of those. All axes but the batch then have one size, in turn.
_LARGER_SIZES = ((8, 16), (64, 96), (224, 256), (4096, 6400))
_MAX_FLAGS = 5  # all settings of this many are tried, and as many settings of more
_MAX_INTEGER = 100  # for an index, unless all that happens to it is known
_WIDEST_INTEGER = 1000  # products of a few such do not overflow 32 bits
_SMALL, _MOST_CALLS = 1 << 12, 32  # elements of all inputs, and the calls for their landmarks
_TAME = 1e9  # a float beyond this overflows here or there, as sums are grouped
_MOST_ELEMENTS = 1 << 26  # of all values, in a call with a size beyond a bound
_BOUNDS_TRIED = 2  # for each symbol


class Case(NamedTuple):
    arguments: tuple[Any, ...]
    flags: tuple[bool, ...] = ()  # the values of the boolean scalars among them
    sizes: tuple[int, ...] = ()  # of its symbols
    is_defined: bool = True  # it has no NaN, infinity or integer that is apt to overflow
    planted: tuple[float, ...] = ()  # the values that are there to make ties


Plan = list[tuple[str, Case]]  # calls of functions, in order


class UnknownTypeError(Exception):
    """There is no telling what a parameter expects."""


def generate(
    mod: tvm.IRModule,
    name: str,
    seed: int,
    sizes: Mapping[str, int],
    larger: tuple[int, ...] = (),
    is_finite: bool = True,
) -> Iterator[Case]:
    """The usual trials. If `is_finite`, those with NaNs and infinities are left out."""
    maker = _Maker(mod, name, seed)
    for trial, first in enumerate(_FIRST_SIZES[: _NANS if is_finite else None]):
        alike = _alike(maker.function, larger[trial % 2], 2 + trial % 2) if larger else {}
        generator = maker.generator(trial, first, {**alike, **sizes})
        values = maker.values(generator)
        if trial >= _NANS and generator.is_defined:
            return
        yield from generator.cases(values)


def plans(
    mods: Sequence[tvm.IRModule],
    names: Sequence[str],
    given: Mapping[str, Case],
    seed: int,
    sizes: Mapping[str, int],
    is_finite: bool,
) -> Iterator[Plan]:
    """The usual calls of the first module, and then ever larger ones, for use until `is_enough`."""
    for larger in ((), *_LARGER_SIZES):
        plan: Plan = [] if larger else [*given.items()]
        for name in (name for name in names if name not in given):
            free = _alike(mods[0][name], 0, 1)
            is_huge = larger == _LARGER_SIZES[-1] and [*free.values()].count(0) > 1
            if not larger or (free.keys() - sizes.keys() and not is_huge):
                cases = generate(mods[0], name, seed, sizes, larger, is_finite)
                plan += [(name, case) for case in cases]
        if plan:
            yield plan


def probes(
    mods: Sequence[tvm.IRModule],
    names: Sequence[str],
    given: Mapping[str, Case],
    seed: int,
    sizes: Mapping[str, int],
    is_exact: bool,
) -> Plan:
    """Calls at the landmarks of all the modules. Unless the check `is_exact`, no float is huge."""
    numbers = [x for x in landmarks.numbers(mods) if is_exact or abs(x) <= _TAME or type(x) is int]
    bounds, plan = landmarks.bounds(mods), Plan()
    for name in (name for name in names if name not in given):
        maker = _Maker(mods[0], name, seed)
        cases = [*maker.at_landmarks(numbers, sizes, is_exact), *maker.beyond(bounds, sizes)]
        plan += [(name, case) for case in cases]
    return plan


class _Maker:
    """What is known of one function's parameters."""

    def __init__(self, mod: tvm.IRModule, name: str, seed: int) -> None:
        self.function, self._seed = mod[name], seed
        self._uses, self._divides = uses_of(mod, self.function), _may_divide(mod)

    def generator(self, trial: int, first: int, sizes: Mapping[str, int]) -> "_Generator":
        rng = np.random.default_rng([self._seed, trial])
        return _Generator(rng, trial, _sizes(self.function, first, sizes), self._divides)

    def values(self, generator: "_Generator") -> list[Any]:
        return [generator.value(param, self._uses) for param in self.function.params]

    def at_landmarks(
        self, numbers: list[float], sizes: Mapping[str, int], is_exact: bool
    ) -> Iterator[Case]:
        """Ordinary values, with landmarks in the first places of each tensor."""
        generator = self.generator(0, _FIRST_SIZES[0], sizes)
        self.values(generator)
        if not (lengths := [each.size for each in generator.free]):
            return
        rows = landmarks.rows(len(lengths), numbers)
        step = min(len(rows), *lengths)
        starts = range(0, len(rows), step)[: _MOST_CALLS if sum(lengths) <= _SMALL else 2]
        for start in starts:
            generator = self.generator(0, _FIRST_SIZES[0], sizes)
            values = self.values(generator)
            generator.plant(rows[start:] + rows[:start], is_exact)
            yield from generator.cases(values)
        for start in range(0, _MOST_CALLS // 2, step)[: None if sum(lengths) <= _SMALL else 1]:
            generator = self.generator(0, _FIRST_SIZES[_ZEROS], sizes)
            values = self.values(generator)
            if generator.plant_ends(start):
                yield from generator.cases(values)

    def beyond(self, bounds: list[int], sizes: Mapping[str, int]) -> Iterator[Case]:
        """Each symbol in turn past the greatest bounds that can be afforded, the others small."""
        usual = self.function.attrs.get(USUAL_SIZES, {})
        for name in dict.fromkeys(str(each.name) for each in symbols(self.function)):
            longest = min(self._uses.longest, _range(self.function, name)[1])
            lengths = (bound + 3 for bound in bounds if bound + 3 <= longest)
            chosen = ({**sizes, name: length} for length in lengths)
            fitting = (each for each in chosen if self._is_affordable(each, each[name]))
            is_free = name not in sizes and name not in usual
            for each in itertools.islice(fitting, _BOUNDS_TRIED * is_free):
                generator = self.generator(0, _FIRST_SIZES[_ZEROS], each)
                yield from generator.cases(self.values(generator))

    def _is_affordable(self, sizes: Mapping[str, int], largest: int) -> bool:
        """A size that the function works out is taken to be the largest."""
        known = _sizes(self.function, _FIRST_SIZES[_ZEROS], sizes)
        total = 0
        for shape, count in self._shapes:
            total += count * math.prod(_estimate(extent, known, largest) for extent in shape)
        return total <= _MOST_ELEMENTS

    @functools.cached_property
    def _shapes(self) -> list[tuple[list[Any], int]]:
        """Those of the values that follow a symbol, and how many have each."""
        variables = [*self.function.params, *(x.var for x in all_bindings(self.function))]
        counts = Counter(tvm_ffi.StructuralKey(extents(each.ty) or []) for each in variables)
        return [([*key.key], count) for key, count in counts.items() if ffi.variables(key.key)]


def _estimate(extent: Any, known: Mapping[int, int], otherwise: int) -> int:
    if isinstance(extent, tirx.IntImm):
        return int(extent.value)
    values = {key: known.get(key, otherwise) for key in ffi.variables(extent)}
    return abs(_evaluated(extent, values) or otherwise)


def _evaluated(extent: Any, sizes: Mapping[int, int]) -> int | None:
    constants = {
        handle(var): tirx.IntImm(var.ty.dtype, sizes[handle(var)])
        for var in collect(extent, tvm.ir.Var)
        if handle(var) in sizes
    }
    if constants:
        extent = tvm.sym.Analyzer().simplify(ffi.substitute(extent, constants))
    return int(extent.value) if isinstance(extent, tirx.IntImm) else None


def is_enough(plan: Plan, outcomes: Sequence[Any]) -> bool:
    """Whether each function has returned for two values of each symbol that had two."""
    tried, good = defaultdict(set), defaultdict(set)
    for (name, case), outcome in zip(plan, outcomes, strict=True):
        for index, size in enumerate(case.sizes):
            tried[name, index].add(size)
            if outcome.error is None and case.is_defined:
                good[name, index].add(size)
    return bool(plan) and all(len(good[key]) >= min(len(tried[key]), 2) for key in tried)


def _alike(function: relax.Function, length: int, batch: int) -> dict[str, int]:
    found = {str(symbol.name): length for symbol in symbols(function)}
    for shape in (extents(param.ty) or () for param in function.params):
        if len(shape) > 1 and isinstance(shape[0], tvm.ir.Var):
            found[str(shape[0].name)] = batch
    usual = function.attrs.get(USUAL_SIZES, {})
    return {name: size for name, size in found.items() if name not in usual}


def symbols(function: relax.Function) -> list[Any]:
    found = collect(list(function.params), tvm.ir.Var)
    return [*{handle(var): var for var in found if _is_size(var)}.values()]


def _is_size(var: Any) -> bool:
    return isinstance(var.ty, tvm.ir.PrimType) and "int" in str(var.ty.dtype)


def _sizes(function: relax.Function, first: int, given: Mapping[str, int]) -> dict[int, int]:
    """Distinct, so that a mix-up of two shows, but as any labels say, and within stated bounds."""
    usual, sizes, named = function.attrs.get(USUAL_SIZES, {}), {}, {}
    for index, symbol in enumerate(x for x in symbols(function) if x.name not in usual):
        name, size = str(symbol.name), first + 2 * index
        low, high = _range(function, name)
        size += low if size < low else 0
        size = size if size <= high else max(high - first % 2, low)
        sizes[handle(symbol)] = named[name] = given.get(name, size)
    for symbol in (x for x in symbols(function) if x.name in usual):
        try:
            size = max(formula(str(usual[symbol.name]), named.get), 0)
        except Unreadable:
            size = first
        sizes[handle(symbol)] = given.get(symbol.name, size)
    return sizes


def _range(function: relax.Function, name: str) -> tuple[int, int]:
    lower, upper = (function.attrs.get(f"tir_var_{end}_bound", {}) for end in ("lower", "upper"))
    stated = function.attrs.get(SIZE_RANGES, {})
    low, high = stated.get(name, (lower.get(name, 0), upper.get(name, 1 << 62)))
    return int(low), int(high)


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


class _Generator:
    def __init__(
        self, rng: np.random.Generator, trial: int, sizes: dict[int, int], divides: bool
    ) -> None:
        self._rng, self._trial, self._sizes, self._divides = rng, trial, sizes, divides
        self._unknown_size = _FIRST_SIZES[trial]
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
                if is_float and (is_exact or abs(float(value)) <= _TAME):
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
                trial < _NANS or limit is not None or not np.size(values)
            ):  # an index must be a number
                return values
            return self._spoiled(np.array(values))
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
        if trial == _MASKS and np.prod(shape) > 1:  # as an attention mask must be
            return np.maximum(rng.random(shape) < 0.8, low)
        # A single integer may count the steps of a recursion.
        is_wide = trial == _WIDE and np.prod(shape) > 1
        values = rng.integers(low, min(largest, _WIDEST_INTEGER) + 1 if is_wide else 10, shape)
        is_signed = (trial == 2 or is_wide) and not dtype.startswith("u")
        return values * rng.choice([-1, 1], shape) if is_signed else values

    def _floats(self, shape: tuple[int, ...], dtype: str) -> Any:
        rng, trial = self._rng, self._trial
        if trial in (0, _NANS, _INFINITIES):
            return rng.standard_normal(shape, np.float32 if dtype != "float64" else np.float64)
        if trial == _ZEROS:
            return np.where(np.arange(math.prod(shape)).reshape(shape) % 2, 0.0, -0.0)
        if trial == _WIDE:
            return 10 ** rng.uniform(-3, 2, shape) * rng.choice([-1, -1, 0, 1, 1], shape)
        return rng.uniform(0.05, 1, shape) * (1 if trial == 1 else -1)

    def _spoiled(self, values: Any) -> Any:
        """Few enough that some results stay finite."""
        self.is_defined = False
        places = self._rng.permutation(values.size)[: min(1 + values.size // 4, 4)]
        signs = self._rng.permutation([np.inf, -np.inf])
        values.flat[places] = np.nan if self._trial == _NANS else np.resize(signs, len(places))
        return values

    def _shape(self, values: Any, ndim: int) -> tuple[int, ...]:
        if values is None:
            return (self._unknown_size,) * (1 if ndim < 0 else ndim)
        shape = [*map(self._evaluate, values)]
        if any(size is None or size < 0 for size in shape):
            raise UnknownTypeError
        return tuple(size or 0 for size in shape)

    def _evaluate(self, extent: Any) -> int | None:
        return None if extent is None else _evaluated(extent, self._sizes)
