"""What a generated kernel takes over from its neighbours: layouts and masks before it, and
elementwise ops and layouts after it."""

import functools
import heapq
from collections.abc import Callable
from typing import Any

import tvm

from relax_cse.analysis import types
from relax_cse.analysis.cost import size_in_bytes
from relax_cse.backend.cpu.kernels.operands import (
    COUNT,
    Apply,
    Inexpressible,
    Operand,
    Output,
    Strided,
    mapped,
    tensors,
)
from relax_cse.backend.cpu.sites.inlining import inlined
from relax_cse.backend.cpu.sites.scalars import copies_of_leaves, scalar_function
from relax_cse.backend.cpu.vector_math import MAX_COPIES
from relax_cse.ir.ffi import handle, op_name
from relax_cse.ir.graph import Node
from relax_cse.rewrite.graph import NoMatch, RuleGraph
from relax_cse.rewrite.rewriter import Rewriter
from relax_cse.rules.layout import BROADCAST, PERMUTE, RESHAPES
from relax_cse.rules.slicing import SLICE, part_of
from relax_cse.rules.terms import ELEMENTWISE, order
from relax_cse.sizes.arithmetic import equal

_LAYOUTS = {PERMUTE, *RESHAPES}
_KERNEL, _VIEW = "relax.call_tir", "relax.memory.view"
_MAX_DEPTH = 12  # of elementwise ops before a kernel
_MAX_EPILOGUE = 32  # a quantised residual block has 27


def read(
    graph: RuleGraph, expr: Any, depth: int = 0, ops: Any = (*ELEMENTWISE, _KERNEL), copies: int = 1
) -> Any:
    """Through the ops that only move elements, and `depth` of `ops`. Its users make `copies`."""
    plain = Strided.of(expr, graph.shape(expr))
    call = graph.producer(expr, *_LAYOUTS, _VIEW, BROADCAST, SLICE, *(ops if depth else ()))
    try:
        if op_name(call) == _KERNEL:
            return inlined(graph, call)
        if call is None or types.extents(call.args[0].ty) is None:
            return plain
        if op_name(call) not in ELEMENTWISE:
            return mapped(read(graph, call.args[0], depth, ops, copies), _forward(graph, call))
        if scalar_function(call) is None:
            return plain
        if (count := copies_of_leaves(call, lambda _: copies)) > MAX_COPIES:
            return plain
        return _applied(graph, call, lambda arg: read(graph, arg, depth - 1, ops, count))
    except Inexpressible:
        return plain


def read_lazily(graph: RuleGraph, expr: Any) -> Any:
    """A mask or a dequantised weight is worked out as it is needed, and never stored."""
    found = read(graph, expr, _MAX_DEPTH)
    stored = {handle(x.tensor): x.tensor.ty for x in tensors(found) if x.tensor is not COUNT}
    is_smaller = 0 < sum(map(size_in_bytes, stored.values())) < 0.6 * size_in_bytes(expr.ty)
    return found if isinstance(found, Apply) and is_smaller else read(graph, expr)


def _applied(graph: RuleGraph, call: Any, operand: Callable[[Any], Operand]) -> Apply:
    if (found := scalar_function(call)) is None:
        raise Inexpressible
    shape = graph.shape(call)
    return Apply(
        found[0], tuple(mapped(operand(x), lambda y: y.broadcast(shape)) for x in found[1])
    )


def _forward(graph: RuleGraph, call: Any) -> Callable[[Strided], Strided]:
    op, shape = op_name(call), graph.shape(call)
    if op == PERMUTE:
        return lambda x: x.permuted(order(graph, call))
    if op == _VIEW and not types.only_reshapes(call):
        raise Inexpressible
    if op != SLICE:
        return lambda x: x.broadcast(shape) if op == BROADCAST else x.reshaped(shape)
    if (part := part_of(graph, call)) is None:
        raise Inexpressible
    old = graph.shape(part.whole)
    cuts = [
        (axis, span) for axis, span in enumerate(part.spans) if not equal(span.length, old[axis])
    ]
    return lambda x: functools.reduce(lambda y, cut: y.sliced(cut[0], *cut[1]), cuts, x)


