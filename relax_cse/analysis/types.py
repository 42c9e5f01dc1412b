"""Questions about Relax types."""

from collections.abc import Callable, Iterator
from typing import Any

import tvm
from tvm import relax

from relax_cse.ir.ffi import handle, is_missing, items, structural_equal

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


def are_identical(left: Any, right: Any) -> bool:
    return _leafwise(structural_equal, left, right)


def is_narrower(offered: Any, wanted: Any) -> bool:
    """Whether type `offered` tells all that `wanted` does, and places its tensors alike."""
    return _leafwise(_is_narrower_leaf, offered, wanted)


def _is_narrower_leaf(offered: Any, wanted: Any) -> bool:
    if is_missing(offered) or is_missing(wanted):
        return False
    # A tensor with no device may still be given one, and not the one that its twin has.
    devices = getattr(offered, "vdevice", None), getattr(wanted, "vdevice", None)
    return structural_equal(*devices) and bool(wanted.is_base_of(offered))


def _leafwise(holds: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    """Tuple types share their parts, which TVM would compare once for each path."""
    if type(left) is not tvm.ir.TupleType:
        return holds(left, right)
    pending, seen = [(left, right)], set()
    while pending:
        left, right = pending.pop()
        pair = handle(left), handle(right)
        if pair[0] == pair[1] or pair in seen:
            continue
        seen.add(pair)
        if type(left) is type(right) is tvm.ir.TupleType:
            if len(left.fields) != len(right.fields):
                return False
            pending += zip(items(left.fields), items(right.fields), strict=True)
        elif not holds(left, right):
            return False
    return True
