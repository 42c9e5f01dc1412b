"""Short ways to compare sizes, and to take calls apart and put them together."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_cse.analysis import types
from relax_cse.ir import ffi
from relax_cse.ops.facts import Work, facts_of, ops_where
from relax_cse.rewrite.graph import NoMatch, RuleGraph

Graph = RuleGraph
Size = Any  # an integer, or an expression of symbols

# Those that go element by element, with operands that broadcast as NumPy's do.
ELEMENTWISE = ops_where(lambda facts: facts.work is Work.ELEMENTWISE and facts.broadcasts)
REDUCTIONS = ops_where(lambda facts: facts.work is Work.REDUCE and facts.axes and facts.axes.is_set)
# Those that keep the shape, and mix elements only along the axes that they name.
ROW_OPS = ops_where(lambda facts: facts.mixes_rows)
# What may hold one value throughout.
UNIFORM = ["literal", *ops_where(lambda facts: facts.spreads is not None or facts.fill is not None)]


def equal(left: Size, right: Size) -> bool:
    if type(left) is int or type(right) is int:
        return type(left) is type(right) and bool(left == right)
    return types.are_equal_sizes(left, right)


def all_equal(left: Sequence[Size], right: Sequence[Size]) -> bool:
    return len(left) == len(right) and all(
        a is b or equal(a, b) for a, b in zip(left, right, strict=True)
    )


def at_most(graph: Graph, left: Size, right: Size) -> bool:
    if type(left) is type(right) is int:
        return bool(left <= right)
    analyzer, excess = tvm.sym.Analyzer(), left - right
    for var in ffi.collect(excess, tvm.ir.Var):
        if graph.context.position(var) is None:  # a size, as opposed to any scalar
            analyzer.update(var, tvm.sym.ConstIntBound(0, 2**62), True)
    return bool(analyzer.can_prove(excess <= 0))


def are_ones(sizes: Sequence[Size]) -> bool:
    return all(equal(each, 1) for each in sizes)


def has_shape_of(graph: Graph, expr: Any, other: Any) -> bool:
    return all_equal(graph.shape(expr), graph.shape(other))


def size(expr: Any) -> Size:
    """An integer, if `expr` comes to one."""
    if type(expr) not in (int, tirx.IntImm):
        if not isinstance(expr, tvm.ir.Expr) or getattr(expr.ty, "dtype", None) != "int64":
            raise NoMatch
        expr = tvm.sym.Analyzer().simplify(expr)
    return int(expr.value) if type(expr) is tirx.IntImm else expr


def axes(graph: Graph, given: Any, x: Any) -> list[int]:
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


def own_axes(graph: Graph, call: Any) -> list[int]:
    """Those that a reduction or a row op works along."""
    return axes(graph, getattr(call.attrs, _axis_field(call)), call.args[0])


def along(call: Any, args: Sequence[Any], new: Sequence[int]) -> Any:
    """A reduction or a row op, along other axes."""
    is_one = isinstance(getattr(call.attrs, _axis_field(call)), int)
    return like(call, *args, **{_axis_field(call): new[0] if is_one else [*new]})


def _axis_field(call: Any) -> str:
    return facts.field if (facts := facts_of(ffi.op_name(call)).axes) else "axis"


def order(graph: Graph, permute: Any) -> list[int]:
    given = permute.attrs.axes
    return axes(graph, given, permute)[:: -1 if given is None else 1]


def like(call: Any, *args: Any, **attributes: Any) -> Any:
    """The same op on other operands, with any attributes changed."""
    attrs = ffi.with_fields(call.attrs, **attributes) if attributes else call.attrs
    return relax.Call(call.op, args, attrs)


def of(op: str, *args: Any) -> Any:
    return relax.Call(tvm.ir.Op.get(op), args)


def reshaped(x: Any, shape: Sequence[Size]) -> Any:
    """`relax.op.reshape` would read a size of 0 as "the operand's size here"."""
    return of("relax.reshape", x, relax.ShapeExpr(shape))


def permuted(x: Any, axes: Sequence[int]) -> Any:
    return x if [*axes] == sorted(axes) else relax.op.permute_dims(x, [*axes])


def const(value: Any, dtype: str) -> Any:
    return relax.const(tvm.runtime.tensor(np.asarray(value, dtype, order="C")))


def filled(graph: Graph, call: Any, value: Any) -> Any:
    """One value, in the shape and dtype of `call`."""
    return relax.op.full(relax.ShapeExpr(graph.shape(call)), const(value, graph.dtype(call)))


def both_ways(call: Any) -> Iterator[tuple[Any, Any]]:
    """The operands of a commutative op, in each order."""
    left, right = ffi.items(call.args)
    yield from ((left, right), (right, left))


def sole(graph: Graph, expr: Any, *ops: str) -> Any:
    """The producer of `expr`, if nothing else uses it, so that a rewrite does away with it."""
    return graph.producer(expr, *ops) if graph.user_count(expr) == 1 else None


def scalar(graph: Graph, expr: Any) -> Any:
    """The value of a tensor that has one element, and so gives a result no size of its own."""
    value = graph.uniform(expr)
    return value if value is not None and are_ones(graph.shape(expr)) else None


def is_inline_scalar(expr: Any) -> bool:
    """Lowering writes one into the kernel and simplifies with it, which may change the bits."""
    return type(expr) is tvm.ir.GenericConst and getattr(expr.ty, "ndim", None) == 0


def wraps_when_inline(dtype: str, value: Any) -> bool:
    """Whether a sum or a product with this integer written into its kernel still wraps around.

    LLVM is told that those of 32 bits or more do not overflow. So it takes `i + INT_MIN` for
    `i | INT_MIN`, and `u + UINT_MAX` for `UINT_MAX`.
    """
    width = types.bits(dtype)
    return width < 32 or (dtype.startswith("int") and bool(np.all(abs(value) < 2 ** (width - 1))))


def is_integer(graph: Graph, expr: Any) -> bool:
    return graph.dtype(expr).startswith(("int", "uint"))
