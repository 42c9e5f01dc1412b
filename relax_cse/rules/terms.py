"""Short ways to compare sizes, and to take calls apart and put them together."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_cse.ir import ffi
from relax_cse.ops.facts import Work, facts_of, ops_where
from relax_cse.rewrite.graph import NoMatch, RuleGraph
from relax_cse.sizes import arithmetic
from relax_cse.sizes.arithmetic import Size, all_equal, are_ones

# Those that go element by element, with operands that broadcast as NumPy's do.
ELEMENTWISE = ops_where(lambda facts: facts.work is Work.ELEMENTWISE and facts.broadcasts)
REDUCTIONS = ops_where(lambda facts: facts.work is Work.REDUCE and facts.axes and facts.axes.is_set)
# Those that keep the shape, and mix elements only along the axes that they name.
ROW_OPS = ops_where(lambda facts: facts.mixes_rows)


def at_most(graph: RuleGraph, left: Size, right: Size) -> bool:
    return arithmetic.at_most(left, right, lambda var: graph.position(var) is None)


def has_shape_of(graph: RuleGraph, expr: relax.Expr, other: relax.Expr) -> bool:
    return all_equal(graph.shape(expr), graph.shape(other))


def size(expr: Size) -> Size:
    """Simplified. If `expr` is some other scalar than a size, the rule ends."""
    if not isinstance(expr, int | tirx.IntImm) and getattr(expr.ty, "dtype", None) != "int64":
        raise NoMatch("a bound is no size")
    return arithmetic.simplified(expr)


def axes(graph: RuleGraph, given: Any, x: relax.Expr) -> list[int]:
    """Axes of `x`, counted from the front. None stands for all."""
    rank = len(graph.shape(x))
    if given is None:
        return [*range(rank)]
    if type(given) is tvm_ffi.Array:
        given = ffi.items(given)
    listed = [*map(int, given)] if type(given) is list else [int(given)]
    if not all(-rank <= axis < rank for axis in listed):
        raise NoMatch
    return [axis % rank for axis in listed]


def own_axes(graph: RuleGraph, call: relax.Call) -> list[int]:
    """Those that a reduction or a row op works along."""
    return axes(graph, getattr(call.attrs, _axis_field(call)), call.args[0])


def along(call: relax.Call, args: Sequence[Any], new: Sequence[int]) -> relax.Expr:
    """A reduction or a row op, along other axes."""
    is_one = isinstance(getattr(call.attrs, _axis_field(call)), int)
    return with_operands(call, *args, **{_axis_field(call): new[0] if is_one else [*new]})


def _axis_field(call: relax.Call) -> str:
    return facts.field if (facts := facts_of(ffi.op_name(call)).axes) else "axis"


def order(graph: RuleGraph, permute: relax.Call) -> list[int]:
    given = permute.attrs.axes
    return axes(graph, given, permute)[:: -1 if given is None else 1]


def with_operands(call: relax.Call, *args: relax.Expr, **attributes: Any) -> relax.Expr:
    """The same op on other operands, with any attributes changed."""
    attrs = ffi.with_fields(call.attrs, **attributes) if attributes else call.attrs
    return relax.Call(call.op, args, attrs)


def call_op(op: str, *args: relax.Expr) -> relax.Expr:
    """A number among `args` becomes a scalar, as it does for the functions of `relax.op`."""
    operands = [relax.prim_value(x) if isinstance(x, int | float) else x for x in args]
    return relax.Call(tvm.ir.Op.get(op), operands)


def reshaped(x: relax.Expr, shape: Sequence[Size]) -> relax.Expr:
    """`relax.op.reshape` would read a size of 0 as "the operand's size here"."""
    return call_op("relax.reshape", x, relax.ShapeExpr(shape))


def permuted(x: relax.Expr, axes: Sequence[int]) -> relax.Expr:
    return x if [*axes] == sorted(axes) else relax.op.permute_dims(x, [*axes])


def const(value: Any, dtype: str) -> relax.Expr:
    return relax.const(tvm.runtime.tensor(np.asarray(value, dtype, order="C")))


def filled(graph: RuleGraph, call: relax.Call, value: Any) -> relax.Expr:
    """One value, in the shape and dtype of `call`."""
    return relax.op.full(relax.ShapeExpr(graph.shape(call)), const(value, graph.dtype(call)))


def both_ways(call: relax.Call) -> Iterator[tuple[relax.Expr, relax.Expr]]:
    """The operands of a commutative op, in each order."""
    left, right = ffi.items(call.args)
    yield from ((left, right), (right, left))


def sole_producer(graph: RuleGraph, expr: relax.Expr, *ops: str) -> Any:
    """The producer of `expr`, if nothing else uses it, so that a rewrite does away with it."""
    return graph.producer(expr, *ops) if graph.user_count(expr) == 1 else None


def scalar(graph: RuleGraph, expr: relax.Expr) -> Any:
    """The value of a tensor that has one element, and so gives a result no size of its own."""
    value = graph.uniform(expr)
    return value if value is not None and are_ones(graph.shape(expr)) else None


def is_integer(graph: RuleGraph, expr: relax.Expr) -> bool:
    return graph.dtype(expr).startswith(("int", "uint"))


def op_named(name: str) -> Callable[..., relax.Call]:
    """For a pattern over the ops of a list. The op must have no attributes."""
    return functools.partial(call_op, name)


def is_only_used_here(graph: RuleGraph, call: relax.Call) -> bool:
    """Whether a rewrite of `call` does away with the calls that make its operands."""
    return all(graph.user_count(operand) == 1 for operand in call.args)
