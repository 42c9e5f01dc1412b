"""Elementwise ops, with torch's promotion of types, and random draws."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from relax_cse.frontend.tensors import arithmetic, layers, layout
from relax_cse.frontend.tensors.arithmetic import absolute, exp, expm1, isnan, maximum, where
from relax_cse.frontend.tensors.layers import option
from relax_cse.frontend.tensors.scalars import Real
from relax_cse.frontend.tensors.tensor import Tensor, equal
from relax_cse.frontend.torch.registry import cast, common_dtype, converts, working_dtype


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    return a & b if a.dtype == "bool" else a * b


def _add(a: Tensor, b: Tensor) -> Tensor:
    return a | b if a.dtype == "bool" else a + b


def _erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)` loses its digits as x grows, so a continued fraction takes over."""
    exact = x.astype("float64")
    tail = exact
    for term in range(24, 0, -1):
        tail = exact + (term / 2) / tail
    far = exp(-exact * exact) / (tail * math.sqrt(math.pi))
    return where(exact > 3, far, 1 - arithmetic.erf(exact)).astype(x.dtype)


def _signbit(x: Tensor) -> Tensor:
    signs = arithmetic.copysign(layout.full([], 1, x.dtype), x) if x.is_float else x.astype("int64")
    return signs < 0


# Operands are brought to the dtype of the result. Each name stands for all these overloads.
_OVERLOADS = "{} {}.Tensor {}.Scalar {}.Scalar_Tensor {}.Tensor_Scalar {}.Tensor_Tensor prims.{}"
_PROMOTING: dict[str, Callable[..., Tensor]] = {
    **arithmetic.TRIGONOMETRY,
    **{
        name: getattr(arithmetic, name)
        for name in """atan2 ceil copysign erf exp expm1 floor floor_divide fmod hypot log log10
        log1p log2 maximum minimum remainder rsqrt sigmoid sign sqrt trunc""".split()
    },
    "abs": absolute,
    "bitwise_and __and__": operator.and_,
    "bitwise_left_shift __lshift__": lambda x, by: arithmetic.shift(x, by, True),
    "bitwise_not": operator.invert,
    "bitwise_or __or__": operator.or_,
    "bitwise_right_shift __rshift__": lambda x, by: arithmetic.shift(x, by, False),
    "bitwise_xor __xor__": operator.xor,
    "erfc": _erfc,
    "exp2": lambda x: arithmetic.power(layout.full([], 2, x.dtype), x),
    "fmax": lambda a, b: where((a > b) | isnan(b), a, b) if a.is_float else maximum(a, b),
    "fmin": lambda a, b: (
        where((a < b) | isnan(b), a, b) if a.is_float else arithmetic.minimum(a, b)
    ),
    "logical_and": operator.and_,
    "logical_not": operator.invert,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "neg": operator.neg,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: maximum(x, 0),
    "round": arithmetic.round_even,
    "silu": lambda x: x * arithmetic.sigmoid(x),
}
# Operands are brought to the dtype that they have in common.
_COMPARING: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "eq": equal,
    "ne": arithmetic.not_equal,
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}


def promoted(function: Callable[..., Tensor], /, *operands: Any, out: str) -> Tensor:
    working = working_dtype(out)
    # A number keeps the digits that a 16-bit float would lose.
    ready = (cast(x.astype(out) if isinstance(x, Tensor) else x, working) for x in operands)
    return function(*ready).astype(out)


def _compare(function: Callable[[Tensor, Tensor], Tensor], a: Any, b: Any, /) -> Tensor:
    dtype = common_dtype(a, b).replace("bool", "uint8")
    return function(cast(a, dtype), cast(b, dtype))


for _table, _converter in (_PROMOTING, promoted), (_COMPARING, _compare):
    for _names, _function in _table.items():
        _all = " ".join(_OVERLOADS.replace("{}", name) for name in _names.split())
        converts(_all.replace("prims.remainder", ""))(functools.partial(_converter, _function))
converts("isnan")(isnan)
converts("isinf")(arithmetic.isinf)
converts("signbit prims.signbit")(_signbit)
converts("prims.isfinite")(lambda x: ~(isnan(x) | arithmetic.isinf(x)))


@converts("add.Tensor add.Scalar prims.add")
def _add_scaled(a: Any, b: Any, alpha: Any = 1, *, out: str) -> Tensor:
    if alpha == 1:
        return promoted(_add, a, b, out=out)
    return promoted(lambda a, b, alpha: _add(a, _multiply(b, alpha)), a, b, alpha, out=out)


