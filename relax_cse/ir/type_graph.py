"""Types as graphs. After `t = (t, t)` a type has one more part, and twice as many paths.

TVM's checks, comparisons and printer follow every path. What is here visits each part once.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, TypeVar

import tvm
from tvm import relax
from tvm.relax.analysis import definable_tir_vars_in_type

from relax_cse.ir.ffi import handle, items

T = TypeVar("T")

# By handle. Each entry holds its object, which keeps the handle valid.
Known = dict[int, tuple[Any, T]]

COMPOUND = frozenset({tvm.ir.TupleType, relax.FuncType})

LARGE = 1 << 12
"""A type with more paths than this takes TVM tens of milliseconds, and is kept from it."""

INTRACTABLE = 1 << 20
"""One with more than this takes it seconds at each mention, or for ever."""


def parts_of(ty: Any) -> list[Any] | None:
    """The fields of a tuple, or the parameters and the result of a function."""
    if type(ty) is tvm.ir.TupleType:
        return items(ty.fields)
    if type(ty) is relax.FuncType and ty.params is not None:
        return [*items(ty.params), ty.ret]
    return None


def with_parts(ty: Any, parts: list[Any]) -> Any:
    if [*map(handle, parts)] == [*map(handle, parts_of(ty) or ())]:
        return ty
    if type(ty) is tvm.ir.TupleType:
        return tvm.ir.TupleType(parts, ty.span)
    return relax.FuncType(parts[:-1], parts[-1], ty.purity, ty.span)


def fold(
    root: Any, known: Known[T], of_leaf: Callable[[Any], T], of_parts: Callable[[Any, list[T]], T]
) -> T:
    """A value for `root`, made from those of its parts. All of them are kept in `known`."""
    pending: list[tuple[Any, list[Any] | None]] = [(root, None)]
    while pending:
        ty, parts = pending.pop()
        if parts is not None:
            known[handle(ty)] = ty, of_parts(ty, [known[handle(part)][1] for part in parts])
        elif handle(ty) in known:
            continue
        elif (parts := parts_of(ty)) is None:
            known[handle(ty)] = ty, of_leaf(ty)
        else:
            pending += [(ty, parts), *((part, None) for part in parts)]
    return known[handle(root)][1]


def paths(ty: Any, known: Known[int] | None = None) -> int:
    """How many tuples and functions `ty` would hold, if it were written out."""
    return fold(ty, {} if known is None else known, lambda _: 0, lambda _, each: 1 + sum(each))


def definable_symbols(ty: Any, known: Known[list[Any]]) -> list[Any]:
    """The symbols that `ty` would define as a pattern, in order, if none were in scope."""
    return fold(ty, known, lambda leaf: items(definable_tir_vars_in_type(leaf)), _distinct)


def _distinct(_ty: Any, lists: Iterable[list[Any]]) -> list[Any]:
    return [*{handle(each): each for each in chain(*lists)}.values()]
