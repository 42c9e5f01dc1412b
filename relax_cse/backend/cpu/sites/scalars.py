"""What an elementwise op does to one element, read from the kernel that TVM would make of it."""

import functools
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_cse.analysis.types import dtype_of
from relax_cse.backend.cpu.loops import SCALAR_ONLY
from relax_cse.backend.cpu.vector_math import copies
from relax_cse.backend.tir.calls import legalised
from relax_cse.backend.tir.fences import with_wrapping
from relax_cse.backend.tir.stages import is_regular, nests, stage_of
from relax_cse.ir.ffi import collect, handle, op_name
from relax_cse.ops.facts import facts_of
from relax_cse.ops.faults import is_inline_scalar

# Those that a kernel holds just as memory does, and has vectors of.
DTYPES = {"float32", "float16", "bool", "int64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32)
}


def scalar_function(call: relax.Call) -> tuple[Callable[..., Any], list[Any]] | None:
    """The function, and the operands that it takes. An inline scalar is part of the function."""
    tensors = {at: x for at, x in enumerate(call.args) if type(x.ty) is relax.TensorType}
    dtypes = [dtype_of(each.ty) for each in (call, *tensors.values())]
    bounds = (x for at, x in enumerate(call.args) if at not in tensors)
    if op_name(call) == "relax.astype" and dtypes == ["float32", "bfloat16"]:
        return (lambda x: x), [*call.args]  # which is how kernels load it
    may_fault = "int" in dtypes[0] and facts_of(op_name(call)).divides
    if not {*dtypes} <= DTYPES or may_fault or collect([*bounds], tvm.ir.Var):
        return None
    params = {
        at: relax.Var("x", relax.TensorType([2], dtype_of(x.ty)))
        for at, x in tensors.items()
        if not is_inline_scalar(x)
    }
    sample = relax.Call(call.op, [params.get(at, x) for at, x in enumerate(call.args)], call.attrs)
    # A key of the call alone would tell its variables apart.
    key = tvm_ffi.StructuralKey(relax.Function([*params.values()], sample, relax.AnyType()))
    function = _function(key) if params else None
    return function and (function, [call.args[at] for at in params])


def copies_of_leaves(call: relax.Call, known: Callable[[Any], int]) -> int:
    """In `call` written out in full, given the count for each operand. It must have a function."""
    function, operands = scalar_function(call) or (None, [])
    uses = _uses(function, tuple(dtype_of(each.ty) for each in operands))
    return sum(count * known(each) for count, each in zip(uses, operands, strict=True))


@functools.lru_cache(maxsize=1024)
def _uses(function: Any, dtypes: tuple[str, ...]) -> list[int]:
    params = [tvm.ir.Var("x", dtype.replace("bfloat16", "float32")) for dtype in dtypes]
    value = function(*params)
    used = [*map(handle, collect(value, tvm.ir.Var))]
    return [used.count(handle(each)) * copies(value) for each in params]


def is_vectorisable(kernel: tirx.PrimFunc) -> bool:
    called = {*map(op_name, collect(kernel.body, tvm.ir.Call))}
    is_plain = not called & SCALAR_ONLY and not collect(kernel.body, tirx.Let, tirx.Bind)
    return is_plain and is_regular(kernel)


@functools.lru_cache(maxsize=1024)
def _function(key: Any) -> Callable[..., Any] | None:
    sample = key.key.body.body
    # A copy, since giving the call a type would change the key.
    found = legalised(relax.Call(sample.op, sample.args, sample.attrs))
    if found is None or not is_vectorisable(found[0]):
        return None
    kernel, legal = with_wrapping(found[0], is_llvm=True), found[1]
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
