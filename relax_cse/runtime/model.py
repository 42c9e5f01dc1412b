"""`Model`: a library that is called with arrays, by name."""

import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from relax_cse.analysis import constants
from relax_cse.backend.description import Port
from relax_cse.frontend.tensors.tensor import numpy_dtype
from relax_cse.runtime import threads as pools
from relax_cse.runtime.arguments import checked, disagreement, placed
from relax_cse.runtime.library import Library, Source, opened
from relax_cse.support.arguments import flag
from relax_cse.support.errors import InputError, cause
from relax_cse.support.tensor_file import DTYPES

_POOLED_SHAPES = 16


class Model:
    """A built library, ready to run. Threads may share it, and it works on after a fork.

    Args:
        path_or_executable: A library that was exported, or what `build` returns.
        device: `"cpu"`, `"cuda"`, or one such as `"cuda:1"`.
        threads: How many cores a call uses. The default is all that this process may use.

    Attributes:
        inputs, outputs: Each has a `name`, a `dtype` and a `shape`, in which a string is a symbol.
        state: The same, for the tensors that the model keeps from one call to the next.
    """

    def __init__(
        self, path_or_executable: Source, device: str = "cpu", threads: int | None = None
    ) -> None:
        pools.check(threads)
        self._library = opened(path_or_executable)
        self._device = self._library.device_named(device)
        self._threads = threads
        self._workers: dict[int, _Worker] = {}  # by process
        self._state: list[Any] = []  # which the next call fills, if it is empty
        self.inputs: tuple[Port, ...] = self._library.inputs
        self.outputs: tuple[Port, ...] = self._library.outputs
        self.state: tuple[Port, ...] = self._library.state

    def run(self, inputs: Mapping[str, Any], *, numpy: bool = True) -> dict[str, Any]:
        """The outputs as NumPy arrays. An input is anything with DLPack, and is not changed.

        Without `numpy`, the outputs are TVM's tensors, and stay on the device.
        """
        flag("numpy", numpy)
        shares = self._library.is_isolated
        given = checked(self.inputs, inputs)
        arguments = [placed(*each, self._device, shares) for each in given]
        if (process := os.getpid()) not in self._workers:
            self._workers.setdefault(process, _Worker(self._library, self._device, self._threads))
        try:
            leaves = self._workers[process].call(arguments, self._state, numpy)
        except ValueError as error:
            if (likely := disagreement(given)) is None:
                raise
            raise InputError(f"{likely}: {cause(error)}") from None
        if len(leaves) == len(self.outputs):
            return {port.name: value for port, (_, value) in zip(self.outputs, leaves, strict=True)}
        return dict(leaves)

    def reset(self) -> None:
        """Put the state back as it was in the model's file."""
        self._state = []


class _Worker:
    """A thread that has the machine, and TVM's pool of threads, to itself."""

    def __init__(self, library: Library, device: Any, threads: int | None) -> None:
        self._thread = ThreadPoolExecutor(1, "relax_cse", pools.configure, (threads,))
        self._library, self._device = library, device
        self._machine = relax.VirtualMachine(library.module, device)
        self._function = library.bound(self._machine, library.function, device)
        self._shapes: set[Any] = set()

    def call(self, arguments: list[Any], state: list[Any], numpy: bool) -> list[tuple[str, Any]]:
        try:
            return self._thread.submit(self._call, arguments, state, numpy).result()
        except (RuntimeError, TypeError) as error:
            if not re.search(r"ErrorContext\(|on argument #", str(error)):
                raise
            raise InputError(f"the inputs do not suit the model: {cause(error)}") from None

    def _call(self, arguments: list[Any], state: list[Any], numpy: bool) -> list[tuple[str, Any]]:
        # TVM keeps a free block of each size for ever, and a cache has a new size at each step.
        self._shapes.add(tuple(tuple(getattr(each, "shape", ())) for each in arguments))
        if len(self._shapes) > _POOLED_SHAPES:
            self._shapes.clear()
            tvm.get_global_func("vm.builtin.memory_manager.clear")()
        state[:] = state or self._library.initial_state(self._machine, self._device)
        leaves = _leaves("output", self._function(*arguments, *state))
        return [(name, self._handed_over(value, numpy)) for name, value in leaves]

    def _handed_over(self, value: Any, numpy: bool) -> Any:
        if not isinstance(value, tvm.runtime.Tensor):
            return value
        if not numpy:
            return value if self._library.is_isolated else value.copyto(value.device)
        is_plain = str(value.dtype) in DTYPES and constants.is_readable(value) and value.numel()
        if not self._library.is_isolated or not is_plain:
            return value.numpy()
        kind = numpy_dtype(str(value.dtype))
        data = value._create_view([value.numel() * kind.itemsize], "uint8")
        return np.from_dlpack(data).view(kind).reshape(value.shape)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tvm.runtime.Tensor):
        yield name, value
    elif isinstance(value, tvm_ffi.Shape | int | float):
        yield name, np.array(value)
    elif isinstance(value, tuple | tvm_ffi.Array):
        for index, item in enumerate(value):
            yield from _leaves(f"{name}.{index}", item)
    elif value is not None:
        yield name, value
