"""Rewrites each function body and branch of a module, as a list of blocks."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relax_cse.ir.ffi import collect, handle, set_type

# From a body whose own nested bodies have been rewritten, to the blocks that it should have.
Rewrite = Callable[[relax.SeqExpr], list[relax.BindingBlock]]


def rewrite_bodies(mod: tvm.IRModule, rewrite: Rewrite) -> tvm.IRModule:
    """Apply `rewrite`, innermost bodies first. It must keep the type of each variable."""
    result = mod.clone()
    for var, function in relax_functions(mod):
        result[var] = _nested(function, rewrite)
    return result


def relax_functions(mod: tvm.IRModule) -> list[tuple[Any, relax.Function]]:
    """Those that are ours to lower, as opposed to a fused group or another compiler's."""
    return [
        (var, function)
        for var, function in mod.functions_items()
        if isinstance(function, relax.Function) and not _is_sealed(function)
    ]


def bindings(body: relax.SeqExpr) -> list[relax.Binding]:
    return [binding for block in body.blocks for binding in block.bindings]


def all_bindings(body: relax.SeqExpr) -> Iterator[relax.Binding]:
    """The bindings of `body` and of the branches and local functions in it."""
    for binding in bindings(body):
        yield binding
        for inner in _bodies(binding.value):
            yield from all_bindings(inner)


def uses(expr: relax.Expr) -> set[int]:
    """The handles of the variables that `expr` mentions, in its types too."""
    return {*map(handle, collect(expr, tvm.ir.Var))}


def substitute(root: Any, replacements: Mapping[int, Any]) -> Any:
    """`root` with variables replaced by handle, where they are defined too."""
    if not replacements:
        return root
    return tvm_ffi.structural_map(
        root, (tvm.ir.Var, lambda var: replacements.get(handle(var), var))
    )


def rebind(binding: relax.Binding, value: relax.Expr) -> relax.Binding:
    if isinstance(binding, relax.MatchCast):
        return relax.MatchCast(binding.var, value, binding.ty, binding.span)
    return relax.VarBinding(binding.var, value, binding.span)


def with_blocks(body: relax.SeqExpr, blocks: list[relax.BindingBlock]) -> relax.SeqExpr:
    return typed(relax.SeqExpr(blocks, body.body, body.span), body.ty)


def with_body(function: relax.Function, body: relax.SeqExpr) -> relax.Function:
    return relax.Function(
        function.params, body, function.ret_ty, function.is_pure, function.attrs, function.span
    )


def typed(expr: relax.Expr, ty: Any) -> relax.Expr:
    set_type(expr, ty)
    return expr


def _is_sealed(function: relax.Function) -> bool:
    return any(key in function.attrs for key in ("Primitive", "Composite", "Codegen"))


def _bodies(value: relax.Expr) -> list[relax.SeqExpr]:
    if isinstance(value, relax.If):
        return [value.true_branch, value.false_branch]
    return [value.body] if isinstance(value, relax.Function) and not _is_sealed(value) else []


def _nested(value: relax.Expr, rewrite: Rewrite) -> relax.Expr:
    bodies = []
    for body in _bodies(value):
        blocks = [
            type(block)([rebind(each, _nested(each.value, rewrite)) for each in block.bindings])
            for block in body.blocks
        ]
        bodies.append(with_blocks(body, rewrite(with_blocks(body, blocks))))
    if isinstance(value, relax.If):
        return typed(relax.If(value.cond, *bodies, value.span), value.ty)
    return with_body(value, *bodies) if bodies else value
