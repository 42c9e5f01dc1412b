"""Python's arithmetic, on numbers that may depend on sizes or on data. A truth value is 0 or 1."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from relax_cse.frontend.tensors import arithmetic, sizes, values
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.sizes import Dim, Size
from relax_cse.frontend.tensors.tensor import Tensor, constant, equal


class Real(NamedTuple):
    """A float that is known only when the program runs."""

    value: Tensor  # one float64


Number: TypeAlias = int | float | Size | Real


def as_tensor(number: Number, dtype: str) -> Tensor:
    if isinstance(number, Real):
        return number.value.astype(dtype)
    return constant(number).astype(dtype)


def _operation(on_numbers: Any, on_sizes: Any, on_tensors: Any, is_whole: bool = False) -> Any:
    def apply(*operands: Number) -> Any:
        operands = tuple(int(each) if isinstance(each, bool) else each for each in operands)
        if all(isinstance(each, int | float) for each in operands):
            return on_numbers(*operands) * 1  # which makes a number of a truth value
        if on_sizes and all(isinstance(each, int | Size) for each in operands):
            return on_sizes(*operands)
        found = on_tensors(*(as_tensor(each, "float64") for each in operands))
        return values.integer(found) if is_whole or found.dtype == "bool" else Real(found)

    return apply


def _dividing(function: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim]:
    def apply(a: Dim, b: Dim) -> Dim:
        current().require(1 - sizes.equal(b, 0), "a size is divided by zero")
        return function(a, b)

    return apply


def _power(base: Dim, exponent: Dim) -> Number:
    if isinstance(exponent, int) and 0 <= exponent <= 8:
        return sizes.product([base] * exponent)
    whole = arithmetic.power(constant(base, "int64"), constant(exponent, "int64"))
    return values.integer(whole)


def _same(size: Dim) -> Dim:
    return size


def _many(function: Any) -> Any:
    return lambda *operands: functools.reduce(function, operands)


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _operation(*[getattr(operator, name)] * 3) for name in ("add", "sub", "mul", "neg")},
    "truediv": _operation(operator.truediv, None, operator.truediv),
    "floordiv": _operation(
        operator.floordiv, _dividing(operator.floordiv), arithmetic.floor_divide
    ),
    "mod": _operation(operator.mod, _dividing(operator.mod), arithmetic.remainder),
    "pow": _operation(operator.pow, _power, arithmetic.power),
    "abs": _operation(abs, lambda a: sizes.maximum(a, -a), arithmetic.absolute),
    "min": _many(_operation(min, sizes.minimum, arithmetic.minimum)),
    "max": _many(_operation(max, sizes.maximum, arithmetic.maximum)),
    "sqrt": _operation(math.sqrt, None, arithmetic.sqrt),
    "log2": _operation(math.log2, None, arithmetic.log2),
    "float": _operation(float, None, lambda x: x),
    "floor": _operation(math.floor, _same, arithmetic.floor, is_whole=True),
    "ceil": _operation(math.ceil, _same, arithmetic.ceil, is_whole=True),
    "trunc": _operation(math.trunc, _same, arithmetic.trunc, is_whole=True),
    "round": _operation(round, _same, arithmetic.round_even, is_whole=True),
    "eq": _operation(operator.eq, sizes.equal, equal),
    "ne": _operation(operator.ne, lambda a, b: 1 - sizes.equal(a, b), arithmetic.not_equal),
    "lt": _operation(operator.lt, sizes.less, operator.lt),
    "le": _operation(operator.le, sizes.less_equal, operator.le),
    "gt": _operation(operator.gt, lambda a, b: sizes.less(b, a), operator.gt),
    "ge": _operation(operator.ge, lambda a, b: sizes.less_equal(b, a), operator.ge),
    "not": lambda condition: 1 - condition,
    "and": _many(sizes.minimum),
    "or": _many(sizes.either),
}
