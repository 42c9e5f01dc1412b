"""Elementwise ops, reductions and random draws."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from relax_cse.frontend.onnx.registry import Integers, Node, converts, dtype_name, over_axes
from relax_cse.frontend.tensors import (
    arithmetic,
    control,
    layers,
    layout,
    reductions,
    sizes,
    values,
)
from relax_cse.frontend.tensors.arithmetic import absolute, log, where, widened
from relax_cse.frontend.tensors.layers import option
from relax_cse.frontend.tensors.reductions import total
from relax_cse.frontend.tensors.tensor import Tensor, constant, equal
from relax_cse.support.errors import Refusal


def _sign(x: Tensor) -> Tensor:
    return where(arithmetic.isnan(x), x, arithmetic.sign(x)) if x.is_float else arithmetic.sign(x)


def _mean_or_zero(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    """ONNX leaves the mean of nothing undefined, and ONNX Runtime gives 0."""
    is_empty = sizes.equal(sizes.product(x.shape[x.axis(axis)] for axis in axes), 0)
    mean = reductions.mean(x, axes, keep)
    return mean if is_empty == 0 else where(constant(is_empty, "bool"), 0, mean)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name.title(): function for name, function in arithmetic.TRIGONOMETRY.items()},
    "Abs": absolute,
    "Ceil": arithmetic.ceil,
    "Erf": arithmetic.erf,
    "Exp": arithmetic.exp,
    "Expm1": arithmetic.expm1,
    "Floor": arithmetic.floor,
    "IsNaN": arithmetic.isnan,
    "Log": log,
    "Log1p": arithmetic.log1p,
    "Neg": operator.neg,
    "Not BitwiseNot": operator.invert,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: arithmetic.maximum(x, 0),
    "Round": arithmetic.round_even,
    "Sigmoid": arithmetic.sigmoid,
    "Sign": _sign,
    "Softplus": arithmetic.softplus,
    "Softsign": arithmetic.softsign,
    "Sqrt": arithmetic.sqrt,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add Sum": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: a / b if a.is_float else arithmetic.truncate_divide(a, b),
    "And BitwiseAnd": operator.and_,
    "Or BitwiseOr": operator.or_,
    "Xor BitwiseXor": operator.xor,
    "Equal": equal,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Max": arithmetic.maximum,
    "Min": arithmetic.minimum,
}
_REDUCTIONS: dict[str, Callable[[Tensor, list[int], bool], Tensor]] = {
    "ReduceSum": total,
    "ReduceProd": reductions.product,
    "ReduceMean": _mean_or_zero,
    "ReduceMax": reductions.amax,
    "ReduceMin": reductions.amin,
    "ReduceL1": lambda x, *how: total(absolute(x), *how),
    "ReduceL2": widened(lambda x, *how: arithmetic.sqrt(total(x * x, *how))),
    "ReduceSumSquare": widened(lambda x, *how: total(x * x, *how)),
    "ReduceLogSum": widened(lambda x, *how: log(total(x, *how))),
    "ReduceLogSumExp": reductions.log_sum_exp,
}


def _unary(function: Callable[[Tensor], Tensor], x: Tensor, /) -> Tensor:
    return function(x)


def _chain(function: Callable[[Tensor, Tensor], Tensor], /, *operands: Tensor) -> Tensor:
    return functools.reduce(function, operands)


def _reduce(
    function: Any,
    x: Tensor,
    /,
    axes: Integers | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Any:
    def body(chosen: list[int]) -> Any:
        return function(x, chosen or range(0 if noop_with_empty_axes else x.ndim), bool(keepdims))

    return over_axes([] if axes is None else axes, x.ndim, body, is_set=True)


def _arg(
    largest: bool, x: Tensor, /, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Tensor:
    return reductions.arg_extreme(x, axis, largest, bool(keepdims), bool(select_last_index))


def _scan(
    function: Any, unit: int, x: Tensor, axis: Tensor, /, *, exclusive: int, reverse: int
) -> Any:
    def body(chosen: list[int]) -> Tensor:
        at = x.axis(*chosen)
        result = function(layout.flip(x, at) if reverse else x, at)
        if exclusive:
            result = layout.pad(result, [(1, -1), *[(0, 0)] * (x.ndim - at - 1)], unit)
        return layout.flip(result, at) if reverse else result

    return over_axes(axis, x.ndim, body)


_TABLES: Any = (_UNARY, _unary), (_BINARY, _chain), (_REDUCTIONS, _reduce)
for _table, _converter in _TABLES:
    for _names, _function in _table.items():
        converts(_names)(functools.partial(_converter, _function))
converts("ArgMax")(functools.partial(_arg, True))
converts("ArgMin")(functools.partial(_arg, False))
converts("CumSum")(functools.partial(_scan, reductions.cumsum, 0))
converts("CumProd")(functools.partial(_scan, reductions.cumprod, 1))
converts("Where")(where)


@converts("Mean")
def _mean(*operands: Tensor) -> Tensor:
    return _chain(operator.add, *operands) / len(operands)


@converts("Pow")
def _pow(base: Tensor, exponent: Tensor) -> Tensor:
    if not base.is_float and exponent.is_float:
        return _pow(base.astype("float64"), exponent).astype(base.dtype)
    if not base.is_float:
        return arithmetic.power(base, exponent)
    own = arithmetic.wide(base)
    return arithmetic.power(own, exponent.astype(own.dtype)).astype(base.dtype)


@converts("Mod")
def _mod(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    return (arithmetic.fmod if fmod else arithmetic.remainder)(a, b)


@converts("BitShift")
def _bit_shift(x: Tensor, by: Tensor, *, direction: str) -> Tensor:
    return arithmetic.shift(x, by, option("direction", direction, {"LEFT": True, "RIGHT": False}))


@converts("IsInf")
def _is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    sides = where(x < 0, layout.full([], detect_negative, "bool"), bool(detect_positive))
    return arithmetic.isinf(x) & sides


@converts("Clip")
def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return arithmetic.clip(x, min, max)


@converts("Cast")
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The two options concern 8-bit floats alone, which are refused."""
    return x.astype(dtype_name(to))


