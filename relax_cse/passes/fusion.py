"""Fuses elementwise ops into the op that feeds them, as kernels that TVM makes."""

import functools
from collections.abc import Iterable
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relax_cse.analysis import types
from relax_cse.ir import ffi
from relax_cse.ir.ffi import handle, items, op_name
from relax_cse.ops.facts import Work, facts_of, ops_where
from relax_cse.ops.faults import is_inline_scalar
from relax_cse.rewrite.driver import Matcher
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.recipe import Recipe
from relax_cse.rewrite.rewriter import Sweep
from relax_cse.rewrite.rule import rule, step
from relax_cse.rules.terms import has_shape_of, sole_producer
from relax_cse.support.tvm_lock import building

NAME = "relax_cse.FuseEpilogues"
# Inside a kernel, TVM holds these in a wider type, and so skips a rounding.
_EMULATED = ("bfloat", "float8", "float6_", "float4")
# Stored, their results wrap around. Inside a kernel, LLVM assumes that they do not overflow.
_OVERFLOWING = ops_where(lambda facts: facts.may_overflow)
_MAX_CHAIN = 16  # a kernel's compile time grows faster than its length
_ELEMENTWISE = ops_where(lambda facts: facts.work is Work.ELEMENTWISE)
_HEADS = ops_where(lambda facts: facts.is_contraction)


def FuseEpilogues(*, exempt: Iterable[str] = ()) -> tvm.transform.Pass:
    """A pass that makes one kernel of a matmul, convolution or elementwise op, and the
    elementwise ops that follow it. Each inner value must have one user, and be no output.
    """
    return FUSION.make(exempt)


@step
def fuse_epilogues(sweep: Sweep) -> None:
    """f(g(x)) = kernel(x), for an elementwise f"""
    build = functools.cache(lambda key: _built(key.key))

    @rule(*_ELEMENTWISE)
    def fuse_epilogues(call: relax.Call, graph: RuleGraph) -> Any:
        chain: dict[Any, Any] = {}
        if not _is_fusable(graph, call) or not _extend(graph, call, chain):
            return None
        function, inputs = _as_function([*chain.items(), (None, call)])
        if (found := build(tvm_ffi.StructuralKey(function))) is None:
            return None
        name, kernel, arguments = found
        args = [inputs[each] if type(each) is int else each for each in arguments]
        return relax.call_tir(graph.kernel(name, kernel), args, call.ty)

    for rewriter in sweep.rewriters.values():
        matcher = Matcher(rewriter, [fuse_epilogues])
        # Last first, so that each chain is met at its end.
        for node in reversed(rewriter.graph.nodes):
            if matcher.graph.draft.users(node) or node not in rewriter.graph.users:
                matcher.visit(node)


FUSION = Recipe("FuseEpilogues", [fuse_epilogues])


def _is_fusable(graph: RuleGraph, call: relax.Call) -> bool:
    if facts_of(op_name(call)).cancels and graph.same(*call.args):
        return False  # TVM would take `x - x` for zero, which it is not for a NaN
    tensors = (each.ty for each in (call, *call.args) if isinstance(each, relax.Var | relax.Call))
    return all(
        type(ty) is relax.TensorType and ty.vdevice is None and types.extents(ty) is not None
        for ty in tensors
    )


def _extend(graph: RuleGraph, call: Any, chain: dict[Any, Any], room: int = _MAX_CHAIN - 1) -> int:
    """Add to `chain` the calls that only `call` needs, by variable and each after its operands."""
    start = len(chain)
    for arg in call.args:
        has_head = any(op_name(each) in _HEADS for each in chain.values())
        left = room - (len(chain) - start)
        inner = (
            sole_producer(graph, arg, *_ELEMENTWISE, *(() if has_head else _HEADS))
            if left
            else None
        )
        if inner is None or arg in chain or not _is_fusable(graph, inner):
            continue
        if op_name(inner) in _OVERFLOWING and graph.dtype(arg).endswith(("int32", "int64")):
            continue
        if has_shape_of(graph, arg, call) and not graph.dtype(arg).startswith(_EMULATED):
            if op_name(inner) not in _HEADS:
                _extend(graph, inner, chain, left - 1)
            chain[arg] = inner
    return len(chain) - start


def _as_function(chain: list[tuple[Any, Any]]) -> tuple[Any, list[Any]]:
    """The calls alone in a function, and what to call it on."""
    own = {handle(var) for var, _ in chain[:-1]}
    named = {handle(arg): arg for _, call in chain for arg in call.args if handle(arg) not in own}
    inputs = [
        x for x in named.values() if type(x.ty) is relax.TensorType and not is_inline_scalar(x)
    ]
    names = {handle(x): relax.Var(f"input{index}", x.ty) for index, x in enumerate(inputs)}
    params, bindings = [*names.values()], []
    for var, call in chain:
        args = [names.get(handle(each), each) for each in call.args]
        result = (relax.Var if var is None else relax.DataflowVar)("value", call.ty)
        names[handle(call if var is None else var)] = result
        bindings.append(
            relax.VarBinding(result, ffi.make_call(call.ty, call.op, args, call.attrs, [], None))
        )
    body = ffi.typed(relax.SeqExpr([relax.DataflowBlock(bindings)], result), result.ty)
    return relax.Function(params, body).with_attr("global_symbol", "main"), inputs


def _built(function: relax.Function) -> tuple[str, Any, list[Any]] | None:
    """A name, the kernel, and its arguments as constants or positions. None for several."""
    mod = tvm.IRModule({"main": function})
    if not relax.analysis.check_well_formed(mod):  # it names a size that no operand defines
        return None
    try:
        # Not under the caller's instruments or options.
        with building(), tvm.transform.PassContext():
            for name in "LegalizeOps AnnotateTIROpPattern FuseOps FuseTIR".split():
                mod = getattr(relax.transform, name)()(mod)
    except Exception:  # TVM raises errors of many classes for what it cannot lower
        return None
    calls = [binding.value for binding in ffi.bindings(mod["main"].body)]
    if len(calls) != 1 or op_name(calls[0]) != "relax.call_tir":
        return None
    if not types.have_equal_shapes(calls[0].ty, function.body.ty):
        return None
    callee, given = items(calls[0].args)
    positions = {handle(param): index for index, param in enumerate(mod["main"].params)}
    if any(handle(each) not in positions and ffi.collect(each, relax.Var) for each in given.fields):
        return None
    return str(callee.name_hint), mod[callee], [positions.get(handle(x), x) for x in given.fields]
