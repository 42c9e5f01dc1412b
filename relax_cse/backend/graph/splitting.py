"""Gives each matrix product within a kernel a kernel of its own, which a tile can then compute."""

import itertools
import math
from typing import Any, NamedTuple

import tvm
from tvm import relax, s_tir, tirx

from relax_cse.backend.graph import forms
from relax_cse.backend.tir.calls import symbols_as_called
from relax_cse.backend.tir.stages import (
    Stage,
    copy,
    factors,
    is_regular,
    mentions,
    nests,
    size,
    stage_of,
)
from relax_cse.ir.ffi import collect, handle, substitute
from relax_cse.rewrite.graph import NoMatch, RuleGraph
from relax_cse.rewrite.rule import rule

# For each dtype of a sum, those that its factors may be widened from.
_FACTORS = {
    "float32": {"float32", "float16", "bfloat16"},
    "float64": {"float64", "float32"},
    "int32": {"int32", "int16", "uint16", "int8", "uint8"},
}


class Contraction(NamedTuple):
    place: int  # among the stages of its kernel
    left: tvm.ir.TensorLoad
    right: tvm.ir.TensorLoad  # the factor that has the last axis of the result to itself


def contraction_in(kernel: tirx.PrimFunc) -> Contraction | None:
    """The first stage that multiplies matrices, going by the kernel's body alone."""
    if "tirx.is_scheduled" in kernel.attrs or "target" in kernel.attrs:
        return None
    if not any(block.init for block in collect(kernel.body, s_tir.SBlock)) or not is_regular(
        kernel
    ):
        return None
    for place, stage in enumerate(map(stage_of, nests(kernel))):
        if stage and (loads := _matrices(stage)):
            return Contraction(place, *loads)
    return None


def _matrices(stage: Stage) -> tuple[Any, Any] | None:
    if (loads := factors(stage)) is None:
        return None
    store, start = stage.stores[0], getattr(stage.block.init, "value", None)
    dtypes = {str(load.source.dtype) for load in loads}
    if (
        not dtypes <= _FACTORS.get(str(store.buffer.dtype), set())
        or getattr(start, "value", 1) != 0
    ):
        return None
    variables = [axis.var for axis in stage.axes]
    indices = [index for load in loads for index in load.indices]
    if not all(len(tvm.sym.detect_linear_equation(index, variables)) for index in indices):
        return None
    if forms.is_long(math.prod(size(axis) or 1 for axis in stage.reduced)):
        return None
    # For each axis of the result that only one factor has, which one.
    sides = [
        int(mentions(loads[1].indices, axis))
        for axis in stage.spatial
        if size(axis) != 1 and mentions(loads[0].indices, axis) != mentions(loads[1].indices, axis)
    ]
    return (loads[1 - sides[-1]], loads[sides[-1]]) if {*sides} == {0, 1} else None


@rule("relax.call_tir")
def split_at_contraction(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """call_tir(stages) = call_tir(later ones, call_tir(earlier ones)), cut beside a contraction"""
    kernel = graph.called_kernel(call)
    if kernel is None or not forms.is_plain(call.ty, None) or not (found := contraction_in(kernel)):
        return None
    stages, symbols = nests(kernel), symbols_as_called(kernel, call)
    given = graph.fields(call.args[1])
    if len(stages) == 1 or symbols is None or len(given) + 1 != len(kernel.params):
        return None
    if any(_written([nest]).keys() & {*map(handle, kernel.params[:-1])} for nest in stages):
        return None
    values = {handle(x): y for x, y in zip(kernel.params, given, strict=False)} | symbols
    cuts = [0, found.place, found.place + 1, len(stages)]
    for start, end in itertools.pairwise(cuts):
        if start < end:
            needed = _read(stages[end:]).keys() | {handle(kernel.params[-1])}
            values |= _call_of(graph, call.args[0].name_hint, stages[start:end], needed, values)
    return values.get(handle(kernel.params[-1]))


def _read(stages: list[Any]) -> dict[int, Any]:
    return {handle(load.source): load.source for load in collect(stages, tvm.ir.TensorLoad)}


def _written(stages: list[Any]) -> dict[int, Any]:
    return {handle(store.buffer): store.buffer for store in collect(stages, tirx.BufferStore)}


def _call_of(
    graph: RuleGraph, name: str, stages: list[Any], needed: set[int], values: dict[int, Any]
) -> dict[int, Any]:
    """The `needed` buffers that some stages fill, as results of a kernel of just those stages."""
    written = _written(stages)
    inputs = [buffer for key, buffer in _read(stages).items() if key not in written]
    outputs = [buffer for key, buffer in written.items() if key in needed]
    if not outputs:
        return {}
    if not all(handle(buffer) in values for buffer in inputs):
        raise NoMatch
    shapes = [extent for buffer in (*inputs, *outputs) for extent in buffer.shape]
    scratch = [buffer for key, buffer in written.items() if key not in needed]
    mentioned = collect([shapes, stages, [buffer.shape for buffer in scratch]], tvm.ir.Var)
    unbound = values.keys() - {*map(handle, shapes)}
    scalars = {
        handle(x): x for x in mentioned if type(x.ty) is tvm.ir.PrimType and handle(x) in unbound
    }
    body = tirx.SeqStmt(stages) if len(stages) > 1 else stages[0]
    root = s_tir.SBlock([], [], [], "root", body, alloc_buffers=scratch)
    kernel = tirx.PrimFunc(
        [*inputs, *scalars.values(), *outputs], s_tir.SBlockRealize([], True, root)
    )
    kernel = copy(kernel.with_attr({"tirx.noalias": True, "s_tir": True}))
    types = [relax.TensorType(substitute([*x.shape], values), str(x.dtype)) for x in outputs]
    arguments = [values[handle(x)] for x in (*inputs, *scalars.values())]
    result = relax.call_tir(graph.kernel(f"{name}_part", kernel), arguments, types)
    fields = [relax.TupleGetItem(result, at) for at in range(len(types))] if types[1:] else [result]
    return dict(zip(map(handle, outputs), fields, strict=True))
