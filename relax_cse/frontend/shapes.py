"""Fixes the shapes of dynamic inputs."""

import operator
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tvm
from tvm import relax

from relax_cse.analysis import types
from relax_cse.ir.program import entry_points
from relax_cse.support.errors import InputError, explained

Shape = tuple[int, ...]


def as_shapes(given: Any) -> dict[str, Shape]:
    try:
        shapes = {name: tuple(map(operator.index, shape)) for name, shape in given.items()}
    except (AttributeError, TypeError):
        raise TypeError(f"shapes must map names to lists of sizes, not {given!r}") from None
    if any(size < 0 for shape in shapes.values() for size in shape):
        raise InputError(f"shapes must have no negative size, but is {given!r}")
    return shapes


def by_input(
    shapes: Mapping[str, Shape], inputs: Collection[str], is_strict: bool
) -> dict[str, Shape]:
    """`shapes`, under the names that `inputs` have. The variable of `x.1` is `x_1`."""

    def spelling(name: str) -> str:
        return re.sub(r"\W", "_", re.sub(r"^input_(?=[^A-Za-z_])", "", name)).lower()

    alike, found = {spelling(name): name for name in inputs}, {}
    for name, shape in shapes.items():
        if (own := name if name in inputs else alike.get(spelling(name))) is not None:
            found[own] = shape
        elif is_strict:
            listed = ", ".join([*inputs][:20]) or "none"
            raise InputError(f"--shape names `{name}`, but the inputs are {listed}")
    return found


def check_fit(name: str, shape: Shape, declared: Sequence[Any], sizes: dict[Any, Any]) -> None:
    """`declared` has a number, a symbol or None for each axis. `sizes` gains the symbols."""
    if len(shape) != len(declared):
        raise InputError(f"--shape gives `{name}` {len(shape)} axes, but it has {len(declared)}")
    for axis, (size, have) in enumerate(zip(shape, declared, strict=True)):
        fixed = have if isinstance(have, int | None) else sizes.setdefault(have, size)
        if fixed not in (None, size):
            raise InputError(
                f"--shape gives axis {axis} of `{name}` size {size}, but it is {fixed}"
            )


def specialise(mod: tvm.IRModule, shapes: Mapping[str, Shape], is_strict: bool) -> tvm.IRModule:
    public = entry_points(mod)
    tensors = (param for each in public.values() for param in each.params if _is_tensor(param))
    shapes = by_input(shapes, dict.fromkeys(str(param.name) for param in tensors), is_strict)
    for name, function in public.items():
        given = [(each, shapes[each.name]) for each in function.params if each.name in shapes]
        sizes: dict[Any, int] = {}
        for param, shape in given:
            check_fit(param.name, shape, _declared(param.ty, len(shape)), sizes)
        if sizes:
            with explained("TVM cannot apply --shape"):
                mod = relax.transform.BindSymbolicVars(sizes, name)(mod)
        for param in mod[name].params:
            if param.name in shapes and types.static_extents(param.ty) != [*shapes[param.name]]:
                raise InputError(f"--shape cannot fix `{param.name}`, whose type is {param.ty}")
    return mod


def _is_tensor(param: relax.Var) -> bool:
    return type(param.ty) is relax.TensorType


def _declared(ty: Any, rank: int) -> list[Any]:
    sizes = types.extents(ty)
    if sizes is None:
        return [None] * rank
    return [
        int(size) if type(size) is tvm.tirx.IntImm else size if type(size) is relax.Var else None
        for size in sizes
    ]
