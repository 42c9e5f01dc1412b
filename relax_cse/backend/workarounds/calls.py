"""Respells the calls and the branches that TVM's lowering gets wrong."""

import functools
from typing import Any

import tvm
from tvm import relax

from relax_cse.analysis.effects.views import may_become_constant
from relax_cse.analysis.types import dtype_of
from relax_cse.backend.tir.sums import is_narrow
from relax_cse.ir import ffi
from relax_cse.ir.edits import Rewrite
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import IF, Node
from relax_cse.ir.type_graph import definable_symbols
from relax_cse.ops import table
from relax_cse.ops.facts import facts_of
from relax_cse.ops.faults import is_inline_scalar
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rewriter import Sweep
from relax_cse.rewrite.rule import rule, step
from relax_cse.rules.terms import axes, with_operands


@step
def separate_branch_symbols(sweep: Sweep) -> None:
    """Gives a name of its own to each size that a branch defines

    `VMShapeLower` takes the first `match_cast` of a symbol in the text to define it and all later
    ones to check it, even if the first lies in a branch that has not run.
    """
    for rewriter in sweep.rewriters.values():
        graph, fresh = rewriter.graph, dict[Node, dict[int, Any]]()
        for cast, keys in graph.defined_symbols.items():
            if (owner := graph.owner_of(cast)).kind is IF and not cast.scope.sealed:
                for symbol in definable_symbols(cast.pattern, {}):
                    if handle(symbol) in keys and len(graph.definers[handle(symbol)]) > 1:
                        fresh.setdefault(owner, {})[handle(symbol)] = symbol
        for owner, symbols in fresh.items():
            build = functools.partial(_with_own_symbols, symbols)
            rewriter.editor.replace(owner, Rewrite(owner.operands, build, owner.bodies))


def _with_own_symbols(symbols: dict[int, Any], ty: Any, condition: Any, *branches: Any) -> Any:
    def renamed(branch: Any) -> Any:
        return ffi.substitute(branch, {key: tvm.ir.Var(s.name, s.ty) for key, s in symbols.items()})

    return ffi.typed(relax.If(condition, *map(renamed, branches)), ty)


@step
def copy_pooled_results(sweep: Sweep) -> None:
    """Copies the constant that lowering makes of a call, if the result is written or returned

    Or else a write to a fixed `arange` would reach each equal one, and every later call.
    """
    for rewriter in sweep.rewriters.values():
        for node in filter(may_become_constant, rewriter.graph.nodes):
            is_exposed = rewriter.effects.result_written(node) or rewriter.is_returned(node)
            is_bound = node.binding is not None and not node.scope.sealed
            can_copy = is_exposed and is_bound and rewriter.copying_op(node.ty)
            if can_copy and (constant := rewriter.effects.calls.constant(node)) is not None:
                rewriter.editor.replace(node, Rewrite.to(rewriter.copy(node.ty, constant)))


@step
def bind_float_zeros(sweep: Sweep) -> None:
    """Binds each inline 0.0 of a sum, a product or a quotient to a variable

    Lowering takes an inline scalar for a real number. It would make 0 of `x * 0` and `0 / x`
    whatever x is, keep the sign of -0.0 in `x + 0`, and refuse `x / 0`.
    """
    for rewriter in sweep.rewriters.values():
        for node in rewriter.graph.nodes:
            facts = facts_of(node.op)
            is_simplified = (facts.simplifies_only_zero or facts.divides) and not node.scope.sealed
            if is_simplified and any(_is_inline_zero(x.written) for x in node.operands):
                build = functools.partial(_with_bound_zeros, node)
                rewriter.editor.replace(node, Rewrite(node.operands, build))


def _is_inline_zero(operand: relax.Expr) -> bool:
    is_float = is_inline_scalar(operand) and "float" in dtype_of(operand.ty)
    return is_float and bool(operand.value.numpy() == 0)


def _with_bound_zeros(call: Node, ty: tvm.ir.Type, *operands: relax.Expr) -> relax.SeqExpr:
    is_dataflow, bindings, names = call.scope.is_dataflow, [], []
    for operand in operands:
        if _is_inline_zero(operand):
            zero = (relax.DataflowVar if is_dataflow else relax.Var)("zero", operand.ty)
            bindings.append(relax.VarBinding(zero, operand))
            operand = zero
        names.append(operand)
    block = (relax.DataflowBlock if is_dataflow else relax.BindingBlock)(bindings)
    return relax.SeqExpr([block], ffi.call_of(call.op or "", span=call.expr.span)(ty, *names))


@rule("relax.cumsum")
def wide_scan(call: Any, graph: RuleGraph) -> Any:
    """cumsum(x) = astype(cumsum(x, float32)), for narrower floats"""
    dtype = graph.dtype(call)
    return (
        relax.op.astype(with_operands(call, *call.args, dtype="float32"), dtype)
        if is_narrow(dtype)
        else None
    )


@rule(*(name for name, facts in table.BUILT_IN.items() if facts.sorts))
def wide_sort(call: Any, graph: RuleGraph) -> Any:
    """sort(x) = astype(sort(astype(x, wider))), for the dtypes that TVM cannot sort

    It refuses most integers, and orders the bits of a bfloat16 or a float8 as another float's.
    """
    dtype = graph.dtype(call.args[0])
    if dtype in ("float16", "float32", "float64", "int32", "int64", "uint64"):
        return None
    wide = with_operands(
        call, relax.op.astype(call.args[0], "float32" if "float" in dtype else "int64")
    )
    if not isinstance(call.ty, tvm.ir.TupleType):
        return relax.op.astype(wide, graph.dtype(call))
    return relax.Tuple([relax.op.astype(wide[0], dtype), wide[1]])


@rule("relax.cumsum")
def scan_of_columns(call: Any, graph: RuleGraph) -> Any:
    """cumsum(x, -1) = squeeze(cumsum(expand_dims(x, -1), -2), -1)

    On a GPU, TVM's scan of the last axis counts on the threads of a warp running in lockstep.
    """
    x, last = call.args[0], len(graph.shape(call.args[0])) - 1
    if call.attrs.axis is None or axes(graph, call.attrs.axis, x) != [last]:
        return None
    return relax.op.squeeze(with_operands(call, relax.op.expand_dims(x, -1), axis=last), -1)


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
