"""Checks the inputs of a call against its ports, and puts them where kernels can read them."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm_ffi
from tvm_ffi import Tensor

from ..artifact.description import Port
from ..artifact.tensor_file import ALIGNMENT
from ..support.errors import InputError
from . import native, tensors
from .tensors import CPU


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
    pairs = [(port, _array(port, inputs[port.name])) for port in ports]
    for port, value in pairs:
        if port.dtype is not None and str(value.dtype) != port.dtype:
            raise InputError(f"the input `{port.name}` must be {port.dtype}, not {value.dtype}")
        if port.shape is not None and not _fits(port.shape, value.shape):
            raise InputError(_misfit(port, value))
    return pairs


def _fits(stated: Sequence[object], shape: Sequence[int]) -> bool:
    pairs = zip(stated, shape, strict=False)
    return len(stated) == len(shape) and all(a == b for a, b in pairs if isinstance(a, int))


def _misfit(port: Port, value: Any) -> str:
    return f"the input `{port.name}` must be {port}, but its shape is {[*value.shape]}"


def disagreement(pairs: list[tuple[Port, Any]]) -> str | None:
    """Where two axes of one name differ. Only the library knows if they may, so this explains."""
    named: dict[str, tuple[int, str]] = {}
    for port, value in pairs:
        for name, size in zip(port.shape or (), getattr(value, "shape", ()), strict=False):
            known, owner = named.setdefault(str(name), (size, port.name))
            if isinstance(name, str) and size != known:
                return f"{_misfit(port, value)}, and `{owner}` makes {name} {known}"
    return None


def _array(port: Port, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if port.dtype and value.dtype.type is np.void:  # a .npz file keeps only a bfloat16's width
            wanted = tensors.numpy_dtype(port.dtype)
            value = value.view(wanted) if value.dtype == f"V{wanted.itemsize}" else value
        return np.asarray(value, value.dtype.newbyteorder("="), order="C")
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value)
    if port.dtype is None and port.shape is None:
        return value
    raise TypeError(f"the input `{port.name}` must be an array, not {type(value).__name__}")


def _from_dlpack(value: Any) -> Any:
    """A NumPy array, or one of TVM's tensors if it is on another device."""
    # torch exports no tensor that wants a gradient, and ignores a sign that is still to be applied.
    for method in "detach", "resolve_neg", "contiguous":
        value = getattr(value, method)() if hasattr(value, method) else value
    try:
        return np.asarray(np.from_dlpack(value), order="C")
    except (BufferError, RuntimeError):  # NumPy has neither its dtype nor its device
        tensor = tvm_ffi.from_dlpack(value, require_contiguous=True)
    if tensor.device != CPU:
        return tensor
    memory = ctypes.c_char * (tensor.numel() * tensor.dtype.itemsize)
    data = bytes(memory.from_address(tensor.data_ptr()))
    return np.frombuffer(data, tensors.numpy_dtype(str(tensor.dtype))).reshape(tensor.shape)


def as_array(tensor: Any) -> Any:
    """Anything with DLPack, as a NumPy array."""
    found = _array(Port(""), tensor)
    return tensors.to_array(found) if isinstance(found, Tensor) else found


def placed(port: Port, value: Any, device: tvm_ffi.Device, shares: bool = False) -> Any:
    """If it `shares`, a tensor that kernels can read where it lies is not copied."""
    if isinstance(value, np.ndarray):
        return tensors.from_array(value, device, shares)
    if isinstance(value, tuple) and not isinstance(value, tvm_ffi.Shape):
        return tuple(placed(port, _array(Port(port.name), x), device, shares) for x in value)
    if not isinstance(value, Tensor):
        return value
    is_fit = value.device == device and value.data_ptr() % ALIGNMENT == 0
    if shares and is_fit and value.is_contiguous():  # kernels refuse an offset
        return native.function("vm.builtin.ensure_zero_offset")(value)
    return tensors.copy(value, device)
