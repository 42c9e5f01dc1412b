"""Finds a pattern in a program. It asks only `RuleGraph`, so the engine knows all that it saw."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from relax_cse.analysis import types
from relax_cse.ir import ffi
from relax_cse.ops.facts import Work, facts_of
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.names import described
from relax_cse.rewrite.patterns.attributes import are_same, attributes, plain
from relax_cse.rewrite.patterns.terms import Apply, Field, Group, Literal, Number, Term, Variable
from relax_cse.sizes.arithmetic import all_equal

Bindings = dict[str, Any]  # what each variable stands for

_SLICE = "relax.strided_slice"


def spellings(term: Apply | Field) -> set[str]:
    """The ops that a value may be a call of, and match `term`."""
    if isinstance(term, Field):
        return {"field"}
    return {term.op, facts_of(term.op).mirror or term.op}


def match_value(
    graph: RuleGraph, term: Apply | Field, value: relax.Expr, found: Bindings
) -> Iterator[Bindings]:
    """Each way in which the value of a binding matches, given what is `found` already."""
    if isinstance(term, Field):
        if value.index == term.index:
            yield from match(graph, term.whole, ffi.whole_of(value), found)
        else:
            graph.note(lambda: f"it is field {value.index}, not field {term.index}", 1)
        return
    if term.attrs is not None:
        with_attributes = _match_attributes(graph, term, value, found)
        if with_attributes is None:
            return
        found = with_attributes
    for operands in _orders(graph, term, value):
        if _numbers_broadcast_nothing(graph, term, operands, value):
            yield from _match_all(graph, term.operands, operands, found)


def match(graph: RuleGraph, term: Term, expr: relax.Expr, found: Bindings) -> Iterator[Bindings]:
    """As `match_value`, for an operand."""
    if isinstance(term, Variable):
        value = _as_value(expr)
        if term.name not in found:
            yield found | {term.name: value}
        elif _are_one(graph, found[term.name], value):
            yield found
        else:
            earlier = found[term.name]
            graph.note(lambda: _unlike(term.name, earlier, value), 2)
    elif isinstance(term, Apply | Field):
        if (producer := graph.producer(expr, *spellings(term))) is not None:
            yield from match_value(graph, term, producer, found)
    elif isinstance(term, Group):
        parts = _parts(graph, expr)
        if parts is not None and len(parts) == len(term.parts):
            yield from _match_all(graph, term.parts, parts, found)
        else:
            graph.note(lambda: f"{described(expr)} does not have {len(term.parts)} parts", 1)
    elif _holds(graph, term, expr):
        yield found
    else:
        wanted = term.value if isinstance(term, Number) else term.expr
        graph.note(lambda: f"{described(expr)} is not known to be {wanted}", 1)


def _match_all(
    graph: RuleGraph, terms: Sequence[Term], exprs: Sequence[relax.Expr], found: Bindings
) -> Iterator[Bindings]:
    if not terms:
        yield found
        return
    for more in match(graph, terms[0], exprs[0], found):
        yield from _match_all(graph, terms[1:], exprs[1:], more)


def _orders(graph: RuleGraph, term: Apply, call: relax.Call) -> Iterator[list[relax.Expr]]:
    """The operands of `call`, in each order in which `term.op` of them gives the same bits."""
    op, operands = ffi.op_name(call), ffi.items(call.args)
    if op == _SLICE and len(operands) != len(term.operands):  # strides of one may be left out
        if len(operands) == 4:
            operands.append(relax.Tuple([tirx.IntImm("int64", 1)] * len(graph.fields(operands[1]))))
        elif all(are_same(plain(step), 1) for step in graph.fields(operands[4])):
            operands.pop()
    if len(operands) != len(term.operands):
        graph.note(lambda: f"the call of `{op}` has {len(operands)} operands", 1)
        return
    if op == term.op:
        yield operands
    facts = facts_of(op)
    if facts.mirror != term.op or len(operands) != 2:
        return
    if not facts.mirror_needs_integers or graph.fast_math or types.is_integer_tensor(call.ty):
        yield operands[::-1]


def _match_attributes(
    graph: RuleGraph, term: Apply, call: relax.Call, found: Bindings
) -> Bindings | None:
    own, found = attributes(call), dict(found)
    is_all_open = len(term.open_fields) == len(own)
    wanted = ({} if is_all_open else attributes(call, term.attrs)) | dict(term.open_fields)
    for name, value in wanted.items():
        if not _unify(value, own[name], found):
            graph.note(lambda: f"`{name}` of `{term.op}` is {own[name]}, which does not fit", 2)  # noqa: B023
            return None
    return found


def _unify(wanted: Any, value: Any, found: Bindings) -> bool:
    if isinstance(wanted, Variable):
        return are_same(found.setdefault(wanted.name, value), value)
    if isinstance(wanted, list) and isinstance(value, list):
        pairs = zip(wanted, value, strict=False)
        return len(wanted) == len(value) and all(_unify(*pair, found) for pair in pairs)
    return are_same(wanted, value)


def _as_value(expr: relax.Expr) -> Any:
    """A number, or a list of sizes, is given to a rule as Python's own."""
    if type(expr) is relax.Tuple and all(type(x.ty) is tvm.ir.PrimType for x in expr.fields):
        return [*map(plain, expr.fields)]
    return plain(expr) if isinstance(expr, tirx.IntImm | tirx.FloatImm) else expr


def _are_one(graph: RuleGraph, earlier: Any, value: Any) -> bool:
    if isinstance(earlier, relax.Var) and isinstance(value, relax.Var):
        return graph.same(earlier, value)
    if isinstance(earlier, tvm.ir.GenericConst) and graph.tensor(earlier) is None:
        return False  # it may be written
    return are_same(earlier, value)


def _unlike(name: str, earlier: Any, value: Any) -> str:
    return f"`{name}` would have to be both {described(earlier)} and {described(value)}"


def _parts(graph: RuleGraph, expr: relax.Expr) -> list[relax.Expr] | None:
    if isinstance(expr.ty, relax.ShapeType):
        return types.extents(expr.ty)
    return graph.fields(expr) if isinstance(expr.ty, tvm.ir.TupleType) else None


def _holds(graph: RuleGraph, term: Number | Literal, expr: relax.Expr) -> bool:
    if isinstance(term, Number):
        value = plain(expr) if isinstance(expr, tirx.FloatImm) else graph.uniform(expr)
        return value is not None and _is_number(value, term.value, types.dtype_of(expr.ty))
    if not isinstance(term.expr, tvm.ir.GenericConst):
        return ffi.structural_equal(term.expr, expr)
    tensor = graph.tensor(expr)
    return tensor is not None and ffi.structural_equal(term.expr.value, tensor)


def _is_number(value: float, wanted: float, dtype: str) -> bool:
    if not isinstance(value, float):
        return value == wanted
    with np.errstate(over="ignore"):
        rounded = float(np.asarray(wanted).astype(dtype or "float64"))
    is_same = value == rounded and math.copysign(1, value) == math.copysign(1, rounded)
    return is_same or (math.isnan(value) and math.isnan(rounded))


def _numbers_broadcast_nothing(
    graph: RuleGraph, term: Apply, operands: list[relax.Expr], call: relax.Call
) -> bool:
    pairs = [*zip(term.operands, operands, strict=True)]
    if facts_of(term.op).work is not Work.ELEMENTWISE:
        return True
    if not any(type(own) is Number and getattr(x.ty, "ndim", 0) for own, x in pairs):
        return True
    others = (x for own, x in pairs if type(own) is not Number)
    return any(all_equal(graph.shape(other), graph.shape(call)) for other in others)
