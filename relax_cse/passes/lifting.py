"""Moves the work that depends only on weights into a function that runs once."""

from collections.abc import Iterable
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relax_cse.analysis.module import Analysis, analyse
from relax_cse.ir import ffi
from relax_cse.ir.edits import Rewrite
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import ALIAS, CALL, FIELD, LITERAL, TUPLE, Graph, Node
from relax_cse.ir.symbols import Mentions, may_occur_in_types
from relax_cse.ir.type_graph import definable_symbols
from relax_cse.ops.facts import facts_of
from relax_cse.rewrite.editor import Editor
from relax_cse.rewrite.rewriter import Options, Rewriter
from relax_cse.support.arguments import names

_STOP = "relax.builtin.stop_lift_params"
_SHARED = "transform_params"


def LiftTransformParams(shared_transform: bool | Iterable[str] = False) -> tvm.transform.Pass:
    """A pass that splits each function `f` that has `num_input` in two, as TVM's of this name does.

    `f_transform_params` takes a tuple of the weights, which are the parameters past `num_input`.
    It gives a tuple of what `f` now takes in their place.

    Args:
        shared_transform: True, or the names of functions that take the same weights. They then
            share one `transform_params`, which does the work that all of them have in common.
    """
    is_flag = isinstance(shared_transform, bool)
    named = frozenset() if is_flag else names("shared_transform", shared_transform)  # type: ignore[arg-type]
    is_shared = shared_transform is True or bool(named)

    def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        analysis, functions = analyse(mod, frozenset()), {}
        lifters = [_Lifter(graph, analysis) for graph in _chosen(analysis, named, is_shared)]
        if is_shared and lifters:
            functions = _split(lifters, _SHARED, _SHARED)
        for lifter in () if is_shared else lifters:
            symbol = lifter.graph.root.expr.attrs.get("global_symbol")
            name = f"{lifter.graph.name}_{_SHARED}"
            functions |= _split([lifter], name, symbol and f"{symbol}_{_SHARED}")
        typed = {ffi.typed(tvm.ir.GlobalVar(name), f.ty): f for name, f in functions.items()}
        program = analysis.program
        return program.with_functions(typed, functions.keys() & program.functions.keys())

    return tvm.transform.module_pass(transform, opt_level=1, name="relax_cse.LiftTransformParams")


def _chosen(analysis: Analysis, named: frozenset[str], is_shared: bool) -> list[Graph]:
    program, chosen = analysis.program, []
    if is_shared and _SHARED in program.functions:
        return []
    for name in sorted(named or program.graphs):
        graph = program.graphs.get(name)
        if graph is None or "num_input" not in graph.root.expr.attrs:
            if named:
                raise ValueError(f"`{name}`, of shared_transform, is no function with `num_input`")
            continue
        is_done = name.endswith(_SHARED) or f"{name}_{_SHARED}" in program.functions
        is_fixed = graph.root in analysis.effects.called or graph.root.bodies[0].scope.sealed
        if is_fixed and is_shared and not is_done:
            raise ValueError(f"`{name}` cannot share a transform: it is sealed, or is called")
        if not is_done and not is_fixed:
            chosen.append(graph)
    return chosen


def _split(lifters: list["_Lifter"], name: str, symbol: str | None) -> dict[str, relax.Function]:
    """Each function, and the one transform that they share. Values go by their first's nodes."""
    first = lifters[0]
    for lifter in lifters:
        lifter.pair_with(first)
    if not all(lifter.can_split for lifter in lifters):
        return {}
    common = set.intersection(*({*lifter.twins.values()} for lifter in lifters))
    needed = {twin for lifter in lifters for twin in lifter.lift(common)}
    passed = [node for node in first.twins if node in needed]
    lost = sorted({place for lifter in lifters for place in lifter.lost_sizes(passed)})
    functions = {lifter.graph.name: lifter.remainder(passed, lost) for lifter in lifters}
    transform = first.transform(passed, lost)
    return functions | {name: transform.with_attr("global_symbol", symbol) if symbol else transform}


