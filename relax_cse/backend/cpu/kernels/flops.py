"""The arithmetic that a kernel does, for a profile."""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from relax_cse.ir.ffi import collect, handle, substitute
from relax_cse.rules.terms import size

_FLOPS = "relax_cse.flops"


def symbols(kernel: tirx.PrimFunc) -> list[Any]:
    return collect([getattr(param.ty, "shape", param) for param in kernel.params], tvm.ir.Var)


def with_flops(kernel: tirx.PrimFunc, count: Any) -> tirx.PrimFunc:
    """Symbols go by their places, since a variable in an attribute makes equal kernels differ."""
    places = {
        handle(var): tirx.call_pure_extern("int64", "symbol", place)
        for place, var in enumerate(symbols(kernel))
    }
    return kernel.with_attr(_FLOPS, substitute(count, places))


def flops(kernel: tirx.PrimFunc, given: list[Any]) -> float:
    """`given` has the shape of each tensor, and the value of each scalar."""
    values: dict[int, Any] = {}
    for param, each in zip(kernel.params, given, strict=False):
        is_tensor = hasattr(param.ty, "shape")
        pairs = zip(param.ty.shape, each, strict=False) if is_tensor else [(param, each)]
        values |= {
            handle(var): tirx.const(n, var.ty.dtype)
            for var, n in pairs
            if type(var) is tvm.ir.Var and type(n) is int
        }
    if _FLOPS in kernel.attrs:
        own = symbols(kernel)
        rule = tvm.ir.Call, lambda call: values[handle(own[int(call.args[-1])])]
        return float(size(tvm_ffi.structural_map(kernel.attrs[_FLOPS], rule)))
    try:
        return float(s_tir.analysis.estimate_tir_flops(substitute(kernel.body, values)))
    except RuntimeError:  # it knows few kinds of statement
        return 0.0
