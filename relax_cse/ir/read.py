"""From a Relax function to a `Graph`."""

from typing import Any

import tvm
from tvm import relax

from relax_cse.ir import trampoline
from relax_cse.ir.ffi import handle, items
from relax_cse.ir.graph import (
    ALIAS,
    CALL,
    CAST,
    FIELD,
    FUNCTION,
    IF,
    LITERAL,
    PARAM,
    RESULT,
    TUPLE,
    Block,
    Body,
    Boundary,
    Graph,
    Kind,
    Node,
    Scope,
)
from relax_cse.ir.trampoline import Recursive

MAX_NESTING = 512
"""How deep ifs, local functions and inline tuples may nest. TVM itself crashes from about 700."""

# The first three mark a pattern that fusion or a backend has matched, and will look for again.
_SEALS = ("Primitive", "Composite", "Codegen", "relax_cse.exempt")

_KINDS: dict[type, Kind] = {
    relax.Call: CALL,
    relax.Tuple: TUPLE,
    relax.TupleGetItem: FIELD,
    relax.If: IF,
    relax.Function: FUNCTION,
}
_VARIABLES = (relax.Var, relax.DataflowVar)
_GLOBALS = (tvm.ir.GlobalVar, relax.ExternFunc)


def read(name: str, function: relax.Function) -> Graph:
    """Raises ValueError if `function` nests too deeply, or breaks the rules of variables."""
    reader = _Reader(Graph(name))
    trampoline.run(reader.nested(function, Scope(None, 0), 0))
    return reader.graph


