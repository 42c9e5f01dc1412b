"""Elementwise functions, with the results that NumPy gives for NaN and at the ends of a type."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import numpy as np
from tvm import relax, tirx

from relax_cse.frontend.tensors import layout, sizes
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import (
    Operand,
    Tensor,
    compute,
    constant,
    equal,
    like,
    numpy_dtype,
    pointwise,
)
from relax_cse.frontend.tensors.values import require_all
from relax_cse.support.errors import Refusal

P = ParamSpec("P")

_EXPONENT_BITS = 7  # any larger power of an integer but 0, 1 or -1 overflows


def wide(x: Tensor) -> Tensor:
    return x.astype("float32") if x.dtype in ("float16", "bfloat16") else x


def widened(function: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[..., Tensor]:
    """Do the work of 16-bit floats in float32, and round once."""

    @functools.wraps(function)
    def apply(x: Tensor, /, *args: Any, **options: Any) -> Tensor:
        rest: Any = [wide(each) if isinstance(each, Tensor) else each for each in args]
        result = function(wide(x), *rest, **options)
        return result.astype(x.dtype) if x.is_float else result

    return apply


def _real(op: Any, on_arrays: Any = None) -> Callable[..., Tensor]:
    """A function of floats. Integers pass through float64."""

    def apply(x: Tensor) -> Tensor:
        return pointwise(op, on_arrays)(wide(x) if x.is_float else x.astype("float64")).astype(
            x.dtype
        )

    return apply


def _rounding(op: Any, on_arrays: Any) -> Callable[..., Tensor]:
    return lambda x: _real(op, on_arrays)(x) if x.is_float else x


def _intrinsic(name: str, function: Callable[..., Any]) -> Callable[..., Tensor]:
    """A function that kernels have, and Relax has no op for."""

    def apply(*operands: Tensor) -> Tensor:
        operands = (*layout.broadcast(*operands),)
        if 0 in (shape := operands[0].shape):
            return operands[0]
        return compute(name, shape, lambda at, *xs: function(*(x(*at) for x in xs)), *operands)

    return widened(apply)


exp = _real(relax.op.exp, np.exp)
log = _real(relax.op.log, np.log)
sqrt = _real(relax.op.sqrt, np.sqrt)
rsqrt = _real(relax.op.rsqrt, lambda x: 1 / np.sqrt(x))
erf = _real(relax.op.erf)
sigmoid = _real(relax.op.sigmoid)
floor = _rounding(relax.op.floor, np.floor)
ceil = _rounding(relax.op.ceil, np.ceil)
trunc = _rounding(relax.op.trunc, np.trunc)
round_even = _rounding(relax.op.round, np.rint)
log2 = _intrinsic("log2", tirx.log2)
log10 = _intrinsic("log10", tirx.log10)
copysign = _intrinsic("copysign", tirx.copysign)
hypot = _intrinsic("hypot", tirx.hypot)
atan2 = widened(pointwise(relax.op.atan2, np.arctan2))
TRIGONOMETRY = {
    name: _real(getattr(relax.op, name), getattr(np, name.replace("a", "arc", name[0] == "a")))
    for stem in ("sin", "cos", "tan")
    for name in (stem, f"{stem}h", f"a{stem}", f"a{stem}h")
}
tanh = TRIGONOMETRY["tanh"]


@widened
def log1p(x: Tensor) -> Tensor:
    """The quotient makes up for the rounding of `1 + x`."""
    total = x + 1
    exact = where(total < math.inf, log(total) * (x / (total - 1)), total)
    return where(equal(total, 1), x, where(equal(total, 0), -math.inf, exact))


@widened
def expm1(x: Tensor) -> Tensor:
    power = exp(x)
    return where(absolute(x) < 1, tanh(x * 0.5) * (power + 1), power - 1)


@widened
def softplus(x: Tensor) -> Tensor:
    return maximum(x, 0) + log1p(exp(-absolute(x)))


@widened
def softsign(x: Tensor) -> Tensor:
    return x / (1 + absolute(x))


# TVM's loses its digits near 0.
TRIGONOMETRY["atanh"] = widened(lambda x: (log1p(x) - log1p(-x)) * 0.5)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        raise TypeError("one of the two values must be a tensor")
    return pointwise(relax.op.where, np.where, sizes.select)(condition.astype("bool"), a, b)


def isnan(x: Tensor) -> Tensor:
    if not x.is_float:
        return layout.full(x.shape, False, "bool")
    return pointwise(relax.op.isnan, np.isnan, dtype="bool")(wide(x))


def isinf(x: Tensor) -> Tensor:
    return equal(absolute(x), math.inf) if x.is_float else isnan(x)


def not_equal(a: Tensor, b: Operand) -> Tensor:
    """TVM's is false of a NaN."""
    return ~equal(a, b)


def absolute(x: Tensor) -> Tensor:
    if x.dtype == "bool" or x.dtype.startswith("u"):
        return x
    return pointwise(relax.op.abs, np.abs, lambda size: sizes.maximum(size, -size))(x)


def sign(x: Tensor) -> Tensor:
    if x.dtype == "bool" or x.dtype.startswith("u"):
        return x.astype("bool").astype(x.dtype)
    return pointwise(relax.op.sign, np.sign)(x)


