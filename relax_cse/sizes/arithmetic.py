"""A size is an integer, or an expression of symbols. Each test here is true only if proved."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import tvm
from tvm import tirx

from relax_cse.ir import ffi

Size: TypeAlias = int | tvm.ir.Expr

NOMINAL_SIZE = 128
"""What estimates and schedules take a symbol to be."""


def simplified(size: Size) -> Size:
    """An integer, if `size` comes to one."""
    if not isinstance(size, int | tirx.IntImm):
        size = tvm.sym.Analyzer().simplify(size)
    return int(size.value) if isinstance(size, tirx.IntImm) else size


def equal(left: Size, right: Size) -> bool:
    if type(left) is tirx.IntImm:
        left = left.value  # type: ignore[union-attr]
    if type(right) is tirx.IntImm:
        right = right.value  # type: ignore[union-attr]
    if type(left) is int and type(right) is int:
        return left == right
    if type(left) is int or type(right) is int:
        symbolic = right if type(left) is int else left
        return type(symbolic) is not tvm.ir.Var and _is_zero(simplified(left - right))
    return ffi.structural_equal(left, right) or bool(
        tvm.sym.Analyzer().can_prove_equal(left, right)
    )


def _is_zero(size: Size) -> bool:
    return type(size) is int and size == 0


def all_equal(left: Sequence[Size], right: Sequence[Size]) -> bool:
    return len(left) == len(right) and all(
        one is other or equal(one, other) for one, other in zip(left, right, strict=True)
    )


def are_ones(sizes: Sequence[Size]) -> bool:
    return all(equal(size, 1) for size in sizes)


def at_most(left: Size, right: Size, is_size: Callable[[tvm.ir.Var], bool]) -> bool:
    """`is_size` tells the symbols, which are never negative, from other scalar variables."""
    if type(left) is int and type(right) is int:
        return left <= right
    analyzer, excess = tvm.sym.Analyzer(), left - right
    for symbol in filter(is_size, ffi.collect(excess, tvm.ir.Var)):
        analyzer.update(symbol, tvm.sym.ConstIntBound(0, 2**62), True)
    return bool(analyzer.can_prove(excess <= 0))


def evaluated(size: Size, values: Mapping[int, int], default: int | None = None) -> int | None:
    """With the `values` of its symbols, by handle. None if it does not come to an integer."""
    if not isinstance(size, int | tirx.IntImm):
        symbols = {ffi.handle(symbol): symbol for symbol in ffi.collect(size, tvm.ir.Var)}
        numbers = {
            key: tirx.IntImm(symbol.ty.dtype, value)
            for key, symbol in symbols.items()
            if (value := values.get(key, default)) is not None
        }
        size = ffi.substitute(size, numbers)
    found = simplified(size)
    return found if isinstance(found, int) else None


def nominal(size: Size) -> int:
    if type(size) is int:
        return size
    found = evaluated(size, {}, NOMINAL_SIZE)
    return NOMINAL_SIZE if found is None else max(0, found)
