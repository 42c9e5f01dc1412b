"""The one comparison of two outcomes. It gives differences as data, and puts one into words."""

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from relax_cse.check.outcomes import Opaque, Outcome, Path, is_float

_USUAL = 5e-4
_COARSER = {"float16": 20, "bfloat16": 100}  # than float32. Any narrower type has 400.
_UNDERFLOW = 1e-30  # kernels may flush what is under 2e-38, and later ops may scale that up


class Tolerance(NamedTuple):
    """For floats. If both numbers are 0, the bits must be the same."""

    rtol: float = 0.0
    atol: float = 0.0
    # `rtol` is then for float32, and grows for narrower types. It holds of an element's own
    # magnitude here, and in `excuses` of the scale of what the element was computed from.
    follows_scale: bool = False

    @classmethod
    def given(cls, rtol: float | None, atol: float | None, usual: float = _USUAL) -> "Tolerance":
        if rtol is None and atol is None:
            return cls(usual, follows_scale=usual > 0)
        return cls(usual if rtol is None else rtol, atol or 0.0)

    def relative(self, dtype: np.dtype[Any]) -> float:
        is_coarser = self.follows_scale and dtype.itemsize < 4
        return self.rtol * (_COARSER.get(dtype.name, 400) if is_coarser else 1)


class Kind(enum.Enum):
    """What differs. The comments say what `Difference.old` and `new` then hold."""

    ERROR = enum.auto()  # the message, or None for the side that returned
    PRESENCE = enum.auto()  # the value, or None for the side that has none or wrote none
    FORM = enum.auto()  # the values: arrays of another type or shape, or no arrays
    ELEMENTS = enum.auto()  # the arrays
    SHARING = enum.auto()  # None, and the path of what the result overlaps


class Difference(NamedTuple):
    kind: Kind
    path: Path
    old: Any
    new: Any
    elements: Any = None  # a mask of those that differ


class Words(NamedTuple):
    """For the two sides, as a subject and after a value, and for a path."""

    old: str = "`before`"
    new: str = "`after`"
    old_place: str = "before"
    new_place: str = "after"
    path: Callable[[Path], str] = str


def compare(old: Outcome, new: Outcome, tolerance: Tolerance) -> list[Difference]:
    if (old.error is None) != (new.error is None):
        return [Difference(Kind.ERROR, Path("result"), old.error, new.error)]
    found = [*_of_values(old.values, new.values, tolerance)]
    gained = sorted(new.shared - old.shared)
    return found + [Difference(Kind.SHARING, result, None, other) for result, other in gained]


def _of_values(
    before: dict[Path, Any], after: dict[Path, Any], tolerance: Tolerance
) -> Iterator[Difference]:
    for path in before | after:
        old, new = before.get(path), after.get(path)
        if old is None or new is None:
            yield Difference(Kind.PRESENCE, path, old, new)
        elif are_alike(old, new):
            if (elements := differing(old, new, tolerance)).any():
                yield Difference(Kind.ELEMENTS, path, old, new, elements)
        elif isinstance(old, np.ndarray) or isinstance(new, np.ndarray) or old != new:
            yield Difference(Kind.FORM, path, old, new)


def are_alike(old: Any, new: Any) -> bool:
    are_arrays = isinstance(old, np.ndarray) and isinstance(new, np.ndarray)
    return are_arrays and (old.dtype, old.shape) == (new.dtype, new.shape)


def differing(old: Any, new: Any, tolerance: Tolerance) -> Any:
    """A mask of the elements of two arrays that are alike."""
    if not is_float(old):
        return np.asarray(old != new)
    wide_old, wide_new, atol = old.astype(np.float64), new.astype(np.float64), tolerance.atol
    if tolerance.follows_scale:  # a tensor that is tiny throughout is still judged at its scale
        atol = _UNDERFLOW * min(np.abs(wide_old[np.isfinite(wide_old)]).max(initial=0), 1)
    if tolerance.rtol or atol:
        rtol = tolerance.relative(old.dtype)
        return np.asarray(~np.isclose(wide_new, wide_old, rtol, atol, equal_nan=True))
    # Compilers do not keep the sign or the payload of a NaN, so all NaNs count as one.
    bits = f"uint{8 * old.itemsize}"
    are_nans = np.isnan(wide_old) & np.isnan(wide_new)
    return np.asarray((old.view(bits) != new.view(bits)) & ~are_nans)


def in_words(difference: Difference, words: Words = Words()) -> str:  # noqa: B008  (immutable)
    kind, path, old, new, elements = difference
    subject, only = words.path(path), f"only {words.new if old is None else words.old}"
    match kind:
        case Kind.ERROR:
            return f"{only} raised {old or new}"
        case Kind.PRESENCE:
            return f"{only} {'writes to' if path.root == 'argument' else 'has'} {subject}"
        case Kind.SHARING:
            return f"{only} lets {subject} share storage with {words.path(new)}"
        case Kind.FORM:
            return f"{subject} is {_form(old)} {words.old_place} and {_form(new)} {words.new_place}"
    index = np.unravel_index(int(elements.argmax()), old.shape)
    values = f"is {old[index]!s} {words.old_place} and {new[index]!s} {words.new_place}"
    if not index:
        return f"{subject} {values}"
    count = f"({elements.sum()} of {elements.size} elements differ)"
    return f"{subject} at {[*map(int, index)]} {values} {count}"


def _form(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return f"a {value.kind}" if isinstance(value, Opaque) else repr(value)
