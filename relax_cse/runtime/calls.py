"""Calls one function of a library, from any number of threads at once."""

import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm_ffi
from tvm_ffi import Tensor

from ..support.errors import InputError, cause
from . import native, tensors, threads
from .arguments import checked, disagreement, placed
from .library import Library
from .tensors import CPU, Array

_MOST_SIGNATURES = 16  # that are remembered
_SMALL = 1 << 16  # bytes of inputs. To copy so few is quicker than to see if they can be shared.

_QUICK = 1e-4  # seconds


@dataclass
class _Seen:
    """What is known of inputs of some dtypes and shapes, which have passed the checks."""

    # Where to copy them, if they are small: arrays, and the tensors that those show.
    room: tuple[list[Array], list[Tensor]] | None = None
    seconds: float = _QUICK  # of the last call


class _Machine:
    def __init__(self, library: Library, name: str, device: tvm_ffi.Device, count: int) -> None:
        self.module = library.machine(device)
        self.function = library.bound(self.module, name, device)
        self.runner = threads.Runner(count)
        self.seen: dict[Hashable, _Seen] = {}


class Caller:
    def __init__(self, library: Library, name: str, device: tvm_ffi.Device, count: int) -> None:
        self.signature = library.signature(name)
        self._library, self._name, self._device, self._count = library, name, device, count
        self._inputs = [port.name for port in self.signature.inputs]
        self._outputs = [port.name for port in self.signature.outputs]
        self._idle: list[_Machine] = []  # to take one and to put it back are both atomic
        self._shapes: set[Hashable] = set()
        # Results that need no copy, and that NumPy can take as they are.
        is_plain = all(port.dtype in tensors.IN_NUMPY for port in self.signature.outputs)
        self._is_direct = is_plain and self.signature.is_isolated and device == CPU

    def call(self, inputs: Mapping[str, Any], state: list[Tensor], numpy: bool) -> dict[str, Any]:
        """An empty `state` is filled with its first values."""
        try:
            machine = self._idle.pop()
        except IndexError:
            machine = _Machine(self._library, self._name, self._device, self._count)
        try:
            arguments, seen = self._arguments(machine, inputs)
            run, is_quick = machine.runner.run, seen.seconds < _QUICK
            if self.signature.state:
                first = self._library.initial_state
                state[:] = state or run(False, first, machine.module, self._device)[0]
                arguments = arguments + state
            try:
                result, seen.seconds = run(is_quick, machine.function, *arguments)
            except (RuntimeError, TypeError, ValueError) as error:
                raise self._explained(error, inputs) from None
        finally:
            self._idle.append(machine)
        return self._results(result, numpy)

    def _arguments(self, machine: _Machine, inputs: Mapping[str, Any]) -> tuple[list[Any], _Seen]:
        """For NumPy's own arrays, the checks run once for each signature."""
        try:
            values = [inputs[name] for name in self._inputs]
            seen = machine.seen[_signature_of(inputs, values)]
        except (AttributeError, LookupError, TypeError):
            return self._checked(machine, inputs)
        if seen.room is None:
            shares, arrays = self.signature.is_isolated, (np.asarray(x, order="C") for x in values)
            return [tensors.from_array(array, self._device, shares) for array in arrays], seen
        for array, value in zip(seen.room[0], values, strict=True):
            array[...] = value
        return seen.room[1], seen

    def _checked(self, machine: _Machine, inputs: Mapping[str, Any]) -> tuple[list[Any], _Seen]:
        given = checked(self.signature.inputs, inputs)
        key: Hashable = tuple(tuple(getattr(x, "shape", ())) for _, x in given)
        self._limit_pool(key)
        if len(machine.seen) >= _MOST_SIGNATURES:
            machine.seen.clear()
        raw = [inputs[name] for name in self._inputs]
        pairs = zip(raw, given, strict=True)
        if all(type(x) is np.ndarray and x.dtype == array.dtype for x, (_, array) in pairs):
            key = _signature_of(inputs, raw)
            machine.seen[key] = _Seen(self._room_for(raw))
        arguments = [placed(*each, self._device, self.signature.is_isolated) for each in given]
        return arguments, machine.seen.setdefault(key, _Seen())

    def _room_for(self, arrays: list[Array]) -> tuple[list[Array], list[Tensor]] | None:
        is_small = sum(x.nbytes for x in arrays) <= _SMALL and all(x.size for x in arrays)
        if (
            not self._is_direct
            or not is_small
            or any(x.dtype.name not in tensors.IN_NUMPY for x in arrays)
        ):
            return None
        room = [tensors.empty(x.shape, x.dtype.name, CPU) for x in arrays]
        return [tensors.to_array(tensor, shares=True) for tensor in room], room

    def _limit_pool(self, shapes: Hashable) -> None:
        """TVM keeps a free block of each size for ever, and a cache has a new size at each step."""
        self._shapes.add(shapes)
        if len(self._shapes) > _MOST_SIGNATURES:
            self._shapes.clear()
            native.function("vm.builtin.memory_manager.clear")()

    def _explained(self, error: Exception, inputs: Mapping[str, Any]) -> Exception:
        if not isinstance(error, ValueError):
            if not re.search(r"ErrorContext\(|on argument #", str(error)):
                return error
            error = InputError(f"the inputs do not suit the model: {cause(error)}")
        likely = disagreement(checked(self.signature.inputs, inputs))
        return error if likely is None else InputError(f"{likely}: {cause(error)}")

    def _results(self, result: Any, numpy: bool) -> dict[str, Any]:
        if numpy and self._is_direct and isinstance(result, Tensor) and self._outputs:
            return {self._outputs[0]: np.from_dlpack(result)}
        leaves = [(name, self._handed_over(x, numpy)) for name, x in _leaves("output", result)]
        if len(leaves) == len(self._outputs):
            return {name: value for name, (_, value) in zip(self._outputs, leaves, strict=True)}
        return dict(leaves)

    def _handed_over(self, value: Any, numpy: bool) -> Any:
        if not isinstance(value, Tensor):
            return value
        if numpy and self._is_direct:
            return np.from_dlpack(value)
        if numpy:
            return tensors.to_array(value, shares=self.signature.is_isolated)
        return value if self.signature.is_isolated else tensors.copy(value, value.device)


def _signature_of(inputs: Mapping[str, Any], values: list[Any]) -> Hashable:
    return len(inputs), *[(type(x), x.dtype, x.shape) for x in values]


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, tvm_ffi.Shape | int | float):
        yield name, np.array(value)
    elif isinstance(value, tuple | tvm_ffi.Array):
        for index, item in enumerate(value):
            yield from _leaves(f"{name}.{index}", item)
    elif value is not None:
        yield name, value