class _Lifter:
    def __init__(self, graph: Graph, analysis: Analysis) -> None:
        self.graph, self._analysis = graph, analysis
        self.twins: dict[Node, Node] = {}  # of each fixed value, in the first function that shares
        self._editor = Editor(graph)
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

    @property
    def can_split(self) -> bool:
        mentioned = (self._mentions.within(each.ty) for each in self._weights)
        return bool(self._weights) and all(each <= self._symbols.keys() for each in mentioned)

    def pair_with(self, first: "_Lifter") -> None:
        """Finds the values that `first`, which may be this one, computes in the same way."""
        if first is self:
            self.twins = {node: node for node in (*self._weights, *self._lifted)}
            return
        renamed = dict(zip(self._symbols, first._symbols.values(), strict=False))
        own, other = ([each.ty for each in lifter._weights] for lifter in (self, first))
        if not ffi.structural_equal(ffi.substitute(own, renamed), other):
            raise ValueError(
                f"`{first.graph.name}` and `{self.graph.name}` cannot share a transform, "
                "since their weights differ in number or in type"
            )
        self.twins = dict(zip(self._weights, first._weights, strict=True))
        renamed |= {handle(node.var): twin.var for node, twin in self.twins.items()}
        known = {tvm_ffi.StructuralKey(node.expr): node for node in reversed(first._lifted)}
        for node in self._lifted:
            if twin := known.get(tvm_ffi.StructuralKey(ffi.substitute(node.expr, renamed))):
                self.twins[node], renamed[handle(node.var)] = twin, twin.var

    def lift(self, common: set[Node]) -> list[Node]:
        """Drops the work that is `common`, and returns the twins of what it then lacks."""
        self._lifted = {node: None for node in self._lifted if self.twins.get(node) in common}
        dropped, derived = self._editor.edits.dropped, {*self._weights}
        for node in self._lifted:
            fields = (f for each in node.operands if each.var is None for f in each.operands)
            if not derived.isdisjoint((*node.operands, *fields)):
                derived.add(node)
        # What is made of constants alone stays too, wherever it is needed.
        for node in reversed(self._lifted):
            if node in derived or not self._is_needed(node, dropped):
                self._editor.drop(node)
        for node in self.graph.nodes:
            if node.op == _STOP and node.binding is not None:
                self._editor.replace(node, Rewrite(node.operands, lambda _, x: x))
        self._body = self._editor.written().body
        return [self.twins[node] for node in derived if self._is_needed(node, dropped)]

    def lost_sizes(self, passed: list[Node]) -> list[int]:
        """The places of the sizes that only the weights defined, and that are still named."""
        given = [*(each.var for each in self._inputs), *self._parameters(passed).values()]
        defined = _defined_by([each.ty for each in given])
        named = ffi.variables([self._body, self.graph.root.expr.ret_ty, *given])
        return [at for at, key in enumerate(self._symbols) if key in named and key not in defined]

    def remainder(self, passed: list[Node], lost: list[int]) -> relax.Function:
        params, old = self._parameters(passed), self.graph.root.expr
        renamed = {handle(x.var): params[twin] for x, twin in self.twins.items() if twin in params}
        body = ffi.substitute(self._body, renamed)
        given = [each.var for each in self._inputs]
        if lost:  # they come along as a shape
            given.append(relax.Var("sizes", relax.ShapeType(self._sizes(lost))))
        bare = relax.SeqExpr(body.blocks, body.body)
        return ffi.function_like(old, [*given, *params.values()], bare, body.ty, old.ret_ty)

    def _parameters(self, passed: list[Node]) -> dict[Node, relax.Var]:
        own = {twin: node for node, twin in reversed(self.twins.items())}
        return {twin: relax.Var(own[twin].var.name, own[twin].ty) for twin in passed}

    def _sizes(self, places: list[int]) -> list[tvm.ir.Var]:
        symbols = [*self._symbols.values()]
        return [symbols[place] for place in places]

    def _is_needed(self, node: Node, dropped: set[Node]) -> bool:
        """Whether something that stays names it."""
        return any(
            self._is_needed(user, dropped)
            if user.var is None and user.kind is TUPLE
            else user not in dropped
            for user in self.graph.users.get(node, [])
        )

    def transform(self, passed: list[Node], lost: list[int]) -> relax.Function:
        results = [node.var for node in passed]
        if lost:
            results.insert(0, relax.ShapeExpr(self._sizes(lost)))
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
        return relax.utils.copy_with_new_vars(function).with_attr("num_input", 0)


def _defined_by(types: list[Any]) -> dict[int, Any]:
    return {handle(symbol): symbol for ty in types for symbol in definable_symbols(ty, {})}
