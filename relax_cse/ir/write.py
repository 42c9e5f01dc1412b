"""From a `Graph` and its edits back to a Relax function."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax

from relax_cse.ir import ffi
from relax_cse.ir.edits import Edits, Rewrite
from relax_cse.ir.ffi import handle, items
from relax_cse.ir.graph import CALL, FIELD, FUNCTION, IF, LITERAL, TUPLE, Block, Body, Node, Scope
from relax_cse.ir.symbols import may_occur_in_types
from relax_cse.ir.type_graph import Known, fold, with_parts


def write(edits: Edits) -> relax.Function:
    """Rebuild what the edits touch. Every other node is reused as it is."""
    return _Writer(edits).function()


class _Run(NamedTuple):
    """Bindings that belong in one block."""

    cls: type
    bindings: list[Any]
    block: Block | None = None  # where they come from


class _Writer:
    def __init__(self, edits: Edits) -> None:
        self._edits = edits
        self._exprs: dict[Node, Any] = {}  # rebuilt inline expressions and results
        self._bindings: dict[Node, Any] = {}  # None for one that is dropped
        self._retyped: dict[Node, Any] = {}  # the new variables of those that need one
        self._in_types = dict(edits.symbols)  # what types and scalars name instead, by handle
        self._substituted: Known[Any] = {}  # a variable is replaced before any type names it
        self._has_formulas = not all(isinstance(x, relax.Var) for x in edits.symbols.values())
        self._touched: set[Scope] = set()  # the bodies that have a rebuilt node
        self._changed: set[Node] = set()  # nodes whose users may need rebuilding
        self._ahead: dict[Node, list[_Run]] = {}  # what is hoisted or spliced ahead of a binding

    def function(self) -> Any:
        edits, graph = self._edits, self._edits.graph
        edited = edits.nodes()
        for literal, rewrite in edits.rewrites.items():
            if literal.binding is None and literal.kind is LITERAL:
                self._exprs[literal] = rewrite.build(literal.ty)
                self._changed.add(literal)
        if edits.signature:
            edited.add(graph.root)
        start = 0 if edits.symbols else min(node.position for node in edited)
        for node in edits.in_order(start):
            if node in edited:
                self._edit(node)
            elif (
                not self._changed.isdisjoint(node.operands)
                or (node.bodies and any(body.scope in self._touched for body in node.bodies))
                or (self._in_types and self._is_stale(node))
            ):
                self._rebuild(node)
        return self._exprs[graph.root]

    def _edit(self, node: Node) -> None:
        edits = self._edits
        if node in edits.replacements:
            self._merge(node, edits.replacements[node])
        elif node in edits.dropped:
            self._bind(node, None)
        elif node in edits.rewrites:
            self._rewrite(node, edits.rewrites[node])
        else:
            self._rebuild(node, always=True)
        if node in edits.hoisted:
            cls = relax.DataflowBlock if node.scope.is_dataflow else relax.BindingBlock
            self._ahead.setdefault(edits.hoisted[node], []).append(
                _Run(cls, [self._bindings[node]])
            )
            self._bind(node, None)

    def _rewrite(self, node: Node, rewrite: Rewrite) -> None:
        parts = [*map(self._name, self._edits.operands(node)), *map(self._body, rewrite.bodies)]
        value = rewrite.build(self._substitute(node.expr.ty), *parts)
        if type(value) is relax.SeqExpr:
            self._ahead[node] = [_Run(type(each), items(each.bindings)) for each in value.blocks]
            value = value.body
        if node.binding is not None and value.same_as(node.var):  # the spliced blocks define it
            self._bind(node, None)
        else:
            self._bind_value(node, value, rewrite.ty)

    def _merge(self, node: Node, replacement: Node) -> None:
        value = self._name(replacement)
        if node in self._edits.dropped:
            self._bind(node, None)
        else:
            var = self._variable(node, value.ty if node in self._edits.respelled else None)
            self._bind(node, ffi.make_binding(var, value, node.binding.span))
        self._changed.add(node)
        if may_occur_in_types(node):
            self._in_types[handle(node.var)] = value

    def _rebuild(self, node: Node, always: bool = False) -> None:
        used = tuple(self._edits.operands(node))
        # A use may have to stay as it is, though its variable has been merged.
        is_same = used == node.operands and not (always or node.bodies or self._is_stale(node))
        if (
            is_same
            and self._exprs.keys().isdisjoint(used)
            and self._retyped.keys().isdisjoint(used)
        ):
            return
        value = self._edits.values.get(node, node)
        expr = self._expr(value, [*map(self._name, used)], [*map(self._body, node.bodies)])
        self._bind_value(node, expr)

    def _bind_value(self, node: Node, expr: Any, ty: Any = None) -> None:
        if node.binding is None:
            self._exprs[node] = expr
            self._changed.add(node)
            self._touched.add(node.scope.body)
        elif (pattern := node.pattern) is not None:
            var, span = self._variable(node), node.binding.span
            self._bind(node, relax.MatchCast(var, expr, self._substitute(pattern), span))
        else:
            self._bind(node, ffi.make_binding(self._variable(node, ty), expr, node.binding.span))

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
            bare = ffi.make_sequence(bodies[0].blocks, bodies[0].body, bodies[0].span)
            if self._edits.signature and node is self._edits.graph.root:
                params, ty = self._edits.signature
                return ffi.function_like(old, params, bare, ty, ty)
            return ffi.function_like(old, old.params, bare, bodies[0].ty, old.ret_ty)
        return self._substitute(old) if kind is LITERAL else operands[0]

    def _body(self, body: Body) -> Any:
        old = body.original
        if body.scope not in self._touched:
            return old
        runs = [run for block in body.blocks for run in self._runs(block)]
        groups = [[run] for run in runs]
        if len(runs) > len(body.blocks) or not all(run.bindings for run in runs):
            # In normal form, no block is empty, and none follows another of its kind.
            filled = (run for run in runs if run.bindings)
            groups = [[*group] for _, group in itertools.groupby(filled, lambda run: run.cls)]
        blocks = [*map(self._block, groups)]
        return self._typed(ffi.make_sequence(blocks, self._name(body.result), old.span), old)

    def _runs(self, block: Block) -> Iterator[_Run]:
        run, inserted = _Run(type(block.original), [], block), self._edits.inserted
        for node in block.bindings:
            if node in self._ahead:
                yield from (run, *self._ahead[node])
                run = run._replace(bindings=[])
            for each in (*inserted[node], node) if node in inserted else (node,):
                if (binding := self._bindings.get(each, each.binding)) is not None:
                    run.bindings.append(binding)
        yield run

    def _block(self, runs: list[_Run]) -> Any:
        cls, _, block = runs[0]
        bindings = [binding for run in runs for binding in run.bindings]
        is_whole = block and len(runs) == 1 and len(bindings) == len(block.bindings)
        if block and is_whole and self._bindings.keys().isdisjoint(block.bindings):
            return block.original
        return cls(bindings, block.original.span if block else None)

    def _name(self, node: Node) -> Any:
        """How the new function refers to `node`."""
        if node.var is not None:
            return self._retyped.get(node, node.var)
        if node in self._exprs:
            return self._exprs[node]
        return self._substitute(node.expr) if node.kind is LITERAL else node.expr

    def _is_stale(self, node: Node) -> bool:
        """Whether the types or scalars of `node` name a variable that has been replaced."""
        return bool(self._in_types) and any(
            var in self._in_types for var in self._edits.mentions.of(node)
        )

    def _variable(self, node: Node, ty: Any = None) -> Any:
        """The variable of `node`, made anew if its class or its type has changed."""
        var = node.var
        if ty is None:
            ty = self._substitute(var.ty)
        if node in self._edits.promoted:
            var = relax.Var(self._edits.promoted[node], ty, var.span)
        elif node in self._edits.demoted:
            var = relax.DataflowVar(var.name, ty, var.span)
        elif not ty.same_as(var.ty):
            var = type(var)(var.name, ty, var.span)
        else:
            return var
        self._retyped[node] = var
        self._changed.add(node)
        if may_occur_in_types(node):
            self._in_types[handle(node.var)] = var
        return var

    def _substitute(self, part: Any) -> Any:
        if not self._in_types or not self._names_replaced(part):
            return part
        return fold(part, self._substituted, self._substitute_in_leaf, with_parts)

    def _names_replaced(self, part: Any) -> bool:
        return any(var in self._in_types for var in self._edits.mentions.within(part))

    def _substitute_in_leaf(self, part: Any) -> Any:
        if not self._names_replaced(part):
            return part
        new = self._in_types
        part = tvm_ffi.structural_mutate(part, (relax.Var, lambda v, _: new.get(handle(v), v)))
        return _simplified(part) if self._has_formulas else part

    def _typed(self, new: Any, old: Any) -> Any:
        return ffi.typed(new, self._substitute(old.ty))


def _simplified(part: Any) -> Any:
    """TVM takes a size for fixed only if it is a number, and not such as `4 * 2`."""
    simplify = tvm.sym.Analyzer().simplify
    if isinstance(part, tvm.ir.Expr) and type(part.ty) is tvm.ir.PrimType:
        return simplify(part) if str(part.ty.dtype) == "int64" else part
    if type(part) is relax.ShapeType and part.values is not None:
        return relax.ShapeType([*map(simplify, part.values)])
    return tvm_ffi.structural_mutate(
        part, (relax.ShapeExpr, lambda shape, _: relax.ShapeExpr([*map(simplify, shape.values)]))
    )
