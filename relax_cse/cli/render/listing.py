"""A module as lines of text, each tied to the variable that it defines.

TVM's printer renames and inlines variables, so its lines cannot be traced back to them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax

from relax_cse.analysis import types
from relax_cse.ir.ffi import field_names, items
from relax_cse.ir.graph import CALL, FIELD, FUNCTION, IF, LITERAL, TUPLE, Body, Node
from relax_cse.ir.program import Program
from relax_cse.support import trampoline
from relax_cse.support.trampoline import Recursive

_LONGEST = 400  # characters in one expression


class Line(NamedTuple):
    depth: int
    text: str
    type: str = ""
    function: str = ""
    variable: Any = None


def lines(mod: tvm.IRModule) -> list[Line]:
    program, found = Program(mod), list[Line]()
    for name in sorted(program.functions, key=lambda name: (name not in program.graphs, name)):
        if name in program.graphs:
            trampoline.run(_Lister(name, found).function(program.graphs[name].root, name, 0))
        else:
            is_kernel = isinstance(program.functions[name], tvm.tirx.PrimFunc)
            found.append(Line(0, f"{'kernel' if is_kernel else 'extern'} {name}"))
    return found


class _Lister:
    def __init__(self, function: str, found: list[Line]) -> None:
        self._function = function
        self._found = found

    def function(self, node: Node, name: str, depth: int) -> Recursive[None]:
        self._add(depth, f"def {name}(", node if node.var is not None else None, typed=False)
        for param in node.bodies[0].params:
            self._add(depth + 2, str(param.var.name), param)
        self._add(depth, "):")
        yield self._body(node.bodies[0], "return ", depth + 1)

    def _body(self, body: Body, ending: str, depth: int) -> Recursive[None]:
        for block in body.blocks:
            is_dataflow = type(block.original) is relax.DataflowBlock
            if is_dataflow:
                self._add(depth, "with dataflow():")
            for node in block.bindings:
                yield self._binding(node, depth + is_dataflow)
        self._add(depth, ending + _operand(body.result.operands[0]))

    def _binding(self, node: Node, depth: int) -> Recursive[None]:
        name = node.var.name or "_"
        if node.kind is FUNCTION:
            yield self.function(node, name, depth)
        elif node.kind is IF:
            self._add(depth, f"{name} = if {_operand(node.operands[0])}:", node)
            yield self._body(node.bodies[0], "yield ", depth + 1)
            self._add(depth, "else:")
            yield self._body(node.bodies[1], "yield ", depth + 1)
        else:
            value = _value(node, 0)[:_LONGEST]
            self._add(
                depth,
                f"{name} = " + (value if node.pattern is None else f"match_cast({value})"),
                node,
            )

    def _add(self, depth: int, text: str, node: Node | None = None, typed: bool = True) -> None:
        ty = _type(node.ty) if node and typed else ""
        self._found.append(Line(depth, text, ty, self._function, node and node.var))


def _type(ty: Any) -> str:
    if type(ty) is tvm.ir.TupleType:
        return f"tuple of {len(ty.fields)}"
    sizes = types.extents(ty) if type(ty) is relax.TensorType else None
    return str(ty) if sizes is None else f"{types.dtype_of(ty)}[{_listed(sizes)}]"


def _operand(node: Node, depth: int = 0) -> str:
    return _value(node, depth) if node.var is None else str(node.var.name)


def _value(node: Node, depth: int) -> str:
    if node.kind is LITERAL:
        return _literal(node)
    if depth > 3:
        return "..."
    shown = [_operand(each, depth + 1) for each in node.operands[:32]] + ["..."] * (
        len(node.operands) > 32
    )
    if node.kind is TUPLE:
        return f"({', '.join(shown)}{',' * (len(shown) == 1)})"
    if node.kind is FIELD:
        return f"{shown[0]}[{node.expr.index}]"
    if node.kind is CALL:
        callee = node.op.removeprefix("relax.") if node.op else shown.pop(0)
        return f"{callee}({', '.join([*shown, *_attributes(node.expr.attrs)])})"
    return shown[0] if shown else "..."


def _literal(node: Node) -> str:
    expr = node.expr
    if node.is_tensor_constant:
        return (
            f"const({expr.value.numpy()!s})"
            if not expr.value.ndim
            else f"const[{_listed(expr.value.shape)}]"
        )
    if type(expr) is relax.ShapeExpr:
        return f"[{_listed(items(expr.values))}]"
    return str(
        getattr(expr, "name_hint", None) or getattr(expr, "global_symbol", None) or _scalar(expr)
    )


def _attributes(attrs: Any) -> Iterator[str]:
    for name in () if attrs is None else field_names(attrs):
        if (value := getattr(attrs, name)) is not None and str(value) not in ("", "void"):
            is_list = isinstance(value, tvm_ffi.Array)
            yield f"{name}=[{_listed(value)}]" if is_list else f"{name}={_scalar(value)}"


def _listed(values: Any) -> str:
    return ", ".join(map(_scalar, values))


def _scalar(value: Any) -> str:
    return str(value.value if isinstance(value, tvm.tirx.IntImm | tvm.tirx.FloatImm) else value)
