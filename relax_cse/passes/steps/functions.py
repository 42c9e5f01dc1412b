"""Private functions: drops what their callers do not use, and inlines where work then merges."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relax_cse.analysis import casts, parameters, types
from relax_cse.analysis.call_graph import name_of, named_indirectly
from relax_cse.ir import ffi
from relax_cse.ir.edits import Rewrite
from relax_cse.ir.graph import CALL, FIELD, LITERAL, PARAM, TUPLE, Graph, Node
from relax_cse.ir.program import Program, is_public
from relax_cse.ir.walk import in_same_function, in_scope
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rewriter import Sweep
from relax_cse.rewrite.rule import rule, step

_MAX_INLINED = 256  # bindings
_MAX_USERS = 16  # of an argument that are looked at, which keeps the cost linear


@step
def prune_signatures(sweep: Sweep) -> None:
    """Drops the parameters that a private function ignores, and the results that no caller reads"""
    program = sweep.program
    if len(program.graphs) < 2:
        return
    mentions: defaultdict[str, int] = defaultdict(int)
    calls: defaultdict[str, list[Node]] = defaultdict(list)
    for graph in program.graphs.values():
        for mention in graph.globals:
            mentions[name_of(mention)] += 1
        for node in graph.nodes if None in graph.ops else ():
            if (callee := _callee(program, node)) and _is_plain_call(sweep, node):
                calls[callee.name].append(node)
    fixed = named_indirectly(program) if calls else set()
    for name, sites in sorted(calls.items()):
        if len(sites) == mentions[name] and name not in fixed and not sweep.is_public(name):
            _prune(sweep, program.graphs[name], sites)


def _callee(program: Program, node: Node) -> Graph | None:
    """The private function that `node` calls by name."""
    if node.kind is not CALL or node.op or type(node.operands[0].expr) is not tvm.ir.GlobalVar:
        return None
    graph = program.graphs.get(name_of(node.operands[0])) if node.operands[0].var is None else None
    # Its attributes may count parameters, or tie it to a pattern.
    if graph is None or is_public(graph.name, graph.root.expr) or graph.root.expr.attrs:
        return None
    return None if graph.root.bodies[0].scope.sealed else graph


def _is_plain_call(sweep: Sweep, call: Node) -> bool:
    """A call checks the types of its arguments and its result, which must be sure to pass."""
    is_free = call.binding is not None and call.pattern is None and not call.scope.sealed
    return is_free and not types.is_large(call.ty) and not sweep.analysis.liveness.checks(call)


def _prune(sweep: Sweep, graph: Graph, sites: list[Node]) -> None:
    function, params = graph.root.expr, graph.root.bodies[0].params
    own = {*sites}

    def counts(param: Node, user: Node) -> bool:
        """Passing it on to the function itself, in its own place, is no use."""
        pairs = zip(user.operands[1:], params, strict=False)
        return user not in own or any(given is param is not taken for given, taken in pairs)

    idle = {*parameters.unused(graph, counts)}
    kept = [index for index, param in enumerate(params) if param not in idle]
    fields = _fields_read(sweep, graph, sites)
    if (not idle and fields is None) or not sweep.admit(graph.name):
        return

    def narrowed(ty: tvm.ir.Type) -> Any:
        return ty if fields is None else relax.TupleType([ty.fields[index] for index in fields])

    editor, result = sweep.rewriters[graph.name].editor, narrowed(function.ret_ty)
    editor.set_signature([params[index].var for index in kept], result)
    ty = relax.FuncType([params[index].ty for index in kept], result, function.is_pure)
    var = sweep.retyped[graph.name] = ffi.typed(tvm.ir.GlobalVar(graph.name), ty)
    if fields is not None:
        whole = graph.root.bodies[0].result.operands[0]
        listed = [whole.operands[index] for index in fields]
        editor.replace(whole, Rewrite(listed, lambda _, *x: relax.Tuple(x), (), narrowed(whole.ty)))
    for site in sites:
        caller = sweep.program.graph_of(site)
        replace = sweep.rewriters[caller.name].editor.replace
        build = functools.partial(_call, var, narrowed(site.expr.ty), site.expr.span)
        new_type = None if fields is None else narrowed(site.ty)
        replace(site, Rewrite([site.operands[1 + index] for index in kept], build, (), new_type))
        for user in () if fields is None else caller.users[site]:
            place = (fields or []).index(user.expr.index)
            replace(user, Rewrite([site], functools.partial(_field, place)))


def _call(callee: relax.Expr, ty: tvm.ir.Type, span: tvm.ir.Span, _: Any, *args: relax.Expr) -> Any:
    return ffi.make_call(ty, callee, args, None, [], span)


def _field(index: int, ty: tvm.ir.Type, whole: relax.Expr) -> Any:
    return ffi.typed(relax.TupleGetItem(whole, index), ty)


def _fields_read(sweep: Sweep, graph: Graph, sites: list[Node]) -> list[int] | None:
    """Those that callers read of the tuple that the function returns, if they are not all."""
    whole = graph.root.bodies[0].result.operands[0]
    if whole.kind is not TUPLE or whole.pattern is not None or len(graph.users[whole]) > 1:
        return None
    read = set()
    for site in sites:
        users = sweep.program.graph_of(site).users.get(site, [site])
        if type(site.ty) is not tvm.ir.TupleType or any(
            u.kind is not FIELD or u.binding is None for u in users
        ):
            return None
        read |= {user.expr.index for user in users}
    is_tuple = type(graph.root.expr.ret_ty) is type(whole.ty) is tvm.ir.TupleType
    return sorted(read) if is_tuple and len(read) < len(whole.operands) else None


@rule("call")
def inline_function(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """f(x) = the body of f, if that repeats work which the caller does on x too"""
    program, draft = graph.analysis.program, graph.draft
    site = draft.value(graph.site)
    if not (callee := _inlinable(program, site)):
        return None
    work = {*_first_steps(callee, _arguments(graph, site))}
    users = (
        user
        for arg in _arguments(graph, site)
        for user in itertools.islice(draft.users(arg), _MAX_USERS)
    )
    if all(
        work.isdisjoint(_work_of(graph, user)) for user in users if _may_merge(user, graph.site)
    ):
        return None
    if any(map(graph.analysis.liveness.must_run, callee.nodes)):
        return None
    params, function = callee.root.bodies[0].params, callee.root.expr
    fresh = [symbol for param in params for symbol in callee.defined_symbols.get(param, [])]
    sizes = casts.match([param.ty for param in params], [arg.ty for arg in call.args], fresh)
    if sizes is None or any(size is None for size in sizes.values()):
        return None
    given = relax.BindingBlock([*map(relax.VarBinding, function.params, call.args)])
    return ffi.substitute(relax.SeqExpr([given, *function.body.blocks], function.body.body), sizes)


def _inlinable(program: Program, call: Node) -> Graph | None:
    """A callee that only applies ops to tensors, one after another."""
    graph = _callee(program, call)
    if graph is None or None in graph.ops or graph.size > _MAX_INLINED or len(graph.owners) > 1:
        return None
    named = (node for node in graph.nodes if node.var is not None)
    return graph if all(node.pattern is None and _holds_tensors(node) for node in named) else None


def _holds_tensors(node: Node) -> bool:
    return all(
        types.extents(leaf) is not None and type(leaf) is relax.TensorType
        for leaf in ffi.type_leaves(node.ty)
    )


def _may_merge(user: Node, site: Node) -> bool:
    if user is site or user.kind is not CALL or not in_same_function(user, site):
        return False
    first, second = sorted((user, site), key=lambda node: node.position)
    return in_scope(first, second) or first.scope.body is second.scope.body


def _arguments(graph: RuleGraph, call: Node) -> list[Node]:
    return [*map(graph.draft.definition, call.operands[call.op is None :])]


def _work_of(graph: RuleGraph, user: Node) -> Iterator[Hashable]:
    call = graph.draft.value(user)
    if call.op:
        yield _key(call, _arguments(graph, call))
    elif callee := _inlinable(graph.analysis.program, call):
        yield from _first_steps(callee, _arguments(graph, call))


def _first_steps(callee: Graph, args: list[Node]) -> Iterator[Hashable]:
    """The calls that depend on the parameters alone, in terms of `args`."""
    given = dict(zip(callee.root.bodies[0].params, args, strict=False))
    for node in callee.nodes:
        operands = [each.definition for each in node.operands]
        if node.op and all(each.kind in (PARAM, LITERAL) for each in operands):
            yield _key(node, [given.get(each, each) for each in operands])


def _key(call: Node, operands: list[Node]) -> Hashable:
    """It only says whether inlining is worth trying."""
    values = (str(each.ty) if each.kind is LITERAL else each for each in operands)
    return call.op, tvm_ffi.structural_hash(call.expr.attrs), frozenset(values)
