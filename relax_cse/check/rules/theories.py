"""What the elementwise ops mean, as terms for the solver: IEEE floats or reals, and bit-vectors."""

import functools
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import z3

_FORMATS = {"float16": (5, 11), "bfloat16": (8, 8), "float32": (8, 24), "float64": (11, 53)}
_NEAREST = z3.RNE()
_ROUNDINGS = {"floor": z3.RTN(), "ceil": z3.RTP(), "trunc": z3.RTZ(), "round": _NEAREST}
_ORDERS = {
    "less": (operator.lt, z3.ULT),
    "less_equal": (operator.le, z3.ULE),
    "greater": (operator.gt, z3.UGT),
    "greater_equal": (operator.ge, z3.UGE),
}
_BITS: dict[str, Callable[..., Any]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
_TRUTHS = {"and": z3.And, "or": z3.Or, "xor": z3.Xor, "not": z3.Not}
_RING = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
# Whether NaNs fare as in TVM's kernels. It is left free, so that a proof holds either way.
_IS_LOWERED = z3.Bool("is_lowered")


class NotProvable(Exception):
    """Says what the proof cannot cover."""


class Theory:
    """`conditions` gathers what must hold for the terms so far to be defined."""

    def __init__(self, uses_reals: bool) -> None:
        self._uses_reals = uses_reals
        self.conditions: list[z3.BoolRef] = []
        self.facts: list[z3.BoolRef] = []  # of the functions that are otherwise left open

    def sort(self, dtype: str) -> z3.SortRef:
        if dtype in _FORMATS:
            return z3.RealSort() if self._uses_reals else z3.FPSort(*_FORMATS[dtype])
        return z3.BoolSort() if dtype == "bool" else z3.BitVecSort(8 * np.dtype(dtype).itemsize)

    def number(self, value: float, dtype: str) -> z3.ExprRef:
        if dtype not in _FORMATS:
            return (
                z3.BoolVal(bool(value))
                if dtype == "bool"
                else z3.BitVecVal(int(value), self.sort(dtype))
            )
        stored = np.asarray(value).astype(dtype)
        if not self._uses_reals:
            bits = z3.BitVecVal(int(stored.view(f"u{stored.itemsize}")), 8 * stored.itemsize)
            return z3.simplify(z3.fpBVToFP(bits, self.sort(dtype)))
        if not np.isfinite(stored):
            raise NotProvable("the reals have no infinity and no NaN")
        return z3.RealVal(Fraction(float(stored)))

    def apply(self, name: str, dtype: str, *args: z3.ExprRef) -> z3.ExprRef:
        """`name` is that of an op without "relax.", and `dtype` is that of its last operand."""
        x, zero = args[0], self.number(0, dtype)
        kind, _, verb = name.partition("_")
        if name == "where":
            return z3.If(*args)
        is_arithmetic = name in _RING or name == "negative"
        is_misfit = {"logical": dtype != "bool", "bitwise": dtype in _FORMATS}.get(kind)
        if (
            is_misfit
            or (verb == "shift" and "int" not in dtype)
            or (is_arithmetic and dtype == "bool")
        ):
            self.conditions.append(z3.BoolVal(False))  # TVM gives it a type, and no kernel
            return x
        if kind in ("logical", "bitwise") and dtype == "bool":
            return _TRUTHS[verb](*args)
        if kind == "bitwise":
            return _BITS[verb](*args)
        if name in ("equal", "not_equal"):
            are_equal = z3.fpEQ(*args) if z3.is_fp(x) else x == args[1]
            is_hidden = z3.And(_IS_LOWERED, z3.Or(*map(_is_nan, args)))
            return are_equal if name == "equal" else z3.Not(z3.Or(are_equal, is_hidden))
        if name == "nn.relu":
            return self.apply("maximum", dtype, x, zero)
        if name in ("maximum", "minimum"):
            wins = self.apply("greater" if name == "maximum" else "less", dtype, *args)
            return z3.If(z3.Or(wins, z3.And(_is_nan(x), z3.Not(_IS_LOWERED))), *args)
        if dtype == "bool":  # false and true are ordered as 0 and 1
            result = self.apply(name, "uint8", *(self.cast(x, dtype, "uint8") for x in args))
            return result if z3.is_bool(result) else result != 0
        if name in _ORDERS:
            return _ORDERS[name][dtype.startswith("u")](*args)
        if name == "square" and z3.is_bv(x) and z3.is_app_of(x, z3.Z3_OP_ITE):
            condition, one, other = x.children()  # apart, each product simplifies
            return z3.If(condition, one * one, other * other)
        if name == "square":
            return self.apply("multiply", dtype, x, x)
        if name == "negative":
            return -x
        if z3.is_fp(x):
            return self._of_floats(name, *args)
        if name in _RING:
            return _RING[name](*args)
        if name == "abs":
            return z3.If(self.apply("less", dtype, x, zero), -x, x)
        return (
            self._of_reals(name, *args) if z3.is_real(x) else self._of_integers(name, dtype, *args)
        )

    def cast(self, x: z3.ExprRef, old: str, new: str) -> z3.ExprRef:
        sort, is_signed = self.sort(new), not old.startswith("u")
        if old == new:
            return x
        if old == "bool":
            return z3.If(x, self.number(1, new), self.number(0, new))
        if new == "bool":
            return z3.Not(self.apply("equal", old, x, self.number(0, old)))
        if "int" in old and "int" in new:
            more = sort.size() - x.size()
            extend = z3.SignExt if is_signed else z3.ZeroExt
            return extend(more, x) if more >= 0 else z3.Extract(sort.size() - 1, 0, x)
        if self._uses_reals:
            return x if z3.is_real(x) and new in _FORMATS else self._open(f"to_{new}", sort, x)
        if "int" in old:
            return (z3.fpSignedToFP if is_signed else z3.fpUnsignedToFP)(_NEAREST, x, sort)
        if new in _FORMATS:
            return z3.fpFPToFP(_NEAREST, x, sort)
        whole, limits = (
            z3.fpFPToFP(_NEAREST, z3.fpRoundToIntegral(z3.RTZ(), x), z3.Float64()),
            np.iinfo(new),
        )
        self.conditions += [whole >= float(limits.min), whole < float(limits.max) + 1]
        return (z3.fpToUBV if new.startswith("u") else z3.fpToSBV)(z3.RTZ(), x, sort)

    def _of_floats(self, name: str, x: z3.FPRef, y: z3.FPRef = None) -> z3.ExprRef:
        if name in ("add", "subtract"):
            terms = map(z3.simplify, (x, y if name == "add" else -y))
            return z3.fpAdd(_NEAREST, *sorted(terms, key=str))
        if name in ("multiply", "divide"):
            # Rounding to nearest ignores the sign. Saying so spares the solver a whole multiplier.
            sizes = [_magnitude(x), _magnitude(y)]
            is_product = name == "multiply"
            size = (
                z3.fpMul(_NEAREST, *sorted(sizes, key=str))
                if is_product
                else z3.fpDiv(_NEAREST, *sizes)
            )
            return z3.If(z3.fpIsNegative(x) == z3.fpIsNegative(y), size, -size)
        if name in _ROUNDINGS:
            return z3.fpRoundToIntegral(_ROUNDINGS[name], x)
        known: dict[str, Callable[..., Any]] = {
            "abs": z3.fpAbs,
            "isnan": z3.fpIsNaN,
            "isinf": z3.fpIsInf,
            "isfinite": lambda x: z3.Not(z3.Or(z3.fpIsNaN(x), z3.fpIsInf(x))),
            "sqrt": functools.partial(z3.fpSqrt, _NEAREST),
            "cos": lambda x: self._open("cos", x.sort(), _magnitude(x)),
        }
        if name == "power":
            return z3.If(y == z3.FPVal(1, y.sort()), x, self._open(name, x.sort(), x, y))
        return known[name](x) if name in known else self._open(name, x.sort(), x, y)

    def _of_reals(self, name: str, x: z3.ArithRef, y: z3.ArithRef = None) -> z3.ExprRef:
        if name == "divide":
            self.conditions.append(y != 0)
            return x / y
        if name in ("sqrt", "rsqrt"):
            root = self._open("sqrt", x.sort(), x)
            self.conditions.append(x >= 0)
            self.facts.append(z3.Implies(x >= 0, z3.And(root >= 0, root * root == x)))
            return root if name == "sqrt" else self._of_reals("divide", z3.RealVal(1), root)
        if name in ("isnan", "isinf", "isfinite"):
            return z3.BoolVal(name == "isfinite")
        result = self._open(name, x.sort(), x, y)
        if name == "exp":
            self.facts += [result > 0, self._open("log", x.sort(), result) == x]
        if name == "log":
            self.conditions.append(x > 0)
            self.facts.append(z3.Implies(x > 0, self._open("exp", x.sort(), result) == x))
        return result

    def _of_integers(
        self, name: str, dtype: str, x: z3.BitVecRef, y: z3.BitVecRef = None
    ) -> z3.ExprRef:
        is_signed = not dtype.startswith("u")
        if name in _ROUNDINGS:
            return x
        if name in ("left_shift", "right_shift"):
            self.conditions.append(z3.ULT(y, x.size()))
            return x << y if name == "left_shift" else x >> y if is_signed else z3.LShR(x, y)
        if name in ("divide", "floor_divide", "mod", "floor_mod"):
            self.conditions.append(y != 0)
            if not is_signed:
                return (z3.UDiv if name.endswith("divide") else z3.URem)(x, y)
            self.conditions.append(z3.BVSDivNoOverflow(x, y))
            results = {"divide": x / y, "mod": z3.SRem(x, y), "floor_mod": x % y}
            return _floored(x, y) if name == "floor_divide" else results[name]
        if name == "power":
            return z3.If(y == 1, x, self._open(name, x.sort(), x, y))
        return self._open(name, z3.BoolSort() if name.startswith("is") else x.sort(), x, y)

    def _open(self, name: str, sort: z3.SortRef, *args: z3.ExprRef | None) -> z3.ExprRef:
        """All that is known of such a function is that it is one."""
        given = [each for each in args if each is not None]
        return z3.Function(name, *(each.sort() for each in given), sort)(*given)


def _magnitude(x: z3.FPRef) -> z3.FPRef:
    while z3.is_app_of(x, z3.Z3_OP_FPA_NEG) or z3.is_app_of(x, z3.Z3_OP_FPA_ABS):
        x = x.arg(0)
    return z3.simplify(z3.fpAbs(x))


def _floored(x: z3.BitVecRef, y: z3.BitVecRef) -> z3.BitVecRef:
    return z3.If(z3.SRem(x, y) == x % y, x / y, x / y - 1)


def _is_nan(x: z3.ExprRef) -> z3.BoolRef:
    return z3.fpIsNaN(x) if z3.is_fp(x) else z3.BoolVal(False)
