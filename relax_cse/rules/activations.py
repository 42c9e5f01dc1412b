"""Activations that are spelled out op by op, in any order of their factors."""

import math
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial
from tvm import relax
from tvm.relax import op

from relax_cse.ir.ffi import op_name
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import rule
from relax_cse.rules.normalisation import ADD, DIVIDE, MULTIPLY
from relax_cse.rules.terms import both_ways, has_shape_of, scalar, sole_producer

_SLOPE = math.sqrt(2 / math.pi)
# For each function, the coefficients of its argument, and the op that the whole is.
_GELUS = {
    "relax.erf": ([0, math.sqrt(0.5)], op.nn.gelu),
    "relax.tanh": ([0, _SLOPE, 0, 0.044715 * _SLOPE], op.nn.gelu_tanh),
}
_DIGITS = 2e-5  # exporters round these constants
_MAX_DEPTH = 6


@rule(
    MULTIPLY,
    DIVIDE,
    of=[ADD, MULTIPLY],
    fast_math=True,
    examples=[lambda x: op.multiply(x * op.add(op.erf(op.divide(x, 2**0.5)), 1), 0.5)],
)
def gelu(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """x * (1 + erf(x / sqrt(2))) / 2 = gelu(x), and so for its approximation by tanh"""
    scale, others = factors(graph, call)
    if len(others) != 2 or graph.dtype(call) != "float32":
        return None
    for x, gate in others, others[::-1]:
        total = graph.producer(gate, ADD)
        for term, one in (
            () if total is None or not has_shape_of(graph, x, call) else both_ways(total)
        ):
            height, inner = factors_of(graph, term)
            curve = graph.producer(inner[0], *_GELUS) if len(inner) == 1 else None
            if curve is None or not height * scale == (scalar(graph, one) or 0) * scale == 0.5:
                continue
            wanted, make = _GELUS[op_name(curve)]
            found = _polynomial(graph, curve.args[0], x)
            if (
                found
                and len(found.coef) == len(wanted)
                and np.allclose(found.coef, wanted, _DIGITS, 0)
            ):
                return make(x)
    return None


def factors(graph: RuleGraph, product: Any, depth: int = _MAX_DEPTH) -> tuple[float, list[Any]]:
    """A product or a quotient, as one number and the other factors."""
    left, right = product.args
    scale, others = factors_of(graph, left, depth)
    if op_name(product) == MULTIPLY:
        more = factors_of(graph, right, depth)
        return scale * more[0], others + more[1]
    divisor = scalar(graph, right)
    return (scale / divisor, others) if divisor else (1, [product])


def factors_of(graph: RuleGraph, expr: Any, depth: int = _MAX_DEPTH) -> tuple[float, list[Any]]:
    if (value := scalar(graph, expr)) is not None:
        return value, []
    product = sole_producer(graph, expr, MULTIPLY, DIVIDE) if depth else None
    if product is None or (op_name(product) == DIVIDE and not scalar(graph, product.args[1])):
        return 1, [expr]
    return factors(graph, product, depth - 1)


def _polynomial(graph: RuleGraph, expr: Any, x: Any, depth: int = _MAX_DEPTH) -> Any:
    if graph.same(expr, x):
        return Polynomial([0, 1])
    if (value := scalar(graph, expr)) is not None:
        return Polynomial([value])
    call = (
        graph.producer(expr, ADD, MULTIPLY, DIVIDE, "relax.power", "relax.square")
        if depth
        else None
    )
    parts = [] if call is None else [_polynomial(graph, each, x, depth - 1) for each in call.args]
    if not parts or any(each is None for each in parts):
        return None
    name, left, right = op_name(call), parts[0], parts[-1]
    if name in (ADD, MULTIPLY, "relax.square"):
        return left + right if name == ADD else left * right
    number = right.coef[0] if right.degree() == 0 else 0
    if name == DIVIDE:
        return left / number if number else None
    return left ** int(number) if number in (2, 3) else None


RULES = [gelu]
