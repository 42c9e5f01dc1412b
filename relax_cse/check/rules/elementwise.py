"""What the elementwise ops mean, in NumPy. It shares no code with the rules or with TVM."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


class Undefined(Exception):
    """The op has no meaning on the elements that `where` marks."""

    def __init__(self, where: Array) -> None:
        self.where = where


def require(is_defined: Any) -> None:
    if not np.all(is_defined):
        raise Undefined(~np.asarray(is_defined))


def is_float(x: Array) -> bool:
    return "float" in x.dtype.name


def _rounded_once(function: Callable[..., Any]) -> Callable[..., Array]:
    def apply(*args: Array) -> Array:
        wide = (np.array(each, np.float64) for each in args)
        return np.asarray(function(*wide)).astype(args[0].dtype)

    return apply


def _dividing(of_floats: Callable[..., Any], of_integers: Callable[..., Any]) -> Callable[..., Any]:
    def apply(x: Array, y: Array) -> Any:
        if is_float(x):
            return of_floats(x, y)
        overflows = (x == np.iinfo(x.dtype).min) & (y.astype(np.int64) == -1)
        require((y != 0) & ~(overflows & (x.dtype.kind == "i")))
        return of_integers(x, y)

    return apply


def _shift(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(x: Array, count: Array) -> Any:
        require((count >= 0) & (count < 8 * x.itemsize))
        return function(x, count)

    return apply


def _power(x: Array, y: Array) -> Any:
    if is_float(x):
        return _rounded_once(np.power)(x, y)
    require(y >= 0)
    return np.power(x, y)


def _whole(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(x) if is_float(x) else x


def cast(x: Array, dtype: str) -> Array:
    if is_float(x) and "int" in dtype:
        whole, limits = np.trunc(x.astype(np.float64)), np.iinfo(dtype)
        require((whole >= limits.min) & (whole < float(limits.max) + 1))
        return whole.astype(dtype)
    return x.astype(dtype)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


_erf = np.vectorize(math.erf, otypes=[np.float64])
_SMOOTH: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in "cos cosh exp log sin sinh sqrt tan tanh".split()},
    **{f"a{x}": getattr(np, f"arc{x}") for x in "cos cosh sin sinh tan tan2 tanh".split()},
    "erf": _erf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": _sigmoid,
    "nn.silu": lambda x: x * _sigmoid(x),
    "nn.gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "nn.gelu_tanh": lambda x: x * (1 + np.tanh((x + 0.044715 * x**3) * (2 / math.pi) ** 0.5)) / 2,
}
_AS_IN_NUMPY = """abs add bitwise_and bitwise_not bitwise_or bitwise_xor equal greater greater_equal
isfinite isinf isnan less less_equal logical_and logical_not logical_or logical_xor multiply
negative not_equal square subtract where""".split()


def _greater_of(x: Array, y: Array) -> Any:
    return np.where(x > y, x, y)


def _lesser_of(x: Array, y: Array) -> Any:
    return np.where(x < y, x, y)


def _sign(x: Array) -> Any:
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _keeping_nan(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *others: np.where(x != x, x, function(x, *others))


# NumPy and the frameworks keep a NaN in these ops, and TVM's kernels do not.
AS_LOWERED: dict[str, Callable[..., Any]] = {
    "maximum": _greater_of,
    "minimum": _lesser_of,
    "nn.relu": lambda x: _greater_of(x, np.zeros_like(x)),
    "not_equal": lambda x, y: (x < y) | (x > y),
    "sign": _sign,
}
AS_SPECIFIED: dict[str, Callable[..., Any]] = {
    **{name: _keeping_nan(function) for name, function in AS_LOWERED.items()},
    **{name: getattr(np, name) for name in _AS_IN_NUMPY},
    **{name: _rounded_once(function) for name, function in _SMOOTH.items()},
    **{name: _whole(getattr(np, name)) for name in ("ceil", "floor", "trunc")},
    "round": _whole(np.rint),
    "divide": _dividing(np.divide, lambda x, y: (x - np.fmod(x, y)) // y),
    "floor_divide": _dividing(lambda x, y: np.floor(x / y), np.floor_divide),
    "floor_mod": _dividing(lambda x, y: x - np.floor(x / y) * y, np.mod),
    "mod": _dividing(np.fmod, np.fmod),
    "left_shift": _shift(np.left_shift),
    "right_shift": _shift(np.right_shift),
    "power": _power,
    "ewise_fma": lambda x, y, z: x * y + z,
}
