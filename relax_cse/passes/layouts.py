"""Joins chains of reshapes, of permutes and of broadcasts."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import tvm
from tvm import relax

from relax_cse.analysis import axes, types
from relax_cse.analysis.cost import is_unfusable_reshape
from relax_cse.analysis.effects.outputs import may_become_view
from relax_cse.ir import ffi
from relax_cse.ir.edits import Rewrite
from relax_cse.ir.graph import Node
from relax_cse.ir.walk import in_scope
from relax_cse.ops.facts import Work, facts_of
from relax_cse.rewrite.driver import Rewriter, in_each_function, make_pass

_PERMUTE, _RESHAPE, _BROADCAST = "relax.permute_dims", "relax.reshape", "relax.broadcast_to"


def ElideLayouts(
    *, separate_outputs: bool = True, exempt: Iterable[str] = ()
) -> tvm.transform.Pass:
    """A pass that makes one op of a chain of reshapes, permutes or broadcasts, or none at all."""
    rule = in_each_function(lambda rewriter: _Chains(rewriter).run())
    return make_pass("ElideLayouts", [rule], exempt, separate_outputs)


class _Step(NamedTuple):
    """How a value is made by one op from `source`, which the chain first read at `reader`."""

    op: str
    source: Node
    reader: Node
    order: tuple[int, ...] = ()
    fuses: bool = True  # whether TVM can fuse every op of the chain


class _Chains:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        reshapes = (op for op in rewriter.graph.ops if facts_of(op).work is Work.RESHAPE)
        self._ops = {_PERMUTE, _BROADCAST, *reshapes}
        self._steps: dict[Node, list[_Step]] = {}  # a permute may count as a reshape too

    def run(self) -> None:
        for node in self._rewriter.calls(self._ops):
            if types.extents(node.ty) is None or types.extents(node.operands[0].ty) is None:
                continue
            steps = self._steps[node] = self._own_steps(node)
            inner = self._rewriter.producer(node, self._ops)
            earlier = self._steps.get(inner, []) if inner else []
            for first, second in ((a, b) for a in earlier for b in steps if a.op == b.op):
                order = tuple(first.order[axis] for axis in second.order)
                fuses = first.fuses and second.fuses
                self._join(node, first._replace(order=order, fuses=fuses))
                break

    def _own_steps(self, node: Node) -> list[_Step]:
        source = self._rewriter.operand(node)
        if node.op != _PERMUTE:
            op = _BROADCAST if node.op == _BROADCAST else _RESHAPE
            return [_Step(op, source, node, fuses=not is_unfusable_reshape(node))]
        steps = [_Step(_PERMUTE, source, node, axes.named(node) or ())]
        if axes.only_moves_unit_axes(node):
            steps.append(_Step(_RESHAPE, source, node))
        return steps

    def _join(self, node: Node, step: _Step) -> None:
        rewriter = self._rewriter
        _, source, reader, order, _ = step
        if source.var is None and len(rewriter.graph.users[reader]) > 1:
            return  # folding would store the constant twice
        if (
            source.var is not None
            and [*order] == sorted(order)
            and types.can_stand_for(source.ty, node.ty)
        ):
            rewriter.forward(node, source, reader)
        elif (build := self._spelling(node, step)) and self._may_read(node, step):
            rewriter.edits.rewrites[node] = Rewrite([source], build)
            self._steps[node] = [step]

    def _may_read(self, node: Node, step: _Step) -> bool:
        rewriter = self._rewriter
        if may_become_view(node):
            return rewriter.obstacle(node, step.source, step.reader) is None
        is_written = rewriter.effects.result_written(step.source, step.reader)
        return in_scope(step.source, node) and not is_written

    def _spelling(self, node: Node, step: _Step) -> Callable[..., Any] | None:
        """How to make the one call, unless it would part kernels that the chain lets TVM fuse."""
        if step.op == _PERMUTE:
            return _like(relax.op.permute_dims, [*step.order], node)
        is_symbolic = step.op == _RESHAPE and types.static_extents(node.ty) is None
        if is_symbolic and not self._rewriter.effects.calls.may_be_legalised:
            old, new = types.extents(step.source.ty) or [], types.extents(node.ty) or []
            if added := _unit_axes(new, old):
                return _like(relax.op.expand_dims, added, node)
            if removed := _unit_axes(old, new):
                return _like(relax.op.squeeze, removed, node)
            if step.fuses:
                return None
        # `relax.op.reshape` would read a size of 0 as "the operand's size here".
        call, shape = ffi.call_of(step.op, span=node.expr.span), node.ty.shape
        return lambda ty, source: call(ty, source, shape)


def _like(make: Callable[..., Any], argument: Any, node: Node) -> Callable[..., Any]:
    def build(ty: Any, source: Any) -> Any:
        call = make(source, argument)
        return ffi.make_call(ty, call.op, call.args, call.attrs, [], node.expr.span)

    return build


def _unit_axes(more: list[Any], fewer: list[Any]) -> list[int] | None:
    """The axes of size one without which `more` is `fewer`, if there are such."""
    extra: list[int] = []
    for axis, size in enumerate(more):
        index = axis - len(extra)
        if index == len(fewer) or not types.are_equal_sizes(size, fewer[index]):
            if getattr(size, "value", None) != 1:
                return None
            extra.append(axis)
    return extra if len(more) - len(extra) == len(fewer) else None
