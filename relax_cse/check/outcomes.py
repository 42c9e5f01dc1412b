"""What one call of a compiled function did."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import tvm
import tvm_ffi

from relax_cse.runtime.arguments import as_array
from relax_cse.support.isolation import describe


class Path(NamedTuple):
    """Where a value is: `result[0]` has the indices (0,), and `argument 2[1]` has (2, 1)."""

    root: Literal["result", "argument", "state"]
    indices: tuple[int, ...] = ()

    def __str__(self) -> str:
        if self.root == "result":
            return "result" + "".join(f"[{index}]" for index in self.indices)
        number, *fields = self.indices
        return f"{self.root} {number}" + "".join(f"[{index}]" for index in fields)


class Opaque(NamedTuple):
    """An object whose contents cannot be read, such as a closure or a cache."""

    kind: str


class Outcome(NamedTuple):
    results: dict[Path, Any]  # the leaves of the result
    written: dict[Path, Any]  # the tensors among the arguments that the call changed
    error: str | None = None
    shared: frozenset[tuple[Path, Path]] = frozenset()  # a result, and a tensor that it overlaps

    @classmethod
    def failed(cls, error: str) -> "Outcome":
        return cls({}, {}, error)

    @property
    def values(self) -> dict[Path, Any]:
        return self.results | self.written


def call(function: Any, arguments: Sequence[Any], device: Any = None) -> Outcome:
    """Run the function on copies of its arguments."""
    return observed(function, converted(arguments, device))[1]


def converted(arguments: Sequence[Any], device: Any = None, copies: bool = True) -> list[Any]:
    """With TVM's tensors for arrays. One that is passed twice stays one tensor."""
    tensors: dict[int, Any] = {}

    def convert(value: Any) -> Any:
        if _is_tuple(value):
            return tuple(map(convert, value))
        is_ours = isinstance(value, tvm.runtime.Tensor)
        is_array = hasattr(value, "__dlpack__") or isinstance(value, np.generic)
        if not is_array or (is_ours and not copies):
            return value
        if id(value) not in tensors:
            tensors[id(value)] = value, tvm.runtime.tensor(as_array(value), device or tvm.cpu())
        return tensors[id(value)][1]

    return [*map(convert, arguments)]


def observed(function: Any, arguments: Sequence[Any]) -> tuple[Any, Outcome]:
    """What the function returns, and what it did."""
    given = [*_parts(arguments, Path("argument"))]
    initial = {path: _value(each) for path, each in given}
    try:
        returned = function(*arguments)
    except Exception as error:
        return None, Outcome.failed(describe(error))
    results = [*_parts(returned, Path("result"))]
    written = {
        path: value
        for path, each in given
        if isinstance(value := _value(each), np.ndarray)
        and value.tobytes() != initial[path].tobytes()
    }
    # Lowering gives a view the address of its base.
    addresses = {
        path: value.data_ptr()
        for path, value in given + results
        if isinstance(value, tvm.runtime.Tensor) and value.numel()
    }
    pairs = itertools.combinations(addresses, 2)
    shared = ((b, a) for a, b in pairs if addresses[a] == addresses[b] and b.root == "result")
    values = {path: _value(each) for path, each in results}
    return returned, Outcome(values, written, None, frozenset(shared))


def with_state(outcome: Outcome, arguments: Sequence[Any], count: int) -> Outcome:
    """The last `count` arguments are results too, whether or not the call has changed them."""
    if outcome.error:
        return outcome
    written, first = dict(outcome.written), len(arguments) - count
    state = {
        Path("state", (index - first,)): written.pop(Path("argument", (index,)), arguments[index])
        for index in range(first, len(arguments))
    }
    return outcome._replace(results=outcome.results | state, written=written)


def leaves(value: Any) -> dict[Path, Any]:
    """Those of a result, as arrays where they can be."""
    return {path: _value(each) for path, each in _parts(value, Path("result"))}


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def _is_tuple(value: Any) -> bool:
    return isinstance(value, list | tuple | tvm_ffi.Array) and not isinstance(value, tvm_ffi.Shape)


def _parts(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if _is_tuple(value):
        for index, item in enumerate(value):
            yield from _parts(item, path._replace(indices=(*path.indices, index)))
    elif value is not None:  # the virtual machine gives None for an empty tuple
        yield path, value


def _value(part: Any) -> Any:
    if isinstance(part, tvm_ffi.Shape):
        return tuple(part)
    if isinstance(part, tvm.runtime.Tensor):
        return part.numpy()
    if isinstance(part, bool | int | float | np.ndarray | np.generic):
        return np.asarray(part)
    return str(part) if isinstance(part, str) else Opaque(type(part).__name__)
