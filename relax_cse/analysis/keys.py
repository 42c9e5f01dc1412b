"""The exact key of a node: two nodes with one key compute the same thing."""

from collections.abc import Callable, Hashable

import tvm

from relax_cse.analysis import axes, types
from relax_cse.analysis.facts import lookup
from relax_cse.analysis.terms import Terms
from relax_cse.ir.ffi import field_names
from relax_cse.ir.graph import CALL, FIELD, LITERAL, Node


def exact_key(node: Node, number: Callable[[Node], int], terms: Terms) -> tuple[Hashable, ...]:
    """Everything about `node` but its bodies and its variable."""
    operands: list[Hashable] = [*map(number, node.operands)]
    kind, pattern = node.kind, terms.number(node.pattern)
    if kind is CALL:
        return pattern, *_call_key(node, operands, terms)
    if kind is LITERAL:
        return kind, terms.number(node.expr)
    if kind is FIELD:
        return kind, node.expr.index, *operands
    return kind, pattern, *operands


def _call_key(call: Node, operands: list[Hashable], terms: Terms) -> tuple[Hashable, ...]:
    for index, normal in axes.normal_operands(call).items():
        operands[index] = normal
    spelling: Hashable = (call.op, *operands)
    if mirror := _mirror(call):
        spelling = frozenset([spelling, (mirror, *operands[::-1])])
    return spelling, _attrs_key(call, terms), terms.number(call.expr.ty_args)


def _mirror(call: Node) -> str | None:
    facts = lookup(call.op or "")
    if facts is None or len(call.operands) != 2:
        return None
    if facts.mirror_needs_integers and not types.is_integer_tensor(call.ty):
        return None
    return facts.mirror


def _attrs_key(call: Node, terms: Terms) -> Hashable:
    attrs = call.expr.attrs
    if attrs is None or type(attrs) is tvm.ir.DictAttrs:
        return terms.number(attrs)
    normal = axes.normal_fields(call)
    return type(attrs), *(
        (normal[name],) if name in normal else terms.number(getattr(attrs, name))
        for name in field_names(type(attrs))
    )