@converts("CastLike")
def _cast_like(x: Tensor, other: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(other.dtype)


@converts("BitCast")
def _bit_cast(x: Tensor, *, to: int) -> Tensor:
    return arithmetic.reinterpret(x, dtype_name(to))


@converts("RandomNormal")
def _normal(*, shape: Any, dtype: int, mean: float, scale: float) -> Tensor:
    return layers.random("normal", shape, dtype_name(dtype)) * scale + mean


@converts("RandomUniform")
def _uniform(*, shape: Any, dtype: int, low: float, high: float) -> Tensor:
    return layers.random("uniform", shape, dtype_name(dtype)) * (high - low) + low


@converts("RandomNormalLike")
def _normal_like(x: Tensor, *, mean: float, scale: float, dtype: int = 0) -> Tensor:
    return layers.random("normal", x.shape, dtype_name(dtype) if dtype else x.dtype) * scale + mean


@converts("RandomUniformLike")
def _uniform_like(x: Tensor, *, low: float, high: float, dtype: int = 0) -> Tensor:
    draws = layers.random("uniform", x.shape, dtype_name(dtype) if dtype else x.dtype)
    return draws * (high - low) + low


@converts("Dropout")
def _dropout(
    x: Tensor, ratio: Any = None, training: Tensor | None = None, *, seed: Any = None, node: Node
) -> tuple[Tensor, ...]:
    is_training = 0 if training is None else values.truth(training)
    if seed is not None and is_training != 0:
        raise Refusal("its attribute seed is not supported in training mode")
    rate = ratio.astype("float32") if isinstance(ratio, Tensor) else layout.full([], 0.5, "float32")
    mask_type = "bool" if node.version >= 10 else x.dtype

    def train() -> list[Tensor]:
        return [*layers.dropout(x, rate)][: node.outputs]

    def infer() -> list[Tensor]:
        return [x, layout.full(x.shape, 1, mask_type)] if node.outputs > 1 else [x]

    return (*control.branch(is_training, train, infer),)
