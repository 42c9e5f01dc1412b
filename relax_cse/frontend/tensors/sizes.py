"""Integers that depend on the sizes of inputs, in a form in which equal ones compare equal.

TVM's analyser has no normal form for products, and cannot show that `n // 2 <= n`. An importer asks
both of nearly every reshape and slice. So a size is a polynomial here, whose variables are symbols
and such terms as `min(n, 512)`. A condition is a size that is 0 or 1.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeAlias

from relax_cse.support.errors import NeedsNumber

LARGEST = 1 << 48  # no axis is longer, so a slice that ends beyond it takes the rest
_PROOF_DEPTH = 3

Dim: TypeAlias = "int | Size"
Range: TypeAlias = tuple[int, int]
_Product: TypeAlias = "tuple[Atom, ...]"

MEANINGS: dict[str, Callable[..., int]] = {
    "div": lambda a, b: a // (b or 1),
    "min": min,
    "max": max,
    "natural": lambda a: int(a >= 0),
    "zero": lambda a: int(a == 0),
    "select": lambda condition, a, b: a if condition else b,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}


@dataclasses.dataclass(eq=False, frozen=True)
class Atom:
    """A symbol, if it has no `args`. Otherwise `name` is a key of `MEANINGS`."""

    name: str
    args: tuple[Dim, ...] = ()
    serial: int = dataclasses.field(default_factory=itertools.count().__next__)

    @functools.cached_property
    def symbols(self) -> frozenset["Atom"]:
        return frozenset(symbols(*self.args) if self.args else [self])

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.args))})" if self.args else self.name


class Size:
    """A polynomial that is not a constant. Constants are Python's integers."""

    def __init__(self, terms: dict[_Product, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        """Whether they are the same polynomial. `equal` gives the condition."""
        return isinstance(other, Size) and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Size):
            return NotImplemented
        return _polynomial([*self.terms.items(), *terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Size):
            return NotImplemented
        pairs = itertools.product(self.terms.items(), terms(other).items())
        return _polynomial((left + right, a * b) for (left, a), (right, b) in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return _divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: int) -> Dim:
        return other - self * (other // self)

    def __index__(self) -> NoReturn:
        raise NeedsNumber(f"it needs a fixed number where the model has `{self}`")

    __bool__ = __index__

    def __repr__(self) -> str:
        parts = (
            " * ".join(map(str, product if factor == 1 and product else (factor, *product)))
            for product, factor in self.terms.items()
        )
        return " + ".join(parts).replace("+ -", "- ")[:200]


@dataclasses.dataclass
class _Knowledge:
    atoms: dict[tuple[str, tuple[Dim, ...]], Atom]
    ranges: dict[Dim, Range]  # of polynomials without a constant term
    cache: dict[Atom, Range]


_knowledge: contextvars.ContextVar[_Knowledge] = contextvars.ContextVar("knowledge of sizes")


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """What is assumed within the block is forgotten after it."""
    outer = _knowledge.get(_Knowledge({}, {}, {}))
    token = _knowledge.set(_Knowledge(outer.atoms, dict(outer.ranges), {}))
    try:
        yield
    finally:
        _knowledge.reset(token)


def symbol(name: str) -> Size:
    """A new number from 0 up, which is independent of all others."""
    return of_atom(Atom(name))


def of_atom(atom: Atom) -> Size:
    return Size({(atom,): 1})


def as_atom(size: Dim) -> Atom | None:
    match [*terms(size).items()]:
        case [((atom,), 1)]:
            return atom
    return None


def terms(size: Dim) -> dict[_Product, int]:
    return size.terms if isinstance(size, Size) else {(): operator.index(size)}


def atoms(*sizes: Dim) -> list[Atom]:
    return [*dict.fromkeys(atom for size in sizes for product in terms(size) for atom in product)]


def symbols(*sizes: Dim) -> set[Atom]:
    return {each for atom in atoms(*sizes) for each in atom.symbols}


def is_polynomial(size: Dim) -> bool:
    """Whether it is one in symbols alone."""
    return not any(atom.args for atom in atoms(size))


def evaluate(size: Dim, values: dict[Atom, int]) -> int:
    """`values` has each symbol, and gains the other atoms."""
    for atom in atoms(size):
        if atom not in values:
            values[atom] = MEANINGS[atom.name](*(evaluate(arg, values) for arg in atom.args))
    return sum(
        factor * math.prod(values[atom] for atom in product)
        for product, factor in terms(size).items()
    )


def product(sizes: Iterable[Dim]) -> Dim:
    return functools.reduce(operator.mul, sizes, 1)


def minimum(a: Dim, b: Dim) -> Dim:
    return a if _is_natural(b - a) else b if _is_natural(a - b) else _apply("min", *_sorted([a, b]))


def maximum(a: Dim, b: Dim) -> Dim:
    return b if _is_natural(b - a) else a if _is_natural(a - b) else _apply("max", *_sorted([a, b]))


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return -(-a // b)


def less_equal(a: Dim, b: Dim) -> Dim:
    if _is_natural(b - a) or _is_natural(a - b - 1):
        return int(_is_natural(b - a))
    return b - a + 1 if _is_condition(b - a + 1) else _apply("natural", b - a)


def less(a: Dim, b: Dim) -> Dim:
    return less_equal(a + 1, b)


def equal(a: Dim, b: Dim) -> Dim:
    if _is_natural(a - b - 1) or _is_natural(b - a - 1):
        return 0
    if _is_natural(a - b) and _is_natural(b - a):
        return 1
    for condition in a - b + 1, b - a + 1:
        if _is_condition(condition):
            return condition
    return _apply("zero", _sorted([a - b, b - a])[0])


def either(a: Dim, b: Dim) -> Dim:
    return maximum(a, b)


def select(condition: Dim, a: Dim, b: Dim) -> Dim:
    if isinstance(condition, int) or a == b:
        return b if condition == 0 else a
    return _apply("select", condition, a, b)


def broadcast(a: Dim, b: Dim) -> Dim:
    """Whichever is not 1. Taking in a size for a second time changes nothing."""
    parts: dict[Dim, None] = {}
    for size in a, b:
        atom = as_atom(size)
        is_nested = atom and atom.args and atom.name == "broadcast"
        parts |= dict.fromkeys(atom.args if atom and is_nested else [size])
    return _apply("broadcast", *_sorted(parts))


def assume(condition: Dim) -> None:
    """Take note of a condition that holds from here on, where it bounds a polynomial."""
    for atom, holds in (as_atom(condition), True), (as_atom(1 - condition), False):
        if atom is None or not atom.args or atom.name not in ("natural", "zero"):
            continue
        for size in (atom.args[0], -atom.args[0]) if atom.name == "zero" else atom.args:
            if holds:
                assume_natural(size)
            elif atom.name == "natural":
                assume_natural(-size - 1)
            elif _is_natural(size):
                assume_natural(size - 1)


def assume_natural(size: Dim) -> None:
    known, constant = _knowledge.get(), terms(size).get((), 0)
    low, high = bounds(size - constant)
    if low < -constant <= high:
        known.ranges[size - constant] = -constant, high
        known.ranges[constant - size] = -high, constant
        known.cache.clear()
        atom = as_atom(size - constant)
        if atom and atom.name == "div" and atom.args and isinstance(atom.args[1], int):
            assume_natural(atom.args[0] + constant * atom.args[1])


def _is_condition(size: Dim) -> bool:
    atom = as_atom(size) or as_atom(1 - size)
    return atom is not None and bool(atom.args) and atom.name in ("natural", "zero")


def bounds(size: Dim) -> Range:
    low = high = constant = terms(size).get((), 0)
    for factors, factor in terms(size - constant).items():
        ends = functools.reduce(_times, map(_atom_bounds, factors), (factor, factor))
        low, high = low + ends[0], high + ends[1]
    if stated := _knowledge.get().ranges.get(size - constant):
        return max(low, stated[0] + constant), min(high, stated[1] + constant)
    return low, high


def _times(a: Range, b: Range) -> Range:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def _atom_bounds(atom: Atom) -> Range:
    known = _knowledge.get()
    if atom not in known.cache:
        low, high = _defined_bounds(atom)
        stated = known.ranges.get(of_atom(atom), (low, high))
        known.cache[atom] = max(low, stated[0]), min(high, stated[1])
    return known.cache[atom]


def _defined_bounds(atom: Atom) -> Range:
    if not atom.args:
        return 0, LARGEST
    lows, highs = zip(*map(bounds, atom.args[atom.name == "select" :]), strict=True)
    match atom.name:
        case "natural" | "zero":
            return 0, 1
        case "min" | "max":
            return MEANINGS[atom.name](lows), MEANINGS[atom.name](highs)
        case "div" if lows[1] >= 0:
            corners = [a // max(b, 1) for a in (lows[0], highs[0]) for b in (lows[1], highs[1])]
            return min(corners), max(corners)
        case "div":
            return -(largest := max(-lows[0], highs[0])), largest
    return min(lows), max(highs)


def _is_natural(size: Dim, depth: int = _PROOF_DEPTH) -> bool:
    """Whether `size >= 0` can be shown: by bounds, or by opening an atom that it is linear in."""
    if isinstance(size, int):
        return size >= 0
    low, high = bounds(size)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    linear = [key[0] for key in size.terms if len(key) == 1 and key[0].args]
    if not linear:
        return False
    atom = linear[-1]  # the newest, which may be defined by the others
    factor = size.terms[atom,]
    rest, args = size - factor * of_atom(atom), atom.args
    if atom.name == "div" and isinstance(args[1], int):
        worst = args[0] - args[1] + 1 if factor > 0 else args[0]
        return _is_natural(rest * args[1] + factor * worst + args[1] - 1, depth - 1)
    if atom.name not in ("min", "max", "select"):
        return False
    one_suffices = atom.name == ("max" if factor > 0 else "min")
    proofs = (_is_natural(rest + factor * arg, depth - 1) for arg in args[-2:])
    return any(proofs) if one_suffices else all(proofs)


def _divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Size):
        exact = _exact_quotient(a, b)
        return _apply("div", a, b) if exact is None else exact
    if b <= 0:
        return -a // -b if b else 1 // b
    whole = _polynomial((key, n // b) for key, n in terms(a).items() if n % b == 0 or not key)
    rest = a - whole * b
    low, high = bounds(rest)
    if low // b == high // b:
        return whole + low // b
    common = math.gcd(b, *(factor for key, factor in terms(rest).items() if key))
    rest, b = _polynomial((key, n // common) for key, n in terms(rest).items()), b // common
    inner = as_atom(rest - (offset := terms(rest).get((), 0)))
    if inner and inner.args and inner.name == "div" and isinstance(inner.args[1], int):
        return whole + (inner.args[0] + offset * inner.args[1]) // (inner.args[1] * b)
    return whole + _apply("div", rest, b)


def _exact_quotient(a: Dim, b: Size) -> "Dim | None":
    """Long division. The last term of a polynomial leads it."""
    quotient: Dim = 0
    divisor, by = [*b.terms.items()][-1]
    while a != 0:
        leading, factor = [*terms(a).items()][-1]
        if factor % by or any(leading.count(atom) < divisor.count(atom) for atom in divisor):
            return None
        left = [*leading]
        for atom in divisor:
            left.remove(atom)
        term = _polynomial([(tuple(left), factor // by)])
        quotient, a = quotient + term, a - term * b
    return quotient


def _apply(name: str, *args: Dim) -> Size:
    return of_atom(_knowledge.get().atoms.setdefault((name, args), Atom(name, args)))


def _polynomial(parts: Iterable[tuple[_Product, int]]) -> Dim:
    sums: defaultdict[_Product, int] = defaultdict(int)
    for factors, factor in parts:
        sums[tuple(sorted(factors, key=lambda atom: atom.serial))] += factor
    kept = {key: sums[key] for key in sorted(sums, key=_rank) if sums[key]}
    return Size(kept) if any(kept) else kept.get((), 0)


def _rank(factors: _Product) -> tuple[int, list[int]]:
    return len(factors), [atom.serial for atom in factors]


def _sorted(sizes: Iterable[Dim] | Mapping[Dim, Any]) -> list[Dim]:
    return sorted(sizes, key=lambda size: [(_rank(key), n) for key, n in terms(size).items()])
