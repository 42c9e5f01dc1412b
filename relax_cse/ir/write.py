"""From a `Graph` and its merges back to a Relax function."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relax_cse.ir.ffi import handle, items, make_binding, make_call, set_type
from relax_cse.ir.graph import CALL, FIELD, FUNCTION, IF, LITERAL, TUPLE, Block, Body, Node
from relax_cse.ir.merges import Merges
from relax_cse.ir.symbols import may_occur_in_types


def write(merges: Merges) -> relax.Function:
    """Rebuild what the merges touch. Every other node is reused as it is."""
    return _Writer(merges).function()


class _Writer:
    def __init__(self, merges: Merges) -> None:
        self._merges = merges
        self._exprs: dict[Node, Any] = {}  # rebuilt inline expressions and results
        self._bindings: dict[Node, Any] = {}
        self._retyped: dict[Node, Any] = {}  # the new variables of those whose type has changed
        self._in_types: dict[int, Any] = {}  # what types and scalars name instead, by handle
        self._changed: set[Node] = set()  # nodes whose users may need rebuilding

    def function(self) -> Any:
        graph, survivors, changed = self._merges.graph, self._merges.survivors, self._changed
        for node in graph.steps[next(iter(survivors)).position :]:
            if type(node) is not Node:
                continue
            if node in survivors:
                self._merge(node, survivors[node])
            elif (
                node.bodies
                or not changed.isdisjoint(node.operands)
                or (self._in_types and self._is_stale(node))
            ):
                self._rebuild(node)
        return self._exprs[graph.root]

    def _merge(self, node: Node, survivor: Node) -> None:
        value = self._name(survivor)
        var = self._retype(node, value.ty if node in self._merges.respelled else None)
        self._bindings[node] = make_binding(var, value, node.binding.span)
        self._changed.add(node)
        if may_occur_in_types(node):
            self._in_types[handle(node.var)] = value

    def _rebuild(self, node: Node) -> None:
        used = [self._merges.operand(operand, node) for operand in node.operands]
        bodies = [self._body(body) for body in node.bodies]
        is_same = (
            tuple(used) == node.operands
            and self._exprs.keys().isdisjoint(used)
            and all(new is body.original for new, body in zip(bodies, node.bodies, strict=True))
            and self._retyped.keys().isdisjoint(used)
            and not self._is_stale(node)
        )
        if is_same:
            return
        operands = [*map(self._name, used)]
        expr = self._expr(node, operands, bodies)
        if node.binding is None:
            self._exprs[node] = expr
            self._changed.add(node)
        elif node.pattern is not None:
            pattern = self._substitute(node.pattern)
            var = self._retype(node)
            self._bindings[node] = relax.MatchCast(var, expr, pattern, node.binding.span)
        else:
            self._bindings[node] = make_binding(self._retype(node), expr, node.binding.span)

    def _expr(self, node: Node, operands: list[Any], bodies: list[Any]) -> Any:
        old, kind = node.expr, node.kind
        if kind is CALL:
            callee = old.op if node.op else operands.pop(0)
            ty_args = old.ty_args
            if self._in_types:
                ty_args = [self._substitute(ty) for ty in items(ty_args)]
            ty = self._substitute(old.ty)
            return make_call(ty, callee, operands, old.attrs, ty_args, old.span)
        if kind is TUPLE:
            return relax.Tuple(operands, old.span)
        if kind is FIELD:
            return self._typed(relax.TupleGetItem(operands[0], old.index, old.span), old)
        if kind is IF:
            return self._typed(relax.If(operands[0], *bodies, span=old.span), old)
        if kind is FUNCTION:
            # Given a typed body, the constructor would narrow the declared result type.
            bare = relax.SeqExpr(bodies[0].blocks, bodies[0].body, bodies[0].span)
            function = relax.Function(
                old.params, bare, old.ret_ty, old.is_pure, old.attrs, old.span
            )
            self._typed(bare, bodies[0])
            return function
        return self._substitute(old) if kind is LITERAL else operands[0]

    def _body(self, body: Body) -> Any:
        old = body.original
        blocks = [self._block(block) for block in body.blocks]
        if blocks == [block.original for block in body.blocks] and body.result not in self._exprs:
            return old
        return self._typed(relax.SeqExpr(blocks, self._name(body.result), old.span), old)

    def _block(self, block: Block) -> Any:
        old, rebuilt = block.original, self._bindings
        if rebuilt.keys().isdisjoint(block.bindings):
            return old
        return type(old)([rebuilt.get(node, node.binding) for node in block.bindings], old.span)

    def _name(self, node: Node) -> Any:
        """How the new function refers to `node`."""
        if node.var is not None:
            return self._retyped.get(node, node.var)
        if node.kind is LITERAL:
            return self._substitute(node.expr)
        return self._exprs.get(node, node.expr)

    def _is_stale(self, node: Node) -> bool:
        """Whether the types or scalars of `node` name a variable that has been replaced."""
        return bool(self._in_types) and any(
            var in self._in_types for var in self._merges.mentions.of(node)
        )

    def _retype(self, node: Node, ty: Any = None) -> Any:
        """The variable of `node`, made anew if its type has changed."""
        var = node.var
        if ty is None and self._in_types:
            ty = self._substitute(var.ty)
        if ty is not None and not ty.same_as(var.ty):
            var = self._retyped[node] = type(var)(var.name, ty, var.span)
            self._changed.add(node)
            if may_occur_in_types(node):
                self._in_types[handle(node.var)] = var
        return var

    def _substitute(self, part: Any) -> Any:
        new = self._in_types
        if not new or not any(var in new for var in self._merges.mentions.within(part)):
            return part
        return tvm_ffi.structural_mutate(part, (relax.Var, lambda v, _: new.get(handle(v), v)))

    def _typed(self, new: Any, old: Any) -> Any:
        if tvm.ir.Type.is_missing(new.ty) and not old.ty.is_missing():
            set_type(new, self._substitute(old.ty))
        return new
