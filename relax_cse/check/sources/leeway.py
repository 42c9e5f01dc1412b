"""Differences from a source that are no fault of the library's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relax_cse.check import outcomes
from relax_cse.check.outcomes import Outcome, Tolerance, is_float

_NUDGES = {"float16": 2.0**-9, "bfloat16": 2.0**-6}  # relative. A wider float has 2**-18.


def is_rounding(
    source: Callable[[Sequence[Any]], Outcome],
    arguments: Sequence[Any],
    wanted: Outcome,
    found: Outcome,
    tolerance: Tolerance,
    is_near: bool,
) -> bool:
    """Whether the source itself moves about as far when its inputs change in their last bits.

    An input of zeros has no such bits, and moves as ones would. That holds only for a result that
    `is_near`, since it would excuse any fault at a jump, such as a wrong `sign(0)`.
    """
    rng = np.random.default_rng(0)

    def nudged(x: Any) -> Any:
        noise = _NUDGES.get(x.dtype.name, 2.0**-18) * rng.standard_normal(x.shape)
        return np.asarray(noise if is_near and not x.any() else x * (1 + noise), x.dtype)

    moved = source([nudged(x) if is_float(x) else x for x in arguments])
    return moves_as_far(moved, wanted, found, tolerance)


def moves_as_far(moved: Outcome, wanted: Outcome, found: Outcome, tolerance: Tolerance) -> bool:
    """Whether `found` is about as near to `wanted` as `moved`, another outcome of the source."""
    results = dict(found.results)
    for path, value in wanted.results.items():
        allowed = 4 * _distance(value, moved.results.get(path))
        if _distance(value, results.get(path)) <= allowed < np.inf:
            results[path] = value
    return outcomes.difference(wanted, found._replace(results=results), tolerance) is None


def without_ties(arguments: Sequence[Any]) -> list[Any]:
    rng = np.random.default_rng(0)
    return [
        np.asarray(rng.standard_normal(x.shape), x.dtype) + x if is_float(x) else x
        for x in arguments
    ]


def without_our_nans(wanted: Outcome, found: Outcome) -> Outcome:
    """Where the source may have dropped a NaN that the library keeps, take the source's word."""
    results = dict(found.results)
    for path, ours in found.results.items():
        if _are_alike(theirs := wanted.results.get(path), ours):
            is_plain = np.isfinite(ours.astype("float64")) & is_float(ours)
            results[path] = np.where(is_plain, ours, theirs)
    return found._replace(results=results)


def _are_alike(a: Any, b: Any) -> bool:
    are_arrays = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    return are_arrays and (a.shape, a.dtype) == (b.shape, b.dtype)


def _distance(a: Any, b: Any) -> float:
    if not (_are_alike(a, b) and is_float(a)):
        return np.inf
    a, b = a.astype("float64"), b.astype("float64")
    with np.errstate(all="ignore"):
        gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))
