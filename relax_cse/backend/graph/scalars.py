"""What an elementwise op does to one element, read from the kernel that TVM would make of it."""

import functools
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_cse.analysis.types import dtype_of
from relax_cse.backend.schedule.cpu.loops import SCALAR_ONLY
from relax_cse.backend.schedule.stages import is_regular, nests, stage_of
from relax_cse.ir.ffi import collect, handle, op_name
from relax_cse.ops.facts import facts_of
from relax_cse.rules.terms import is_inline_scalar

# Those that a kernel holds just as memory does, and has vectors of.
_DTYPES = {"float32", "float16", "bool", "int8", "uint8", "int32", "int64"}


def scalar_function(call: relax.Call) -> tuple[Callable[..., Any], list[Any]] | None:
    """The function, and the operands that it takes. An inline scalar is part of the function."""
    tensors = {at: x for at, x in enumerate(call.args) if type(x.ty) is relax.TensorType}
    dtypes = [dtype_of(each.ty) for each in (call, *tensors.values())]
    bounds = (x for at, x in enumerate(call.args) if at not in tensors)
    # Sums of wide integers would need to be told to wrap around, and a division of any may fault.
    is_arithmetic = "int" in dtypes[0] and (
        facts_of(op_name(call)).divides or dtypes[0][-2:] in ("32", "64")
    )
    if not {*dtypes} <= _DTYPES or is_arithmetic or collect([*bounds], tvm.ir.Var):
        return None
    params = {
        at: relax.Var("x", relax.TensorType([2], dtype_of(x.ty)))
        for at, x in tensors.items()
        if not is_inline_scalar(x)
    }
    sample = relax.Call(call.op, [params.get(at, x) for at, x in enumerate(call.args)], call.attrs)
    # A key of the call alone would tell its variables apart.
    key = tvm_ffi.StructuralKey(relax.Function([*params.values()], sample, relax.AnyType()))
    function = _legalised(key) if params else None
    return function and (function, [call.args[at] for at in params])


@functools.lru_cache(maxsize=1024)
def _legalised(key: Any) -> Callable[..., Any] | None:
    builder = relax.BlockBuilder()
    call = builder.normalize(key.key.body.body)
    builder._begin_binding_block()
    try:
        legal = call.op.get_attr("FLegalize")(builder, call)
    except Exception:  # TVM raises errors of many classes, and will again when it meets the op
        return None
    finally:
        others = builder._end_block().bindings
    if len(others) or op_name(legal) != "relax.call_tir":
        return None
    kernel = builder.get()[legal.args[0]]
    called = {*map(op_name, collect(kernel.body, tvm.ir.Call))}
    if not is_regular(kernel) or called & SCALAR_ONLY or collect(kernel.body, tirx.Let, tirx.Bind):
        return None
    places = {handle(param): at for at, param in enumerate(key.key.params)}
    given = [*legal.args[1].fields]
    if not all(handle(each) in places or is_inline_scalar(each) for each in given):
        return None
    stores = [stage.stores[0] for stage in map(stage_of, nests(kernel)) if stage]

    def function(*values: Any) -> Any:
        known = {
            handle(param): values[places[handle(x)]]
            if handle(x) in places
            else tirx.const(x.value.numpy().item(), dtype_of(x.ty))
            for param, x in zip(kernel.params, given, strict=False)
        }
        for store in stores:
            rule = tvm.ir.TensorLoad, lambda load: known.get(handle(load.source), load)
            known[handle(store.buffer)] = tvm_ffi.structural_map(
                store.value, [rule, (tvm.ir.Call, _selected)]
            )
        return known[handle(kernel.params[-1])]

    return function


def _selected(call: Any) -> Any:
    """Both arms may be worked out, since neither can fault."""
    return tirx.Select(*call.args) if op_name(call) == "prim.if_then_else" else call