def followers(rewriter: Rewriter, head: Node, taken: set[Node]) -> list[Node]:
    """The longest run of calls after `head` of which only the last is needed elsewhere."""
    users, chain, best = rewriter.graph.users, [head], 1
    pending: list[tuple[int, Node]] = []
    waiting = {head: {*users.get(head, ())}}  # the values that have users outside the chain
    copies: dict[int, int] = {}
    while len(chain) <= _MAX_EPILOGUE:
        for user in waiting.get(chain[-1], ()):
            if (user.position, user) not in pending:
                heapq.heappush(pending, (user.position, user))
        if not pending:
            break
        node = heapq.heappop(pending)[1]
        if node in taken or node.scope is not head.scope or not rewriter.is_open(node):
            break
        if node.pattern is not None or types.extents(node.ty) is None or node.var is None:
            break
        own = [each for each in node.operands if each in waiting]
        if node.op in _LAYOUTS:
            if best != len(chain) or waiting[chain[-1]] != {node}:
                break
            count = copies.get(handle(chain[-1].var), 1)
        elif node.op in ELEMENTWISE and _fits(node, own):
            count = copies_of_leaves(node.expr, lambda x: copies.get(handle(x), 1))
        else:
            break
        if count > MAX_COPIES:
            break
        copies[handle(node.var)] = count
        for each in own:
            waiting[each].discard(node)
        chain.append(node)
        waiting = {each: left for each, left in waiting.items() if left} | {
            node: {*users.get(node, ())}
        }
        best = len(chain) if len(waiting) == 1 else best
    return chain[1:best]


def _fits(node: Node, own: list[Node]) -> bool:
    operands = (each for each in node.operands if type(each.ty) is not tvm.ir.PrimType)
    is_spelled = all(types.extents(each.ty) is not None for each in operands)
    is_alike = is_spelled and all(types.have_equal_shapes(each.ty, node.ty) for each in own)
    return is_alike and scalar_function(node.expr) is not None


def output(graph: RuleGraph, head: Node, chain: list[Node], start: Operand = None) -> Output:
    """In the shape of `head`. The last of `chain` is the call that the rule is shown."""
    inverses: list[Callable[[Strided], Strided]] = []

    def back(x: Strided) -> Strided:
        return functools.reduce(lambda y, inverse: inverse(y), inverses[::-1], x)

    values: dict[int, Operand] = {handle(head.var): start}
    for node in chain:
        call = graph.draft.expr(node) if node is chain[-1] else graph.producer(node.var)
        if call is None:
            raise NoMatch
        if node.op in _LAYOUTS:
            values[handle(node.var)] = values[handle(call.args[0])]
            inverses.append(_inverse(graph, call))
            continue
        function, args = scalar_function(call) or (None, [])
        shape = graph.shape(call)
        operands = (
            values[handle(x)] if handle(x) in values else mapped(_side(graph, x, shape), back)
            for x in args
        )
        values[handle(node.var)] = Apply(function, tuple(operands))  # type: ignore[arg-type]
    last = [head, *chain][-1].var
    return Output(values[handle(last)], back(Strided.of(None, graph.shape(last))))


def _side(graph: RuleGraph, expr: Any, shape: list[Any]) -> Any:
    """An operand of an epilogue. To scale a row again costs less than a launch to do it once."""
    is_row = sum(not equal(n, 1) for n in graph.shape(expr)) <= 1 < len(shape)
    found = read(graph, expr, 2 * is_row, ("relax.multiply", "relax.astype"))
    return mapped(found, lambda x: x.broadcast(shape))


def _inverse(graph: RuleGraph, call: Any) -> Callable[[Strided], Strided]:
    if op_name(call) != PERMUTE:
        return lambda x: x.reshaped(graph.shape(call.args[0]))
    moved = order(graph, call)
    return lambda x: x.permuted([*map(moved.index, range(len(moved)))])
