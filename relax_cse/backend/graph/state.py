"""Updates a model's state where it lies, so that a static cache is not copied on each call."""

import functools
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from relax_cse.backend.tir.stages import copy, is_regular, nests, stage_of
from relax_cse.ir import ffi
from relax_cse.ir.edits import Rewrite
from relax_cse.ir.ffi import handle, op_name, structural_equal
from relax_cse.ir.graph import CALL, Graph, Node
from relax_cse.ir.program import STATE_NAMES
from relax_cse.rewrite.rewriter import Rewriter, Sweep
from relax_cse.rewrite.rule import step


@step
def update_state_in_place(sweep: Sweep) -> None:
    """new = where(c, state, x), and later copy(new, state) = state[not c] = x

    A call that fails must leave the state as it was, so no check may follow the write.
    """
    for rewriter in sweep.rewriters.values():
        graph = rewriter.graph
        count = len(graph.root.expr.attrs.get(STATE_NAMES, ()))
        if not count or graph.root in sweep.analysis.effects.called:
            continue
        state = graph.root.bodies[0].params[-count:]
        checks = (node.position for node in graph.nodes if _may_fail(sweep, node))
        last_check = max(checks, default=-1)
        for param in state:
            commit = _commit_of(sweep, graph, param)
            if commit is not None and commit.operands[1].definition.position > last_check:
                _in_place(sweep, rewriter, param, commit)


def _may_fail(sweep: Sweep, node: Node) -> bool:
    """The kernels that write the other state have effects, but make no check."""
    liveness, is_direct = sweep.analysis.liveness, node.kind is CALL and not node.op
    if is_direct and sweep.program.resolve(node.operands[0]).kernel is not None:
        return liveness.checks(node)
    return liveness.must_run(node)


def _commit_of(sweep: Sweep, graph: Graph, param: Node) -> Node | None:
    """The call that copies a new value over `param`, if that is its last use."""
    last = graph.users[param][-1] if param in graph.users else None
    if last is None or last.kind is not CALL or last.op or [*last.operands[2:]] != [param]:
        return None
    kernel = sweep.program.resolve(last.operands[0]).kernel
    if last.scope.body is not param.scope.body or (store := _only_store(kernel)) is None:
        return None
    return last if _is_same_element(store.value, kernel.params[0], store) else None


def _in_place(sweep: Sweep, rewriter: Rewriter, param: Node, commit: Node) -> None:
    new, users = commit.operands[1].definition, rewriter.graph.users[param]
    if new.op != "relax.call_tir" or users != [new.operands[1], commit]:
        return
    if rewriter.is_returned(new) or rewriter.effects.result_written(new):
        return
    given = [*new.operands[1].operands]
    if given.count(param) != 1 or not structural_equal(new.ty, param.ty):
        return
    place = given.index(param)
    kernel = _writing_changes(sweep.program.resolve(new.operands[0]).kernel, place)
    if kernel is None:
        return
    name = f"{new.expr.args[0].name_hint}_in_place_{new.position}"
    rewriter.kernels[var := ffi.typed(tvm.ir.GlobalVar(name), kernel.ty)] = kernel
    rewriter.editor.replace(new, Rewrite(given, functools.partial(_call, var, place)))
    rewriter.editor.drop(commit)


def _call(kernel: tvm.ir.GlobalVar, place: int, ty: tvm.ir.Type, *args: relax.Expr) -> relax.Expr:
    return ffi.typed(relax.call_tir_inplace(kernel, [*args], [place], [ty]), ty)


def _writing_changes(kernel: tirx.PrimFunc | None, place: int) -> tirx.PrimFunc | None:
    """Of `result[i] = old[i] if c else x`, the kernel `if not c: old[i] = x`."""
    if kernel is None or (store := _only_store(kernel)) is None:
        return None
    old = kernel.params[place]
    if op_name(store.value) != "prim.if_then_else":
        return None
    is_kept, kept, changed = store.value.args
    others = ffi.collect([is_kept, changed], tvm.ir.TensorLoad)
    if not _is_same_element(kept, old, store) or any(x.source.same_as(old) for x in others):
        return None
    write = tirx.IfThenElse(tirx.Not(is_kept), tirx.BufferStore(old, changed, store.indices), None)

    def without_block(realize: s_tir.SBlockRealize) -> tirx.Stmt:
        pairs = zip(realize.block.iter_vars, realize.iter_values, strict=True)
        return ffi.substitute(write, {handle(axis.var): value for axis, value in pairs})

    loops = tvm_ffi.structural_map(nests(kernel)[0], (s_tir.SBlockRealize, without_block))
    attrs = {"s_tir": True, "tirx.noalias": True, "tirx.is_scheduled": True}
    return copy(tirx.PrimFunc(kernel.params[:-1], loops).with_attr(attrs))


def _only_store(kernel: tirx.PrimFunc | None) -> Any:
    """If the kernel is one stage that fills all of its last parameter."""
    if kernel is None or not is_regular(kernel) or len(nests(kernel)) != 1:
        return None
    stage, result = stage_of(nests(kernel)[0]), kernel.params[-1]
    if stage is None or stage.reduced or type(store := stage.block.body) is not tirx.BufferStore:
        return None
    extents = [axis.dom.extent for axis in stage.axes]
    is_whole = structural_equal(
        [store.indices, result.shape], [[x.var for x in stage.axes], extents]
    )
    return store if is_whole and store.buffer.same_as(result) else None


def _is_same_element(load: Any, buffer: Any, store: tirx.BufferStore) -> bool:
    is_load = type(load) is tvm.ir.TensorLoad and load.source.same_as(buffer)
    return is_load and structural_equal(load.indices, store.indices)
