"""Makes each local function global, since the virtual machine has no other kind.

TVM's `LambdaLift` loses the sizes that a function captures, and leaves a variable undefined where
one closure calls another. Later passes then forget the type of a closure's result.
"""

from typing import Any, NamedTuple

import tvm
from tvm import relax
from tvm.relax import analysis

from relax_cse.ir import ffi
from relax_cse.ir.ffi import collect, handle, op_name
from relax_cse.ir.program import Program
from relax_cse.ir.read import EXEMPT, all_bindings
from relax_cse.ir.walk import MATCHED

_INVOKES = ("relax.invoke_closure", "relax.invoke_pure_closure")


class _Lifted(NamedTuple):
    name: tvm.ir.GlobalVar
    captures: list[relax.Expr]  # the arguments that follow its own


def lift_local_functions(mod: tvm.IRModule) -> tvm.IRModule:
    result = mod.clone()
    for name, graph in Program(mod).graphs.items():
        function = graph.root.expr.without_attr(EXEMPT)  # which holds back passes, not lowering
        if not any(key in function.attrs for key in MATCHED):
            if any(_concerns_closure(node.expr) for node in graph.nodes):
                function = _Lifter(result, name, function).visit_expr(function)
            result[name] = function
    return result


def _concerns_closure(value: relax.Expr) -> bool:
    calls_variable = isinstance(getattr(value, "op", None), tvm.ir.Var)
    return calls_variable or isinstance(value, relax.Function) or op_name(value) in _INVOKES


@relax.expr_functor.mutator
class _Lifter(relax.PyExprMutator):  # type: ignore[misc]
    """A call by name becomes a plain call. Only a function used as a value becomes a closure."""

    def __init__(self, mod: tvm.IRModule, owner: str, function: relax.Function) -> None:
        super().__init__(mod.clone())
        self._mod = mod
        self._owner = owner
        self._lifted: dict[int, _Lifted] = {}
        self._others = {
            handle(each.var): each.value
            for each in all_bindings(function)
            if isinstance(each.value, tvm.ir.GlobalVar | relax.ExternFunc)
        }

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        if isinstance(binding.value, relax.Function):
            self._lift(binding.var, binding.value)
        else:
            super().visit_var_binding_(binding)

    def visit_var_(self, var: relax.Var) -> relax.Expr:
        if lifted := self._lifted.get(handle(var)):
            closure = relax.op.make_closure(lifted.name, relax.Tuple(lifted.captures))
            return self.builder_.match_cast(self.builder_.emit(closure), var.ty)
        remapped = self.get_var_remap(var)
        return var if remapped is None else remapped

    visit_dataflow_var_ = visit_var_

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        if op_name(call) in _INVOKES:
            return self._invoke(call.op, [*map(self.visit_expr, call.args)], call.ty)
        if not isinstance(call.op, tvm.ir.Var):
            return self.visit_expr_post_order(call)
        args = [*map(self.visit_expr, call.args)]
        if lifted := self._lifted.get(handle(call.op)):
            return relax.Call(lifted.name, args + lifted.captures)
        if handle(call.op) in self._others:
            return relax.Call(self._others[handle(call.op)], args, call.attrs, call.ty_args)
        op = tvm.ir.Op.get(_INVOKES[bool(call.op.ty.purity)])
        return self._invoke(op, [self.visit_expr(call.op), relax.Tuple(args)], call.ty)

    def _invoke(self, op: tvm.ir.Op, args: list[relax.Expr], ty: Any) -> relax.Expr:
        """Only a cast that truly narrows the type outlasts lowering."""
        result = self.builder_.emit(relax.Call(op, args, ty_args=[relax.AnyType()]))
        if isinstance(ty, tvm.ir.TupleType) and not ty.fields:
            return relax.Tuple([])  # a callback returns None for that, on which the cast crashes
        return self.builder_.match_cast(result, ty)

    def _lift(self, var: relax.Var, function: relax.Function) -> None:
        found: dict[int, relax.Var] = {}
        for free in analysis.free_vars(function):
            if lifted := self._lifted.get(handle(free)):
                found |= {handle(each): each for each in collect(lifted.captures, tvm.ir.Var)}
            elif not free.same_as(var):
                outer = self.visit_expr(free)
                found |= {handle(each): each for each in collect(outer, tvm.ir.Var)}
        found |= {handle(size): size for size in analysis.free_symbolic_vars(function)}
        ordered = sorted(found.values(), key=lambda each: each.name)
        captures = [each for each in ordered if not _is_size(each)]
        params = [*function.params, *captures]
        # A call's type is worked out from the sizes in a shape, but not from scalars.
        if sizes := [*filter(_is_size, ordered)]:
            captures.append(relax.ShapeExpr(sizes))
            params.append(relax.Var("sizes", captures[-1].ty))
        draft = relax.Function(params, function.body, function.ret_ty, function.is_pure)

        name = f"{self._owner}_{var.name}"
        while name in self._mod:
            name += "_"
        lifted = self._lifted[handle(var)] = _Lifted(tvm.ir.GlobalVar(name), captures)
        self._mod[ffi.typed(lifted.name, draft.ty)] = draft
        self._mod[lifted.name] = relax.utils.copy_with_new_vars(self.visit_expr(draft))


def _is_size(var: relax.Var) -> bool:
    return isinstance(var.ty, tvm.ir.PrimType) and str(var.ty.dtype) == "int64"
