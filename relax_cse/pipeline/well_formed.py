"""TVM's check of well-formedness, in linear time.

That check copies the set of variables in scope at each `if` and each call of a kernel, and walks a
tuple's whole type at each read of a field. So a long function is given to it in slices. That
also spares it from inferring the type of each unchanged call again after every pass.
Bindings with large types are left out of the slices, since it would never finish with them.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

import tvm
from tvm import relax

from relax_cse.analysis import types
from relax_cse.analysis.large_types import is_intractable, with_large_types
from relax_cse.ir import ffi
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import CALL, FIELD, PARAM, Graph, Node
from relax_cse.ir.program import Program
from relax_cse.ir.symbols import Mentions, may_occur_in_types
from relax_cse.ir.type_graph import Known, definable_symbols
from relax_cse.ir.walk import in_scope

SLICE = 128  # bindings
FEW = 256  # so many slow steps cost less than slicing does


def diagnostic(program: Program, passed: Program | None = None) -> str | None:
    """What TVM finds wrong with the module, given that it found nothing wrong with `passed`.

    Slices may only acquit a module, so the words are TVM's, unless the whole is beyond it.
    """
    sliced = {}
    for name, graph in program.graphs.items():
        known, large = (
            _unchanged(graph, passed.graphs.get(name) if passed else None),
            with_large_types(graph),
        )
        if large or _slow_steps(graph) > FEW or len(known) > max(FEW // 4, 3 * graph.size // 4):
            sliced[graph] = known | large
    if sliced:
        found = _diagnostic_in_slices(program, sliced)
        if found is None or is_intractable(program):
            return found
    return _diagnostic(program.mod)


def _diagnostic_in_slices(program: Program, left_out: dict[Graph, set[Node]]) -> str | None:
    if not _are_apart(program):
        return "two functions define the same variable or symbol"
    for graph in left_out:
        if not _holds_together(graph, program):
            return (
                f"`{graph.name}` names what is not in scope, or returns another type than it says"
            )
    hidden = {graph.name for graph in left_out if types.is_large(graph.root.ty)}
    stubs = {
        program.mod.get_global_var(graph.name): _stub(graph.root.expr)
        for graph in left_out
        if graph.name not in hidden
    }
    parts = chain(
        [program.with_functions(stubs, hidden)], *map(_Slicer, left_out, left_out.values())
    )
    return next(filter(None, map(_diagnostic, parts)), None)


def _unchanged(graph: Graph, earlier: Graph | None) -> set[Node]:
    """The calls that have passed as they are, and that depend on nothing but their operands."""
    if earlier is None or not (graph.names_only_params and earlier.names_only_params):
        return set()
    old, new = earlier.root.expr, graph.root.expr
    if not (old.params.same_as(new.params) and old.attrs.same_as(new.attrs)):
        return set()
    if old.is_pure != new.is_pure or graph.globals:
        return set()

    def calls(each: Graph) -> dict[tuple[int, bool], Node]:
        nodes = (node for block in each.root.bodies[0].blocks for node in block.bindings)
        return {(handle(n.binding), n.scope.is_dataflow): n for n in nodes if n.kind is CALL}

    before = calls(earlier)
    return {node for key, node in calls(graph).items() if key in before}


def _slow_steps(graph: Graph) -> int:
    return len(graph.globals) + sum(
        bool(node.bodies) or node.kind is FIELD or (node.kind is CALL and node.op is None)
        for node in graph.nodes
    )


def _diagnostic(part: Any) -> str | None:
    try:
        relax.analysis.well_formed(part)
    except Exception as error:  # its class depends on which of TVM's checks failed
        return str(error).strip()
    return None


def _stub(function: Any) -> Any:
    """A function with the same signature, and next to no body."""
    ty = function.ret_ty
    var = relax.Var("result", ty)
    op = tvm.ir.Op.get("relax.call_pure_packed")
    call = ffi.make_call(ty, op, [relax.ExternFunc("body")], None, [ty], None)
    body = relax.SeqExpr([relax.BindingBlock([relax.VarBinding(var, call)])], var)
    return ffi.function_like(function, function.params, body, ty, ty)


def _are_apart(program: Program) -> bool:
    """Whether no variable or symbol is defined in two functions."""
    names = [name for each in program.graphs.values() for name in (*each.variables, *each.definers)]
    return len(names) == len(set(names))


def _holds_together(graph: Graph, program: Program) -> bool:
    """What no slice can show by itself."""
    root = graph.root
    named = (each.expr for each in graph.globals if type(each.expr) is tvm.ir.GlobalVar)
    return (
        all(_is_own(var, program) for var in named)
        and all(
            in_scope(used, node) for node in graph.nodes for used in node.operands if used.binding
        )
        and not ffi.is_missing(root.expr.body.ty)
        and types.can_stand_for(root.bodies[0].result.ty, root.expr.ret_ty)
    )


def _is_own(var: Any, program: Program) -> bool:
    name = str(var.name_hint)
    return name in program.functions and bool(program.mod.get_global_var(name).same_as(var))


class _Slicer:
    """Each slice is a function that first casts an opaque value to every variable that it uses."""

    def __init__(self, graph: Graph, known: set[Node]) -> None:
        self._graph = graph
        self._known = known
        self._body = body = graph.root.bodies[0]
        self._mentions = Mentions()
        definable: Known[list[Any]] = {}
        self._symbols = {
            handle(symbol): (symbol, node)
            for node, defined in graph.defined_symbols.items()
            if node.scope.body is body.scope
            for symbol in definable_symbols(
                node.ty if node.kind is PARAM else node.pattern, definable
            )
            if handle(symbol) in defined
        }
        self._is_static = not self._symbols and not any(
            node.var is not None and may_occur_in_types(node) for node in graph.nodes
        )

    def __iter__(self) -> Iterator[Any]:
        nodes = [node for block in self._body.blocks for node in block.bindings]
        nodes = [node for node in nodes if node not in self._known and not _is_plain_field(node)]
        for start in range(0, len(nodes), SLICE):
            yield self._function(nodes[start : start + SLICE], relax.Tuple([]))
        if self._body.result not in self._known:
            yield self._function([], self._body.result.expr)

    def _function(self, nodes: Sequence[Node], result: Any) -> Any:
        users = nodes or [self._body.result]
        outer, symbols = self._needed_by(users)
        opaque = relax.Var("opaque", relax.AnyType())
        params = [relax.Var("sizes", relax.ShapeType(symbols)), opaque]
        # A binding that is left out is cast in its place, and so in its block.
        listed = {*nodes}
        blocks = []
        for scope, run in groupby(sorted([*outer, *nodes], key=_position), lambda node: node.scope):
            bindings = [
                node.binding if node in listed else relax.MatchCast(node.var, opaque, node.ty)
                for node in run
            ]
            blocks.append(
                (relax.DataflowBlock if scope.is_dataflow else relax.BindingBlock)(bindings)
            )
        body = relax.SeqExpr(blocks, result)
        return ffi.function_like(self._graph.root.expr, params, body, opaque.ty, opaque.ty)

    def _needed_by(self, nodes: Sequence[Node]) -> tuple[list[Node], list[Any]]:
        """The variables and symbols that `nodes` name, and that none of them defines."""
        seen = {*nodes}
        outer: list[Node] = []
        symbols: dict[int, Any] = {}
        pending = [inner for node in nodes if node.bodies for inner in self._graph.inside(node)]
        pending += nodes
        is_cast = set[Node]()
        while pending:
            node = pending.pop()
            named = [] if node in is_cast else list(node.operands)
            for var in () if self._is_static else self._named_in_types(node, node in is_cast):
                if var in self._graph.variables:
                    named.append(self._graph.variables[var])
                elif var in self._symbols:
                    symbol, definer = self._symbols[var]
                    user = node if definer in self._known else nodes[0]
                    if definer.position < user.position:
                        symbols[var] = symbol
            for each in named:
                if each not in seen and (each.var is None or each.scope.body is self._body.scope):
                    seen.add(each)
                    pending.append(each)
                    if each.var is not None:
                        outer.append(each)
                        is_cast.add(each)
        return outer, [*symbols.values()]

    def _named_in_types(self, node: Node, only_its_own: bool) -> frozenset[int]:
        return self._mentions.within(node.ty) if only_its_own else self._mentions.of(node)


def _position(node: Node) -> int:
    return node.position


def _is_plain_field(node: Node) -> bool:
    """Whether `node` reads a field of a variable, and has just the type of that field."""
    if node.kind is not FIELD or node.pattern is not None or node.operands[0].var is None:
        return False
    fields, index = getattr(node.operands[0].ty, "fields", ()), node.expr.index
    if node.is_block_local and not node.scope.is_dataflow:
        return False
    return 0 <= index < len(fields) and all(
        types.are_identical(ty, fields[index]) for ty in (node.ty, node.expr.ty)
    )
