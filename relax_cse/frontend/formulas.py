"""Reads arithmetic on sizes that a file states as text. Nothing in it is run."""

import ast
import re
from collections.abc import Callable
from typing import Any

from relax_cse.frontend.tensors.scalars import OPERATIONS
from relax_cse.support.errors import Refusal

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.USub: "neg",
    ast.Not: "not",
    ast.And: "and",
    ast.Or: "or",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
# As Python and SymPy name them, in lower case.
_WHOLE = {name: name for name in ("abs", "eq", "max", "min", "mod", "ne")} | {
    "cleandiv": "floordiv",
    "pythonmod": "mod",
}
_REAL = {name: name for name in "ceil float floor log2 pow round sqrt trunc".split()} | {
    "ceiltoint": "ceil",
    "floatpow": "pow",
    "floattruediv": "truediv",
    "floortoint": "floor",
    "inttruediv": "truediv",
    "roundtoint": "round",
    "tofloat": "float",
    "trunctoint": "trunc",
}


class Unreadable(Refusal):
    """The text is not a formula of known sizes."""


def formula(text: str, named: Callable[[str], Any], has_floats: bool = False) -> Any:
    """`text` is in Python's syntax. `named` is asked for each part that is not arithmetic."""
    operators: dict[type, str] = _OPERATORS | ({ast.Div: "truediv"} if has_floats else {})
    if not has_floats and re.search(r"[&|]", text):
        raise Unreadable(f"`{text}` is not a size")
    functions = _WHOLE | (_REAL if has_floats else {})

    def value(node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=int(number) | float(number)) if has_floats or number % 1 == 0:
                return number if has_floats else int(number)
            case ast.UnaryOp(op, operand) if type(op) in operators:
                return applied(op, operand)
            case ast.BinOp(left, op, right) if type(op) in operators:
                return applied(op, left, right)
            case ast.BoolOp(op, parts):
                return applied(op, *parts)
            case ast.Compare(left, ops, rest) if all(type(op) in operators for op in ops):
                return OPERATIONS["and"](*map(applied, ops, [left, *rest], rest))
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name(), name), [_, *_] as args):
                if (key := name.lower().lstrip("_").removeprefix("sym_")) in functions:
                    return OPERATIONS[functions[key]](*map(value, args))
        if (found := named(ast.unparse(node))) is None:
            raise Unreadable(f"`{text}` is not a formula of known sizes")
        return found

    def applied(op: ast.AST, *operands: ast.AST) -> Any:
        return OPERATIONS[operators[type(op)]](*map(value, operands))

    try:
        return value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError):
        raise Unreadable(f"`{text}` is not a formula") from None