class _Reader:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._steps = graph.steps
        self._variables = graph.variables
        self._op_names: dict[int, str | None] = {}
        # The inline expressions of the current binding, which may share parts without bound.
        self._inline: dict[int, Node] = {}

    def nested(self, expr: Any, scope: Scope, depth: int, var: Any = None) -> Recursive[Node]:
        """Read an expression whose parts may have parts of their own."""
        if depth > MAX_NESTING + 1:  # the global function, and the innermost value, are free
            raise self._invalid(
                f"it is nested too deeply: the limit is {MAX_NESTING} levels "
                "of ifs, local functions and inline tuples"
            )
        node, parts = self._start(expr, scope)
        if node.kind is FUNCTION:
            if var is not None:
                self._define(var, node)  # before its body, which may call it
            node.bodies = ((yield self._function(expr, scope, depth)),)
            self.graph.functions.append(node)
        else:
            node.operands = yield from self._operands(parts, scope, depth)
        if node.kind is IF:
            true = yield self._body(expr.true_branch, self._open(scope), [], depth)
            false = yield self._body(expr.false_branch, self._open(scope), [], depth)
            false.scope.rival = true.scope
            node.bodies = (true, false)
        return self._finish(node)

    def _function(self, function: Any, parent: Scope, depth: int) -> Recursive[Body]:
        scope = self._open(parent)
        scope.function = scope
        attrs = dict(function.attrs.items()) if function.attrs else {}
        scope.sealed |= any(attrs.get(seal) for seal in _SEALS)
        params = []
        for var in items(function.params):
            params.append(self._finish(Node(PARAM, var, scope, 0)))
            self._define(var, params[-1])
        return self._body(function.body, scope, params, depth)

    def _body(self, seq: Any, scope: Scope, params: list[Node], depth: int) -> Recursive[Body]:
        blocks = []
        for block in items(seq.blocks):
            if type(block) is relax.DataflowBlock:
                inner = self._open(scope)
                inner.is_dataflow = True
                blocks.append((yield from self._block(block, inner, depth + 1)))
                self._close(inner)
            else:
                blocks.append((yield from self._block(block, scope, depth + 1)))
        self._inline.clear()
        result = Node(RESULT, seq.body, scope, 0)
        result.operands = yield from self._operands([result.expr], scope, depth)
        self._finish(result)
        self._close(scope)
        return Body(seq, scope, params, blocks, result)

    def _block(self, block: Any, scope: Scope, depth: int) -> Recursive[Block]:
        nodes = []
        known = self._variables.get
        for binding in items(block.bindings):
            var, value = binding.var, binding.value
            if type(binding) is relax.MatchCast and type(value) not in (relax.Call, relax.If):
                node, parts = Node(CAST, value, scope, 0), [value]
            else:
                node, parts = self._start(value, scope)
            if node.kind is IF or node.kind is FUNCTION:
                self._inline.clear()
                node = yield self.nested(value, scope, depth, var)
            else:
                operands: Any = tuple(map(known, map(handle, parts)))
                if None in operands:
                    self._inline.clear()
                    operands = yield from self._operands(parts, scope, depth - 1)
                node.operands = operands
                self._finish(node)
            if node.kind is not FUNCTION:
                self._define(var, node)
            node.binding = binding
            nodes.append(node)
        return Block(block, nodes)

    def _operands(self, parts: list[Any], scope: Scope, depth: int) -> Recursive[tuple[Node, ...]]:
        operands = []
        for part in parts:
            key = handle(part)
            node = self._variables.get(key) or self._inline.get(key)
            if node is None:
                if type(part) in _KINDS:
                    node = self._inline[key] = yield self.nested(part, scope, depth + 1)
                else:
                    node = self._literal(part, scope)
            operands.append(node)
        return tuple(operands)

    def _start(self, expr: Any, scope: Scope) -> tuple[Node, list[Any]]:
        """A node for `expr`, and the expressions that will be its operands."""
        kind = _KINDS.get(type(expr))
        if kind is None:
            if handle(expr) in self._variables:
                return Node(ALIAS, expr, scope, 0), [expr]
            return self._literal(expr, scope), []
        node = Node(kind, expr, scope, 0)
        if kind is CALL:
            callee = expr.op
            if type(callee) is not tvm.ir.Op:
                self.graph.ops.add(None)
                return node, [callee, *items(expr.args)]
            key = handle(callee)
            if key not in self._op_names:
                self._learn_op(callee)
            node.op = self._op_names[key]
            if node.op is None:
                return self._literal(expr, scope), []
            return node, items(expr.args)
        if kind is TUPLE:
            return node, items(expr.fields)
        if kind is FIELD:
            return node, [expr.tuple_value]
        return node, [expr.cond] if kind is IF else []

    def _learn_op(self, op: Any) -> None:
        # A call of an intrinsic is part of a scalar expression, like an addition.
        name = None if op.name.startswith(("tirx.", "prim.")) else str(op.name)
        self._op_names[handle(op)] = name
        if name:
            self.graph.ops.add(name)

    def _literal(self, expr: Any, scope: Scope) -> Node:
        node = Node(LITERAL, expr, scope, len(self._steps))
        cls = type(expr)
        if cls in _GLOBALS:
            self.graph.globals.append(node)
        elif cls in _VARIABLES and type(expr.ty) is not tvm.ir.PrimType:
            raise self._invalid(f"variable `{expr.name}` is used before it is defined")
        elif cls is relax.SeqExpr:
            raise self._invalid("it uses a SeqExpr as a value; run relax.transform.Normalize first")
        return node

    def _finish(self, node: Node) -> Node:
        node.position = len(self._steps)
        self._steps.append(node)
        kind = node.kind
        if kind is ALIAS or kind is CAST:
            node.origin = node.operands[0].maker
        elif kind is FIELD and (whole := node.operands[0].maker).kind is TUPLE:
            if not 0 <= node.expr.index < len(whole.operands):
                raise self._invalid(
                    f"it reads field {node.expr.index} of a tuple of {len(whole.operands)}"
                )
            node.origin = whole.operands[node.expr.index].maker
        return node

    def _define(self, var: Any, node: Node) -> None:
        if self._variables.setdefault(handle(var), node) is not node:
            raise self._invalid(f"variable `{var.name}` is defined twice")
        node.var = var

    def _open(self, parent: Scope) -> Scope:
        scope = Scope(parent, len(self._steps))
        self._steps.append(Boundary(scope, opens=True))
        return scope

    def _close(self, scope: Scope) -> None:
        scope.end = len(self._steps)
        self._steps.append(Boundary(scope, opens=False))

    def _invalid(self, cause: str) -> ValueError:
        return ValueError(f"relax_cse cannot read function `{self.graph.name}`: {cause}")
