"""`exp`, `erf`, `tanh`, `sin` and their kin for float32, in arithmetic that vector units have.

LLVM calls the C library for these one element at a time. TVM's `fast_exp` and its kin do not, but
they clamp their results and lose NaNs. These keep all special values, and are within 3 units in the
last place.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from relax_cse.backend.tir.fences import opaque
from relax_cse.ir.ffi import collect, handle, op_name

_EMULATED = re.compile(r"bfloat16|float[468]_")
# TVM's analyser writes each variable out in full, so a chain of functions takes exponential time.
# These are roughly the copies that it then makes of an argument.
_COPIES = {"pow": 3, "sin": 2800, "cos": 2800, "erf": 130}
_COPIES |= dict.fromkeys(["exp", "sigmoid", "tanh"], 60)
_COMPARISONS = tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE
_COPIES_BY_COMPARISON = 12  # for each proof that it tries, it simplifies both sides again
MAX_COPIES = 50_000


def with_vector_math(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    return kernel.with_body(expanded(kernel.body))


def expanded(part: Any) -> Any:
    """What is nested too deep is left to the C library."""

    def outermost(call: Any) -> Any:
        is_due = _copies_by(call) > 1 and copies(call) <= MAX_COPIES
        return tvm_ffi.structural_map(call, (tvm.ir.Call, _expand)) if is_due else call

    rounded = tvm_ffi.structural_map(part, (tvm.ir.Call, _round))
    return tvm_ffi.structural_map(rounded, (tvm.ir.Call, outermost), order="pre")


def copies(part: Any) -> int:
    """The most that expanding it makes of any leaf."""
    known: dict[int, int] = {}
    kinds = tvm.ir.Call, *_COMPARISONS
    calls = [each for each in collect(part, *kinds) if _copies_by(each) > 1]
    for call in reversed(calls):  # inner ones first
        inner = (known.get(handle(each), 1) for each in collect(call, *kinds))
        known[handle(call)] = _copies_by(call) * max(inner, default=1)
    return max(known.values(), default=1)


def _copies_by(call: Any) -> int:
    if isinstance(call, _COMPARISONS):
        return _COPIES_BY_COMPARISON
    return _COPIES.get((op_name(call) or "").removeprefix("tirx."), 1)


def _expand(call: Any) -> Any:
    name = op_name(call)
    is_known = (name in _FUNCTIONS or name == "tirx.pow") and str(call.ty.dtype) == "float32"
    if not is_known or _has_emulated_floats(call):
        return call
    if name != "tirx.pow":
        return _let(call.args[0], _FUNCTIONS[name])
    base, power = call.args
    if isinstance(power, tirx.FloatImm) and power.value in (2, 3):
        return _let(base, lambda x: x * x if power.value == 2 else x * x * x)
    return call


def _has_emulated_floats(call: Any) -> bool:
    """TVM does not lower those in the value of a `Let`, and then takes their bits for integers."""
    leaves = collect(call, tvm.ir.TensorLoad, tvm.ir.Call, tirx.Cast, tirx.FloatImm, tvm.ir.Var)
    return any(_EMULATED.match(str(getattr(each.ty, "dtype", ""))) for each in leaves)


def _fit(
    function: Callable[[float], float], end: float, degree: int, start: float = 0
) -> list[float]:
    """Coefficients, lowest first, of a polynomial that is close to `function` up to `end`."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [start, end])
    return [float(each) for each in series.convert(kind=np.polynomial.Polynomial).coef]


_EXP = [1 / math.factorial(power) for power in range(8)]
_ROUNDER = 1.5 * 2**23  # a sum with this is a whole number, which its last bits then hold
_EXP_NEAR = [1.0, *_fit(lambda x: math.expm1(x) / x if x else 1.0, 0.35, 5, -0.35)]
_ERF_NEAR = _fit(lambda square: math.erf(square**0.5) / square**0.5, 1, 6)
_ERF_FAR = _fit(lambda excess: math.log(math.erfc(1 + excess)), 3, 8)
_TANH_NEAR = _fit(lambda square: math.tanh(square**0.5) / square**0.5, 0.625**2, 5)
# The first part has so few bits that its product with any exponent is exact.
_LN2_HIGH = round(math.log(2) * 2**12) / 2**12
_LN2_LOW = math.log(2) - _LN2_HIGH
_SINE_NEAR = _fit(lambda square: math.sin(square**0.5) / square**0.5, (math.pi / 2) ** 2, 5)
_TURN = "28be60d b939105 4a7f09d 5f47d4d 377036d 8a5664f 10e4107"  # 1 / 2 pi, after the point
_TURN_PARTS = [int(each, 16) * 2.0 ** (-28 * at) for at, each in enumerate(_TURN.split(), 1)]


