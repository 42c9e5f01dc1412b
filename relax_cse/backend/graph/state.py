"""Updates a model's state where it lies, so that a static cache is not copied on each call.

An imported model computes a new cache from the old, reads that, and copies it over the old at its
end, so that a call that fails leaves the state as it was. That still holds here: the few changed
elements are written just before each kernel that reads the new cache, put back just after it, and
written for good at the end.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from relax_cse.analysis.call_graph import name_of
from relax_cse.backend.tir.stages import copy, is_regular, nests, stage_of
from relax_cse.ir import ffi
from relax_cse.ir.edits import Rewrite
from relax_cse.ir.ffi import handle, op_name, structural_equal
from relax_cse.ir.graph import CALL, PARAM, TUPLE, Graph, Node
from relax_cse.ir.program import STATE_NAMES
from relax_cse.ir.walk import in_same_function
from relax_cse.rewrite.rewriter import Rewriter, Sweep
from relax_cse.rewrite.rule import step

_CALL_TIR = "relax.call_tir"
_VOID = tvm.ir.TupleType([])


class _Kernels(NamedTuple):
    """Each takes the operands of the update, and touches only the elements that it changes."""

    write: tirx.PrimFunc
    save: tirx.PrimFunc  # into one more tensor, which is of the state's shape
    restore: tirx.PrimFunc  # from that


@step
def update_state_in_place(sweep: Sweep) -> None:
    """new = where(c, state, x), and later copy(new, state) = state[not c] = x

    The module must be legalised, with no dataflow block left.
    """
    for rewriter in sweep.rewriters.values():
        graph = rewriter.graph
        count = len(graph.root.expr.attrs.get(STATE_NAMES, ()))
        if count and graph.root not in sweep.analysis.effects.called:
            _Updater(sweep, rewriter).run(graph.root.bodies[0].params[-count:])


class _Update(NamedTuple):
    state: Node
    new: Node
    operands: list[Node]
    names: list[tvm.ir.GlobalVar]  # of its `_Kernels`


class _Updater:
    def __init__(self, sweep: Sweep, rewriter: Rewriter) -> None:
        self._sweep, self._rewriter, self._graph = sweep, rewriter, rewriter.graph
        self._names: dict[Any, list[tvm.ir.GlobalVar]] = {}

    def run(self, state: Sequence[Node]) -> None:
        editor, read_by = self._rewriter.editor, defaultdict(list)
        for param in state:
            commit = _commit_of(self._sweep, self._graph, param)
            if commit is None or (update := self._update(param, commit)) is None:
                continue
            editor.drop(update.new)
            editor.replace(
                commit, Rewrite(update.operands, functools.partial(_direct, update.names[0]))
            )
            for arguments in {*self._graph.users[update.new]} - {commit}:
                read_by[self._graph.users[arguments][0]].append(update)
        for reader, updates in read_by.items():
            editor.replace(reader, _between_writes(reader, updates))

    def _update(self, state: Node, commit: Node) -> _Update | None:
        new, users, effects = commit.operands[1], self._graph.users, self._rewriter.effects
        if new.op != _CALL_TIR or users[state] != [new.operands[1], commit]:
            return None
        operands = [*new.operands[1].operands]
        if operands.count(state) != 1 or not structural_equal(new.ty, state.ty):
            return None
        if any(effects.result_written(x) for x in (new, *operands) if x is not state):
            return None
        if not all(user is commit or self._only_reads(user) for user in users[new]):
            return None
        key = name_of(new.operands[0]), operands.index(state)
        if key not in self._names:
            kernels = _kernels(self._sweep.program.resolve(new.operands[0]).kernel, key[1])
            self._names[key] = [] if kernels is None else self._added(kernels, *key)
        return _Update(state, new, operands, self._names[key]) if self._names[key] else None

    def _only_reads(self, arguments: Node) -> bool:
        """Whether they are those of a kernel that cannot fail, and that is no update itself."""
        if arguments.kind is not TUPLE or arguments.var is not None:
            return False
        call = self._graph.users[arguments][0]
        if (
            call.op != _CALL_TIR
            or call.pattern is not None
            or not in_same_function(call, self._graph.root.bodies[0].result)
        ):
            return False
        is_update = any(
            x.kind is PARAM and self._rewriter.effects.is_target(x) for x in arguments.operands
        )
        return not is_update and not self._sweep.analysis.liveness.must_run(call)

    def _added(self, kernels: _Kernels, name: str, place: int) -> list[tvm.ir.GlobalVar]:
        added = {
            ffi.typed(tvm.ir.GlobalVar(f"{name}_in_place{place}_{role}"), kernel.ty): kernel
            for role, kernel in kernels._asdict().items()
        }
        self._rewriter.kernels |= added
        return [*added]


def _between_writes(reader: Node, updates: list[_Update]) -> Rewrite:
    """The call, on the state itself."""
    state_for = {update.new: update.state for update in updates}
    arguments = [state_for.get(each, each) for each in reader.operands[1].operands]
    named = [*arguments, *(each for update in updates for each in update.operands)]

    def build(ty: tvm.ir.Type, *values: relax.Expr) -> relax.SeqExpr:
        value_of, before, after = dict(zip(named, values, strict=True)), [], []
        for state, _, operands, (write, save, restore) in updates:
            given, saved = [value_of[each] for each in operands], relax.Var("saved", state.ty)
            saving = ffi.typed(relax.call_tir(save, given, state.ty), state.ty)
            before += [relax.VarBinding(saved, saving), _unused(_direct(write, _VOID, *given))]
            after.append(_unused(_direct(restore, _VOID, *given, saved)))
        old, fields = reader.expr, relax.Tuple(values[: len(arguments)])
        call = ffi.make_call(ty, old.op, [old.args[0], fields], old.attrs, old.ty_args, old.span)
        result = relax.Var(reader.var.name, ty)
        block = relax.BindingBlock([*before, relax.VarBinding(result, call), *after])
        return relax.SeqExpr([block], result)

    return Rewrite(named, build)


def _direct(kernel: tvm.ir.GlobalVar, ty: tvm.ir.Type, *arguments: relax.Expr) -> relax.Call:
    return ffi.make_call(ty, kernel, arguments, None, [], None)


def _unused(call: relax.Call) -> relax.VarBinding:
    return relax.VarBinding(relax.Var("done", call.ty), call)


def _commit_of(sweep: Sweep, graph: Graph, param: Node) -> Node | None:
    """The call that copies a new value over `param`, if that is its last use."""
    last = graph.users[param][-1] if param in graph.users else None
    if last is None or last.kind is not CALL or last.op or [*last.operands[2:]] != [param]:
        return None
    kernel = sweep.program.resolve(last.operands[0]).kernel
    if last.scope.body is not param.scope.body or (store := _only_store(kernel)) is None:
        return None
    return last if _is_same_element(store.value, kernel.params[0], store) else None


def _kernels(kernel: tirx.PrimFunc | None, place: int) -> _Kernels | None:
    """If the kernel is `result[i] = old[i] if c else x`, with `old` at this place."""
    if kernel is None or (store := _only_store(kernel)) is None:
        return None
    old = kernel.params[place]
    if op_name(store.value) != "prim.if_then_else":
        return None
    is_kept, kept, changed = store.value.args
    others = ffi.collect([is_kept, changed], tvm.ir.TensorLoad)
    if not _is_same_element(kept, old, store) or any(x.source.same_as(old) for x in others):
        return None
    *operands, other = kernel.params

    def storing(params: list[Any], buffer: Any, value: Any) -> tirx.PrimFunc:
        write = tirx.BufferStore(buffer, value, store.indices)

        def without_block(realize: s_tir.SBlockRealize) -> tirx.Stmt:
            pairs = zip(realize.block.iter_vars, realize.iter_values, strict=True)
            places = {handle(axis.var): index for axis, index in pairs}
            return ffi.substitute(tirx.IfThenElse(tirx.Not(is_kept), write, None), places)

        loops = tvm_ffi.structural_map(nests(kernel)[0], (s_tir.SBlockRealize, without_block))
        attrs = {"s_tir": True, "tirx.noalias": True, "tirx.is_scheduled": True}
        return copy(tirx.PrimFunc(params, loops).with_attr(attrs))

    return _Kernels(
        storing(operands, old, changed),
        storing([*operands, other], other, kept),
        storing([*operands, other], old, other[tuple(store.indices)]),
    )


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
