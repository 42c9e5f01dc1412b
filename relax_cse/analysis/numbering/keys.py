"""The exact key of a node: two nodes with one key compute the same thing."""

from collections.abc import Callable, Hashable
from typing import Any

import tvm

from relax_cse.analysis import axes, types
from relax_cse.analysis.numbering.terms import Terms
from relax_cse.ir.ffi import field_names, items
from relax_cse.ir.graph import CALL, FIELD, LITERAL, TUPLE, Node
from relax_cse.ops.facts import facts_of
from relax_cse.ops.faults import changes_when_inline


def exact_key(
    node: Node, source: axes.Source, meaning: Callable[[Node], Any], terms: Terms
) -> Hashable:
    """All of `node` but its bodies and its variable. For `source` and `meaning`, see `Values`."""
    kind, expr, pattern = node.kind, node.expr, node.pattern
    operands: list[Hashable] = []
    for operand in node.operands:
        if operand.var is not None or operand.kind is not TUPLE:
            number = meaning(operand)
            operands.append(number if type(number) is int else terms.number(number))
            if operand.var is None and node.op and _is_compiled_in(operand, node.op):
                operands[-1] = "inline", operands[-1]
        else:  # its fields have been read already
            operands.append(terms.tuple_number([field.written for field in operand.operands]))
    check = None if pattern is None else terms.number(pattern)
    if kind is CALL:
        ty_args = tuple(map(terms.number, items(expr.ty_args)))
        return _spelling(node, operands, source), _attrs_key(node, source, terms), ty_args, check
    if kind is LITERAL:
        return kind, terms.number(expr)
    return kind, expr.index if kind is FIELD else check, *operands


def _is_compiled_in(literal: Node, op: str) -> bool:
    """Whether the result may have other bits than if this inline operand were a variable.

    Lowering writes an inline scalar into the kernel and simplifies with it: `x * 0` loses NaNs.
    """
    if not literal.is_tensor_constant or literal.expr.value.ndim:
        return False
    value = literal.expr.value
    if "float" not in str(value.dtype):
        return False
    return changes_when_inline(op, value.numpy())


def _spelling(call: Node, operands: list[Hashable], source: axes.Source) -> Hashable:
    """The op and its operands, in a form that is the same for every way to write them."""
    op = call.op
    if op == "relax.strided_slice":
        operands[1] = axes.sliced(call, source) or operands[1]
    elif len(operands) == 2 and (mirror := _mirror(call)):
        return frozenset([(op, *operands), (mirror, *operands[::-1])])
    elif op == "relax.call_pure_packed" and len(operands) == 3:
        callee = getattr(call.operands[0].definition.expr, "global_symbol", None)
        if facts_of(callee).mirror:
            return op, operands[0], frozenset(operands[1:])
    return op, *operands


def _mirror(call: Node) -> str | None:
    facts = facts_of(call.op)
    if facts.mirror_needs_integers and not types.is_integer_tensor(call.ty):
        return None
    return facts.mirror


def _attrs_key(call: Node, source: axes.Source, terms: Terms) -> Hashable:
    attrs = call.expr.attrs
    if attrs is None:
        return None
    if type(attrs) is tvm.ir.DictAttrs:
        return terms.number(attrs)
    normal = axes.normal_fields(call, source)
    key: list[object] = [type(attrs), *normal.values()]
    for name in field_names(attrs):
        key.append(None if name in normal else terms.number(getattr(attrs, name)))
    return tuple(key)