@converts("sub.Tensor sub.Scalar prims.sub")
def _subtract_scaled(a: Any, b: Any, alpha: Any = 1, *, out: str) -> Tensor:
    if alpha == 1:
        return promoted(operator.sub, a, b, out=out)
    return promoted(lambda a, b, alpha: a - b * alpha, a, b, alpha, out=out)


def _factor(b: Any, out: str) -> Any:
    """As a factor or a divisor, a tensor of no axes keeps its digits, as a number does."""
    is_scalar = isinstance(b, Tensor) and b.ndim == 0 and working_dtype(out) != out
    return Real(b.astype("float64")) if is_scalar else b


@converts("mul.Tensor mul.Scalar prims.mul")
def _times(a: Any, b: Any, *, out: str) -> Tensor:
    return promoted(_multiply, a, _factor(b, out), out=out)


@converts("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def _divide(a: Any, b: Any, *, out: str, rounding_mode: str | None = None) -> Tensor:
    ways = {
        None: operator.truediv,
        "trunc": arithmetic.truncate_divide,
        "floor": arithmetic.floor_divide,
    }
    return promoted(option("rounding_mode", rounding_mode, ways), a, _factor(b, out), out=out)


@converts("prims.div")
def _prims_divide(a: Any, b: Any, *, out: str) -> Tensor:
    return _divide(a, b, out=out, rounding_mode=None if "float" in out else "trunc")


@converts("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar prims.pow")
def _power(a: Any, b: Any, *, out: str) -> Tensor:
    if out == "bool":
        return cast(a, out) | ~cast(b, out)
    if isinstance(b, float) and abs(b) == 0.5:  # which differ from a power at -0 and -inf
        return promoted(arithmetic.sqrt if b > 0 else arithmetic.rsqrt, a, out=out)
    return promoted(arithmetic.power, a, b, out=out)


@converts("round.decimals")
def _round(x: Tensor, *, decimals: int, out: str) -> Tensor:
    def rounded(x: Tensor, scale: Tensor) -> Tensor:
        if decimals < 0:
            return arithmetic.round_even(x / scale) * scale
        return arithmetic.round_even(x * scale) / scale

    return promoted(rounded, x, 10.0 ** abs(decimals), out=out)


@converts("where.self prims.where")
def _where(condition: Tensor, a: Any, b: Any, *, out: str) -> Tensor:
    return where(condition, cast(a, out), cast(b, out))


@converts("clamp clamp.Tensor")
def _clamp(x: Tensor, low: Any, high: Any, *, out: str) -> Tensor:
    bounds = (None if each is None else cast(each, out) for each in (low, high))
    return arithmetic.clip(x.astype(out), *bounds)


@converts("leaky_relu")
def _leaky_relu(x: Tensor, slope: Any, *, out: str) -> Tensor:
    return promoted(lambda x, slope: where(x > 0, x, x * slope), x, slope, out=out)


@converts("elu")
def _elu(x: Tensor, alpha: Any, scale: Any, input_scale: Any, *, out: str) -> Tensor:
    def elu(x: Tensor) -> Tensor:
        return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))

    return promoted(elu, x, out=out)


@converts("gelu")
def _gelu(x: Tensor, *, approximate: str) -> Tensor:
    return layers.gelu(x, approximate)


@converts("_to_copy")
def _to_copy(x: Tensor, *, out: str) -> Tensor:
    return x.astype(out)


@converts("prims.convert_element_type")
def _convert(x: Tensor, _: Any, *, out: str) -> Tensor:
    return x.astype(out)


@converts("view.dtype view_copy.dtype prims.view_of_dtype")
def _view_as_dtype(x: Tensor, _: Any, *, out: str) -> Tensor:
    return arithmetic.reinterpret(x, out)


def _draw(kind: str, shape: Any, /, *, out: str) -> Tensor:
    return layers.random(kind, shape.shape if isinstance(shape, Tensor) else shape, out)


converts("rand rand_like")(functools.partial(_draw, "uniform"))
converts("randn randn_like")(functools.partial(_draw, "normal"))


@converts("prims.uniform")
def _uniform(shape: Any, *, low: float, high: float, out: str, stride: Any = None) -> Tensor:
    return layers.random("uniform", shape, out) * (high - low) + low


@converts("prims.normal")
def _normal(shape: Any, *, mean: float, std: float, out: str) -> Tensor:
    return layers.random("normal", shape, out) * std + mean


@converts("native_dropout")
def _dropout(x: Tensor, rate: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, layout.full(x.shape, True, "bool")
    return layers.dropout(x, cast(rate, "float32"))
