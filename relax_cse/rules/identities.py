"""Calls whose result is one of their operands, or an operand of the call that they undo."""

from collections.abc import Iterator

from tvm import relax
from tvm.relax import op

from relax_cse.analysis.types import is_integer_tensor
from relax_cse.ir.ffi import op_name
from relax_cse.ops.facts import facts_of, ops_where
from relax_cse.ops.faults import is_inline_scalar
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import Rule, family, rule
from relax_cse.rules.terms import axes, has_shape_of, op_named, size
from relax_cse.sizes.arithmetic import equal

_INVOLUTIONS = map(op_named, ops_where(lambda facts: facts.is_involution))
_IDEMPOTENT = map(op_named, ops_where(lambda facts: facts.is_idempotent))
_ROUNDINGS = map(op_named, ops_where(lambda facts: facts.keeps_integers))
_KEEP_EQUALS = map(op_named, ops_where(lambda facts: facts.keeps_equals))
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


def holds_every_value(wide: str, narrow: str) -> bool:
    return wide in WIDER.get(narrow, "").split()


def is_not_broadcast(x: relax.Expr, call: relax.Call, graph: RuleGraph) -> bool:
    return has_shape_of(graph, x, call)


def just_x(x: relax.Expr) -> relax.Expr:
    return x


def _is_well_typed(x: relax.Expr, call: relax.Call, graph: RuleGraph) -> bool:
    """Whether the op means, for this dtype, what its rule takes it to."""
    if op_name(call) == "relax.floor_divide":
        return is_integer_tensor(call.ty)
    return op_name(call).startswith("relax.logical") == (graph.dtype(x) == "bool")


@rule(
    lambda x, shape: op.reshape(x, shape),
    lambda x, shape: op.broadcast_to(x, shape),
    lambda x: op.flatten(x),
    lambda x: op.nn.batch_flatten(x),
    lambda x, axis: op.squeeze(x, axis),
    lambda x, axis: op.expand_dims(x, axis),
    lambda x, repeats, axis: op.repeat(x, repeats, axis),
    lambda x, repeats: op.tile(x, repeats),
    where=is_not_broadcast,
)
def same_shape(x: relax.Expr) -> relax.Expr:
    """reshape(x, shape of x) = x"""
    return x


def _swaps_only_ones(x: relax.Expr, order: list[int] | None, graph: RuleGraph) -> bool:
    sizes = graph.shape(x)
    return all(old == new or equal(sizes[old], 1) for new, old in enumerate(order or ()))


@rule(lambda x, order: op.permute_dims(x, order), where=_swaps_only_ones)
def idle_permute(x: relax.Expr) -> relax.Expr:
    """permute(x) = x, if it swaps only axes of size one"""
    return x


@rule("relax.strided_slice")
def whole_slice(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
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


@rule(
    lambda x, widths, mode, value: op.nn.pad(x, widths, mode, value),
    where=lambda widths: not any(widths),
)
def no_padding(x: relax.Expr) -> relax.Expr:
    """pad(x, 0) = x"""
    return x


@rule(lambda x, axis: op.concat((x,), axis), where=lambda axis: axis is not None)
def concat_of_one(x: relax.Expr) -> relax.Expr:
    """concat((x,)) = x"""
    return x


idle_cast = family(
    "idle_cast",
    "astype(x, dtype of x) = x = astype(astype(x, wider), dtype of x)",
    rule(
        lambda x, wide, dtype: op.astype(op.astype(x, wide), dtype),
        where=lambda x, wide, dtype, graph: (
            graph.dtype(x) == dtype and holds_every_value(wide, dtype)
        ),
    )(just_x),
    rule(
        lambda x, dtype: op.astype(x, dtype),
        where=lambda x, dtype, graph: graph.dtype(x) == dtype,
    )(just_x),
)


@rule(*(lambda x, f=f: f(f(x)) for f in _INVOLUTIONS), where=_is_well_typed)
def involution(x: relax.Expr) -> relax.Expr:
    """-(-x) = x"""
    return x


@rule(*(lambda x, f=f: f(x) for f in _ROUNDINGS), where=lambda x: is_integer_tensor(x.ty))
def rounded_integer(x: relax.Expr) -> relax.Expr:
    """floor(n) = n"""
    return x


@rule(*(lambda x, f=f: f(f(x)) for f in _IDEMPOTENT))
def idempotent(call: relax.Call) -> relax.Expr:
    """relu(relu(x)) = relu(x)"""
    return call.args[0]


@rule(*(lambda x, f=f: f(x, x) for f in _KEEP_EQUALS))
def with_itself(x: relax.Expr) -> relax.Expr:
    """maximum(x, x) = x"""
    return x


@rule(
    lambda c, x: op.where(c, x, x),
    lambda x, y: op.where(True, x, y),
    lambda x, y: op.where(False, y, x),
    where=is_not_broadcast,
)
def one_outcome(x: relax.Expr) -> relax.Expr:
    """where(c, x, x) = where(true, x, y) = x"""
    return x


def _is_exact(x: relax.Expr, call: relax.Call, graph: RuleGraph) -> bool:
    """Were `x` an inline zero, lowering would drop it, and keep the other operand."""
    return _is_well_typed(x, call, graph) and not is_inline_scalar(x)


def _neutral_operands() -> Iterator[Rule]:
    """`-0.0 + 0.0` is `0.0`, so only one zero is neutral, unless lowering drops the op."""
    for name in ops_where(lambda facts: facts.neutral is not None):
        value = -0.0 if name == "relax.add" else facts_of(name).neutral
        yield rule(lambda x, f=op_named(name), n=value: f(x, n), where=_is_exact)(just_x)  # noqa: B008
    yield rule(
        lambda x: op.add(x, 0.0),
        lambda x: op.subtract(x, -0.0),
        where=lambda x, call, graph: (
            graph.fast_math or (not is_inline_scalar(x) and any(map(is_inline_scalar, call.args)))
        ),
    )(just_x)


neutral_operand = family("neutral_operand", "x * 1 = x + -0.0 = x", *_neutral_operands())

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
