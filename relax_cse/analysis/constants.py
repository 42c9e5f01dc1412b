"""Numbers for constant tensors: equal exactly when device, shape, dtype and every bit are."""

import ctypes
import re
import zlib
from collections.abc import Hashable
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from relax_cse.analysis import types
from relax_cse.ir.ffi import handle

_SAMPLE_BYTES = 256
_NATIVE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_CPU = tvm_ffi.DLDeviceType.kDLCPU


class ConstantNumbers:
    """Never copies a tensor, and reads each one a bounded number of times."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._by_sample: dict[Hashable, Any] = {}
        self._by_digest: dict[Hashable, dict[int, list[Any]]] = {}

    def of(self, tensor: tvm.runtime.Tensor) -> int:
        """The handle of the first tensor seen that equals `tensor`, which must stay alive."""
        key = handle(tensor)
        if key not in self._numbers:
            self._numbers[key] = handle(self._first_equal(tensor))
        return self._numbers[key]

    def _first_equal(self, tensor: tvm.runtime.Tensor) -> Any:
        device, dtype = tensor.device, tensor.dtype
        if not is_readable(tensor):
            return tensor
        size = (tensor.numel() * types.bits(dtype) + 7) // 8
        place = (device.index, tensor.shape, dtype, sample(tensor, size))
        first = self._by_sample.setdefault(place, tensor)
        if first is tensor or size <= _SAMPLE_BYTES:
            return first
        # Only now is a whole tensor read, so a weight that resembles no other never is.
        if place not in self._by_digest:
            self._by_digest[place] = {digest(first, size): [first]}
        near = self._by_digest[place].setdefault(digest(tensor, size), [])
        for other in near:
            if tvm_ffi.structural_equal(other, tensor):  # compares bytes, not floats
                return other
        near.append(tensor)
        return tensor


def is_readable(tensor: tvm.runtime.Tensor) -> bool:
    """Whether `tensor` can be read where it lies, with no copy."""
    return bool(tensor.device.dlpack_device_type() == _CPU and tensor.is_contiguous())


def as_array(tensor: tvm.runtime.Tensor) -> Any:
    """A NumPy view of `tensor`, or None if there can be none."""
    is_native = _NATIVE.fullmatch(str(tensor.dtype)) is not None
    return np.from_dlpack(tensor) if is_native and is_readable(tensor) else None


# Memory is read by address, since NumPy can view neither bfloat16 nor types narrower than a byte.


def sample(tensor: tvm.runtime.Tensor, size: int) -> bytes:
    """The bytes in the middle of `tensor`, or all of a small one."""
    count = min(size, _SAMPLE_BYTES)
    return ctypes.string_at(tensor.data_ptr() + (size - count) // 2, count) if count else b""


def digest(tensor: tvm.runtime.Tensor, size: int) -> int:
    return zlib.crc32((ctypes.c_char * size).from_address(tensor.data_ptr()))


def narrowed(array: Any, dtype: str) -> Any:
    """A float32 array as float16, or as the uint16 bits of bfloat16. None unless that is exact."""
    # Most weights are full width, which a few of them show.
    for part in array[(slice(4),) * array.ndim], array:
        bits = part.view("uint32")
        if dtype == "bfloat16":
            narrow = None if (bits & 0xFFFF).any() else (bits >> 16).astype("uint16")
        else:
            with np.errstate(all="ignore"):
                narrow = part.astype("float16")
            is_exact = np.array_equal(narrow.astype("float32").view("uint32"), bits)
            narrow = narrow if is_exact and not np.isnan(part).any() else None
        if narrow is None:
            return None
    return narrow
