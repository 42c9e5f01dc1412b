"""Questions about Relax types."""

import functools
import math
from collections.abc import Callable
from itertools import repeat
from typing import Any

import tvm
from tvm import relax

from relax_cse.ir.ffi import handle, is_missing, items, structural_equal, type_leaves
from relax_cse.ir.type_graph import COMPOUND, LARGE, parts_of, paths
from relax_cse.sizes.arithmetic import equal

_IMMUTABLE = (relax.ShapeType, tvm.ir.PrimType, tvm.ir.StringType)


def is_immutable(ty: tvm.ir.Type) -> bool:
    return type(ty) in _IMMUTABLE


def holds_object(ty: tvm.ir.Type) -> bool:
    """Whether a value of this type may have insides that the IR does not show, as a cache has."""
    return any(
        type(leaf) is not relax.TensorType and not is_immutable(leaf) for leaf in type_leaves(ty)
    )


def as_tensor(ty: tvm.ir.Type) -> Any:
    """The tensor type that `ty` is, or is a distributed form of. Otherwise None."""
    ty = ty.tensor_ty if type(ty) is relax.distributed.DTensorType else ty
    return ty if type(ty) is relax.TensorType else None


def dtype_of(ty: tvm.ir.Type) -> str:
    """The element type of a tensor, or "" if it is not known."""
    dtype = getattr(as_tensor(ty), "dtype", None)
    name = "" if dtype is None else str(dtype.dtype)
    return "" if name == "void" else name


@functools.cache
def bits(dtype: str) -> int:
    """Of one element, or 0 if the dtype is not known."""
    return int(tvm.DataType(dtype).bits * tvm.DataType(dtype).lanes) if dtype else 0


def extents(ty: tvm.ir.Type) -> list[Any] | None:
    """The sizes of a tensor or the values of a shape, if its type spells them out."""
    if type(ty) is relax.TensorType:
        ty = ty.shape
    is_spelled = type(ty) in (relax.ShapeExpr, relax.ShapeType) and ty.values is not None
    return items(ty.values) if is_spelled else None


def static_extents(ty: tvm.ir.Type) -> list[int] | None:
    sizes = extents(ty)
    if sizes is None or any(type(size) is not tvm.tirx.IntImm for size in sizes):
        return None
    return [size.value for size in sizes]


def have_equal_shapes(left: tvm.ir.Type, right: tvm.ir.Type) -> bool:
    """Whether tensors of these types provably have one shape."""
    sizes, others = extents(left), extents(right)
    if sizes is None or others is None or len(sizes) != len(others):
        return False
    return all(map(equal, sizes, others))


def only_reshapes(view: relax.Call) -> bool:
    """Whether a call of `memory.view` provably gives just the elements of its operand."""
    old, new = extents(view.args[0].ty), extents(view.ty)
    has_offset = any(type(each.ty) is not relax.TupleType for each in view.args[3:])
    if old is None or new is None or has_offset or dtype_of(view.ty) != dtype_of(view.args[0].ty):
        return False
    one = tvm.tirx.IntImm("int64", 1)
    return equal(math.prod(old, start=one), math.prod(new, start=one))


def can_stand_for(offered: tvm.ir.Type, wanted: tvm.ir.Type) -> bool:
    """Whether users that were checked against type `wanted` can be given `offered`."""
    if are_identical(offered, wanted):
        return True
    return is_narrower(offered, wanted) and not hides_a_shape(offered, wanted)


def contradicts(left: tvm.ir.Type, right: tvm.ir.Type) -> bool:
    """Whether no value has both types."""

    def may_agree(left: tvm.ir.Type, right: tvm.ir.Type) -> bool:
        if type(left) is not type(right):
            return relax.AnyType in (type(left), type(right))
        if type(left) is not relax.TensorType:
            return True
        sizes = zip(extents(left) or (), extents(right) or (), strict=False)
        return (
            len({dtype_of(left), dtype_of(right)} - {""}) <= 1
            and len({left.ndim, right.ndim} - {-1}) <= 1
            and all(
                len({each.value for each in pair if type(each) is tvm.tirx.IntImm}) <= 1
                for pair in sizes
            )
        )

    return not _leafwise(may_agree, left, right)


def is_integer_tensor(ty: tvm.ir.Type) -> bool:
    return dtype_of(ty).startswith(("int", "uint", "bool"))


def is_float_tensor(ty: tvm.ir.Type) -> bool:
    return "float" in dtype_of(ty)


def hides_a_shape(offered: tvm.ir.Type, wanted: tvm.ir.Type) -> bool:
    """Whether `offered` has a variable for a shape that `wanted` spells out, as lowering needs."""

    def shows(offered: tvm.ir.Type, wanted: tvm.ir.Type) -> bool:
        shapes = [getattr(as_tensor(ty), "shape", None) for ty in (offered, wanted)]
        return type(shapes[0]) is relax.ShapeExpr or type(shapes[1]) is not relax.ShapeExpr

    return not _leafwise(shows, offered, wanted)


def are_identical(
    left: tvm.ir.Type, right: tvm.ir.Type, known: set[tuple[int, int]] | None = None
) -> bool:
    """`known` keeps the handles of the parts found identical so far, which must stay alive."""
    return handle(left) == handle(right) or _leafwise(structural_equal, left, right, known)


def is_large(ty: tvm.ir.Type) -> bool:
    return paths(ty) > LARGE


def is_narrower(offered: tvm.ir.Type, wanted: tvm.ir.Type) -> bool:
    """Whether type `offered` tells all that `wanted` does, and places its tensors alike."""
    return _leafwise(_is_narrower_leaf, offered, wanted)


def _is_narrower_leaf(offered: tvm.ir.Type, wanted: tvm.ir.Type) -> bool:
    if is_missing(offered) or is_missing(wanted):
        return False
    # A tensor with no device may still be given one, and not the one that its duplicate has.
    devices = getattr(offered, "vdevice", None), getattr(wanted, "vdevice", None)
    return structural_equal(*devices) and bool(wanted.is_base_of(offered))


def _leafwise(
    holds: Callable[[Any, Any], bool],
    left: tvm.ir.Type,
    right: tvm.ir.Type,
    known: set[tuple[int, int]] | None = None,
) -> bool:
    """Tuple types share their parts, which TVM would compare once for each path."""
    if type(left) not in COMPOUND:
        return holds(left, right)
    known = set() if known is None else known
    # Each pair comes with its test. Large functions pass only if their parts are identical.
    pending, seen = [(holds, left, right)], set()
    while pending:
        test, left, right = pending.pop()
        pair = handle(left), handle(right)
        if pair[0] == pair[1] or pair in known or (test, pair) in seen:
            continue
        seen.add((test, pair))
        if type(left) is type(right) is relax.FuncType and is_large(left) and is_large(right):
            if left.purity != right.purity:
                return False
            test = structural_equal
        elif not (type(left) is type(right) is tvm.ir.TupleType):
            if not test(left, right):
                return False
            continue
        lefts, rights = parts_of(left) or [], parts_of(right) or []
        if len(lefts) != len(rights):
            return False
        pending += zip(repeat(test), lefts, rights, strict=False)
    known.update(pair for _, pair in seen)
    return True
