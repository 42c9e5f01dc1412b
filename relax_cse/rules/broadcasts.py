"""Does work before a broadcast, or leaves the broadcast to the op that follows it."""

from tvm import relax
from tvm.relax import op

from relax_cse.analysis.types import bits
from relax_cse.ir.ffi import op_name
from relax_cse.ops.facts import facts_of
from relax_cse.ops.faults import changes_when_inline, is_inline_scalar, wraps_when_inline
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import rule
from relax_cse.rules.layout import BROADCAST
from relax_cse.rules.terms import (
    ELEMENTWISE,
    REDUCTIONS,
    along,
    is_integer,
    own_axes,
    sole_producer,
    with_operands,
)
from relax_cse.sizes.arithmetic import all_equal, equal

_MATMUL = "relax.matmul"


@rule(*ELEMENTWISE, _MATMUL, of=BROADCAST)
def implicit_broadcast(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """x + broadcast(y) = x + y, and f(broadcast(y)) = broadcast(f(y))"""
    name, shape = op_name(call), graph.shape(call)
    core = 2 if name == _MATMUL else 0  # the last axes, which do not broadcast
    args = [_unbroadcast(graph, name, each, core) for each in call.args]
    changed = [old for old, new in zip(call.args, args, strict=True) if not old.same_as(new)]
    shapes = [graph.shape(each) for each in args]
    if not changed or min(map(len, shapes)) < core:
        return None
    is_whole = all(
        any(len(own) >= back and equal(own[-back], shape[-back]) for own in shapes)
        for back in range(core + 1, len(shape) + 1)
    )
    if is_whole:
        return with_operands(call, *args)
    # A division that a broadcast to nothing has kept from running could fault.
    if facts_of(name).divides and is_integer(graph, call):
        return None
    is_spent = any(graph.user_count(each) == 1 for each in changed)
    return op.broadcast_to(with_operands(call, *args), relax.ShapeExpr(shape)) if is_spent else None


def _unbroadcast(graph: RuleGraph, name: str, expr: relax.Expr, core: int) -> relax.Expr:
    if (inner := graph.producer(expr, BROADCAST)) is None:
        return expr
    x, wide = inner.args[0], graph.shape(expr)[::-1]
    if is_inline_scalar(x) and not _can_inline(graph, name, x):
        return expr
    own = graph.shape(x)[::-1]
    is_plain = all(equal(a, b) or equal(a, 1) for a, b in zip(own, wide, strict=False))
    return x if is_plain and all_equal(own[:core], wide[:core]) else expr


def _can_inline(graph: RuleGraph, name: str, scalar: relax.Expr) -> bool:
    """Whether `op` still builds, and gives the same bits, with the scalar written into it."""
    dtype, value = graph.dtype(scalar), graph.uniform(scalar)
    if "float" in dtype:
        return not changes_when_inline(name, value)
    if value is None or name == "relax.astype":  # TVM refuses a scalar that a cast would wrap
        return False
    if name in ("relax.left_shift", "relax.right_shift"):
        return bool(0 <= value < bits(dtype))
    if facts_of(name).divides:
        return bool(value > 0)
    is_arithmetic = name in ("relax.add", "relax.subtract", "relax.multiply")
    return not is_arithmetic or wraps_when_inline(dtype, value)


@rule(*REDUCTIONS, of=BROADCAST)
def reduce_before_broadcast(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """sum(broadcast(x)) = broadcast(sum(x)), along axes that are not broadcast"""
    if (inner := sole_producer(graph, call.args[0], BROADCAST)) is None:
        return None
    own, wide = graph.shape(inner.args[0]), graph.shape(inner)
    mixed = [axis - len(wide) for axis in own_axes(graph, call)]
    if not mixed or not all(-axis <= len(own) and equal(own[axis], wide[axis]) for axis in mixed):
        return None
    return op.broadcast_to(along(call, inner.args[:1], mixed), relax.ShapeExpr(graph.shape(call)))


RULES = [implicit_broadcast, reduce_before_broadcast]
