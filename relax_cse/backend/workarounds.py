"""Keeps well-formed programs away from faults in TVM's lowering."""

from typing import Any

import tvm
from tvm import relax
from tvm.relax import analysis

from relax_cse.ir import blocks
from relax_cse.ir.ffi import handle


def separate_branch_symbols(mod: tvm.IRModule) -> tvm.IRModule:
    """Give fresh names to the sizes that a branch defines.

    `VMShapeLower` takes the first `match_cast` of a symbol in the text to define it and all later
    ones to check it, even if the first lies in a branch that has not run.
    """
    result = mod.clone()
    for var, function in blocks.relax_functions(mod):
        result[var] = _separate(function, frozenset())
    return result


def _separate(value: relax.Expr, defined: frozenset[int]) -> relax.Expr:
    if isinstance(value, relax.Function):
        defined = defined.union(*(_symbols(param.ty) for param in value.params))
    rename = isinstance(value, relax.If)
    return blocks.with_bodies(
        value, [_separate_in(body, defined, rename) for body in blocks.bodies(value)]
    )


def _separate_in(body: relax.SeqExpr, outer: frozenset[int], rename: bool) -> relax.SeqExpr:
    own: dict[int, Any] = {}
    defined = outer

    def visit(binding: relax.Binding) -> relax.Expr:
        nonlocal defined
        value = _separate(binding.value, defined)
        if isinstance(binding, relax.MatchCast):
            own.update(_symbols(binding.ty))
            defined = defined.union(own)
        return value

    body = blocks.map_values(body, visit)
    fresh = {key: tvm.ir.Var(each.name, each.ty) for key, each in own.items() if key not in outer}
    return blocks.substitute(body, fresh) if rename else body


def _symbols(ty: Any) -> dict[int, Any]:
    return {handle(symbol): symbol for symbol in analysis.definable_tir_vars_in_type(ty)}


def plan_memory(mod: tvm.IRModule) -> tvm.IRModule:
    """Share storage between tensors, in the functions that have no branch.

    `StaticPlanBlockMemory` hands storage that one branch allocates to the other, which crashes.
    """
    planned = relax.transform.StaticPlanBlockMemory()(mod)
    for var, function in blocks.relax_functions(mod):
        if any(isinstance(each.value, relax.If) for each in blocks.bindings(function.body)):
            planned[var] = function
    return planned


def legalize_batch_norm(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's rule fails on a negative axis."""
    names = "epsilon", "center", "scale", "momentum", "training"
    options = {name: getattr(call.attrs, name) for name in names}
    axis = call.attrs.axis % call.args[0].ty.ndim
    return builder.call_te(tvm.topi.nn.batch_norm, *call.args, axis=axis, **options)
