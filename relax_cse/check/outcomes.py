"""What one call of a compiled function did, and how two such outcomes differ."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi

from relax_cse.support.isolation import describe

_USUAL = 5e-4
_COARSER = {"float16": 20, "bfloat16": 100}  # than float32. Any narrower type has 400.
_UNDERFLOW = 1e-30  # kernels may flush what is under 2e-38, and later ops may scale that up


class Opaque(NamedTuple):
    """An object whose contents cannot be read, such as a closure or a cache."""

    kind: str


class Outcome(NamedTuple):
    results: dict[str, Any]  # the leaves of the result, by a path such as `result[0]`
    written: dict[str, Any]  # the tensors among the arguments that the call changed
    error: str | None = None
    shared: frozenset[tuple[str, str]] = frozenset()  # a result, and a tensor that it overlaps


class Tolerance(NamedTuple):
    """For floats. If both numbers are 0, the bits must be the same."""

    rtol: float = 0.0
    atol: float = 0.0
    # Both are then for float32, and grow for narrower types. `atol` is in units of the result.
    follows_scale: bool = False

    @classmethod
    def given(cls, rtol: float | None, atol: float | None, usual: float = _USUAL) -> "Tolerance":
        if rtol is None and atol is None:
            return cls(usual, usual, follows_scale=usual > 0)
        return cls(usual if rtol is None else rtol, atol or 0.0)


class Words(NamedTuple):
    """For the two sides: after a value, and as a subject."""

    old_place: str = "before"
    new_place: str = "after"
    old: str = "`before`"
    new: str = "`after`"


def call(function: Any, arguments: Sequence[Any], device: Any = None) -> Outcome:
    """Run the function on copies of its arguments."""
    return observed(function, converted(arguments, device))[1]


def converted(arguments: Sequence[Any], device: Any = None, copies: bool = True) -> list[Any]:
    """With TVM's tensors for arrays. One that is passed twice stays one tensor."""
    tensors: dict[int, Any] = {}

    def convert(value: Any) -> Any:
        if isinstance(value, list | tuple | tvm_ffi.Array) and not isinstance(value, tvm_ffi.Shape):
            return tuple(map(convert, value))
        is_ours = isinstance(value, tvm.runtime.Tensor)
        is_array = hasattr(value, "__dlpack__") or isinstance(value, np.generic)
        if not is_array or (is_ours and not copies):
            return value
        if id(value) not in tensors:
            array = value.numpy() if is_ours else np.asarray(value)
            tensors[id(value)] = value, tvm.runtime.tensor(array, device or tvm.cpu())
        return tensors[id(value)][1]

    return [*map(convert, arguments)]


def observed(function: Any, arguments: Sequence[Any]) -> tuple[Any, Outcome]:
    """What the function returns, and what it did."""
    given = [leaf for i, each in enumerate(arguments) for leaf in _parts(each, f"argument {i}")]
    initial = {path: _value(each) for path, each in given}
    try:
        returned = function(*arguments)
    except Exception as error:
        return None, Outcome({}, {}, describe(error))
    results = [*_parts(returned, "result")]
    written = {
        path: value
        for path, each in given
        if isinstance(value := _value(each), np.ndarray)
        and value.tobytes() != initial[path].tobytes()
    }
    # Lowering gives a view the address of its base.
    addresses = {
        p: x.data_ptr()
        for p, x in given + results
        if isinstance(x, tvm.runtime.Tensor) and x.numel()
    }
    pairs = itertools.combinations(addresses, 2)
    shared = ((b, a) for a, b in pairs if addresses[a] == addresses[b] and b.startswith("result"))
    values = {path: _value(x) for path, x in results}
    return returned, Outcome(values, written, None, frozenset(shared))


def with_state(outcome: Outcome, arguments: Sequence[Any], first: int) -> Outcome:
    """The arguments from `first` on count as results, whether or not the call has changed them."""
    written = dict(outcome.written)
    state = {
        f"state {index}": written.pop(f"argument {index}", arguments[index])
        for index in range(first, len(arguments))
    }
    return (
        outcome
        if outcome.error
        else outcome._replace(results=outcome.results | state, written=written)
    )


def leaves(value: Any) -> Iterator[tuple[str, Any]]:
    return ((path, _value(each)) for path, each in _parts(value, "result"))


