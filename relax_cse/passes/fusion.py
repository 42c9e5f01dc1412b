"""Fuses elementwise ops into the op that feeds them, as kernels that TVM makes."""

import itertools
from collections.abc import Iterable
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relax_cse.analysis import types
from relax_cse.ir import blocks, ffi
from relax_cse.ir.edits import Rewrite
from relax_cse.ir.ffi import handle, items
from relax_cse.ir.graph import Node
from relax_cse.ir.walk import in_same_body, in_scope
from relax_cse.ops.facts import Work, facts_of
from relax_cse.rewrite.driver import PREFIX, Rewriter, Sweep, make_pass
from relax_cse.support.tvm_lock import BUILDING

NAME = "relax_cse.FuseEpilogues"
# Inside a kernel, TVM holds these in a wider type, and so skips a rounding.
_EMULATED = ("bfloat", "float8", "float6_", "float4")
_MAX_CHAIN = 16  # a kernel's compile time grows faster than its length


def FuseEpilogues(*, exempt: Iterable[str] = ()) -> tvm.transform.Pass:
    """A pass that makes one kernel of a matmul, convolution or elementwise op, and the
    elementwise ops that follow it. Each inner value must have one user, and be no output.
    """
    return make_pass(NAME.removeprefix(PREFIX), [_fuse], exempt)


def _fuse(sweep: Sweep) -> None:
    chains = [(each, chain) for each in sweep.rewriters.values() for chain in _chains(each)]
    kernels = _Kernels(sweep)
    for rewriter, chain in chains:
        if rewrite := kernels.fused(chain):
            rewriter.edits.rewrites[chain[-1]] = rewrite


def _chains(rewriter: Rewriter) -> list[list[Node]]:
    work = rewriter.analysis.costs.work
    chains: dict[Node, list[Node]] = {}  # by last call
    for node in rewriter.calls(rewriter.graph.ops - {None, "relax.call_tir"}):
        is_elementwise = work(node) is Work.ELEMENTWISE
        if not (is_elementwise or _is_head(node)) or not _is_plainly_typed(node):
            continue
        if facts_of(node.op).cancels and node.operands[0] is node.operands[1]:
            continue  # TVM would take `x - x` for zero, which it is not for a NaN
        joined: list[Node] = []
        for operand in dict.fromkeys(node.operands) if is_elementwise else ():
            if operand in chains and _can_extend(rewriter, joined, chains[operand], node):
                joined += chains.pop(operand)
        chains[node] = [*joined, node]
    return [chain for chain in chains.values() if len(chain) > 1]


def _is_head(node: Node) -> bool:
    return facts_of(node.op).is_contraction


def _is_plainly_typed(node: Node) -> bool:
    return all(
        type(each.ty) is relax.TensorType
        and each.ty.vdevice is None
        and types.extents(each.ty) is not None
        for each in (node, *node.operands)
        if each.var is not None
    )


def _can_extend(rewriter: Rewriter, joined: list[Node], chain: list[Node], node: Node) -> bool:
    """The whole chain will run where `node` does, along with those that are `joined` already."""
    inner, effects = chain[-1], rewriter.effects
    both = joined + chain
    if len(both) >= _MAX_CHAIN or sum(map(_is_head, both)) > 1:
        return False
    if {*rewriter.graph.users[inner]} != {node} or types.dtype_of(inner.ty).startswith(_EMULATED):
        return False
    if not in_same_body(inner, node) or not types.have_equal_shapes(inner.ty, node.ty):
        return False
    return all(
        not effects.result_written(operand, link) and in_scope(operand, node)
        for link in chain
        for operand in link.operands
        if operand.var is not None and operand not in chain
    ) and not any(effects.result_written(each) for each in (inner, node))


class _Kernels:
    """Has TVM fuse each distinct chain, alone in a function."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._known: dict[Any, tuple[Any, list[Any]] | None] = {}

    def fused(self, chain: list[Node]) -> Rewrite | None:
        named = (each for link in chain for each in link.operands if each not in chain)
        inputs = list(dict.fromkeys(each for each in named if not _stays_inline(each)))
        function = _as_function(chain, inputs)
        key = tvm_ffi.StructuralKey(function)
        if key not in self._known:
            self._known[key] = self._build(function)
        if (found := self._known[key]) is None:
            return None
        kernel, arguments = found

        def build(ty: Any, *names: Any) -> Any:
            args = [names[each] if type(each) is int else each for each in arguments]
            call = tvm.ir.Op.get("relax.call_tir")
            return ffi.make_call(
                ty, call, [kernel, relax.Tuple(args)], None, [ty], chain[-1].expr.span
            )

        return Rewrite(inputs, build)

    def _build(self, function: Any) -> tuple[Any, list[Any]] | None:
        """The kernel, and its arguments as constants or positions. None if TVM makes several."""
        mod = tvm.IRModule({"main": function})
        if not relax.analysis.check_well_formed(mod):  # it names a size that no operand defines
            return None
        try:
            # Not under the caller's instruments or options.
            with BUILDING, tvm.transform.PassContext():
                for step in "LegalizeOps AnnotateTIROpPattern FuseOps FuseTIR".split():
                    mod = getattr(relax.transform, step)()(mod)
        except Exception:  # TVM raises errors of many classes for what it cannot lower
            return None
        calls = [binding.value for binding in blocks.bindings(mod["main"].body)]
        if len(calls) != 1 or ffi.op_name(calls[0]) != "relax.call_tir":
            return None
        if not types.have_equal_shapes(calls[0].ty, function.body.ty):
            return None
        callee, given = items(calls[0].args)
        positions = {handle(param): index for index, param in enumerate(mod["main"].params)}
        if any(
            handle(each) not in positions and ffi.collect(each, relax.Var) for each in given.fields
        ):
            return None
        arguments = [positions.get(handle(each), each) for each in given.fields]
        return self._add(callee, mod[callee]), arguments

    def _add(self, callee: Any, kernel: Any) -> Any:
        taken = {*self._sweep.program.functions, *(var.name_hint for var in self._sweep.added)}
        names = (f"{callee.name_hint}{number or ''}" for number in itertools.count())
        var = tvm.ir.GlobalVar(next(name for name in names if name not in taken))
        ffi.set_type(var, callee.ty)
        self._sweep.added[var] = kernel
        return var


def _stays_inline(operand: Node) -> bool:
    """Lowering writes a scalar into the kernel, which may decide the bits of the result."""
    return operand.var is None and getattr(operand.ty, "ndim", 0) == 0


def _as_function(chain: list[Node], inputs: list[Node]) -> Any:
    names = {each: relax.Var(f"input{index}", each.ty) for index, each in enumerate(inputs)}
    params, bindings, last = [*names.values()], [], chain[-1]
    for link in chain:
        old = link.expr
        args = [names.get(each, each.expr) for each in link.operands]
        names[link] = (relax.Var if link is last else relax.DataflowVar)("value", old.ty)
        call = ffi.make_call(old.ty, old.op, args, old.attrs, [], None)
        bindings.append(relax.VarBinding(names[link], call))
    body = blocks.typed(relax.SeqExpr([relax.DataflowBlock(bindings)], names[last]), last.expr.ty)
    return relax.Function(params, body).with_attr("global_symbol", "main")
