"""Between NumPy's arrays and TVM's tensors."""

import ctypes
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import tvm_ffi
from tvm_ffi import Tensor

from ..artifact.tensor_file import ALIGNMENT, DTYPES
from ..support.errors import InputError
from . import native

Array = npt.NDArray[Any]
CPU = tvm_ffi.device("cpu", 0)
IN_NUMPY = frozenset(DTYPES) - {"bfloat16"}  # the dtypes that NumPy takes through DLPack


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in IN_NUMPY:
        try:
            importlib.import_module("ml_dtypes")  # which gives NumPy the narrow floats
        except ImportError:
            raise InputError(f"NumPy has no {name}. Run: pip install ml_dtypes") from None
    return np.dtype(name)


def empty(shape: Sequence[int], dtype: str, device: tvm_ffi.Device) -> Tensor:
    allocate = native.function("runtime.TVMTensorAllocWithScope")
    return allocate(tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype), device, None)


def copy(tensor: Tensor, device: tvm_ffi.Device) -> Tensor:
    result = empty(tensor.shape, str(tensor.dtype), device)
    native.function("runtime.TVMTensorCopyFromTo")(tensor, result)
    return result


def from_array(array: Array, device: tvm_ffi.Device, shares: bool = False) -> Tensor:
    """If it `shares`, a contiguous array that kernels can read where it lies is not copied."""
    name, address = array.dtype.name, array.ctypes.data
    if (
        shares
        and device == CPU
        and address % ALIGNMENT == 0
        and array.size
        and array.flags.writeable
    ):
        if name in IN_NUMPY:
            return tvm_ffi.from_dlpack(array)
        if name in DTYPES:
            return view(array.reshape(-1).view("uint8"), array.shape, name)
    if name not in DTYPES and not name.startswith("float8"):  # TVM packs the narrowest
        return importlib.import_module("tvm.runtime").tensor(array, device)
    result = empty(array.shape, name, device)
    native.function("runtime.TVMTensorCopyFromBytes")(
        result, ctypes.c_void_p(address), array.nbytes
    )
    return result


def view(data: Array, shape: Sequence[int], dtype: str) -> Tensor:
    """Of an array of bytes, which is copied only if it is not aligned."""
    whole = from_array(data, CPU, shares=True)
    return _viewed(whole, shape, dtype)


def to_array(tensor: Tensor, shares: bool = False) -> Array:
    """If it `shares`, a tensor on the CPU is not copied."""
    name = str(tensor.dtype)
    if tensor.dtype.bits < 8 and name != "bool":
        return tensor.numpy()  # type: ignore[no-any-return]
    dtype, size = numpy_dtype(name), tensor.numel()
    if shares and size and tensor.device == CPU and tensor.is_contiguous():
        data = np.from_dlpack(_viewed(tensor, [size * dtype.itemsize], "uint8"))
        return data.view(dtype).reshape(tensor.shape)
    result = np.empty(tensor.shape, dtype)
    address = ctypes.c_void_p(result.ctypes.data)
    native.function("runtime.TVMTensorCopyToBytes")(tensor, address, result.nbytes)
    return result


def _viewed(tensor: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    create = native.function("runtime.TVMTensorCreateView")
    return create(tensor, tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype), 0)
