"""From a `Graph` and its merges back to a Relax function."""

from typing import Any

import tvm_ffi
from tvm import relax

from relax_cse.ir import ffi
from relax_cse.ir.ffi import handle, items
from relax_cse.ir.graph import CALL, FIELD, FUNCTION, IF, LITERAL, TUPLE, Block, Body, Node, Scope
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
        self._touched: set[Scope] = set()  # the bodies that have a rebuilt node
        self._changed: set[Node] = set()  # nodes whose users may need rebuilding

    def function(self) -> Any:
        graph, survivors = self._merges.graph, self._merges.survivors
        for node in graph.steps[next(iter(survivors)).position :]:
            if type(node) is not Node:
                continue
            if node in survivors:
                self._merge(node, survivors[node])
            elif (
                not self._changed.isdisjoint(node.operands)
                or (node.bodies and any(body.scope in self._touched for body in node.bodies))
                or (self._in_types and self._is_stale(node))
            ):
                self._rebuild(node)
        return self._exprs[graph.root]

    def _merge(self, node: Node, survivor: Node) -> None:
        value = self._name(survivor)
        var = self._retype(node, value.ty if node in self._merges.respelled else None)
        self._bind(node, ffi.make_binding(var, value, node.binding.span))
        self._changed.add(node)
        if may_occur_in_types(node):
            self._in_types[handle(node.var)] = value

    def _rebuild(self, node: Node) -> None:
        used = tuple([self._merges.operand(operand, node) for operand in node.operands])
        # A use may have to stay as it is, though its variable has been merged.
        is_same = used == node.operands and not node.bodies and not self._is_stale(node)
        if (
            is_same
            and self._exprs.keys().isdisjoint(used)
            and self._retyped.keys().isdisjoint(used)
        ):
            return
        expr = self._expr(node, [*map(self._name, used)], [*map(self._body, node.bodies)])
        if node.binding is None:
            self._exprs[node] = expr
            self._changed.add(node)
            self._touched.add(node.scope.body)
        elif (pattern := node.pattern) is not None:
            var, span = self._retype(node), node.binding.span
            self._bind(node, relax.MatchCast(var, expr, self._substitute(pattern), span))
        else:
            self._bind(node, ffi.make_binding(self._retype(node), expr, node.binding.span))

    def _bind(self, node: Node, binding: Any) -> None:
        self._bindings[node] = binding
        self._touched.add(node.scope.body)

    def _expr(self, node: Node, operands: list[Any], bodies: list[Any]) -> Any:
        old, kind = node.expr, node.kind
        if kind is CALL:
            callee = old.op if node.op else operands.pop(0)
            ty_args = old.ty_args
            if self._in_types:
                ty_args = [self._substitute(ty) for ty in items(ty_args)]
            ty = self._substitute(old.ty)
            return ffi.make_call(ty, callee, operands, old.attrs, ty_args, old.span)
        if kind is TUPLE:
            return relax.Tuple(operands, old.span)
        if kind is FIELD:
            return self._typed(relax.TupleGetItem(operands[0], old.index, old.span), old)
        if kind is IF:
            return self._typed(ffi.make_if(operands[0], *bodies, old.span), old)
        if kind is FUNCTION:
            # Given a typed body, the constructor would narrow the declared result type.
            bare = ffi.make_sequence(bodies[0].blocks, bodies[0].body, bodies[0].span)
            function = relax.Function(
                old.params, bare, old.ret_ty, old.is_pure, old.attrs, old.span
            )
            self._typed(bare, bodies[0])
            return function
        return self._substitute(old) if kind is LITERAL else operands[0]

    def _body(self, body: Body) -> Any:
        old = body.original
        if body.scope not in self._touched:
            return old
        blocks = [*map(self._block, body.blocks)]
        return self._typed(ffi.make_sequence(blocks, self._name(body.result), old.span), old)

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
        """`new`, with the type of `old` unless its constructor has worked one out."""
        if ffi.is_missing(new.ty) and not ffi.is_missing(ty := old.ty):
            ffi.set_type(new, self._substitute(ty))
        return new
