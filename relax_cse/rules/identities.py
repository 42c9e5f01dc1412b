"""Calls whose result is one of their operands, or an operand of the call that they undo."""

import math
from typing import Any

from tvm import relax

from relax_cse.analysis.types import is_integer_tensor
from relax_cse.ir.ffi import op_name
from relax_cse.ops.facts import facts_of, ops_where
from relax_cse.rewrite.rule import rule
from relax_cse.rules.terms import (
    UNIFORM,
    Graph,
    axes,
    equal,
    has_shape_of,
    is_inline_scalar,
    order,
    size,
)

_INVOLUTIONS = ops_where(lambda facts: facts.is_involution)
_IDEMPOTENT = ops_where(lambda facts: facts.is_idempotent)
# For each dtype, those that hold every one of its values.
WIDER = {
    "bool": "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64",
    "int8": "int16 int32 int64 float16 float32 float64",
    "int16": "int32 int64 float32 float64",
    "int32": "int64 float64",
    "uint8": "int16 int32 int64 uint16 uint32 uint64 float16 float32 float64",
    "uint16": "int32 int64 uint32 uint64 float32 float64",
    "uint32": "int64 uint64 float64",
    "float16": "float32 float64",
    "float32": "float64",
}


@rule(*ops_where(lambda facts: facts.keeps_same_shape))
def same_shape(call: Any, graph: Graph) -> Any:
    """reshape(x, shape of x) = x"""
    return call.args[0] if has_shape_of(graph, call.args[0], call) else None


@rule("relax.permute_dims")
def idle_permute(call: Any, graph: Graph) -> Any:
    """permute(x) = x, if it swaps only axes of size one"""
    x, moved = call.args[0], enumerate(order(graph, call))
    sizes = graph.shape(x)
    return x if all(old == new or equal(sizes[old], 1) for new, old in moved) else None


@rule("relax.strided_slice")
def whole_slice(call: Any, graph: Graph) -> Any:
    """x[0:n] = x"""
    x, *lists = call.args
    listed, begins, ends, *steps = ([*map(size, graph.fields(each))] for each in lists)
    if {*map(type, listed)} - {int}:
        return None
    for at, axis in enumerate(axes(graph, listed, x)):
        n, end = graph.shape(x)[axis], ends[at]
        is_beyond = type(end) is int and end >= (n if type(n) is int else 2**63 - 1)
        is_all = equal(end, n) or (is_beyond and not call.attrs.assume_inbound)
        if not (is_all and equal(begins[at], 0) and all(equal(each[at], 1) for each in steps)):
            return None
    return x


@rule("relax.nn.pad")
def no_padding(call: Any, _: Graph) -> Any:
    """pad(x, 0) = x"""
    return None if any(map(int, call.attrs.pad_width)) else call.args[0]


@rule("relax.concat")
def concat_of_one(call: Any, _: Graph) -> Any:
    """concat((x,)) = x"""
    parts = call.args[0]
    return parts.fields[0] if type(parts) is relax.Tuple and len(parts.fields) == 1 else None


@rule("relax.astype")
def idle_cast(call: Any, graph: Graph) -> Any:
    """astype(x, dtype of x) = x = astype(astype(x, wider), dtype of x)"""
    x, wanted = call.args[0], graph.dtype(call)
    inner = graph.producer(x, "relax.astype")
    if inner is not None and graph.dtype(x) in WIDER.get(wanted, "").split():
        x = inner.args[0]
    return x if graph.dtype(x) == wanted else None


@rule(*_INVOLUTIONS, of=_INVOLUTIONS)
def involution(call: Any, graph: Graph) -> Any:
    """-(-x) = x"""
    inner = graph.producer(call.args[0], op_name(call))
    return inner.args[0] if inner is not None and _is_well_typed(inner, graph) else None


@rule(*ops_where(lambda facts: facts.keeps_integers))
def rounded_integer(call: Any, _: Graph) -> Any:
    """floor(n) = n"""
    return call.args[0] if is_integer_tensor(call.ty) else None


@rule(*_IDEMPOTENT, of=_IDEMPOTENT)
def idempotent(call: Any, graph: Graph) -> Any:
    """relu(relu(x)) = relu(x)"""
    return None if graph.producer(call.args[0], op_name(call)) is None else call.args[0]


@rule(*ops_where(lambda facts: facts.keeps_equals))
def with_itself(call: Any, graph: Graph) -> Any:
    """maximum(x, x) = x"""
    return call.args[0] if graph.same(*call.args) else None


@rule("relax.where")
def one_outcome(call: Any, graph: Graph) -> Any:
    """where(c, x, x) = where(true, x, y) = x"""
    condition, *values = call.args
    truth = True if graph.same(*values) else graph.uniform(condition)
    chosen = values[not truth]
    return chosen if truth is not None and has_shape_of(graph, chosen, call) else None


@rule(*ops_where(lambda facts: facts.neutral), of=UNIFORM)
def neutral_operand(call: Any, graph: Graph) -> Any:
    """x * 1 = x + -0.0 = x"""
    neutral, positions = facts_of(op_name(call)).neutral or (0, ())
    args = [*call.args]
    for position in positions:
        operand, x = args[position], args[1 - position]
        value = graph.uniform(operand)
        if (
            value == neutral
            and _is_well_typed(call, graph)
            and _is_exact(call, graph, operand, value)
        ):
            return (
                x if getattr(operand.ty, "ndim", 1) == 0 or has_shape_of(graph, x, call) else None
            )
    return None


def _is_exact(call: Any, graph: Graph, operand: Any, value: float) -> bool:
    """`-0.0 + 0.0` is `0.0`, so only one zero is neutral, unless lowering drops the op."""
    if value or graph.fast_math or is_integer_tensor(call.ty) or is_inline_scalar(operand):
        return True
    return (math.copysign(1, value) < 0) == (op_name(call) == "relax.add")


def _is_well_typed(call: Any, graph: Graph) -> bool:
    """Whether the op means, for this dtype, what its rule takes it to."""
    if op_name(call) == "relax.floor_divide":
        return is_integer_tensor(call.ty)
    return op_name(call).startswith("relax.logical") == (graph.dtype(call.args[0]) == "bool")


RULES = [
    same_shape,
    idle_permute,
    whole_slice,
    no_padding,
    concat_of_one,
    idle_cast,
    involution,
    rounded_integer,
    idempotent,
    with_itself,
    one_outcome,
    neutral_operand,
]
