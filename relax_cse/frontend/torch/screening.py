"""Refuses a `.pt2` archive that would have torch run code from it.

torch unpickles some payloads, evaluates the formulas of sizes, and compiles the names of nodes as
Python. So it is only ever handed what has been found here to be data.
"""

import ast
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import sympy
import torch
import torch.utils._sympy.functions

from relax_cse.frontend import limits
from relax_cse.frontend.torch.registry import CONVERTERS
from relax_cse.support.errors import InputError

_OP = re.compile(r"torch\.ops(\.\w+){2,3}|(?:_operator|math|torch)\.(\w+)", re.ASCII)
_PLAIN_PAYLOAD = re.compile(r"(weight|tensor)_\w+")
_LITERAL = re.compile(r"\w+|[-+\d.e]+")
_SYNTAX = (ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Load, ast.Constant, ast.Tuple)
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop)


def check_member(name: str, data: bytes, source: str) -> None:
    """`name` is that of a table of payloads, or of a file that `torch.save` wrote."""
    if name.lower().endswith(".json"):
        for key, payload in json.loads(data)["config"].items():
            if payload["use_pickle"] or not _PLAIN_PAYLOAD.fullmatch(payload["path_name"]):
                raise _pickled(source, f"`{key}`")
            _check_part(payload, source)
    elif data:
        try:
            torch.load(io.BytesIO(data), "meta", weights_only=True)
        except Exception:  # it raises errors of many classes
            raise _pickled(source, name) from None


def _pickled(source: str, what: str) -> InputError:
    return InputError(
        f"{source} holds {what} as a pickled object, and to read that could run code. Export the "
        "model again with plain tensors for its weights and constants: unwrap any tensor subclass, "
        "and keep script objects out of the module"
    )


def check_program(program: Any, source: str) -> None:
    _check_part(program["graph_module"], source)


def _check_part(root: Any, source: str) -> None:
    nodes = 0
    for key, value in _fields(root):
        if key == "nodes":
            limits.check_node_count(nodes := nodes + len(value), source)
        elif key == "sizes" and isinstance(value, list):
            shape = [size.get("as_int") for size in value]
            limits.check_tensor_size(shape, 1, f"{source}: a tensor")
        elif isinstance(value, str) and not _is_data(key, value):
            raise InputError(
                f"{source} has the {key} {value[:200]!r}, which torch would run as code"
            )


def _fields(root: Any) -> Iterator[tuple[str, Any]]:
    """Each key and value at any depth, apart from the notes on where a node came from."""
    pending = [root]
    while pending:
        if isinstance(part := pending.pop(), dict):
            own = [item for item in part.items() if item[0] != "metadata"]
            yield from own
            pending += [value for _, value in own]
        elif isinstance(part, list):
            pending += part


def _is_data(key: str, text: str) -> bool:
    if key in ("target", "as_operator"):
        found = _OP.fullmatch(text)
        return found is not None and (found[2] in (None, "getitem") or _is_arithmetic(found[2]))
    if key == "expr_str":
        return _is_formula(text)
    if key in ("name", "as_name"):
        return re.fullmatch(r"\w*", text) is not None
    return not (key.endswith("_name") and re.search(r"[\"\\\n\r]", text))


def _is_arithmetic(function: str) -> bool:
    return f"python.{function}" in CONVERTERS or function.startswith(("sym_", "_sym_"))


def _is_formula(text: str) -> bool:
    """Whether it only puts SymPy's expressions together."""
    try:
        nodes = [*ast.walk(ast.parse(text, mode="eval"))]
    except SyntaxError:
        return False
    for node in nodes:
        if not isinstance(node, _SYNTAX + _ARITHMETIC):
            return False
        if isinstance(node, ast.Constant) and not _LITERAL.fullmatch(str(node.value)):
            return False
        if isinstance(node, ast.Call) and not _is_expression(ast.unparse(node.func)):
            return False
    return True


def _is_expression(name: str) -> bool:
    found = getattr(torch.utils._sympy.functions, name, None) or getattr(sympy, name, None)
    found = found or getattr(sympy.functions.elementary.piecewise, name, None)
    return isinstance(found, type) and issubclass(found, sympy.Basic)
