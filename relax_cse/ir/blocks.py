"""Function bodies and branches as lists of TVM's own bindings.

This is for lowering, which adds and regroups bindings. `Edits` can only replace or move them.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relax_cse.ir.ffi import collect, handle, set_type
from relax_cse.ir.walk import MATCHED
from relax_cse.support import trampoline
from relax_cse.support.trampoline import Recursive


def relax_functions(mod: tvm.IRModule) -> list[tuple[Any, relax.Function]]:
    """Those that are ours to lower, as opposed to a fused group or another compiler's."""
    return [
        (var, function)
        for var, function in mod.functions_items()
        if isinstance(function, relax.Function) and not _is_matched(function)
    ]


def bodies(value: relax.Expr) -> list[relax.SeqExpr]:
    """The branches of an `if`, or the body of a function. Any other value has none."""
    if isinstance(value, relax.If):
        return [value.true_branch, value.false_branch]
    return [value.body] if isinstance(value, relax.Function) else []


def with_bodies(value: relax.Expr, new: list[relax.SeqExpr]) -> relax.Expr:
    if isinstance(value, relax.If):
        return typed(relax.If(value.cond, *new, value.span), value.ty)
    if isinstance(value, relax.Function):
        return relax.Function(
            value.params, *new, value.ret_ty, value.is_pure, value.attrs, value.span
        )
    return value


def bindings(body: relax.SeqExpr) -> list[relax.Binding]:
    return [binding for block in body.blocks for binding in block.bindings]


def all_bindings(function: relax.Function) -> list[relax.Binding]:
    """At any depth, in program order, short of the insides of matched functions."""
    found = []
    pending = bindings(function.body)[::-1]
    while pending:
        found.append(binding := pending.pop())
        if not _is_matched(binding.value):
            pending += [each for body in bodies(binding.value) for each in bindings(body)][::-1]
    return found


def with_values(body: relax.SeqExpr, values: Iterable[relax.Expr]) -> relax.SeqExpr:
    """`body` with a new value for each of its own bindings."""
    new = iter(values)
    blocks = [
        type(block)([rebind(each, next(new)) for each in block.bindings]) for block in body.blocks
    ]
    return _with_blocks(body, blocks)


def rewrite_bodies(
    mod: tvm.IRModule, rewrite: Callable[[relax.SeqExpr], list[relax.BindingBlock]]
) -> tvm.IRModule:
    """Give each body new blocks, innermost first. They must keep the type of each variable."""

    def nested(value: relax.Expr) -> Recursive[relax.Expr]:
        if _is_matched(value):
            return value
        new = []
        for body in bodies(value):
            values = []
            for binding in bindings(body):
                values.append((yield nested(binding.value)))
            body = with_values(body, values)
            new.append(_with_blocks(body, rewrite(body)))
        return with_bodies(value, new)

    result = mod.clone()
    for var, function in relax_functions(mod):
        result[var] = trampoline.run(nested(function))
    return result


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


def typed(expr: relax.Expr, ty: Any) -> relax.Expr:
    set_type(expr, ty)
    return expr


def _with_blocks(body: relax.SeqExpr, blocks: list[relax.BindingBlock]) -> relax.SeqExpr:
    return typed(relax.SeqExpr(blocks, body.body, body.span), body.ty)


def _is_matched(value: relax.Expr) -> bool:
    return isinstance(value, relax.Function) and any(key in value.attrs for key in MATCHED)
