"""How large each integer parameter of a function may be, if it is to be safe as an index."""

from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax, tirx

from relax_cse.analysis.facts import lookup
from relax_cse.analysis.kernels import kernel_may_trap
from relax_cse.backend import bodies
from relax_cse.backend.stages import is_regular
from relax_cse.ir.ffi import collect, handle

_BY_AXIS = ("relax.take", "relax.gather_elements", "relax.scatter_elements")


def indexed_extents(mod: tvm.IRModule, function: relax.Function) -> dict[int, list[Any]]:
    """By a parameter's handle, the extents of the axes that values made from it may index.

    An extent is None where it is unknown.
    """
    extents: dict[int, list[Any]] = {handle(param): [] for param in function.params}
    sources = {key: {key} for key in extents}

    def behind(expr: Any) -> set[int]:
        return set().union(*(sources.get(key, ()) for key in bodies.uses(expr)))

    for binding in bodies.all_bindings(function.body):
        value = binding.value
        sources[handle(binding.var)] = behind(value)
        if not isinstance(value, relax.Call):
            continue
        indices, limits = _site(mod, value)
        if _calls_function(mod, value):  # which may pass any argument to any site
            indices, limits = value, [*_all_extents(mod)]
        for key in behind(indices) if limits else ():
            extents[key] += limits
    return extents


def _calls_function(mod: tvm.IRModule, call: relax.Call) -> bool:
    if isinstance(call.op, tvm.ir.GlobalVar):
        return isinstance(mod[call.op], relax.Function)
    return isinstance(call.op, tvm.ir.Var) or "closure" in getattr(call.op, "name", "")


def _all_extents(mod: tvm.IRModule) -> Iterator[Any]:
    for function in mod.functions.values():
        for call in collect(function, relax.Call) if isinstance(function, relax.Function) else ():
            # A callee's symbols are its own.
            for extent in _site(mod, call)[1]:
                yield extent if isinstance(extent, tirx.IntImm) else None


def _site(mod: tvm.IRModule, call: relax.Call) -> tuple[Any, list[Any]]:
    """The arguments that may be indices, and the extents that they may index."""
    args = list(call.args)
    for callee in (call.op, *args[:1]):
        if isinstance(callee, tvm.ir.GlobalVar) and isinstance(mod[callee], tirx.PrimFunc):
            return args, _in_kernel(mod[callee])
    name = call.op.name if isinstance(call.op, tvm.ir.Op) else ""
    facts = lookup(name)
    if facts is None or not facts.indexes:
        return args, []
    shape = getattr(args[0].ty, "shape", None)
    if not isinstance(shape, relax.ShapeExpr):
        return args[1:], [None]
    axis = call.attrs.axis if name in _BY_AXIS else None
    return args[1:], list(shape.values) if axis is None else [shape.values[int(axis)]]


def _in_kernel(kernel: tirx.PrimFunc) -> list[Any]:
    if not kernel_may_trap(kernel):
        return []
    if is_regular(kernel) and not collect(kernel.body, tirx.Let):
        named = {*(handle(bind.var) for bind in collect(kernel.body, tirx.Bind))}
        extents = [
            extent
            for load in collect(kernel.body, tvm.ir.TensorLoad)
            for index, extent in zip(load.indices, load.source.shape, strict=True)
            if collect(index, tvm.ir.TensorLoad) or bodies.uses(index) & named
        ]
    else:
        extents = [extent for param in kernel.params for extent in getattr(param.ty, "shape", ())]
    return [extent if isinstance(extent, tirx.IntImm) else None for extent in extents]
