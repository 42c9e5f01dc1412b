"""Chains of reshapes, of permutes and of broadcasts."""

from typing import Any

import tvm
from tvm import relax
from tvm.relax import op

from relax_cse.ir.ffi import op_name, structural_equal
from relax_cse.ops.facts import Work, facts_of, ops_where
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import rule
from relax_cse.rules.terms import has_shape_of, order, permuted, reshaped, with_operands
from relax_cse.sizes.arithmetic import Size, all_equal, equal

PERMUTE, BROADCAST = "relax.permute_dims", "relax.broadcast_to"
_LAYOUT, _TO_DEVICE = "relax.layout_transform", "relax.to_vdevice"
RESHAPES = ops_where(lambda facts: facts.work is Work.RESHAPE)


def _stores_no_constant_twice(x: relax.Expr, call: relax.Call, graph: RuleGraph) -> bool:
    """Folding would store both the inner call's result, for its other users, and the new one."""
    return type(x) is not tvm.ir.GenericConst or graph.user_count(call.args[0]) == 1


@rule(
    lambda x, p, q: op.permute_dims(op.permute_dims(x, p), q),
    where=lambda x, p, call, graph: p is not None and _stores_no_constant_twice(x, call, graph),
)
def join_permutes(x: relax.Expr, p: list[int], q: list[int]) -> relax.Expr:
    """permute(permute(x, p), q) = permute(x, p[q])"""
    return permuted(x, [p[axis] for axis in q])


@rule(*RESHAPES, PERMUTE, of=[*RESHAPES, PERMUTE])
def join_reshapes(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """reshape(reshape(x, s), t) = reshape(x, t)"""
    inner = graph.producer(call.args[0], *RESHAPES, PERMUTE)
    if inner is None or not _stores_no_constant_twice(inner.args[0], call, graph):
        return None
    if not (keeps_order(graph, call) and keeps_order(graph, inner)):
        return None
    x, new = inner.args[0], graph.shape(call)
    is_fused = not any(_is_unfusable(graph, each) for each in (call, inner))
    return reshape(graph, x, graph.shape(x), new, must_fuse=is_fused)


@rule(lambda x, s, t: op.broadcast_to(op.broadcast_to(x, s), t), where=_stores_no_constant_twice)
def join_broadcasts(x: relax.Expr, call: relax.Call, graph: RuleGraph) -> relax.Expr:
    """broadcast(broadcast(x, s), t) = broadcast(x, t)"""
    shape = graph.shape(call)
    return x if all_equal(graph.shape(x), shape) else op.broadcast_to(x, relax.ShapeExpr(shape))


def _turned_twice(x: relax.Expr) -> relax.Call:
    turn = tvm.tirx.IndexMap.from_func(lambda i, j: (j, i), index_dtype="int64")
    once = op.layout_transform(x, turn)
    return with_operands(once, once)


def _on_cpu(x: relax.Expr, number: int) -> relax.Call:
    return op.to_vdevice(x, relax.VDevice("llvm", number))


@rule(_LAYOUT, examples=[_turned_twice])
def layout_round_trip(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """layout_transform(layout_transform(x, f), inverse of f) = x"""
    inner = graph.producer(call.args[0], _LAYOUT)
    for chain in ([call], [inner, call])[: 1 if inner is None else 2]:
        x = chain[0].args[0]
        if has_shape_of(graph, x, call) and _is_identity(graph.shape(x), chain):
            return x
    return None


def _is_identity(shape: list[Size], transforms: list[Any]) -> bool:
    """Whether each element of a tensor ends where it began. Then no padding is left either."""
    analyzer = tvm.sym.Analyzer()
    start = [tvm.ir.Var(f"i{axis}", tvm.ir.PrimType("int64")) for axis in range(len(shape))]
    for index, extent in zip(start, shape, strict=True):
        zero = tvm.tirx.IntImm("int64", 0)
        analyzer.bind(index, tvm.ir.Range.from_min_extent(zero, zero + extent))
    indices = start
    for transform in transforms:
        indices = transform.attrs.index_map.map_indices(indices)
    return all(map(analyzer.can_prove_equal, indices, start))


@rule(
    _TO_DEVICE,
    examples=[lambda x: _on_cpu(_on_cpu(_on_cpu(x, 0), 1), 0)],
)
def device_round_trip(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """to_vdevice(to_vdevice(x, d), device of x) = to_vdevice(x, device of x) = x"""
    x: Any = call.args[0]
    while x is not None and not structural_equal(getattr(x.ty, "vdevice", None), call.ty.vdevice):
        inner = graph.producer(x, _TO_DEVICE)
        x = None if inner is None else inner.args[0]
    return x


def reshape(
    graph: RuleGraph, x: Any, old: list[Size], new: list[Size], must_fuse: bool = False
) -> Any:
    """TVM cannot fuse a `reshape` to symbolic sizes, so another op is used where one will do."""
    if all_equal(old, new):
        return x
    if {*map(type, new)} - {int} and not graph.analysis.effects.calls.may_be_legalised:
        if added := _unit_axes(new, old):
            return relax.op.expand_dims(x, added)
        if removed := _unit_axes(old, new):
            return relax.op.squeeze(x, removed)
        if must_fuse:
            return None
    return reshaped(x, new)


def keeps_order(graph: RuleGraph, call: relax.Call) -> bool:
    """Whether a reshape or a permute leaves the elements in their order."""
    if op_name(call) != PERMUTE:
        return True
    shape = graph.shape(call.args[0])
    others = [axis for axis in order(graph, call) if not equal(shape[axis], 1)]
    return others == sorted(others)


def _is_unfusable(graph: RuleGraph, call: relax.Call) -> bool:
    return facts_of(op_name(call)).fuses_only_if_static and bool(
        {*map(type, graph.shape(call))} - {int}
    )


def _unit_axes(more: list[Size], fewer: list[Size]) -> list[int] | None:
    """The axes of size one without which `more` is `fewer`, if there are such."""
    extra: list[int] = []
    for axis, size in enumerate(more):
        index = axis - len(extra)
        if index == len(fewer) or not equal(size, fewer[index]):
            if not equal(size, 1):
                return None
            extra.append(axis)
    return extra if len(more) - len(extra) == len(fewer) else None


RULES = [join_permutes, join_reshapes, join_broadcasts, layout_round_trip, device_round_trip]
