"""What a rule has returned, as typed nodes that are not yet part of the function."""

import functools
from typing import Any

import tvm
from tvm import relax

from relax_cse.ir import ffi, read
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import CALL, FIELD, LITERAL, TUPLE, Node
from relax_cse.rewrite.draft import Draft
from relax_cse.rewrite.names import temporary
from relax_cse.support import trampoline
from relax_cse.support.trampoline import Recursive


class Proposal:
    """The new value of `site`. Each inner call gets a variable of its own, just ahead of it."""

    def __init__(
        self,
        result: relax.Expr,
        site: Node,
        draft: Draft,
        builder: relax.BlockBuilder,
        earlier: "Proposal | None" = None,
    ) -> None:
        """It may name what the `earlier` proposal of the same rewrite has bound."""
        if not isinstance(result, tvm.ir.Expr):
            raise TypeError(f"it must return a Relax expression or None, not {result!r}")
        self._site = site
        self._draft = draft
        self._builder = builder
        self._made: dict[int, tuple[Any, Node]] = {}  # by handle, since parts may be shared
        self._shared: dict[int, Node] = earlier.variables() if earlier else {}
        self._earlier = earlier  # which keeps those handles valid
        self._bound: dict[int, Any] = {}  # the values of its own variables
        self.nodes: dict[Node, None] = {}  # the new ones, each after its operands
        self.leaves: dict[Node, None] = {}  # the variables of the function that it names
        if type(result) is relax.SeqExpr:
            self._bound = {handle(each.var): each.value for each in ffi.bindings(result)}
            result = result.body
        while handle(result) in self._bound:
            result = self._bound[handle(result)]
        self.root = trampoline.run(self._node(result, is_root=True))
        self.is_variable = self.root in self.leaves
        self.type = self.root.ty if self.is_variable else self.root.expr.ty
        is_step = (each for each in self.nodes if each.kind is not LITERAL or each.var is not None)
        self.inner = [each for each in is_step if each is not self.root]

    @functools.cached_property
    def mentions(self) -> frozenset[int]:
        """The variables and symbols in the types and scalars of the new nodes."""
        # The type of a global function names symbols of its own.
        own = [node for node in self.nodes if type(node.expr) is not tvm.ir.GlobalVar]
        parts = (node.expr if node.kind is LITERAL else node.expr.ty for node in own)
        return frozenset().union(*map(self._draft.edits.mentions.within, parts))

    def variables(self) -> dict[int, Node]:
        """By the handle of each part of the rule's result, the binding that now holds it."""
        own = {key: node for key, (_, node) in self._made.items() if node.var is not None}
        return self._shared | {k: self._site if x is self.root else x for k, x in own.items()}

    def _node(self, expr: Any, is_root: bool = False) -> Recursive[Node]:
        key = handle(expr)
        if node := self._draft.node(expr) or self._shared.get(key):
            node = self._draft.edits.operand(node, self._site)
            self.leaves[node] = None
            return node
        if key not in self._made:
            value = self._bound.get(key, expr)
            if value is not expr and isinstance(value, relax.Var):
                node = yield self._node(value)
            else:
                node = yield self._new(value)
                if is_root or key in self._bound or node.kind in (CALL, FIELD):
                    self._bind(node, is_root)
                self.nodes[node] = None
            self._made[key] = expr, node
        return self._made[key][1]

    def _new(self, expr: relax.Expr) -> Recursive[Node]:
        kind, op, parts = read.outline(expr)
        if kind not in (CALL, TUPLE, FIELD, LITERAL):
            raise TypeError(f"it must return calls of ops, not a {type(expr).__name__}")
        if isinstance(expr, relax.Var) and type(expr.ty) is not tvm.ir.PrimType:
            raise ValueError(f"it names `{expr.name}`, which is no variable of this function")
        operands = []
        for part in parts:
            operands.append((yield self._node(part)))
        names = [each.written for each in operands]
        if kind is CALL:
            callee = expr.op if op else names.pop(0)
            expr = relax.Call(callee, names, expr.attrs, expr.ty_args, self._site.expr.span)
        elif kind is not LITERAL:
            expr = relax.Tuple(names) if kind is TUPLE else relax.TupleGetItem(*names, expr.index)
        expr = expr if kind is LITERAL else self._builder.normalize(expr)
        return Node(kind, expr, self._site.scope, self._site.position, tuple(operands), op)

    def _bind(self, node: Node, is_root: bool) -> None:
        site = self._site
        if is_root:
            node.var = site.var
        else:
            name = temporary(node.op, site.var.name)
            cls = relax.DataflowVar if site.scope.is_dataflow else relax.Var
            node.var = cls(name, node.expr.ty, site.var.span)
        node.binding = ffi.make_binding(node.var, node.expr, site.binding.span)
