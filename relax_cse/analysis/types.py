"""Questions about Relax types."""

from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax

from relax_cse.ir.ffi import handle, items, structural_equal

_IMMUTABLE = (relax.ShapeType, tvm.ir.PrimType, tvm.ir.StringType)


def leaves(ty: Any) -> Iterator[Any]:
    """The distinct types in `ty` that are not tuples."""
    pending, seen = [ty], set()
    while pending:
        part = pending.pop()
        if handle(part) not in seen:
            seen.add(handle(part))
            if type(part) is tvm.ir.TupleType:
                pending += items(part.fields)
            else:
                yield part


def is_immutable(ty: Any) -> bool:
    return type(ty) in _IMMUTABLE


def holds_object(ty: Any) -> bool:
    """Whether a value of this type may have insides that the IR does not show, as a cache has."""
    return any(type(leaf) is not relax.TensorType and not is_immutable(leaf) for leaf in leaves(ty))


def is_integer_tensor(ty: Any) -> bool:
    return type(ty) is relax.TensorType and dtype_of(ty).startswith(("int", "uint", "bool"))


def dtype_of(tensor_type: Any) -> str:
    """The element type, or "" if it is not known."""
    dtype = tensor_type.dtype
    name = "" if dtype is None else str(dtype.dtype)
    return "" if name == "void" else name


def stands_in(offered: Any, wanted: Any) -> bool:
    """Whether type `offered` tells all that `wanted` does, and places its tensors alike."""
    if type(offered) is not tvm.ir.TupleType:
        return _leaf_stands_in(offered, wanted)
    pending, seen = [(offered, wanted)], set()
    while pending:
        offered, wanted = pending.pop()
        pair = handle(offered), handle(wanted)
        if pair[0] == pair[1] or pair in seen:
            continue
        seen.add(pair)
        # Tuple types share their parts, which TVM would compare once for each path.
        if type(offered) is type(wanted) is tvm.ir.TupleType:
            left, right = items(offered.fields), items(wanted.fields)
            if len(left) != len(right):
                return False
            pending += zip(left, right, strict=True)
        elif not _leaf_stands_in(offered, wanted):
            return False
    return True


def _leaf_stands_in(offered: Any, wanted: Any) -> bool:
    if structural_equal(offered, wanted):
        return True
    if offered.is_missing() or wanted.is_missing():
        return False
    # A tensor with no device may still be given one, and not the one that its twin has.
    devices = getattr(offered, "vdevice", None), getattr(wanted, "vdevice", None)
    return bool(structural_equal(*devices) and wanted.is_base_of(offered))
