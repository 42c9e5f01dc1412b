"""The attributes of a call as plain Python values, in one spelling."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_cse.analysis import axes, types
from relax_cse.ir import ffi
from relax_cse.ops.facts import facts_of


def attributes(call: relax.Call, attrs: tvm.ir.Attrs | None = None) -> dict[str, Any]:
    """Those of a typed `call`, or what `attrs` would mean in their place.

    Axes count from the front, and a set of them is sorted and never None.
    """
    attrs = call.attrs if attrs is None else attrs
    if attrs is None:
        return {}
    found = {name: plain(getattr(attrs, name)) for name in ffi.field_names(attrs)}
    if (named := facts_of(ffi.op_name(call)).axes) is not None:
        rank = axes.rank_of(call.ty if named.of_result else call.args[0].ty)
        if rank >= 0:
            found[named.field] = plain(axes.normal(getattr(attrs, named.field), rank, named))
    if "out_dtype" in found and found["out_dtype"] in (None, "", "void"):
        found["out_dtype"] = types.dtype_of(call.args[0].ty)
    return found


def plain(value: Any) -> Any:
    if isinstance(value, tvm_ffi.Array | tvm_ffi.Shape | tuple):
        return [*map(plain, value)]
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        return value.value
    return str(value) if isinstance(value, str) else value


def are_same(left: Any, right: Any) -> bool:
    """Of two plain values. The two zeros differ."""
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(are_same, left, right))
    if isinstance(left, tvm_ffi.Object) or isinstance(right, tvm_ffi.Object):
        return ffi.structural_equal(left, right)
    if isinstance(left, float) and isinstance(right, float):
        return left.hex() == right.hex()
    return bool(left == right)
