"""From a Relax function to a `Graph`."""

from typing import Any

import tvm
from tvm import relax

from relax_cse.ir.ffi import array_item, array_size, handle, items, op_name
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
from relax_cse.ir.walk import MATCHED
from relax_cse.support import trampoline
from relax_cse.support.trampoline import Recursive

MAX_NESTING = 512
"""How deep ifs, local functions and inline tuples may nest. TVM itself crashes from about 700."""

EXEMPT = "relax_cse.exempt"
_SEALS = (*MATCHED, EXEMPT)

_INTRINSICS = ("tirx.", "prim.")
_Call, _Tuple = relax.Call, relax.Tuple
_COMPOUND = frozenset({_Call, _Tuple, relax.TupleGetItem, relax.If, relax.Function, relax.SeqExpr})
_VARIABLES = (relax.Var, relax.DataflowVar)
_GLOBALS = (tvm.ir.GlobalVar, relax.ExternFunc)
_SIMPLE_LITERALS = frozenset({relax.ShapeExpr, tvm.ir.GenericConst, tvm.tirx.IntImm})
_NAMED = frozenset({*_VARIABLES, *_GLOBALS})


def read(name: str, function: relax.Function, sealed: bool = False) -> Graph:
    """Raises ValueError if `function` nests too deeply, or breaks the rules of variables."""
    reader = _Reader(Graph(name))
    module = Scope(None, 0)
    module.sealed = sealed
    trampoline.run(reader.value(function, module, depth=-1))
    return reader.graph


def all_bindings(function: relax.Function) -> list[relax.Binding]:
    """At any depth, each after those within it."""
    return [node.binding for node in read("", function).nodes if node.binding is not None]


def outline(expr: Any) -> tuple[Kind | None, str | None, list[Any]]:
    """The kind, the op and the operands of what is no variable. A `SeqExpr` has no kind."""
    cls = type(expr)
    if cls is _Call and not _is_intrinsic(expr):
        op = op_name(expr) or None
        return CALL, op, items(expr.args) if op else [expr.op, *items(expr.args)]
    if cls is _Tuple:
        return TUPLE, None, items(expr.fields)
    if cls is relax.TupleGetItem:
        return FIELD, None, [expr.tuple_value]
    if cls is relax.If:
        return IF, None, [expr.cond]
    return {relax.Function: FUNCTION, relax.SeqExpr: None}.get(cls, LITERAL), None, []


