"""Moves the work that depends only on weights into a function that runs once."""

from typing import Any

import tvm
from tvm import relax

from relax_cse.analysis.module import Analysis, analyse
from relax_cse.ir import ffi
from relax_cse.ir.edits import Edits, Rewrite
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import ALIAS, CALL, FIELD, LITERAL, TUPLE, Graph, Node
from relax_cse.ir.symbols import Mentions, may_occur_in_types
from relax_cse.ir.type_graph import definable_symbols
from relax_cse.ir.write import write
from relax_cse.ops.facts import facts_of
from relax_cse.rewrite.rewriter import Options, Rewriter

_STOP = "relax.builtin.stop_lift_params"


def LiftTransformParams() -> tvm.transform.Pass:
    """A pass that splits each function `f` that has `num_input` in two, as TVM's of this name does.

    `f_transform_params` takes a tuple of the weights, which are the parameters past `num_input`.
    It gives a tuple of what `f` now takes in their place.
    """

    def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        analysis, functions = analyse(mod, frozenset()), {}
        program = analysis.program
        chosen = {
            name: graph
            for name, graph in sorted(program.graphs.items())
            if "num_input" in graph.root.expr.attrs
        }
        for name, graph in chosen.items():
            is_done = (
                name.endswith("_transform_params")
                or f"{name}_transform_params" in program.functions
            )
            if (
                is_done
                or graph.root in analysis.effects.called
                or graph.root.bodies[0].scope.sealed
            ):
                continue
            for each, function in _Lifter(graph, analysis).functions().items():
                functions[ffi.typed(tvm.ir.GlobalVar(each), function.ty)] = function
        replaced = {str(var.name_hint) for var in functions} & program.functions.keys()
        return program.with_functions(functions, replaced)

    return tvm.transform.module_pass(transform, opt_level=1, name="relax_cse.LiftTransformParams")


class _Lifter:
    def __init__(self, graph: Graph, analysis: Analysis) -> None:
        self._graph, self._analysis = graph, analysis
        self._rewriter = Rewriter(graph, analysis, Options(), "")
        self._mentions = Mentions()
        body, count = graph.root.bodies[0], int(graph.root.expr.attrs["num_input"])
        self._inputs, self._weights = body.params[:count], body.params[count:]
        self._symbols = _defined_by([each.ty for each in self._weights])
        self._bindings = [node for block in body.blocks for node in block.bindings]
        # What is the same in every call: a weight that nothing writes to, and what is made of such.
        self._fixed = {each for each in self._weights if not analysis.effects.is_target(each)}
        self._lifted: dict[Node, None] = {}
        is_guarded = False
        for node in self._bindings:
            if self._can_lift(node, is_guarded):
                self._fixed.add(node)
                self._lifted[node] = None
            is_guarded = is_guarded or analysis.liveness.must_run(node)

    def _can_lift(self, node: Node, is_guarded: bool) -> bool:
        effects, facts = self._analysis.effects, facts_of(node.op)
        if node.kind not in (CALL, FIELD, TUPLE, ALIAS, LITERAL) or node.pattern is not None:
            return False
        if node.op == _STOP or may_occur_in_types(node) or self._analysis.liveness.must_run(node):
            return False
        # A check before it may be what keeps it from faulting.
        if is_guarded and node.kind is CALL and (facts.barrier or facts.divides or facts.indexes):
            return False
        # It will outlive the call, so neither the function nor its caller may write to it.
        if effects.is_target(node) or self._rewriter.is_returned(node):
            return False
        return self._is_fixed(node)

    def _is_fixed(self, node: Node) -> bool:
        if node.kind is LITERAL:
            if type(node.expr) is tvm.ir.GlobalVar:
                return True
            is_written = node.is_tensor_constant and self._analysis.effects.is_written_constant(
                node.expr.value
            )
            return not is_written and self._mentions.within(node.expr) <= self._symbols.keys()
        return self._mentions.within(node.ty) <= self._symbols.keys() and all(
            self._is_fixed(each) if each.var is None else each in self._fixed
            for each in node.operands
        )

    def functions(self) -> dict[str, relax.Function]:
        graph, old = self._graph, self._graph.root.expr
        if not self._weights or any(
            self._mentions.within(each.ty) - self._symbols.keys() for each in self._weights
        ):
            return {}
        edits, derived = Edits(graph), {*self._weights}
        for node in self._lifted:
            fields = (f for each in node.operands if each.var is None for f in each.operands)
            if not derived.isdisjoint((*node.operands, *fields)):
                derived.add(node)
        # What is made of constants alone stays too, wherever it is needed.
        for node in reversed(self._lifted):
            if node in derived or not self._is_needed(node, edits.dropped):
                edits.dropped.add(node)
        passed = [
            n
            for n in (*self._weights, *self._lifted)
            if n in derived and self._is_needed(n, edits.dropped)
        ]
        params = {handle(node.var): relax.Var(node.var.name, node.ty) for node in passed}
        for node in graph.nodes:
            if node.op == _STOP and node.binding is not None:
                edits.rewrites[node] = Rewrite(node.operands, lambda _, x: x)
        body = ffi.substitute((write(edits) if edits else old).body, params)
        given = [*(each.var for each in self._inputs), *params.values()]
        # The sizes that only the weights defined come along as a shape.
        lost = self._symbols.keys() - _defined_by([each.ty for each in given]).keys()
        named = ffi.variables([body, old.ret_ty, *given])
        sizes = [symbol for key, symbol in self._symbols.items() if key in lost and key in named]
        results = [relax.ShapeExpr(sizes)] * bool(sizes) + [node.var for node in passed]
        if sizes:
            given.insert(len(self._inputs), relax.Var("sizes", relax.ShapeType(sizes)))
        bare = relax.SeqExpr(body.blocks, body.body)
        new = ffi.function_like(old, given, bare, body.ty, old.ret_ty)
        return {graph.name: new, f"{graph.name}_transform_params": self._transform(results)}

    def _is_needed(self, node: Node, dropped: set[Node]) -> bool:
        """Whether something that stays names it."""
        return any(
            self._is_needed(user, dropped)
            if user.var is None and user.kind is TUPLE
            else user not in dropped
            for user in self._graph.users.get(node, [])
        )

    def _transform(self, results: list[Any]) -> relax.Function:
        weights = relax.Var("params", relax.TupleType([each.ty for each in self._weights]))
        bindings = [
            relax.VarBinding(each.var, ffi.typed(relax.TupleGetItem(weights, index), each.ty))
            for index, each in enumerate(self._weights)
        ]
        whole = relax.Tuple(results)
        output = relax.Var("transformed", whole.ty)
        bindings += [*(node.binding for node in self._lifted), relax.VarBinding(output, whole)]
        local = {
            handle(n.var): relax.DataflowVar(n.var.name, n.ty)
            for n in (*self._weights, *self._lifted)
        }
        block = ffi.substitute(relax.DataflowBlock(bindings), local)
        function = relax.Function([weights], ffi.typed(relax.SeqExpr([block], output), output.ty))
        function = relax.utils.copy_with_new_vars(function).with_attr("num_input", 0)
        if (symbol := self._graph.root.expr.attrs.get("global_symbol")) is None:
            return function
        return function.with_attr("global_symbol", f"{symbol}_transform_params")


def _defined_by(types: list[Any]) -> dict[int, Any]:
    return {handle(symbol): symbol for ty in types for symbol in definable_symbols(ty, {})}
