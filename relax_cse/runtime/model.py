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
from relax_cse.runtime.library import Library, Source, opened
from relax_cse.support.arguments import flag
from relax_cse.support.errors import InputError, cause
from relax_cse.support.tensor_file import ALIGNMENT, DTYPES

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
        arguments = [placed(*each, self._device, shares) for each in checked(self.inputs, inputs)]
        if (process := os.getpid()) not in self._workers:
            self._workers.setdefault(process, _Worker(self._library, self._device, self._threads))
        leaves = self._workers[process].call(arguments, self._state, numpy)
        if len(leaves) == len(self.outputs):
            return {port.name: value for port, (_, value) in zip(self.outputs, leaves, strict=True)}
        return dict(leaves)

    def reset(self) -> None:
        """Put the state back as it was in the model's file."""
        self._state = []


def placed(port: Port, value: Any, device: Any, shares: bool = False) -> Any:
    """If it `shares`, a tensor that kernels can read where it lies is not copied."""
    if isinstance(value, tuple) and not isinstance(value, tvm_ffi.Shape):
        return tuple(placed(port, _array(Port(port.name), x), device, shares) for x in value)
    if isinstance(value, tvm.runtime.Tensor):
        is_fit = value.device == device and value.data_ptr() % ALIGNMENT == 0
        return value if shares and is_fit and _is_whole(value) else value.copyto(device)
    if not isinstance(value, np.ndarray):
        return value
    is_fit = device == tvm.cpu() and value.size > 0 and value.ctypes.data % ALIGNMENT == 0
    if shares and is_fit and value.flags.writeable and value.dtype.name in DTYPES:
        data = tvm.runtime.from_dlpack(value.reshape(-1).view("uint8"))
        return data._create_view(value.shape, value.dtype.name)
    return tvm.runtime.tensor(value, device)


def _is_whole(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and not tensor.byte_offset)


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


def checked(ports: tuple[Port, ...], inputs: Mapping[str, Any]) -> list[tuple[Port, Any]]:
    """The value of each port, as an array if it is a tensor."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be a dict of arrays by name, not {type(inputs).__name__}")
    names = [port.name for port in ports]
    listed = ", ".join(f"{port.name}: {port}" for port in ports) or "none"
    for problem, found in ("unknown", inputs.keys() - names), ("missing", names - inputs.keys()):
        if found:
            culprits = ", ".join(f"`{name}`" for name in sorted(map(str, found)))
            raise InputError(f"{problem} input {culprits}. The inputs are {listed}")
    symbols: dict[str, tuple[int, str]] = {}
    pairs = [(port, _array(port, inputs[port.name])) for port in ports]
    for port, value in pairs:
        if port.dtype is not None and str(value.dtype) != port.dtype:
            raise InputError(f"the input `{port.name}` must be {port.dtype}, not {value.dtype}")
        if port.shape is not None:
            _check_shape(port, port.shape, [*value.shape], symbols)
    return pairs


def _check_shape(port: Port, wanted: Any, shape: list[int], symbols: dict[str, Any]) -> None:
    message = f"the input `{port.name}` must be {port}, but its shape is {shape}"
    if len(shape) != len(wanted):
        raise InputError(message)
    for size, stated in zip(shape, wanted, strict=True):
        if isinstance(stated, int) and size != stated:
            raise InputError(message)
        if isinstance(stated, str):
            known, owner = symbols.setdefault(stated, (size, port.name))
            if size != known:
                raise InputError(f"{message}, and `{owner}` makes {stated} {known}")


def _array(port: Port, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if (
            port.dtype
            and value.dtype == f"V{np.dtype(port.dtype).itemsize}"
            and value.dtype.type is np.void
        ):
            value = value.view(port.dtype)  # a .npz file keeps only the width of a bfloat16
        return np.asarray(value, value.dtype.newbyteorder("="), order="C")
    if hasattr(value, "__dlpack__"):
        try:
            return np.asarray(np.from_dlpack(value), order="C")
        except (BufferError, RuntimeError):  # NumPy has neither its dtype nor its device
            return tvm.runtime.from_dlpack(getattr(value, "contiguous", lambda: value)())
    if port.dtype is None and port.shape is None:
        return value
    raise TypeError(f"the input `{port.name}` must be an array, not {type(value).__name__}")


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
