"""The values that a function's symbolic sizes take in generated calls."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax, tirx

from relax_cse.analysis.types import extents
from relax_cse.frontend.formulas import Unreadable, formula
from relax_cse.ir import ffi
from relax_cse.ir.ffi import collect, handle
from relax_cse.ir.program import SIZE_RANGES, USUAL_SIZES
from relax_cse.sizes.arithmetic import evaluated


def estimate(extent: Any, known: Mapping[int, int], otherwise: int) -> int:
    if isinstance(extent, tirx.IntImm):
        return int(extent.value)
    values = {key: known.get(key, otherwise) for key in ffi.variables(extent)}
    return abs(evaluated(extent, values) or otherwise)


def alike(function: relax.Function, length: int, batch: int) -> dict[str, int]:
    found = {str(symbol.name): length for symbol in symbols(function)}
    for shape in (extents(param.ty) or () for param in function.params):
        if len(shape) > 1 and isinstance(shape[0], tvm.ir.Var):
            found[str(shape[0].name)] = batch
    usual = function.attrs.get(USUAL_SIZES, {})
    return {name: size for name, size in found.items() if name not in usual}


def symbols(function: relax.Function) -> list[Any]:
    found = collect(list(function.params), tvm.ir.Var)
    return [*{handle(var): var for var in found if _is_size(var)}.values()]


def _is_size(var: Any) -> bool:
    return isinstance(var.ty, tvm.ir.PrimType) and "int" in str(var.ty.dtype)


def trial_sizes(function: relax.Function, first: int, given: Mapping[str, int]) -> dict[int, int]:
    """Distinct, so that a mix-up of two shows, but as any labels say, and within stated bounds."""
    usual, sizes, named = function.attrs.get(USUAL_SIZES, {}), {}, {}
    for index, symbol in enumerate(x for x in symbols(function) if x.name not in usual):
        name, size = str(symbol.name), first + 2 * index
        low, high = size_range(function, name)
        size += low if size < low else 0
        size = size if size <= high else max(high - first % 2, low)
        sizes[handle(symbol)] = named[name] = given.get(name, size)
    for symbol in (x for x in symbols(function) if x.name in usual):
        try:
            size = max(formula(str(usual[symbol.name]), named.get), 0)
        except Unreadable:
            size = first
        sizes[handle(symbol)] = given.get(symbol.name, size)
    return sizes


def size_range(function: relax.Function, name: str) -> tuple[int, int]:
    lower, upper = (function.attrs.get(f"tir_var_{end}_bound", {}) for end in ("lower", "upper"))
    stated = function.attrs.get(SIZE_RANGES, {})
    low, high = stated.get(name, (lower.get(name, 0), upper.get(name, 1 << 62)))
    return int(low), int(high)
