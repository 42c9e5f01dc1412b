"""Runs a rewrite that was written for TVM's `rewrite_call`, under our checks."""

from collections.abc import Callable, Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import dpl

from relax_cse.ir import ffi
from relax_cse.ir.ffi import handle
from relax_cse.ops.names import op_names
from relax_cse.rewrite.graph import RuleGraph

_LEVELS = dpl.CallPattern, dpl.TuplePattern, dpl.TupleGetItemPattern, dpl.UnorderedTuplePattern


class DataflowRewrite:
    def __init__(self, pattern: dpl.DFPattern, callback: Callable[..., Any]) -> None:
        self.pattern, self._callback = pattern, callback
        every_op = {name for name in op_names() if name.startswith("relax.")}
        self.ops = frozenset(root_ops(pattern) or {*every_op, "field", "tuple"})
        self._depth = _depth(pattern)

    def __call__(self, call: relax.Expr, graph: RuleGraph) -> relax.Expr | None:
        values: dict[relax.Var, relax.Expr] = {}
        level = [call]
        for _ in range(self._depth - 1):
            named = (var for value in level for var in _variables(value) if var not in values)
            found = {var: _value(graph, var) for var in named}
            values |= {var: value for var, value in found.items() if value is not None}
            level = [value for value in found.values() if value is not None]
        matches = self.pattern.extract_matched_expr(call, values)
        if matches is None:
            graph.note(lambda: f"its operands do not fit the pattern {self.pattern}", 5)
            return None
        result = self._callback(call, matches)
        if result is None or (isinstance(result, relax.Expr) and result.same_as(call)):
            graph.note(lambda: "its callback returns the expression as it is", 10)
            return None
        # TVM gives a match as the value of its variable, which must not be computed again.
        return _named(result, {handle(value): var for var, value in values.items()})


def _value(graph: RuleGraph, var: relax.Var) -> relax.Expr | None:
    if (tensor := graph.tensor(var)) is not None:
        return relax.const(tensor)
    value = graph.producer(var)
    return graph.producer(var, "field", "tuple") if value is None else value


def _variables(value: relax.Expr) -> Iterator[relax.Var]:
    if isinstance(value, relax.Var):
        yield value
    for part in _operands(value):
        yield from _variables(part)


def _operands(value: Any) -> list[relax.Expr]:
    if isinstance(value, relax.TupleGetItem):
        return [ffi.whole_of(value)]
    if isinstance(value, relax.Call | relax.Tuple):
        return ffi.items(value.args if isinstance(value, relax.Call) else value.fields)
    return []


def _named(expr: Any, names: dict[int, relax.Var]) -> Any:
    if not isinstance(expr, relax.Expr):
        return expr
    if handle(expr) not in names:
        old = _operands(expr)
        new = [_named(part, names) for part in old]
        if all(map(relax.Expr.same_as, old, new)):
            return expr
        if isinstance(expr, relax.Call):
            names[handle(expr)] = relax.Call(expr.op, new, expr.attrs, expr.ty_args)
        elif isinstance(expr, relax.Tuple):
            names[handle(expr)] = relax.Tuple(new)
        else:
            names[handle(expr)] = relax.TupleGetItem(new[0], expr.index)
    return names[handle(expr)]


def inner_patterns(pattern: dpl.DFPattern) -> list[dpl.DFPattern]:
    values = (getattr(pattern, name) for name in ffi.field_names(pattern))
    parts = (
        x for value in values for x in (value if isinstance(value, tvm_ffi.Array) else [value])
    )
    return [part for part in parts if isinstance(part, dpl.DFPattern)]


def _depth(pattern: dpl.DFPattern) -> int:
    """How many levels of values it looks at. A constant may be bound, and so is one."""
    is_level = isinstance(pattern, (*_LEVELS, dpl.ConstantPattern))
    return is_level + max(map(_depth, inner_patterns(pattern)), default=0)


def root_ops(pattern: dpl.DFPattern) -> set[str] | None:
    """None if a value of any kind may match."""
    if isinstance(pattern, dpl.ExprPattern):
        return {str(pattern.expr.name)} if isinstance(pattern.expr, tvm.ir.Op) else None
    if isinstance(pattern, dpl.CallPattern):
        return root_ops(pattern.op)
    if isinstance(pattern, dpl.TupleGetItemPattern):
        return {"field"}
    if isinstance(pattern, (*_LEVELS, dpl.NotPattern)):
        return None
    found = [*map(root_ops, inner_patterns(pattern))]
    if isinstance(pattern, dpl.OrPattern):
        return set().union(*filter(None, found)) if all(found) else None
    return next(filter(None, found), None)
