"""Exact numbers for literals, types and attributes.

`structural_equal` will not do here: it takes all NaNs for one, ignores a tensor's device, lets
types rebind outer symbols, and knows nothing of variables that hold equal values.
"""

import functools
import struct
from collections.abc import Callable, Hashable
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_cse.analysis import scalars
from relax_cse.analysis.scalars import Polynomial
from relax_cse.ir.ffi import field_names, handle, items
from relax_cse.support import trampoline
from relax_cse.support.trampoline import Recursive

_IntImm, _Constant = tirx.IntImm, tvm.ir.GenericConst
_INT64 = tvm.ir.PrimType("int64")
_PLAIN = frozenset({type(None), int, bool, str, bytes})
_LEAVES: dict[type, Callable[[Any], Hashable]] = {
    float: struct.Struct("d").pack,
    tvm_ffi.Shape: tuple,
    tvm.runtime.Device: repr,
    tvm.ir.EnvFunc: lambda function: str(function.name),
    tvm.ir.GlobalVar: lambda var: str(var.name_hint),
    relax.ExternFunc: lambda function: str(function.global_symbol),
}
_LISTS = {tvm_ffi.Array: None, relax.ShapeExpr: "values", relax.Tuple: "fields"}
_SIGNS = {tirx.Add: 1, tirx.Sub: -1}
_FULLY_REFLECTED = (tvm.ir.Expr, tvm.ir.Type, tvm.ir.Attrs)
# These hold neither floats nor tensors, so TVM's own comparison is exact.
_STRUCTURAL = (
    tirx.IndexMap,
    tvm.ir.GlobalInfo,
    relax.distributed.Placement,
)


class Incomparable(Exception):
    """The term may have another value each time that it is evaluated."""


