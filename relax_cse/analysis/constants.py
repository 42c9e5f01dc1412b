"""Numbers for constant tensors: equal exactly when device, shape, dtype and every bit are."""

import ctypes
import zlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import tvm_ffi

from relax_cse.ir.ffi import handle

_SAMPLE_BYTES = 64
_CPU = tvm_ffi.DLDeviceType.kDLCPU


@dataclass
class _Bucket:
    first: Any
    # Filled once a second tensor arrives, so a weight with no near twin is never read in full.
    by_digest: dict[int, list[Any]] = field(default_factory=dict)


class ConstantNumbers:
    """Never copies a tensor, and reads each one a bounded number of times."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._buckets: dict[Hashable, _Bucket] = {}

    def of(self, tensor: Any) -> int:
        """The handle of the first tensor seen that equals `tensor`, which must stay alive."""
        key = handle(tensor)
        if key not in self._numbers:
            self._numbers[key] = handle(self._first_equal(tensor))
        return self._numbers[key]

    def _first_equal(self, tensor: Any) -> Any:
        # Any other tensor would have to be copied to be read, so it equals only itself.
        if tensor.device.dlpack_device_type() != _CPU or not tensor.is_contiguous():
            return tensor
        place = (tensor.device.index, tuple(tensor.shape), str(tensor.dtype), sample(tensor))
        bucket = self._buckets.setdefault(place, _Bucket(tensor))
        if bucket.first is tensor:
            return tensor
        if not bucket.by_digest:
            bucket.by_digest[digest(bucket.first)] = [bucket.first]
        near = bucket.by_digest.setdefault(digest(tensor), [])
        for other in near:
            if tvm_ffi.structural_equal(other, tensor):  # compares bytes, not floats
                return other
        near.append(tensor)
        return tensor


def sample(tensor: Any) -> bytes:
    data = _bytes_of(tensor)
    middle = len(data) // 2
    parts = data[:_SAMPLE_BYTES], data[middle : middle + _SAMPLE_BYTES], data[-_SAMPLE_BYTES:]
    return b"".join(parts)


def digest(tensor: Any) -> int:
    return zlib.crc32(_bytes_of(tensor))


_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100


def _bytes_of(tensor: Any) -> memoryview:
    # By address, since NumPy can view neither bfloat16 nor the types narrower than a byte.
    dtype = tensor.dtype
    size = (tensor.numel() * dtype.bits * dtype.lanes + 7) // 8
    return _memory_view(tensor.data_ptr(), size, _READ_ONLY) if size else memoryview(b"")