def maximum(a: Tensor, b: Operand) -> Tensor:
    if a.is_float:
        return _extreme(a, like(b, a), operator.gt)
    if a.dtype == "bool":
        return a | b
    return pointwise(relax.op.maximum, np.maximum, sizes.maximum)(a, b)


def minimum(a: Tensor, b: Operand) -> Tensor:
    if a.is_float:
        return _extreme(a, like(b, a), operator.lt)
    if a.dtype == "bool":
        return a & b
    return pointwise(relax.op.minimum, np.minimum, sizes.minimum)(a, b)


def _extreme(a: Tensor, b: Tensor, beats: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """A NaN on either side wins. TVM's ops, and its ReLU, drop one."""
    for bound, other in (b, a), (a, b):
        if bound.is_constant and not np.isnan(bound.known).any():
            return where(beats(bound, other), bound, other)
    return where(beats(a, b) | isnan(a), a, b)


def clip(x: Tensor, low: "Operand | None", high: "Operand | None") -> Tensor:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _integer_division(op: Any, on_sizes: Callable[[Dim, Dim], Dim]) -> Callable[..., Tensor]:
    """A processor traps on a divisor of 0, and on the least integer over -1."""
    on_arrays = np.frompyfunc(on_sizes, 2, 1)
    plain = pointwise(op, lambda a, b: on_arrays(a.astype(object), b.astype(object)), on_sizes)

    def apply(a: Tensor, divisor: Operand) -> Tensor:
        b = like(divisor, a)
        require_all(not_equal(b, 0), "an integer is divided by zero")
        is_safe = b.known is not None and not (b.known == -1).any()
        if is_safe or b.dtype.startswith("u"):
            return plain(a, b)
        flips = equal(b, -1)
        return plain(where(flips, -a, a), where(flips, 1, b))

    return apply


def _truncated(a: Dim, b: Dim) -> Dim:
    magnitude = sizes.maximum(a, -a) // sizes.maximum(b, -b)
    return sizes.select(sizes.equal(sizes.less(a, 0), sizes.less(b, 0)), magnitude, -magnitude)


_quotient = _integer_division(relax.op.divide, _truncated)
_floor_quotient = _integer_division(relax.op.floor_divide, operator.floordiv)
_rest = _integer_division(relax.op.mod, lambda a, b: a - b * _truncated(a, b))
_floor_rest = _integer_division(relax.op.floor_mod, operator.mod)


def truncate_divide(a: Tensor, b: Operand) -> Tensor:
    return trunc(a / b) if a.is_float else _quotient(a, b)


def fmod(a: Tensor, b: Operand) -> Tensor:
    """The remainder that has the sign of `a`."""
    return widened(pointwise(relax.op.mod, np.fmod))(a, like(b, a)) if a.is_float else _rest(a, b)


def remainder(a: Tensor, b: Operand) -> Tensor:
    """The remainder that has the sign of `b`."""
    if not a.is_float:
        return _floor_rest(a, b)
    rest = fmod(a, b)
    return where(_signs_differ(rest, like(b, a)), rest + b, rest)


def floor_divide(a: Tensor, b: Operand) -> Tensor:
    if not a.is_float:
        return _floor_quotient(a, b)
    # Flooring `a / b` is wrong where that has been rounded up to a whole number.
    b, rest = like(b, a), fmod(a, b)
    whole = round_even((a - rest) / b) - _signs_differ(rest, b).astype(a.dtype)
    return where(equal(b, 0), a / b, whole)


def _signs_differ(a: Tensor, b: Tensor) -> Tensor:
    return ((a < 0) & (b > 0)) | ((a > 0) & (b < 0))


def power(base: Tensor, exponent: Operand) -> Tensor:
    if base.is_float:
        return widened(pointwise(relax.op.power, np.power))(base, like(exponent, base))
    count = exponent.astype("int64") if isinstance(exponent, Tensor) else constant(exponent)
    if count.is_constant and count.ndim == 0 and 0 < count.known <= 8:
        return functools.reduce(operator.mul, [base] * int(count.known))
    is_unit = equal(absolute(base), 1)
    in_range = (count < 1 << _EXPONENT_BITS) | is_unit | equal(base, 0)
    require_all(in_range, "a power of an integer overflows")
    result, square = like(1, base), base
    for bit in range(_EXPONENT_BITS):
        result = where(not_equal(count & 1 << bit, 0), result * square, result)
        square = square * square
    vanishes = ((count < 0) & ~is_unit) | ((count > 0) & equal(base, 0))
    return where(vanishes, 0, result)


def shift(x: Tensor, by: Tensor, leftwards: bool) -> Tensor:
    """A distance that is negative, or the width of the type or more, moves every bit out."""
    bits = numpy_dtype(x.dtype).itemsize * 8
    fits = (by >= 0) & (by < bits)
    op = relax.op.left_shift if leftwards else relax.op.right_shift
    moved = pointwise(op)(x, where(fits, by, bits - 1))
    return where(fits, moved, 0) if leftwards or x.dtype.startswith("u") else moved


def reinterpret(x: Tensor, dtype: str) -> Tensor:
    if numpy_dtype(x.dtype).itemsize != numpy_dtype(dtype).itemsize:
        raise Refusal(f"{x.dtype} cannot be viewed as {dtype}, which has another width")
    if "bool" in (x.dtype, dtype):
        return x.astype(dtype)
    return compute("reinterpret", x.shape, lambda at, a: tirx.reinterpret(dtype, a(*at)), x)
