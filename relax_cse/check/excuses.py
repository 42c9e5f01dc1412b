"""Differences that are no fault. An element is excused only by what it does in further runs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relax_cse.check import jitter
from relax_cse.check.compare import Difference, Kind, Tolerance, are_alike, differing
from relax_cse.check.inputs.values import Case
from relax_cse.check.jitter import Jitter
from relax_cse.check.outcomes import Outcome, is_float

_COARSE_RUNS, _FINE_RUNS = 3, 24
_SLACK = 4  # times as far as the farthest run
_NEAR = 1e-2  # of a tensor's root mean square
_LAST_BITS = 1e-5  # of the typical magnitude in a row or a column
_DROWNED = 0.25  # the same. A call that rounding moves further proves nothing.


@dataclass
class Excuses:
    """For one call. `rerun` gives what the source does under a jitter."""

    case: Case
    tolerance: Tolerance
    rerun: Callable[[Jitter], Outcome]
    # The source's outcome with its own optimisations, which round in other places.
    optimized: Callable[[], Outcome | None] = lambda: None
    # That of a plain build of the source, if the library is held to another runtime.
    plain: Callable[[], Outcome | None] = lambda: None
    has_unstable_sort: bool = False
    # What it has found: whether it went by the source's noise, and if that hides the result.
    is_noisy: bool = field(default=False, init=False)
    is_drowned: bool = field(default=False, init=False)

    def remaining(self, differences: list[Difference]) -> list[Difference]:
        if not all(each.kind in (Kind.ELEMENTS, Kind.FORM) for each in differences):
            return differences
        with np.errstate(all="ignore"):
            differences = self.beyond_scale(differences)
            if differences and not self.case.is_defined:
                differences = self._unlike_plain(differences)
            if differences and self.tolerance.follows_scale:
                differences, self.is_noisy = self._beyond_rounding(differences), True
                differences = [] if self._are_approximated(differences) else differences
        return differences

    def beyond_scale(self, differences: list[Difference]) -> list[Difference]:
        """An element that comes near zero by cancelling is judged by the size of its terms.

        That is how far it moves, over the relative change, when inputs and weights change.
        """
        if not self.tolerance.follows_scale:
            return differences
        floats = [_Gap(each) for each in differences if _has_floats(each)]
        others = [each for each in differences if not _has_floats(each)]
        for seed in range(_COARSE_RUNS):
            if not any(gap.left.any() for gap in floats):
                break
            moved = self.rerun(Jitter(seed, is_coarse=True, moves_zeros=True))
            for gap in floats:
                gap.note(moved)
                # Nearby elements bound the scale, since a jump or a steep slope would inflate it.
                scale = np.minimum(gap.spread / jitter.COARSE, gap.typical(floor=0.01))
                gap.left &= ~(gap.size <= self._allowed(gap, scale))
        for gap in (gap for gap in floats if gap.left.any()):  # what never moves has no other scale
            is_small = gap.size <= self._allowed(gap, gap.typical(floor=0))
            gap.left &= ~((gap.spread == 0) & is_small)
        return others + _left(floats)

    def _allowed(self, gap: "_Gap", scale: Any) -> Any:
        return self.tolerance.relative(gap.difference.old.dtype) * (np.abs(gap.old) + scale)

    def _unlike_plain(self, differences: list[Difference]) -> list[Difference]:
        """Runtimes drop NaNs, and let integers overflow, as suits them.

        So an element stands if the source's ops, each built alone, give it too, and it has not
        lost a NaN or an infinity that the source kept.
        """
        plain, left = self.plain(), []
        for each in differences:
            own: Any = None if plain is None else plain.values.get(each.path)
            if each.kind is Kind.ELEMENTS and are_alike(own, each.new):
                gap = _Gap(each)
                is_lost = ~np.isfinite(gap.old) & np.isfinite(gap.new)
                is_near = np.abs(own.astype(np.float64) - gap.new) <= self._slack(gap)
                gap.left &= is_lost | (differing(own, each.new, self.tolerance) & ~is_near)
                left += _left([gap])
            elif each.kind is not Kind.FORM or not are_alike(own, each.new):
                left.append(each)
        return left

    def _are_approximated(self, differences: list[Difference]) -> bool:
        """Runtimes compute such as a sigmoid to an absolute error, which is all of a tiny result.

        So last bits of the values around an element are no fault, if the plain ops give them too.
        """
        if not differences or not all(map(_has_floats, differences)):
            return False
        gaps = [*map(_Gap, differences)]
        if any((gap.left & ~(gap.size <= _LAST_BITS * gap.typical(floor=0))).any() for gap in gaps):
            return False
        plain = self.plain()
        for gap in gaps:
            own: Any = None if plain is None else plain.values.get(gap.difference.path)
            new = gap.difference.new
            if not are_alike(own, new) or (gap.left & differing(own, new, self.tolerance)).any():
                return False
        return True

    def _slack(self, gap: "_Gap") -> Any:
        is_scaled = self.tolerance.follows_scale and is_float(gap.difference.old)
        return self._allowed(gap, gap.typical(floor=0)) if is_scaled else 0

    def _beyond_rounding(self, differences: list[Difference]) -> list[Difference]:
        """Last bits can grow, or flip a rounding. Then they do so in the source too."""
        gaps = [_Gap(each) for each in differences if each.kind is Kind.ELEMENTS]
        forms = [each for each in differences if each.kind is Kind.FORM]
        for moved in self._fine_runs(gaps, is_near=not forms and all(gap.is_near for gap in gaps)):
            for gap in gaps:
                gap.note(moved)
            if forms and moved.error is None:
                steady = [
                    x for x in forms if np.shape(moved.values.get(x.path, x.old)) == np.shape(x.old)
                ]
                forms, self.is_drowned = steady, self.is_drowned or len(steady) < len(forms)
            if not forms and not any(gap.unexplained(self.tolerance).any() for gap in gaps):
                self.is_drowned |= any(gap.noise > _DROWNED * gap.signal for gap in gaps)
                return []
        for gap in gaps:
            gap.left = gap.unexplained(self.tolerance)
        left = [gap for gap in gaps if gap.left.any()]
        self.is_drowned = not forms and all(gap.is_chaotic for gap in left)
        return forms + _left(gaps)

    def _fine_runs(self, gaps: list["_Gap"], is_near: bool) -> Iterator[Outcome]:
        """Some evidence holds only for a small difference.

        To move zeros would excuse any fault at a jump, such as a wrong `sign(0)`. And a large move
        under the source's optimiser may be a fault of that.
        """
        exact = None if self.has_unstable_sort else self.case.planted
        for seed in range(_FINE_RUNS):
            yield self.rerun(Jitter(seed, exact=exact, moves_zeros=is_near))
        if is_near and (optimized := self.optimized()) is not None:
            yield optimized
        # A rounding that flips rarely may not have flipped yet, where others already have.
        for seed in range(_FINE_RUNS, 8 * _FINE_RUNS):
            left = sum(gap.unexplained(self.tolerance).sum() for gap in gaps)
            if not 0 < left <= sum(gap.noisy_elements(self.tolerance) for gap in gaps) / 100:
                return
            yield self.rerun(Jitter(seed, exact=exact, moves_zeros=is_near))


class _Gap:
    """A difference of elements, and how far the source has been seen to move there."""

    def __init__(self, difference: Difference) -> None:
        self.difference, self.left = difference, difference.elements.copy()
        self.old, self.new = (x.astype(np.float64) for x in (difference.old, difference.new))
        self.size = self._distance(difference.new)
        self.spread = np.zeros(self.old.shape)
        self._finite = np.where(np.isfinite(self.old), self.old, 0)
        self.signal = _root_mean_square(self._finite)
        self.noise = self._gain = 0.0  # the largest of any run
        self._typical: tuple[Any, float] | None = None

    @property
    def is_near(self) -> bool:
        limit = _NEAR * (np.abs(self._finite) + self.signal)
        return is_float(self.difference.old) and bool((self.size <= limit).all())

    @property
    def is_chaotic(self) -> bool:
        """Whether rounding alone moves the source about as far, and nearly everywhere."""
        is_as_far = _root_mean_square(self.size) <= _SLACK * self.noise
        is_everywhere = bool((self.spread > 0)[self.left].all())
        return self.noise > _DROWNED * self.signal and is_as_far and is_everywhere

    def note(self, run: Outcome) -> None:
        value: Any = run.values.get(self.difference.path)
        if are_alike(value, self.difference.old):
            distance = self._distance(value)
            self.spread = np.maximum(self.spread, distance)
            if is_float(value):
                self.noise = max(self.noise, _root_mean_square(distance))
                self._gain = max(self._gain, self._gain_of(value.astype(np.float64)))

    def unexplained(self, tolerance: Tolerance) -> Any:
        """Noise explains no difference that is, over the whole tensor, larger or a steady gain."""
        if not is_float(self.difference.old):
            return self.left & (self.spread == 0)
        slack = tolerance.relative(self.difference.old.dtype)
        is_larger = _root_mean_square(self.size) > _SLACK / 2 * self.noise + slack * self.signal
        if is_larger or self._gain_of(self.new) > _SLACK * self._gain + slack:
            return self.left
        return self.left & ~(self.size <= _SLACK * self.spread)

    def noisy_elements(self, tolerance: Tolerance) -> int:
        """How many have moved by more than the tolerance."""
        if not is_float(self.difference.old):
            return 0
        slack = tolerance.relative(self.difference.old.dtype)
        return int((self.spread > slack * (np.abs(self._finite) + self.signal)).sum())

    def typical(self, floor: float) -> Any:
        """The mean magnitude of the tensor, or of an element's row or column if that is less."""
        self._typical = self._typical or _typical(np.abs(self._finite))
        scale, whole = self._typical
        return np.maximum(scale, floor * whole)

    def _distance(self, value: Any) -> Any:
        """Infinite between a NaN and a number."""
        old = self.difference.old
        if not is_float(old):
            return np.asarray(value != old, np.float64)
        wide = value.astype(np.float64)
        is_same = (wide == self.old) | (np.isnan(wide) & np.isnan(self.old))
        return np.where(
            is_same, 0, np.nan_to_num(np.abs(wide - self.old), nan=np.inf, posinf=np.inf)
        )

    def _gain_of(self, value: Any) -> float:
        """By what share `value` is larger or smaller than the source's, in a least-squares fit."""
        change = np.nan_to_num(value - self.old, nan=0, posinf=0, neginf=0)
        return abs(float(np.mean(change * self._finite))) / self.signal**2 if self.signal else 0.0


def _has_floats(difference: Difference) -> bool:
    return difference.kind is Kind.ELEMENTS and is_float(difference.old)


def _left(gaps: Iterable[_Gap]) -> list[Difference]:
    return [gap.difference._replace(elements=gap.left) for gap in gaps if gap.left.any()]


def _root_mean_square(values: Any) -> float:
    return float(np.sqrt(np.mean(np.where(np.isfinite(values), values, 0) ** 2)))


def _typical(sizes: Any) -> tuple[Any, float]:
    """For each element, and for the tensor. Huge values, as of masks, would hide all others."""
    if not sizes.any():
        return 0.0, 0.0
    sizes = np.where(sizes / 1e3 > np.quantile(sizes[sizes > 0], 0.25), 0, sizes)
    scale = whole = sizes.sum() / np.count_nonzero(sizes)
    for axis in range(sizes.ndim):
        others = tuple(each for each in range(sizes.ndim) if each != axis)
        counts = np.count_nonzero(sizes, others, keepdims=True)
        means = sizes.sum(others, keepdims=True) / np.maximum(counts, 1)
        scale = np.minimum(scale, np.where(counts > 3, means, whole))
    return scale, float(whole)