class _Reader:
    """Any expression can be read by `value`. `_flat_call` is a short cut for nearly all."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._steps = graph.steps
        self._variables = graph.variables
        self._op_names: dict[int, str] = {}  # by handle
        # The inline expressions of the current binding, which may share parts without bound.
        self._inline: dict[int, Node] = {}

    def value(self, expr: Any, scope: Scope, depth: int, var: Any = None) -> Recursive[Node]:
        """Read `expr`, around which there are `depth` levels of nesting."""
        cls = type(expr)
        if cls is relax.If or cls is relax.Function or cls is _Tuple:
            depth += 1
        if depth > MAX_NESTING:
            raise self._invalid(
                f"it is nested too deeply: the limit is {MAX_NESTING} levels "
                "of ifs, local functions and inline tuples"
            )
        node, parts = self._start(expr, scope)
        operands = []
        for part in parts:
            operands.append(self._leaf(part, scope) or (yield self._nested(part, scope, depth)))
        node.operands = tuple(operands)
        if node.kind is FUNCTION:
            if var is not None:
                self._define(var, node)  # before its body, which may call it
            node.bodies = ((yield self._function(expr, scope, depth)),)
            self.graph.functions.append(node)
        elif node.kind is IF:
            true = yield self._body(expr.true_branch, self._open(scope), [], depth)
            false = yield self._body(expr.false_branch, self._open(scope), [], depth)
            false.scope.opposite = true.scope
            node.bodies = (true, false)
        return self._finish(node)

    def _nested(self, expr: Any, scope: Scope, depth: int) -> Recursive[Node]:
        if handle(expr) not in self._inline:
            node = yield self.value(expr, scope, depth)
            self._inline[handle(expr)] = node
        return self._inline[handle(expr)]

    def _function(self, function: Any, parent: Scope, depth: int) -> Recursive[Body]:
        scope = self._open(parent)
        scope.function = scope
        attrs = dict(function.attrs.items())
        scope.sealed |= any(map(attrs.get, _SEALS))
        params = []
        for var in items(function.params):
            params.append(self._finish(Node(PARAM, var, scope)))
            self._define(var, params[-1])
        return self._body(function.body, scope, params, depth)

    def _body(self, seq: Any, scope: Scope, params: list[Node], depth: int) -> Recursive[Body]:
        blocks = []
        for block in items(seq.blocks):
            if type(block) is relax.DataflowBlock:
                inner = self._open(scope)
                inner.is_dataflow = True
                blocks.append((yield from self._block(block, inner, depth)))
                self._close(inner)
            else:
                blocks.append((yield from self._block(block, scope, depth)))
        result = yield from self._wrapper(RESULT, seq.body, scope, depth)
        self._close(scope)
        return Body(seq, scope, params, blocks, result)

    def _block(self, block: Any, scope: Scope, depth: int) -> Recursive[Block]:
        nodes = []
        define = self._variables.setdefault
        for binding in items(block.bindings):
            var, value = binding.var, binding.value
            node = self._flat_call(value, scope) if type(value) is _Call else None
            if node is None:
                self._inline.clear()
                if type(binding) is relax.MatchCast and not _computes(value):
                    node = yield from self._wrapper(CAST, value, scope, depth)
                else:
                    node = yield self.value(value, scope, depth, var)
            if define(handle(var), node) is not node:
                raise self._defined_twice(var)
            node.var = var
            node.binding = binding
            nodes.append(node)
        return Block(block, nodes)

    def _wrapper(self, kind: Kind, expr: Any, scope: Scope, depth: int) -> Recursive[Node]:
        self._inline.clear()
        node = Node(kind, expr, scope)
        node.operands = (self._leaf(expr, scope) or (yield self._nested(expr, scope, depth)),)
        return self._finish(node)

    def _flat_call(self, call: Any, scope: Scope) -> Node | None:
        """A call of an op on leaves, or on tuples of leaves. None for any other call."""
        op = self._op_names.get(handle(call.op)) or self._learn_op(call)
        if op is None:
            return None
        steps, known, args = self._steps, self._variables.get, call.args
        start = len(steps)
        operands = []
        for index in range(array_size(args)):
            arg = array_item(args, index)
            if type(arg) in _SIMPLE_LITERALS:
                operand: Node | None = Node(LITERAL, arg, scope, start)
            elif type(arg) is _Tuple:
                operand = self._flat_tuple(arg, scope)
            else:
                operand = known(handle(arg)) or self._literal(arg, scope)
            if operand is None:
                del steps[start:]
                return None
            operands.append(operand)
        node = Node(CALL, call, scope, len(steps), tuple(operands), op)
        steps.append(node)
        return node

    def _flat_tuple(self, expr: Any, scope: Scope) -> Node | None:
        position, known = len(self._steps), self._variables.get
        fields: Any = [
            Node(LITERAL, field, scope, position)
            if type(field) in _SIMPLE_LITERALS
            else known(handle(field)) or self._literal(field, scope)
            for field in items(expr.fields)
        ]
        if None in fields:
            return None
        node = Node(TUPLE, expr, scope, position, tuple(fields))
        self._steps.append(node)
        return node

    def _start(self, expr: Any, scope: Scope) -> tuple[Node, list[Any]]:
        """A node for `expr`, and the expressions that will be its operands."""
        if handle(expr) in self._variables:
            return Node(ALIAS, expr, scope), [expr]
        if literal := self._literal(expr, scope):
            return literal, []
        kind, op, parts = outline(expr)
        if kind is None:
            raise self._invalid("it uses a SeqExpr as a value; run relax.transform.Normalize first")
        if kind is CALL:
            self._learn_op(expr)
        return Node(kind, expr, scope, op=op), parts

    def _learn_op(self, call: Any) -> str | None:
        """The name of the Relax op that `call` calls, if it calls one."""
        callee = call.op
        if type(callee) is not tvm.ir.Op:
            self.graph.ops.add(None)
        elif not (name := str(callee.name)).startswith(_INTRINSICS):
            self._op_names[handle(callee)] = name
            self.graph.ops.add(name)
            return name
        return None

    def _leaf(self, expr: Any, scope: Scope) -> Node | None:
        return self._variables.get(handle(expr)) or self._literal(expr, scope)

    def _literal(self, expr: Any, scope: Scope) -> Node | None:
        """A node for `expr`, which is no bound variable, unless it has operands."""
        cls = type(expr)
        if cls in _COMPOUND and not (cls is _Call and _is_intrinsic(expr)):
            return None
        node = Node(LITERAL, expr, scope, len(self._steps))
        if cls in _NAMED:
            if cls in _GLOBALS:
                self.graph.globals.append(node)
            elif type(expr.ty) is not tvm.ir.PrimType:  # a symbolic size needs no binding
                raise self._invalid(f"variable `{expr.name}` is used before it is defined")
        return node

    def _finish(self, node: Node) -> Node:
        node.position = len(self._steps)
        self._steps.append(node)
        kind = node.kind
        if kind is ALIAS or kind is CAST:
            node.origin = node.operands[0].definition
        elif kind is FIELD and (whole := node.operands[0].definition).kind is TUPLE:
            if not 0 <= node.expr.index < len(whole.operands):
                raise self._invalid(
                    f"it reads field {node.expr.index} of a tuple of {len(whole.operands)}"
                )
            node.origin = whole.operands[node.expr.index].definition
        return node

    def _define(self, var: Any, node: Node) -> None:
        if self._variables.setdefault(handle(var), node) is not node:
            raise self._defined_twice(var)
        node.var = var

    def _defined_twice(self, var: Any) -> ValueError:
        return self._invalid(f"variable `{var.name}` is defined twice")

    def _open(self, parent: Scope) -> Scope:
        scope = Scope(parent, len(self._steps))
        self._steps.append(Boundary(scope, True))
        return scope

    def _close(self, scope: Scope) -> None:
        scope.end = len(self._steps)
        self._steps.append(Boundary(scope, False))

    def _invalid(self, cause: str) -> ValueError:
        return ValueError(f"relax_cse cannot read function `{self.graph.name}`: {cause}")


def _is_intrinsic(call: Any) -> bool:
    """Whether `call` is part of a scalar expression, as an addition would be."""
    return type(call.op) is tvm.ir.Op and bool(call.op.name.startswith(_INTRINSICS))


def _computes(expr: Any) -> bool:
    return type(expr) is relax.If or (type(expr) is _Call and not _is_intrinsic(expr))