class Interner:
    """Gives equal keys one number. Numbers are negative, to stay apart from positions."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}

    def __call__(self, key: object) -> int:
        return self._numbers.setdefault(key, ~len(self._numbers))


class Terms:
    """Two terms get one number only if either could replace the other.

    `variable` maps a variable to its number, or to the literal that it is bound to. `tensor`
    maps a constant tensor to a key.
    """

    def __init__(
        self, intern: Interner, variable: Callable[[Any], Any], tensor: Callable[[Any], Hashable]
    ) -> None:
        self._intern = intern
        self._variable = variable
        self._tensor = tensor
        # By handle. Each entry holds its object, which keeps the handle valid.
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._integers: dict[tuple[int, int], int] = {}  # by value and handle of the type
        self._polynomials: dict[int, Polynomial] = {}  # by number, of sums and products
        self._int64 = self.number(_INT64)

    def number(self, term: Any) -> int:
        """Raises `Incomparable` if `term` holds an opaque scalar."""
        cls = type(term)
        if cls in _LISTS and handle(term) not in self._numbers:
            # A short cut for lists of integers, which need no recursion.
            elements = _elements(term)
            if {*map(type, elements)} <= {int, _IntImm}:
                key = (cls, *map(self._quick, elements))
                return self._remember(term, self._intern(key))
        return self._quick(term) or trampoline.run(self._compound(term))

    def tuple_number(self, fields: list[Any]) -> int:
        return self._intern((relax.Tuple, *map(self.number, fields)))

    def forget(self, var: relax.Var) -> None:
        """Ask for the number of `var` again when it is next needed."""
        self._numbers.pop(handle(var), None)

    def _quick(self, term: Any) -> int | None:
        """The number of a leaf, or of a term that has been seen before."""
        cls = type(term)
        if cls is _IntImm:
            ty = term.ty
            return self._integers.get((term.value, handle(ty))) or self._integer(term.value, ty)
        if cls in _PLAIN:
            return self._intern((cls, term))
        if cls in _LEAVES:
            return self._intern((cls, _LEAVES[cls](term)))
        if isinstance(term, str):  # TVM's strings and dtypes
            return self._intern((str, str(term)))
        if cls is _Constant and type(ty := term.ty) is relax.TensorType and ty.vdevice is None:
            return self._intern((cls, self._tensor(term.value)))  # the type adds nothing
        if not isinstance(term, tvm_ffi.core.CObject):
            raise Incomparable  # an object of Python's
        known = self._numbers.get(handle(term))
        return known and known[0]

    def _compound(self, term: Any) -> Recursive[int]:
        cls = type(term)
        if cls in (relax.Var, relax.DataflowVar):
            meaning = self._variable(term)
            if type(meaning) is int:
                number = meaning
            else:
                number = self._quick(meaning) or (yield self._compound(meaning))
        elif scalars.is_opaque(term):
            raise Incomparable
        elif (parts := _parts(term)) is None:
            number = self._intern((cls, self._atom(term)))
        else:
            if cls is relax.ShapeExpr:
                parts = [*map(self._simplified, parts)]
            numbers = []
            for part in parts:
                numbers.append(self._quick(part) or (yield self._compound(part)))
            number = self._arithmetic(term, numbers) or self._intern((cls, *numbers))
        return self._remember(term, number)

    def _simplified(self, size: Any) -> Any:
        """TVM's simplifier assumes no overflow, which is true of sizes but not of any scalar."""
        return size if type(size) in (_IntImm, relax.Var) else self._analyzer.simplify(size)

    @functools.cached_property
    def _analyzer(self) -> Any:
        return tvm.sym.Analyzer()

    def _remember(self, term: Any, number: int) -> int:
        self._numbers[handle(term)] = number, term
        return number

    def _atom(self, term: Any) -> Hashable:
        if isinstance(term, tvm_ffi.Tensor):
            return self._tensor(term)
        if isinstance(term, _STRUCTURAL):
            return tvm_ffi.StructuralKey(term)  # type: ignore[no-any-return]
        return int(handle(term))  # it may have state that reflection does not show

    def _integer(self, value: int, ty: tvm.ir.Type) -> int:
        number = self._integers[value, handle(ty)] = self._intern((_IntImm, value, self.number(ty)))
        if self.number(ty) == self._int64:
            self._polynomials[number] = {(): value} if value else {}
        return number

    def _arithmetic(self, term: Any, numbers: list[int]) -> int | None:
        """The number of an int64 term's normal form, which holds under wrap-around too."""
        cls = type(term)
        if not (cls in _SIGNS or cls is tirx.Mul) or self.number(term.ty) != self._int64:
            return None
        left, right = (self._polynomials.get(each, {(each,): 1}) for each in numbers[:2])
        if cls is tirx.Mul:
            result = scalars.multiply(left, right)
        else:
            result = scalars.add(left, right, _SIGNS[cls])
        return None if result is None else self._polynomial(result)

    def _polynomial(self, polynomial: Polynomial) -> int:
        if polynomial.keys() <= {()}:
            return self._integer(polynomial.get((), 0), _INT64)
        (factors, coefficient), *others = polynomial.items()
        if len(factors) == coefficient == 1 and not others:
            return factors[0]
        number = self._intern(frozenset(polynomial.items()))
        self._polynomials[number] = polynomial
        return number


def _elements(term: Any) -> list[Any]:
    field = _LISTS[type(term)]
    return items(getattr(term, field) if field else term)


def _parts(term: Any) -> list[Any] | None:
    """All that sets `term` apart from others of its class, or None if that cannot be listed."""
    cls = type(term)
    if cls in _LISTS:
        return _elements(term)
    if cls is tvm.ir.DictAttrs or cls is tvm_ffi.Map:
        entries = sorted(term.items(), key=lambda entry: str(entry[0]))
        return [part for entry in entries for part in entry]
    if cls is not tvm.ir.Op and isinstance(term, _FULLY_REFLECTED):
        return [getattr(term, name) for name in field_names(term)]
    return None
