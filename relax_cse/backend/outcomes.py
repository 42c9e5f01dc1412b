"""What one call of a compiled function did, and how two such outcomes differ."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi

from relax_cse.backend.isolation import describe


class Opaque(NamedTuple):
    """An object whose contents cannot be read, such as a closure or a cache."""

    kind: str


class Outcome(NamedTuple):
    results: dict[str, Any]  # the leaves of the result, by a path such as `result[0]`
    written: dict[str, Any]  # the tensors among the arguments that the call changed
    error: str | None = None


def call(function: Any, arguments: Sequence[Any]) -> Outcome:
    """Run the function on copies of its arguments."""
    tensors: dict[int, Any] = {}
    copies = [_to_tvm(argument, tensors) for argument in arguments]

    def snapshot() -> dict[str, Any]:
        return dict(
            leaf for i, copy in enumerate(copies) for leaf in _leaves(copy, f"argument {i}")
        )

    initial = snapshot()
    try:
        results = dict(_leaves(function(*copies), "result"))
    except Exception as error:
        return Outcome({}, {}, describe(error))
    written = {
        path: value
        for path, value in snapshot().items()
        if isinstance(value, np.ndarray) and value.tobytes() != initial[path].tobytes()
    }
    return Outcome(results, written)


def _to_tvm(value: Any, tensors: dict[int, Any]) -> Any:
    if isinstance(value, list | tuple | tvm_ffi.Array) and not isinstance(value, tvm_ffi.Shape):
        return tuple(_to_tvm(each, tensors) for each in value)
    if not hasattr(value, "__dlpack__") and not isinstance(value, np.generic):
        return value
    if id(value) not in tensors:  # a tensor that is passed twice stays one tensor
        array = value.numpy() if isinstance(value, tvm.runtime.Tensor) else np.asarray(value)
        tensors[id(value)] = value, tvm.runtime.tensor(array)
    return tensors[id(value)][1]


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tvm_ffi.Shape):
        yield path, tuple(value)
    elif isinstance(value, tuple | tvm_ffi.Array):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}[{index}]")
    elif isinstance(value, tvm.runtime.Tensor):
        yield path, value.numpy()
    elif isinstance(value, bool | int | float):
        yield path, np.array(value)
    elif isinstance(value, str):
        yield path, str(value)
    elif value is not None:  # the virtual machine gives None for an empty tuple
        yield path, Opaque(type(value).__name__)


def difference(before: Outcome, after: Outcome, rtol: float, atol: float) -> str | None:
    """The first difference in words, or None if there is none."""
    if (before.error is None) != (after.error is None):
        return (
            f"only `{'before' if before.error else 'after'}` raised {before.error or after.error}"
        )
    for old, new, verb in (
        (before.results, after.results, "has"),
        (before.written, after.written, "writes to"),
    ):
        for path in old | new:
            if path not in old or path not in new:
                return f"only `{'before' if path in old else 'after'}` {verb} {path}"
            if found := _between(old[path], new[path], rtol, atol):
                return f"{path} {found}"
    return None


def _between(old: Any, new: Any, rtol: float, atol: float) -> str | None:
    arrays = [isinstance(each, np.ndarray) for each in (old, new)]
    if not all(arrays) or (old.dtype, old.shape) != (new.dtype, new.shape):
        same = not any(arrays) and old == new
        return None if same else f"is {_summary(old)} before and {_summary(new)} after"
    differs = _differing(old.ravel(), new.ravel(), rtol, atol)
    if not differs.any():
        return None
    index = np.unravel_index(int(differs.argmax()), old.shape)
    place = f"at {[*map(int, index)]} " if index else ""
    count = f" ({differs.sum()} of {differs.size} elements differ)" if index else ""
    return f"{place}is {old[index]!s} before and {new[index]!s} after{count}"


def _differing(old: Any, new: Any, rtol: float, atol: float) -> Any:
    if not is_float(old):
        return old != new
    wide_old, wide_new = old.astype(np.float64), new.astype(np.float64)
    if rtol or atol:
        return ~np.isclose(wide_new, wide_old, rtol, atol, equal_nan=True)
    # Compilers do not keep the sign or the payload of a NaN, so all NaNs count as one.
    bits = f"uint{8 * old.itemsize}"
    return (old.view(bits) != new.view(bits)) & ~(np.isnan(wide_old) & np.isnan(wide_new))


def _summary(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return f"a {value.kind}" if isinstance(value, Opaque) else repr(value)


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def blind_spots(outcome: Outcome) -> dict[str, str]:
    """By path, the values whose being equal proves nothing, and why."""
    spots = {}
    for path, value in (outcome.results | outcome.written).items():
        if isinstance(value, Opaque):
            spots[path] = f"{path} is a {value.kind}, which cannot be compared"
        elif is_float(value) and value.size and np.isnan(value.astype(np.float64)).all():
            spots[path] = f"{path} is all NaN, which proves nothing"
    return spots