def _parts(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple | tvm_ffi.Array) and not isinstance(value, tvm_ffi.Shape):
        for index, item in enumerate(value):
            yield from _parts(item, f"{path}[{index}]")
    elif value is not None:  # the virtual machine gives None for an empty tuple
        yield path, value


def _value(part: Any) -> Any:
    if isinstance(part, tvm_ffi.Shape):
        return tuple(part)
    if isinstance(part, tvm.runtime.Tensor):
        return part.numpy()
    if isinstance(part, bool | int | float | np.ndarray):
        return np.asarray(part)
    return str(part) if isinstance(part, str) else Opaque(type(part).__name__)


def difference(
    before: Outcome,
    after: Outcome,
    tolerance: Tolerance,
    words: Words = Words(),  # noqa: B008  (it is immutable)
) -> str | None:
    """The first difference in words, or None if there is none."""
    if (before.error is None) != (after.error is None):
        return (
            f"only {words.old if before.error else words.new} raised {before.error or after.error}"
        )
    for old, new, verb in (
        (before.results, after.results, "has"),
        (before.written, after.written, "writes to"),
    ):
        for path in old | new:
            if path not in old or path not in new:
                return f"only {words.old if path in old else words.new} {verb} {path}"
            if found := between(old[path], new[path], tolerance, words):
                return f"{path} {found}"
    for result, other in sorted(after.shared - before.shared):
        return f"only {words.new} lets {result} share storage with {other}"
    return None


def between(old: Any, new: Any, tolerance: Tolerance, words: Words = Words()) -> str | None:  # noqa: B008
    arrays = [isinstance(each, np.ndarray) for each in (old, new)]
    if not all(arrays) or (old.dtype, old.shape) != (new.dtype, new.shape):
        if not any(arrays) and old == new:
            return None
        return f"is {_summary(old)} {words.old_place} and {_summary(new)} {words.new_place}"
    differs = _differing(np.atleast_1d(old), np.atleast_1d(new), tolerance)
    if not differs.any():
        return None
    index = np.unravel_index(int(differs.argmax()), old.shape)
    place = f"at {[*map(int, index)]} " if index else ""
    count = f" ({differs.sum()} of {differs.size} elements differ)" if index else ""
    return f"{place}is {old[index]!s} {words.old_place} and {new[index]!s} {words.new_place}{count}"


def _differing(old: Any, new: Any, tolerance: Tolerance) -> Any:
    if not is_float(old):
        return old != new
    wide_old, wide_new = old.astype(np.float64), new.astype(np.float64)
    rtol, atol, follows_scale = tolerance
    if follows_scale:
        coarser = 1 if old.itemsize >= 4 else _COARSER.get(old.dtype.name, 400)
        sizes = np.where(np.isfinite(wide_old), np.abs(wide_old), 0)
        rtol, atol = rtol * coarser, atol * coarser * _scale(sizes)
        # A tensor that is tiny throughout is still compared at its own scale.
        atol = np.maximum(atol, _UNDERFLOW * min(sizes.max(initial=0), 1))
    if rtol or atol:
        return ~np.isclose(wide_new, wide_old, rtol, atol, equal_nan=True)
    # Compilers do not keep the sign or the payload of a NaN, so all NaNs count as one.
    bits = f"uint{8 * old.itemsize}"
    return (old.view(bits) != new.view(bits)) & ~(np.isnan(wide_old) & np.isnan(wide_new))


def _scale(sizes: Any) -> Any:
    """A typical magnitude for each element: of the tensor, or of a row or column that is smaller.

    Huge values, such as those that mask, are left out, since they would hide all the others.
    """
    if not sizes.any():
        return 0.0
    sizes = np.where(sizes / 1e3 > np.quantile(sizes[sizes > 0], 0.25), 0, sizes)
    scale = whole = sizes.sum() / np.count_nonzero(sizes)
    for axis in range(sizes.ndim):
        others = tuple(each for each in range(sizes.ndim) if each != axis)
        counts = np.count_nonzero(sizes, others, keepdims=True)
        means = sizes.sum(others, keepdims=True) / np.maximum(counts, 1)
        scale = np.minimum(scale, np.where(counts > 3, means, whole))
    return np.maximum(scale, whole / 100)


def _summary(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return f"a {value.kind}" if isinstance(value, Opaque) else repr(value)


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name
