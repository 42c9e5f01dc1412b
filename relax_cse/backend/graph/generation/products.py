"""Brings products of narrow floats and of small integers into the forms that have kernels."""

from typing import Any

import numpy as np
from tvm import relax

from relax_cse.backend.kernels.tile import integers_in_word
from relax_cse.backend.targets import Registers
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import Rule, rule
from relax_cse.rules.algebra import SUBTRACT
from relax_cse.rules.terms import const, has_shape_of, scalar, with_operands
from relax_cse.rules.weights import MATMUL
from relax_cse.sizes.arithmetic import are_ones

_NARROW = {"float16", "bfloat16"}
_BYTES = "uint8", "int8"
_DTYPES = {4: _BYTES, 2: ("int16", "int16")}  # of the operands, by how many go into a word
_DEEPEST = 1 << 15  # so that no sum of products of bytes overflows


@rule(MATMUL)
def widen_matmul(call: Any, graph: RuleGraph) -> Any:
    """matmul(a, b) = narrow(matmul(wide(a), wide(b))), for floats of 16 bits"""
    given, dtype = {*map(graph.dtype, call.args)}, graph.dtype(call)
    if not given & _NARROW or not {dtype, *given} <= {"float32", *_NARROW}:
        return None
    return _cast(
        relax.op.matmul(*(_cast(x, graph.dtype(x), "float32") for x in call.args)), "float32", dtype
    )


@rule("relax.power")
def multiply_out(call: Any, graph: RuleGraph) -> Any:
    """power(x, 3) = x * x * x, which TVM would ask for on stderr"""
    x, exponent = call.args
    is_cube = graph.dtype(call) == "float32" and scalar(graph, exponent) == 3
    return x * x * x if is_cube and has_shape_of(graph, x, call) else None


def rules(registers: Registers) -> list[Rule]:
    @rule(MATMUL)
    def multiply_bytes(call: Any, graph: RuleGraph) -> Any:
        """matmul(a - y, b + z) = matmul(a, b) + sum(a) * z - y * sum(b + z), if b + z is known"""
        if graph.dtype(call) != "int32" or is_for_dot_products(graph, call, registers):
            return None
        left, weights = _bytes(graph, call.args[0]), _weights(graph, call.args[1])
        if left is None or weights is None or not _suits(weights.shape, graph.shape(call)):
            return None
        (a, y), (left_dtype, right_dtype) = left, _DTYPES[integers_in_word(registers)]
        z = np.maximum(weights.max(0) - 127, 0) + np.minimum(weights.min(0) + 128, 0)
        if y is not None and not are_ones(graph.shape(y)[-1:]):
            return None
        if graph.dtype(a) == "int8":
            a = relax.op.astype(relax.op.astype(a, "int32") + const(128, "int32"), "uint8")
            y = const(128, "int32") if y is None else y + const(128, "int32")
        b = const(weights - z, right_dtype)
        result = with_operands(call, _cast(a, "uint8", left_dtype), b, out_dtype="int32")
        if z.any():
            result += relax.op.sum(relax.op.astype(a, "int32"), -1, True) * const(z, "int32")
        return result if y is None else result - y * const(weights.sum(0), "int32")

    return [widen_matmul, multiply_out, *[multiply_bytes] * bool(registers.dot_product)]


def is_for_dot_products(graph: RuleGraph, call: Any, registers: Registers) -> bool:
    dtypes = tuple(map(graph.dtype, (*call.args, call)))
    if not registers.dot_product or dtypes != (*_DTYPES[integers_in_word(registers)], "int32"):
        return False
    weights = graph.constant(call.args[1])
    return weights is not None and _suits(weights.shape, graph.shape(call))


def _suits(weights: tuple[int, ...], result: list[Any]) -> bool:
    is_matrix = (
        len(weights) == 2 and 0 not in weights and 0 not in (n for n in result if type(n) is int)
    )
    return is_matrix and weights[0] % 4 == 0 and weights[0] <= _DEEPEST


def _bytes(graph: RuleGraph, expr: Any, is_centred: bool = True) -> tuple[Any, Any] | None:
    """`expr` as a tensor of bytes, less any zero point."""
    zero = None
    may_subtract = is_centred and graph.dtype(expr) == "int32"
    if may_subtract and (difference := graph.producer(expr, SUBTRACT)) is not None:
        expr, zero = difference.args
        if not has_shape_of(graph, expr, difference):
            return None
    if graph.dtype(expr) == "int32" and (cast := graph.producer(expr, "relax.astype")) is not None:
        expr = cast.args[0]
    return (expr, zero) if graph.dtype(expr) in _BYTES else None


def _weights(graph: RuleGraph, expr: Any) -> Any:
    """A constant in which no column spans more than a byte does."""
    stored, zero = _bytes(graph, expr) or (expr, None)
    zero = None if zero is None else (_bytes(graph, zero, False) or [zero])[0]
    values, zeros = graph.constant(stored), 0 if zero is None else graph.constant(zero)
    if values is None or zeros is None or values.dtype.kind not in "iu" or not values.size:
        return None
    values = values.astype("int64") - zeros
    return values if values.ndim == 2 and np.ptp(values, 0).max() <= 255 else None


def _cast(expr: Any, old: str, new: str) -> Any:
    return expr if old == new else relax.op.astype(expr, new)
