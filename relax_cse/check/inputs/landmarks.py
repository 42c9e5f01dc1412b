"""The values and sizes at which programs part: ties, constants, the ends of types, and bounds."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from tvm import relax, tirx

from relax_cse.analysis import constants, types
from relax_cse.ir.ffi import collect, field_names, handle, op_name
from relax_cse.ir.read import all_bindings
from relax_cse.ops.facts import facts_of

Row = tuple[tuple[float, int], ...]  # for each of three inputs: a value, and a step to a neighbour

_MOST_CONSTANTS = 32
_MOST_ELEMENTS = 8  # of a constant. A larger one is a weight.
_TIES = 0, 1, -1
_HALVES = 0.5, -0.5, 1.5, 2.5, 2
_LEAST_BOUND, _GREATEST_BOUND = 8, 1 << 17  # the usual sizes pass any bound below these


def numbers(mods: Iterable[tvm.IRModule]) -> list[float]:
    """The few constants that the programs compute with, those of comparisons first."""
    found: dict[float, bool] = {}
    for function in (each for mod in mods for each in mod.functions.values()):
        if not isinstance(function, relax.Function):
            found = dict.fromkeys(_in_kernel(function), False) | found
            continue
        for value in (binding.value for binding in all_bindings(function)):
            is_test = types.dtype_of(value.ty) == "bool"
            for number in _written_in(value):
                found[number] = found.get(number, False) or is_test
    finite = [number for number in found if math.isfinite(number) and number not in _TIES]
    return sorted(finite, key=lambda number: not found[number])[:_MOST_CONSTANTS]


def _written_in(value: relax.Expr) -> list[float]:
    found = []
    for part in value.args if isinstance(value, relax.Call) else [value]:
        if isinstance(part, tirx.FloatImm | tirx.IntImm):
            found.append(part.value)
        elif isinstance(tensor := getattr(part, "value", None), tvm.runtime.Tensor):
            array = constants.as_array(tensor) if tensor.numel() <= _MOST_ELEMENTS else None
            found += [] if array is None or array.dtype == bool else array.ravel().tolist()
    attrs = getattr(value, "attrs", None) if isinstance(value, relax.Call) else None
    fields = (getattr(attrs, name) for name in field_names(attrs)) if attrs is not None else ()
    return found + [each for each in fields if isinstance(each, float)]


def _in_kernel(kernel: Any) -> list[float]:
    return [each.value for each in collect(getattr(kernel, "body", []), tirx.FloatImm)]


def rows(count: int, given: Iterable[float]) -> list[Row]:
    """What to put at one place in each of `count` inputs, so that they meet there."""
    ties = itertools.product(_TIES, repeat=min(count, 3))
    found: list[Row] = [tuple((value, 0) for value in (*tie, *tie, *tie)[:3]) for tie in ties]
    for value in given:
        found += [((value, step),) * 3 for step in (0, 1, -1)] + [((-value, 0),) * 3]
    return found + [((value, 0),) * 3 for value in _HALVES]


def value_of(row: Row, position: int, dtype: str) -> Any:
    """For the input at `position`, or None if `dtype` does not hold it."""
    value, step = row[position % len(row)]
    if "int" in dtype:
        info = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        return round(value) + step if info.min <= round(value) + step <= info.max else None
    with np.errstate(all="ignore"):
        own = np.asarray(value).astype(dtype)
        own = np.nextafter(own, np.asarray(step * math.inf).astype(dtype)) if step else own
    return own if np.isfinite(own.astype(np.float64)) else None


def ends(dtype: str, has_least: bool) -> list[int]:
    """Those of an integer type, and the first numbers that each narrower type cannot hold."""
    info = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    low, high = int(info.min), int(info.max)
    past = [
        number
        for bits in (7, 8, 15, 16, 24, 31, 32, 53)
        for number in (2**bits + 1, -(2**bits) - 1)
    ]
    return [high, low + (not has_least), high - 1, *(each for each in past if low < each < high)]


def bounds(mods: Iterable[tvm.IRModule]) -> list[int]:
    """The numbers that a symbolic size may be cut to or tested against, the greatest first."""
    found: set[float] = set()
    for function in (each for mod in mods for each in mod.functions.values()):
        for value in (binding.value for binding in _bindings(function)):
            parts = value.args if isinstance(value, relax.Call) else [value]
            scalars = [each for each in parts if isinstance(each.ty, tvm.ir.PrimType)]
            if op_name(value) == "relax.strided_slice":
                found.update(each.value for each in collect([*parts][2:], tirx.IntImm))
            elif not facts_of(op_name(value)).takes_shape:
                found.update(each for each in _written_in(value) if isinstance(each, int))
            shapes = [
                each for each in (*parts, getattr(value.ty, "shape", None)) if _is_shape(each)
            ]
            found.update(_tested(scalars + shapes))
    wanted = {abs(int(each)) for each in found}
    return sorted(
        (each for each in wanted if _LEAST_BOUND <= each <= _GREATEST_BOUND), reverse=True
    )


def _bindings(function: Any) -> list[relax.Binding]:
    return all_bindings(function) if isinstance(function, relax.Function) else []


def _is_shape(value: Any) -> bool:
    return isinstance(value, relax.ShapeExpr)


def _tested(formulas: list[Any]) -> list[int]:
    tests = tirx.Min, tirx.Max, tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE, tirx.FloorMod
    distinct = {handle(test): test for test in collect(formulas, *tests)}
    return [each.value for each in collect([*distinct.values()], tirx.IntImm)]
