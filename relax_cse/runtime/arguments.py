"""Checks the inputs of a call against its ports, and puts them where kernels can read them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from relax_cse.backend.description import Port
from relax_cse.support.errors import InputError
from relax_cse.support.tensor_file import ALIGNMENT, DTYPES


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
