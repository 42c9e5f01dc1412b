"""Narrow floats on a CPU.

TVM's conversions of 8-bit floats get zero, subnormals, overflow and NaN wrong. Its rounding to
bfloat16 may carry out of a NaN, and leave a zero.
"""

from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from tvm import relax, te, tirx

from relax_cse.analysis.types import dtype_of
from relax_cse.ops import table
from relax_cse.ops.facts import Work

Legalizer = Callable[[relax.BlockBuilder, relax.Call], relax.Expr]


def _is_float8(ty: Any) -> bool:
    return dtype_of(ty).startswith("float8_") and not dtype_of(ty).endswith("u")


def legalizers(others: Mapping[str, Legalizer]) -> dict[str, Legalizer]:
    """`others`, with each op that computes on 8-bit floats done in float32, between right casts."""

    def legalize(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        if _may_spoil_nan(call):
            return builder.call_te(_to_bfloat16, call.args[0], primfunc_name_hint="cast")
        if _asks_about_bfloat16(call):
            wide = [builder.emit(relax.op.astype(call.args[0], "float32"))]
            return relax.Call(call.op, wide, call.attrs)
        if not any(_is_float8(each.ty) for each in (call, *call.args)) or isinstance(
            call.ty, relax.TupleType
        ):
            return others.get(call.op.name, call.op.get_attr("FLegalize"))(builder, call)
        args = [_widened(builder, each) if _is_float8(each.ty) else each for each in call.args]
        if call.op.name != "relax.astype":
            args = [builder.emit(relax.Call(call.op, args, call.attrs))]
        if not _is_float8(call.ty):
            return relax.op.astype(args[0], dtype_of(call.ty))
        bits = builder.call_te(_encoded, args[0], dtype_of(call.ty), primfunc_name_hint="cast")
        return relax.op.memory.view(builder.emit(bits), dtype=dtype_of(call.ty))

    computing = (Work.ELEMENTWISE, Work.REDUCE)
    names = (
        name for name, facts in table.BUILT_IN.items() if facts.work in computing or facts.sums
    )
    own = [name for name in names if not name.endswith("quantize") and _has_legalizer(name)]
    return {**others} | dict.fromkeys(own, legalize)


def _asks_about_bfloat16(call: relax.Call) -> bool:
    """As `isnan` and `argmax` do, which TVM cannot lower."""
    is_query = call.op.name != "relax.astype" and "float" not in dtype_of(call.ty)
    return is_query and [dtype_of(each.ty) for each in call.args] == ["bfloat16"]


def _may_spoil_nan(call: relax.Call) -> bool:
    is_cast = call.op.name == "relax.astype" and dtype_of(call.ty) == "bfloat16"
    return is_cast and dtype_of(call.args[0].ty) in ("float16", "float32", "float64")


def _to_bfloat16(data: te.Tensor) -> te.Tensor:
    def element(*at: Any) -> Any:
        x = data(*at).astype("float32")
        return tirx.Select(tirx.isnan(x), tirx.const(np.nan, "float32"), x).astype("bfloat16")

    return te.compute(data.shape, element)


def _has_legalizer(name: str) -> bool:
    return tvm.ir.Op.get(name).get_attr("FLegalize") is not None


def _widened(builder: relax.BlockBuilder, x: relax.Expr) -> relax.Expr:
    values = np.arange(256, dtype="uint8").view(dtype_of(x.ty)).astype("float32")

    bits = builder.emit(relax.op.memory.view(x, dtype="uint8"))
    return builder.emit(
        relax.op.take(relax.const(values), relax.op.astype(bits, "int32"), 0, "clip")
    )


def _encoded(data: te.Tensor, dtype: str) -> te.Tensor:
    """Rounds to even. A carry out of the mantissa lands in the exponent, as it should."""
    info: Any = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    with np.errstate(all="ignore"):
        special = np.array([info.max, np.inf, np.nan, -0.0], "float32").astype(dtype).view("uint8")
    largest, overflow, nan, minus_zero = map(int, special)

    def element(*at: Any) -> Any:
        bits = tirx.reinterpret("uint32", data(*at).astype("float32"))
        magnitude = (bits & 0x7FFFFFFF).astype("int32")
        exponent = tirx.min(tirx.max((magnitude >> 23) - 127, int(info.minexp)), 64)
        scale = tirx.reinterpret(
            "float32", ((127 + int(info.nmant) - exponent) << 23).astype("uint32")
        )
        steps = tirx.nearbyint(
            tirx.reinterpret("float32", tirx.min(magnitude, 0x5F000000).astype("uint32")) * scale
        )
        code = ((exponent - int(info.minexp)) << int(info.nmant)) + steps.astype("int32")
        code = tirx.Select(magnitude > 0x7F800000, nan, tirx.Select(code > largest, overflow, code))
        negative = tirx.Select(code == 0, minus_zero, code | 0x80)
        return tirx.Select(bits >> 31 == 0, code, negative).astype("uint8")

    return te.compute(data.shape, element)