def _exp(x: Any) -> Any:
    """`2**n * exp(r)`, where `r` is at most half of log 2."""
    matters = x > -104.0  # any less rounds to zero, and CPUs are slow to underflow

    def reduce(bounded: Any) -> Any:
        # The offset makes truncation round to nearest.
        nearest = (bounded * (1 / math.log(2)) + 256.5).astype("int32") - 256
        return _let(nearest, lambda n: scale(bounded, n))

    def scale(bounded: Any, n: Any) -> Any:
        rest = bounded - n.astype("float32") * _LN2_HIGH - n.astype("float32") * _LN2_LOW
        # In two halves, since 2**n alone may be out of range where the result is not.
        return _polynomial(_EXP, rest) * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))

    value = _let(tirx.Select(matters, tirx.min(x, _float(89)), _float(0)), reduce)
    # A NaN is not less. TVM makes no vector of `isnan`.
    return tirx.Select(matters, value, tirx.Select(opaque(x, 1) < 0.0, _float(0), x))


def exp_of_negative(x: Any) -> Any:
    """For a softmax, whose largest term is 1, so that a result too small to be normal may be 0."""
    return _let(x, lambda x: tirx.Select(opaque(x < -87.0, 1), _float(0), _exp_in_range(x)))


def _exp_in_range(x: Any) -> Any:
    """Where the result is a normal number."""

    def scale(shifted: Any) -> Any:
        n = opaque(shifted, 1) - _ROUNDER
        rest = x - n * _LN2_HIGH - n * _LN2_LOW
        power = tirx.reinterpret("float32", (tirx.reinterpret("int32", shifted) + 127) << 23)
        return _polynomial(_EXP_NEAR, rest) * power

    return _let(x * (1 / math.log(2)) + _ROUNDER, scale)


def _erf(x: Any) -> Any:
    excess = tirx.min(tirx.abs(x), _float(4)) - 1.0
    far = 1.0 - _let(_polynomial(_ERF_FAR, excess), _exp_in_range)
    return _odd(x, 1, _ERF_NEAR, far)


def _tanh(x: Any) -> Any:
    far = 1.0 - 2.0 / (_let(tirx.min(tirx.abs(x), _float(10)) * 2.0, _exp_in_range) + 1.0)
    return _odd(x, 0.625, _TANH_NEAR, far)


def _sigmoid(x: Any) -> Any:
    return 1.0 / (1.0 + _let(-x, _exp))


def _sine(x: Any, phase: float = 0.0) -> Any:
    """Each product with a part of 1 / 2 pi is exact, and so is what it has beyond whole turns."""

    def wide(value: float) -> Any:
        return tirx.const(value, "float64")

    def excess(turns: Any) -> Any:
        return turns - tirx.floor(turns + wide(0.5))

    def folded(halves: Any) -> Any:
        rest = excess(halves)  # of which the sine is taken, negated after an odd number
        sign = wide(1) + wide(4) * excess(tirx.floor(halves + wide(0.5)) * wide(0.5))
        angle = (rest * sign * wide(math.pi)).astype("float32")
        return _let(_let(angle, lambda a: a * _polynomial(_SINE_NEAR, a * a)), bounded)

    def bounded(y: Any) -> Any:
        return tirx.Select(y > 1.0, _float(1), tirx.Select(y < -1.0, _float(-1), y))

    def reduced(x: Any) -> Any:
        first, *others = (_let(x * wide(part), excess) for part in _TURN_PARTS)
        turns = sum([*others, *[wide(phase)] * bool(phase)], first)
        return _let(turns * wide(2), folded)

    return _let(x.astype("float64"), reduced)


def _round(call: Any) -> Any:
    """TVM makes no vector of its own op that rounds ties to even."""
    if op_name(call) != "tirx.nearbyint" or str(call.ty.dtype) != "float32":
        return call
    return tirx.call_llvm_pure_intrin("float32", "llvm.rint", call.args[0])


def _odd(x: Any, limit: float, near: Sequence[float], far: Any) -> Any:
    """An odd function that is `far` beyond `limit`. A NaN takes the polynomial, and stays one."""
    signed = far * tirx.Select(x < 0.0, _float(-1), _float(1))
    return tirx.Select(tirx.abs(x) >= _float(limit), signed, x * _polynomial(near, x * x))


def _polynomial(coefficients: Sequence[float], argument: Any) -> Any:
    def horner(x: Any) -> Any:
        total = _float(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total * x + _float(coefficient)
        return total

    return _let(argument, horner)


def _power_of_two(n: Any) -> Any:
    return tirx.reinterpret("float32", (n + 127) << 23)


def _let(value: Any, body: Callable[[Any], Any]) -> Any:
    var = tvm.ir.Var("t", value.ty)
    return tirx.Let(var, value, body(var))


def _float(value: float) -> Any:
    return tirx.const(float(value), "float32")


_FUNCTIONS = {
    "tirx.exp": _exp,
    "tirx.erf": _erf,
    "tirx.tanh": _tanh,
    "tirx.sigmoid": _sigmoid,
    "tirx.sin": _sine,
    "tirx.cos": lambda x: _sine(x, 0.25),
}
