"""Gives a loop's function its weights as constants, so that they are packed at build time."""

import itertools
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relax_cse.analysis.call_graph import callees_first, name_of
from relax_cse.analysis.types import can_stand_for, static_extents
from relax_cse.ir import ffi
from relax_cse.ir.edits import Rewrite
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import CALL, Graph, Node
from relax_cse.ir.program import Program, is_public
from relax_cse.rewrite.editor import Editor


def specialise_loops(mod: tvm.IRModule) -> tvm.IRModule:
    """Each call of a private function that calls itself gets a copy, with its constants put in."""
    program = Program(mod)
    invariant = {name: found for name, x in program.graphs.items() if (found := _invariant(x))}
    copies: dict[str, Any] = {}
    callers: dict[str, relax.Function] = {}
    for graph in (x for name, x in program.graphs.items() if invariant and name not in invariant):
        editor = Editor(graph)
        for call in (x for x in graph.nodes if _callee(x) in invariant and not x.scope.sealed):
            callee, given = _callee(call), [x.definition for x in call.operands[1:]]
            params = program.graphs[callee].root.bodies[0].params
            known = {at: given[at].expr for at in invariant[callee] if _fits(given[at], params[at])}
            if known:
                names = (f"{callee}_{number}" for number in itertools.count())
                name = next(x for x in names if x not in program.functions and x not in copies)
                var, _ = copies[name] = _specialised(program.graphs[callee], name, known)
                rest = [x for at, x in enumerate(call.operands[1:]) if at not in known]
                editor.replace(call, Rewrite(rest, lambda ty, *x, var=var: _call(var, x, ty)))
        callers[graph.name] = editor.written()
    if not copies:
        return mod
    changed = {mod.get_global_var(name): function for name, function in callers.items()}
    program = Program(program.with_functions(changed | dict(copies.values())))
    used = callees_first(program, [name for name in program.functions if name not in invariant])
    return program.with_functions({}, invariant.keys() - used)


def _fits(argument: Node, param: Node) -> bool:
    return argument.is_tensor_constant and can_stand_for(argument.ty, param.ty)


def _callee(node: Node) -> str:
    is_by_name = (
        node.kind is CALL and not node.op and type(node.operands[0].expr) is tvm.ir.GlobalVar
    )
    return name_of(node.operands[0]) if is_by_name and node.operands[0].var is None else ""


def _invariant(graph: Graph) -> list[int]:
    """The places of the tensors of fixed shape that each call of itself passes on as they are."""
    function, calls = graph.root.expr, [x for x in graph.nodes if _callee(x) == graph.name]
    if not calls or is_public(graph.name, function) or function.attrs:
        return []
    return [
        at
        for at, param in enumerate(graph.root.bodies[0].params)
        if type(param.ty) is relax.TensorType and static_extents(param.ty) is not None
        if all(call.operands[1 + at] is param for call in calls)
    ]


def _specialised(
    graph: Graph, name: str, known: dict[int, relax.Expr]
) -> tuple[Any, relax.Function]:
    function = relax.utils.copy_with_new_vars(graph.root.expr)
    params = [param for at, param in enumerate(function.params) if at not in known]
    ty = relax.FuncType([param.ty for param in params], function.ret_ty, function.is_pure)
    var = ffi.typed(tvm.ir.GlobalVar(name), ty)

    def redirected(call: relax.Call) -> relax.Call:
        if getattr(call.op, "name_hint", None) != graph.name:
            return call
        return _call(var, [x for at, x in enumerate(call.args) if at not in known], call.ty)

    body = tvm_ffi.structural_map(function.body, (tvm.ir.Call, redirected))
    body = ffi.substitute(body, {handle(function.params[at]): x for at, x in known.items()})
    return var, relax.Function(params, body, function.ret_ty, function.is_pure)


def _call(callee: tvm.ir.GlobalVar, args: Any, ty: tvm.ir.Type) -> relax.Call:
    return ffi.make_call(ty, callee, args, None, [], None)
