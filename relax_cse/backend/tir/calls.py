"""What ties a kernel to a call of it."""

from typing import Any

import tvm
from tvm import relax, tirx

from relax_cse.analysis.types import extents
from relax_cse.ir.ffi import handle, op_name, structural_equal, substitute


def legalised(call: relax.Call) -> tuple[tirx.PrimFunc, relax.Call] | None:
    """The one kernel that TVM makes of `call`, and the call of that."""
    builder = relax.BlockBuilder()
    builder._begin_binding_block()
    try:
        call = builder.normalize(call)
        legal = builder.normalize(call.op.get_attr("FLegalize")(builder, call))
    except Exception:  # TVM raises errors of many classes, and will again if it meets the op
        return None
    finally:
        others = builder._end_block().bindings
    if len(others) or op_name(legal) != "relax.call_tir":
        return None
    return builder.get()[legal.args[0]], legal


def symbols_as_called(kernel: tirx.PrimFunc, call: relax.Call) -> dict[int, Any] | None:
    """By handle, what each symbol of the kernel is in a `call_tir`.

    None unless the two spell each size alike: no symbol for a number, and no simpler formula.
    """
    pairs: list[tuple[Any, Any]] = []
    symbols = {}
    given = [*call.args[1].fields] if isinstance(call.args[1], relax.Tuple) else []
    types = [*call.args[1].ty.fields, *getattr(call.ty, "fields", [call.ty])]
    for index, (param, ty) in enumerate(zip(kernel.params, types, strict=False)):
        pairs += zip(getattr(param.ty, "shape", ()), extents(ty) or (), strict=False)
        if isinstance(param.ty, tvm.ir.PrimType) and index < len(given):
            symbols[handle(param)] = given[index]
    symbols |= {handle(size): actual for size, actual in pairs if isinstance(size, tvm.ir.Var)}
    are_alike = all(
        isinstance(size, tirx.IntImm) == isinstance(actual, tirx.IntImm)
        and structural_equal(substitute(size, symbols), actual)
        for size, actual in pairs
    )
    return symbols if are_alike else None
