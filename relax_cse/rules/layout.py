"""Chains of reshapes, of permutes and of broadcasts."""

from typing import Any

import tvm
from tvm import relax

from relax_cse.ir.ffi import op_name, structural_equal
from relax_cse.ops.facts import Work, facts_of, ops_where
from relax_cse.rewrite.rule import rule
from relax_cse.rules.terms import (
    Graph,
    Size,
    all_equal,
    equal,
    has_shape_of,
    like,
    order,
    permuted,
    reshaped,
)

PERMUTE, BROADCAST = "relax.permute_dims", "relax.broadcast_to"
_LAYOUT, _TO_DEVICE = "relax.layout_transform", "relax.to_vdevice"
RESHAPES = ops_where(lambda facts: facts.work is Work.RESHAPE)


@rule(PERMUTE, of=PERMUTE)
def join_permutes(call: Any, graph: Graph) -> Any:
    """permute(permute(x, p), q) = permute(x, p[q])"""
    if (inner := _link(graph, call, PERMUTE)) is None:
        return None
    return permuted(inner.args[0], [order(graph, inner)[axis] for axis in order(graph, call)])


@rule(*RESHAPES, PERMUTE, of=[*RESHAPES, PERMUTE])
def join_reshapes(call: Any, graph: Graph) -> Any:
    """reshape(reshape(x, s), t) = reshape(x, t)"""
    inner = _link(graph, call, *RESHAPES, PERMUTE)
    if inner is None or not (keeps_order(graph, call) and keeps_order(graph, inner)):
        return None
    x, new = inner.args[0], graph.shape(call)
    is_fused = not any(_is_unfusable(graph, each) for each in (call, inner))
    return reshape(graph, x, graph.shape(x), new, must_fuse=is_fused)


@rule(BROADCAST, of=BROADCAST)
def join_broadcasts(call: Any, graph: Graph) -> Any:
    """broadcast(broadcast(x, s), t) = broadcast(x, t)"""
    if (inner := _link(graph, call, BROADCAST)) is None:
        return None
    x, shape = inner.args[0], graph.shape(call)
    return x if all_equal(graph.shape(x), shape) else like(call, x, relax.ShapeExpr(shape))


@rule(_LAYOUT)
def layout_round_trip(call: Any, graph: Graph) -> Any:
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


@rule(_TO_DEVICE)
def device_round_trip(call: Any, graph: Graph) -> Any:
    """to_vdevice(to_vdevice(x, d), device of x) = to_vdevice(x, device of x) = x"""
    x: Any = call.args[0]
    while x is not None and not structural_equal(getattr(x.ty, "vdevice", None), call.ty.vdevice):
        inner = graph.producer(x, _TO_DEVICE)
        x = None if inner is None else inner.args[0]
    return x


def reshape(graph: Graph, x: Any, old: list[Size], new: list[Size], must_fuse: bool = False) -> Any:
    """TVM cannot fuse a `reshape` to symbolic sizes, so another op is used where one will do."""
    if all_equal(old, new):
        return x
    if {*map(type, new)} - {int} and not graph.context.effects.calls.may_be_legalised:
        if added := _unit_axes(new, old):
            return relax.op.expand_dims(x, added)
        if removed := _unit_axes(old, new):
            return relax.op.squeeze(x, removed)
        if must_fuse:
            return None
    return reshaped(x, new)


def keeps_order(graph: Graph, call: Any) -> bool:
    """Whether a reshape or a permute leaves the elements in their order."""
    if op_name(call) != PERMUTE:
        return True
    shape = graph.shape(call.args[0])
    others = [axis for axis in order(graph, call) if not equal(shape[axis], 1)]
    return others == sorted(others)


def _link(graph: Graph, call: Any, *ops: str) -> Any:
    """The call before, unless folding would then store a constant twice."""
    inner = graph.producer(call.args[0], *ops)
    is_constant = inner is not None and type(inner.args[0]) is tvm.ir.GenericConst
    return None if is_constant and graph.user_count(call.args[0]) > 1 else inner


def _is_unfusable(graph: Graph, call: Any) -> bool:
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
