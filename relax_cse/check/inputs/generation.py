"""Plans the calls of a check: the usual trials, and the probes at landmarks."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_cse.analysis.types import extents
from relax_cse.check.inputs import landmarks
from relax_cse.check.inputs.indices import uses_of
from relax_cse.check.inputs.sizes import alike, estimate, size_range, symbols, trial_sizes
from relax_cse.check.inputs.values import (
    FIRST_SIZES,
    NANS,
    TAME,
    ZEROS,
    Case,
    Generator,
)
from relax_cse.ir import ffi
from relax_cse.ir.ffi import collect, op_name
from relax_cse.ir.program import USUAL_SIZES
from relax_cse.ir.read import all_bindings
from relax_cse.ops.facts import facts_of

# For models that take none of those. All axes but the batch then have one size, in turn.
_LARGER_SIZES = ((8, 16), (64, 96), (224, 256), (4096, 6400))
_SMALL, _MOST_CALLS = 1 << 12, 32  # elements of all inputs, and the calls for their landmarks
_MOST_ELEMENTS = 1 << 26  # of all values, in a call with a size beyond a bound
_BOUNDS_TRIED = 2  # for each symbol


Plan = list[tuple[str, Case]]  # calls of functions, in order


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
    for trial, first in enumerate(FIRST_SIZES[: NANS if is_finite else None]):
        larger_sizes = alike(maker.function, larger[trial % 2], 2 + trial % 2) if larger else {}
        generator = maker.generator(trial, first, {**larger_sizes, **sizes})
        values = maker.values(generator)
        if trial >= NANS and generator.is_defined:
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
            free = alike(mods[0][name], 0, 1)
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
    numbers = [x for x in landmarks.numbers(mods) if is_exact or abs(x) <= TAME or type(x) is int]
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

    def generator(self, trial: int, first: int, sizes: Mapping[str, int]) -> "Generator":
        rng = np.random.default_rng([self._seed, trial])
        return Generator(rng, trial, trial_sizes(self.function, first, sizes), self._divides)

    def values(self, generator: "Generator") -> list[Any]:
        return [generator.value(param, self._uses) for param in self.function.params]

    def at_landmarks(
        self, numbers: list[float], sizes: Mapping[str, int], is_exact: bool
    ) -> Iterator[Case]:
        """Ordinary values, with landmarks in the first places of each tensor."""
        generator = self.generator(0, FIRST_SIZES[0], sizes)
        self.values(generator)
        if not (lengths := [each.size for each in generator.free]):
            return
        rows = landmarks.rows(len(lengths), numbers)
        step = min(len(rows), *lengths)
        starts = range(0, len(rows), step)[: _MOST_CALLS if sum(lengths) <= _SMALL else 2]
        for start in starts:
            generator = self.generator(0, FIRST_SIZES[0], sizes)
            values = self.values(generator)
            generator.plant(rows[start:] + rows[:start], is_exact)
            yield from generator.cases(values)
        for start in range(0, _MOST_CALLS // 2, step)[: None if sum(lengths) <= _SMALL else 1]:
            generator = self.generator(0, FIRST_SIZES[ZEROS], sizes)
            values = self.values(generator)
            if generator.plant_ends(start):
                yield from generator.cases(values)

    def beyond(self, bounds: list[int], sizes: Mapping[str, int]) -> Iterator[Case]:
        """Each symbol in turn past the greatest bounds that can be afforded, the others small."""
        usual = self.function.attrs.get(USUAL_SIZES, {})
        for name in dict.fromkeys(str(each.name) for each in symbols(self.function)):
            longest = min(self._uses.longest, size_range(self.function, name)[1])
            lengths = (bound + 3 for bound in bounds if bound + 3 <= longest)
            chosen = ({**sizes, name: length} for length in lengths)
            fitting = (each for each in chosen if self._is_affordable(each, each[name]))
            is_free = name not in sizes and name not in usual
            for each in itertools.islice(fitting, _BOUNDS_TRIED * is_free):
                generator = self.generator(0, FIRST_SIZES[ZEROS], each)
                yield from generator.cases(self.values(generator))

    def _is_affordable(self, sizes: Mapping[str, int], largest: int) -> bool:
        """A size that the function works out is taken to be the largest."""
        known = trial_sizes(self.function, FIRST_SIZES[ZEROS], sizes)
        total = 0
        for shape, count in self._shapes:
            total += count * math.prod(estimate(extent, known, largest) for extent in shape)
        return total <= _MOST_ELEMENTS

    @functools.cached_property
    def _shapes(self) -> list[tuple[list[Any], int]]:
        """Those of the values that follow a symbol, and how many have each."""
        variables = [*self.function.params, *(x.var for x in all_bindings(self.function))]
        counts = Counter(tvm_ffi.StructuralKey(extents(each.ty) or []) for each in variables)
        return [([*key.key], count) for key, count in counts.items() if ffi.variables(key.key)]


def is_enough(plan: Plan, outcomes: Sequence[Any]) -> bool:
    """Whether each function has returned for two values of each symbol that had two."""
    tried, good = defaultdict(set), defaultdict(set)
    for (name, case), outcome in zip(plan, outcomes, strict=True):
        for index, size in enumerate(case.sizes):
            tried[name, index].add(size)
            if outcome.error is None and case.is_defined:
                good[name, index].add(size)
    return bool(plan) and all(len(good[key]) >= min(len(tried[key]), 2) for key in tried)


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
