"""How large each integer parameter of a function may be, if it is to be safe as an index."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import tvm
from tvm import relax, tirx

from relax_cse.analysis.kernels import kernel_may_trap
from relax_cse.analysis.types import dtype_of, extents, is_integer_tensor
from relax_cse.backend.tir.stages import is_regular
from relax_cse.ir import ffi
from relax_cse.ir.ffi import collect, handle, op_name
from relax_cse.ir.read import all_bindings
from relax_cse.ops.facts import Work, facts_of


class Route(NamedTuple):
    """How a parameter's value `v` reaches an index: as `scale * v + offset`, if `is_exact`."""

    scale: int = 1
    offset: int = 0
    is_exact: bool = True


Use = tuple[Any, Route]  # the extent that is indexed, or None where it is unknown
_RANGE = 0  # in the place of a parameter's handle, for what comes from `arange`


class Uses(NamedTuple):
    indexed: dict[int, list[Use]]  # by a parameter's handle, the axes that it may index
    counts: set[int]  # the parameters that may become a size or a number of steps
    longest: int  # the largest size that a range of indices may have, if no check guards them


def uses_of(mod: tvm.IRModule, function: relax.Function) -> Uses:
    uses: dict[int, list[Use]] = {handle(param): [] for param in function.params}
    routes = {key: {key: Route()} for key in uses}
    carried = {key: {key} for key in uses}  # the parameters whose magnitudes a variable follows
    counts: set[int] = set()
    limits_of_ranges: list[Any] = []

    def behind(expr: Any, pick: Any = max) -> dict[int, Route]:
        found: dict[int, Route] = {}
        for key, route in (
            each for var in ffi.variables(expr) for each in routes.get(var, {}).items()
        ):
            other = found.setdefault(key, route)
            found[key] = route if route == other else pick(route, other)._replace(is_exact=False)
        return found

    for binding in all_bindings(function):
        value = binding.value
        sources = set[int]().union(*(carried.get(var, ()) for var in ffi.variables(value)))
        carried[handle(binding.var)] = set() if dtype_of(value.ty) == "bool" else sources
        if not isinstance(value, relax.Call):
            routes[handle(binding.var)] = behind(value)
            continue
        # A `where` is taken to guard its larger value, as one that wraps negative indices does.
        before = behind(value, min if op_name(value) == "relax.where" else max)
        routes[handle(binding.var)] = {key: _through(value, each) for key, each in before.items()}
        indices, limits = _site(mod, value)
        reaching = behind(indices) if limits else {}
        if op_name(value) == "relax.arange":
            routes[handle(binding.var)][_RANGE] = Route()
        if _reads_unchecked(value):
            limits_of_ranges += limits * (_RANGE in reaching) or _sliced_extents(value)
        if not isinstance(value.ty, relax.TensorType) or extents(value.ty) is None:
            counts |= sources
        if _calls_function(mod, value):  # which may pass any argument to any site
            counts |= {*before}
            limits = [*_all_extents(mod)]
            reaching = {key: each._replace(is_exact=False) for key, each in before.items()}
        for key, route in reaching.items():
            uses.get(key, []).extend((limit, route) for limit in limits)
    fixed = (each.value for each in limits_of_ranges if isinstance(each, tirx.IntImm))
    return Uses(uses, counts, min(fixed, default=1 << 62))


def _reads_unchecked(call: relax.Call) -> bool:
    if op_name(call) == "relax.strided_slice":
        return bool(call.attrs.assume_inbound and ffi.variables([*call.args][1:]))
    is_guarded = getattr(call.attrs, "mode", None) in ("clip", "wrap")
    return facts_of(op_name(call)).indexes and not is_guarded


def _sliced_extents(call: relax.Call) -> list[Any]:
    if op_name(call) != "relax.strided_slice" or not (shape := extents(call.args[0].ty)):
        return []
    return [shape[int(axis)] for axis in call.args[1].fields]


def _through(call: relax.Call, route: Route) -> Route:
    name = op_name(call)
    if name == "relax.astype" or facts_of(name).work is Work.RESHAPE:
        return route
    values = [_integers(arg) for arg in call.args]
    constant = next((each for each in values if each), [])
    if constant and name == "relax.add":
        is_exact = route.is_exact and min(constant) >= 0
        return Route(route.scale, route.offset + max(constant, key=abs), is_exact)
    if name == "relax.subtract" and values[1]:
        return Route(route.scale, route.offset - max(constant), False)
    if constant and name == "relax.multiply" and min(constant) > 0:
        return Route(route.scale * max(constant), route.offset * max(constant), route.is_exact)
    return route._replace(is_exact=False)


def _integers(arg: Any) -> list[int]:
    """The least and the greatest element of an integer constant."""
    is_constant = isinstance(arg, tvm.ir.GenericConst) and is_integer_tensor(arg.ty)
    data = arg.value.numpy() if is_constant else None
    return [] if data is None or not data.size else [int(data.min()), int(data.max())]


def _calls_function(mod: tvm.IRModule, call: relax.Call) -> bool:
    if isinstance(call.op, tvm.ir.GlobalVar):
        return isinstance(mod[call.op], relax.Function)
    return isinstance(call.op, tvm.ir.Var) or "closure" in op_name(call)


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
    facts = facts_of(op_name(call))
    if not facts.indexes:
        return args, []
    shape = getattr(args[0].ty, "shape", None)
    if not isinstance(shape, relax.ShapeExpr):
        return args[1:], [None]
    axis = call.attrs.axis if facts.axes and facts.axes.field == "axis" else None
    return args[1:], list(shape.values) if axis is None else [shape.values[int(axis)]]


def _in_kernel(kernel: tirx.PrimFunc) -> list[Any]:
    if not kernel_may_trap(kernel):
        return []
    if is_regular(kernel) and not collect(kernel.body, tirx.Let):
        named = {*(handle(bind.var) for bind in collect(kernel.body, tirx.Bind))}
        found = [
            extent
            for load in collect(kernel.body, tvm.ir.TensorLoad)
            for index, extent in zip(load.indices, load.source.shape, strict=True)
            if collect(index, tvm.ir.TensorLoad) or ffi.variables(index) & named
        ]
    else:
        found = [extent for param in kernel.params for extent in getattr(param.ty, "shape", ())]
    return [extent if isinstance(extent, tirx.IntImm) else None for extent in found]
