"""Keeps well-formed programs away from faults in TVM's lowering."""

import math
from typing import Any

import tvm
from tvm import relax, s_tir, tirx
from tvm.relax import analysis

from relax_cse.analysis.kernels import kernel_facts
from relax_cse.analysis.types import dtype_of, extents
from relax_cse.backend import targets
from relax_cse.backend.schedule.stages import with_nests
from relax_cse.backend.schedule.sums import is_narrow
from relax_cse.ir import blocks, ffi
from relax_cse.ir.ffi import handle
from relax_cse.support import trampoline
from relax_cse.support.trampoline import Recursive


def separate_branch_symbols(mod: tvm.IRModule) -> tvm.IRModule:
    """Give fresh names to the sizes that a branch defines.

    `VMShapeLower` takes the first `match_cast` of a symbol in the text to define it and all later
    ones to check it, even if the first lies in a branch that has not run.
    """
    result = mod.clone()
    for var, function in blocks.relax_functions(mod):
        result[var] = trampoline.run(_separate(function, frozenset()))
    return result


def _separate(value: relax.Expr, outer: frozenset[int]) -> Recursive[relax.Expr]:
    """`outer` has the symbols that are defined around `value`."""
    if isinstance(value, relax.Function):
        outer = outer.union(*(_symbols(param.ty) for param in value.params))
    new = []
    for body in blocks.bodies(value):
        defined, values, fresh = outer, [], {}
        for binding in blocks.bindings(body):
            values.append((yield _separate(binding.value, defined)))
            if isinstance(binding, relax.MatchCast):
                symbols = _symbols(binding.ty)
                for key in symbols.keys() - defined if isinstance(value, relax.If) else ():
                    fresh[key] = tvm.ir.Var(symbols[key].name, symbols[key].ty)
                defined = defined.union(symbols)
        new.append(blocks.substitute(blocks.with_values(body, values), fresh))
    return blocks.with_bodies(value, new)


def _symbols(ty: Any) -> dict[int, Any]:
    return {handle(symbol): symbol for symbol in analysis.definable_tir_vars_in_type(ty)}


def plan_memory(mod: tvm.IRModule) -> tvm.IRModule:
    """Share storage between tensors, in the functions where that is safe.

    `StaticPlanBlockMemory` hands storage that one branch allocates to the other, which crashes.
    And it reuses that of a tensor of which a packed function has returned a view.
    """
    planned = relax.transform.StaticPlanBlockMemory()(mod)
    for var, function in blocks.relax_functions(mod):
        values = (each.value for each in blocks.bindings(function.body))
        if any(isinstance(each, relax.If) or _may_return_view(each) for each in values):
            planned[var] = function
    return planned


def _may_return_view(value: relax.Expr) -> bool:
    def has_tensor(ty: Any) -> bool:
        return any(isinstance(leaf, relax.TensorType) for leaf in ffi.type_leaves(ty))

    is_packed = isinstance(value, relax.Call) and isinstance(value.op, relax.ExternFunc)
    return is_packed and has_tensor(value.ty) and any(has_tensor(arg.ty) for arg in value.args)


def skipped_if_empty(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """A kernel with nothing to write does nothing. TVM's scans write a first element regardless."""
    facts = kernel_facts(kernel)
    if facts.barrier or facts.asserts or not isinstance(kernel.body, s_tir.SBlockRealize):
        return kernel
    shapes = [getattr(kernel.params[index].ty, "shape", ()) for index in facts.writes]
    counts = [math.prod(size.astype("int64") for size in shape) for shape in shapes]
    if not counts or any(isinstance(n, int | tirx.IntImm) and int(n) > 0 for n in counts):
        return kernel
    return with_nests(kernel, [tirx.IfThenElse(sum(counts) > 0, kernel.body.block.body, None)])


def safe_scans(mod: tvm.IRModule) -> tvm.IRModule:
    """Give `cumsum` a float32 total if it has a narrower one, and on a GPU, an axis after its own.

    TVM's scan of the last axis counts on the threads of a warp running in lockstep.
    """
    result = mod.clone()
    for var, function in blocks.relax_functions(mod):
        if any(ffi.op_name(each.value) == "relax.cumsum" for each in blocks.all_bindings(function)):
            result[var] = _Scans(mod).visit_expr(function)
    return result


@relax.expr_functor.mutator
class _Scans(relax.PyExprMutator):  # type: ignore[misc]
    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if ffi.op_name(call) != "relax.cumsum" or extents(call.args[0].ty) is None:
            return call
        x, dtype, attrs = call.args[0], dtype_of(call.ty), call.attrs
        total = "float32" if is_narrow(dtype) else dtype
        is_last = attrs.axis is not None and int(attrs.axis) % x.ty.ndim == x.ty.ndim - 1
        if is_last and targets.is_gpu(tvm.target.Target.current()):
            column = relax.op.expand_dims(x, -1)
            sums = relax.op.squeeze(
                relax.op.cumsum(column, x.ty.ndim - 1, total, attrs.exclusive), -1
            )
        elif total != dtype:
            sums = relax.op.cumsum(x, attrs.axis, total, attrs.exclusive)
        else:
            return call
        return sums if total == dtype else relax.op.astype(sums, dtype)


def legalize_batch_norm(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's rule fails on a negative axis."""
    names = "epsilon", "center", "scale", "momentum", "training"
    options = {name: getattr(call.attrs, name) for name in names}
    axis = call.attrs.axis % call.args[0].ty.ndim
    return builder.call_te(tvm.topi.nn.batch_norm, *call.args, axis=axis, **options)


def legalize_strided_slice(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's rule fails on a negative axis, if any size is symbolic."""
    data, axes, *bounds = call.args
    if isinstance(axes, relax.Tuple) and data.ty.ndim > 0:
        axes = relax.Tuple([(axis + data.ty.ndim) % data.ty.ndim for axis in axes.fields])
    respelled = ffi.make_call(call.ty, call.op, [data, axes, *bounds], call.attrs, [], call.span)
    return call.op.get_attr("FLegalize")(builder, respelled)


LEGALIZERS = {
    "relax.nn.batch_norm": legalize_batch_norm,
    "relax.strided_slice": legalize_strided_slice,
}
