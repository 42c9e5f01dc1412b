"""Kernel launches and planned storage, under TVM's fusing pipeline for the CPU."""

import math
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline

LENGTH = 128  # what a symbolic size is taken to be


class Footprint(NamedTuple):
    launches: int
    storage: int  # bytes


def _value(size: tvm.ir.Expr) -> int:
    def bind(var: relax.Var, _: object) -> tvm.ir.Expr:
        return tvm.tirx.IntImm("int64", LENGTH)

    return int(tvm.sym.Analyzer().simplify(tvm_ffi.structural_mutate(size, (relax.Var, bind))))


def of_planned(mod: tvm.IRModule) -> Footprint:
    """Of a straight-line `main` that has been through `StaticPlanBlockMemory`."""
    launches = storage = 0
    for block in mod["main"].body.blocks:
        for call in (each.value for each in block.bindings if isinstance(each.value, relax.Call)):
            launches += isinstance(call.op, tvm.ir.GlobalVar)
            name = getattr(call.op, "name", None)
            if name in ("relax.memory.alloc_storage", "relax.builtin.alloc_tensor"):
                width = 1 if "storage" in name else (call.ty.dtype.dtype.bits + 7) // 8
                storage += width * math.prod(map(_value, call.args[0].values))
    return Footprint(launches, storage)


def footprint(mod: tvm.IRModule) -> Footprint:
    with tvm.target.Target("llvm") as target:
        passes = [
            *pipeline.library_dispatch_passes(target),
            *pipeline.legalize_passes(target),
            *pipeline.dataflow_lower_passes(target),
            relax.transform.StaticPlanBlockMemory(),
        ]
        return of_planned(tvm.transform.Sequential(passes)(mod))
