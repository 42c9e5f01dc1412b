"""Scalar expressions: which are opaque, and a normal form for symbolic sizes."""

from collections import Counter
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_cse.analysis.kernels import is_pure_intrinsic
from relax_cse.ir.ffi import field_names, handle, items
from relax_cse.ir.graph import Node

# A sum of products: each sorted tuple of factors, given as numbers, and its coefficient.
Polynomial = dict[tuple[int, ...], int]

# Multiplying out can double the terms or the digits at each step, so large products stay whole.
_MAX_TERMS = 64
_TRANSPARENT = (tvm.ir.GenericConst, tvm.ir.GlobalVar, tvm.ir.Op, tvm.ir.Var, tirx.IntImm)


def is_opaque(expr: relax.Expr) -> bool:
    """Whether this node reads memory or calls out, and so may give a new value each time."""
    cls = type(expr)
    return cls is tvm.ir.TensorLoad or (cls is tvm.ir.Call and not is_pure_intrinsic(expr.op))


def has_opaque_scalar(node: Node) -> bool:
    """Whether `node` evaluates an opaque scalar, as its value or as an inline operand."""
    return any(map(_contains_opaque, node.literals))


def _contains_opaque(literal: Any) -> bool:
    pending, seen = [literal], set()
    while pending:
        expr = pending.pop()
        if type(expr) is tvm_ffi.Array:
            pending += items(expr)
        elif type(expr) in _TRANSPARENT or not isinstance(expr, tvm.ir.Expr):
            continue
        elif is_opaque(expr):
            return True
        elif handle(expr) not in seen:
            seen.add(handle(expr))
            pending += [getattr(expr, name) for name in field_names(expr)]
    return False


def add(left: Polynomial, right: Polynomial, sign: int) -> Polynomial | None:
    """`left + sign * right`, or None if that has too many terms."""
    total = Counter(left)
    total.update({factors: sign * coefficient for factors, coefficient in right.items()})
    return _trimmed(total)


def multiply(left: Polynomial, right: Polynomial) -> Polynomial | None:
    """`left * right`, or None if that has too many terms or factors."""
    total: Counter[tuple[int, ...]] = Counter()
    for left_factors, left_coefficient in left.items():
        for right_factors, right_coefficient in right.items():
            total[tuple(sorted(left_factors + right_factors))] += (
                left_coefficient * right_coefficient
            )
    return _trimmed(total)


def _trimmed(total: Polynomial) -> Polynomial | None:
    terms = {factors: coefficient for factors, coefficient in total.items() if coefficient}
    too_large = len(terms) > _MAX_TERMS or any(
        len(factors) > _MAX_TERMS or abs(coefficient) >= 2**63
        for factors, coefficient in terms.items()
    )
    return None if too_large else terms
