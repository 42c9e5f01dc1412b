"""Takes permutes and reshapes through the ops between them, where they then vanish.

A layout is moved only if fewer calls or less work come of it, so the rules settle.
"""

import heapq
import math
from collections import Counter
from typing import Any

from tvm import relax
from tvm.relax import op

from relax_cse.analysis.live_memory import is_delayed_by_fusion, transposes_weight
from relax_cse.ir.ffi import handle, op_name
from relax_cse.ops.faults import is_inline_scalar
from relax_cse.rewrite.graph import NoMatch, RuleGraph
from relax_cse.rewrite.rule import rule
from relax_cse.rules.layout import PERMUTE, RESHAPES, reshape
from relax_cse.rules.slicing import PAD, fill_of, widths
from relax_cse.rules.terms import (
    ELEMENTWISE,
    REDUCTIONS,
    ROW_OPS,
    along,
    is_integer,
    order,
    own_axes,
    permuted,
    reshaped,
    size,
    sole_producer,
    with_operands,
)
from relax_cse.sizes.arithmetic import Size, all_equal, are_ones, equal

_MATMUL = "relax.matmul"
CONVOLUTIONS = "relax.nn.conv1d", "relax.nn.conv2d", "relax.nn.conv3d"
_PERMEABLE = frozenset({*ELEMENTWISE, *ROW_OPS})
_RESHAPEABLE = _PERMEABLE | {_MATMUL, *REDUCTIONS}
Layout = tuple[int, ...]  # an order of axes, or none for a reshape
_MAX_REGION = 24  # calls, which keeps the cost linear
_SMALL = 1 << 12  # elements of a constant that it costs nothing to store in another layout


class _Region:
    """The calls that only one call needs, up to the layout ops that feed them."""

    def __init__(self, graph: RuleGraph, inner: frozenset[str], layouts: list[str]) -> None:
        draft, site = graph.draft, graph.site
        self.graph = graph
        self.own: set[int] = set()  # the variables that nothing else uses
        self.layouts: list[Any] = []  # the variables that layout ops give it, nearest first
        self.saved = 0  # calls
        self._uses = Counter[int]()  # by what has been rebuilt
        self._made: dict[int, tuple[Any, Any, Any]] = {}
        users, pending = Counter[Any](), [(0, 0, site)]
        while pending and len(self.own) < _MAX_REGION:
            node = heapq.heappop(pending)[2]
            name, is_own = draft.value(node).op, users[node] == len(draft.users(node))
            if node is not site and name in layouts:
                self.layouts.append(node.var)
            if node is not site and not (is_own and (name in inner or name in layouts)):
                continue
            self.own.add(handle(node.var))
            for each in (
                dict.fromkeys(draft.edits.operands(node)) if node is site or name in inner else ()
            ):
                users[each] += 1
                if users[each] == 1 and each.var is not None:
                    heapq.heappush(pending, (-each.position, len(users), each))
        if not self.layouts:
            raise NoMatch

    def operands(self, args: Any, layout: Layout) -> list[Any]:
        """Each in `layout`, or None if it cannot be had so without a new call."""
        for key in {*map(handle, args)}:
            self._uses[key] += 1
        for arg in args:
            if handle(arg) not in self._made:
                self._made[handle(arg)] = arg, layout, self.moved(arg, layout)
            elif self._made[handle(arg)][1] != layout:
                raise NoMatch
        return [self._made[handle(arg)][2] for arg in args]

    def moved(self, expr: relax.Expr, layout: Layout) -> Any:
        raise NotImplementedError

    def is_spent(self) -> bool:
        """Whether all that was rebuilt has lost all of its users."""
        rebuilt = (arg for arg, _, new in self._made.values() if new is not None)
        own = (arg for arg in rebuilt if handle(arg) in self.own)
        return all(self._uses[handle(arg)] == self.graph.user_count(arg) for arg in own)

    def charge(self, expr: relax.Expr) -> None:
        """Count a new layout op on `expr`, unless it will be folded."""
        known = self.graph.constant(expr)
        self.saved -= known is None or known.size > _SMALL


class _Permuted(_Region):
    """A layout is an order of axes."""

    def moved(self, expr: relax.Expr, layout: Layout) -> Any:
        graph, is_own = self.graph, handle(expr) in self.own
        call = graph.producer(expr, PERMUTE, *(_PERMEABLE if is_own else ()))
        if call is None or len(graph.shape(expr)) != len(layout):
            return None
        if op_name(call) != PERMUTE:
            return self.rebuilt(call, layout)
        composed = [order(graph, call)[axis] for axis in layout]
        self.saved += is_own - (composed != sorted(composed))
        return permuted(call.args[0], composed)

    def rebuilt(self, call: relax.Call, layout: Layout) -> Any:
        is_row_op = op_name(call) in ROW_OPS
        given = [*call.args][: 1 if is_row_op else None]
        args = self.operands(given, layout)
        if all(each is None for each in args):
            return None
        args = [
            self._apart(old, layout) if new is None else new
            for old, new in zip(given, args, strict=True)
        ]
        if not is_row_op:
            return with_operands(call, *args)
        mixed = own_axes(self.graph, call)
        if mixed != sorted(mixed):  # TVM's kernels sort them, and lay out the weights accordingly
            raise NoMatch
        new = [layout.index(axis) for axis in mixed]
        # TVM has kernels of most for the last axes only.
        if new != [*range(len(layout))][-len(new) :] and op_name(call) != "relax.nn.softmax":
            raise NoMatch
        return along(call, [*args, *call.args[1:]], new)

    def _apart(self, expr: relax.Expr, layout: Layout) -> Any:
        shape = self.graph.shape(expr)
        full = [1] * (len(layout) - len(shape)) + shape
        if all(old == new or are_ones([full[old], full[new]]) for new, old in enumerate(layout)):
            return expr
        self.charge(expr)
        if len(shape) < len(layout):
            self.charge(expr)
            expr = op.expand_dims(expr, [*range(len(layout) - len(shape))])
        return permuted(expr, layout)

    def undoing(self) -> tuple[int, ...]:
        """The layout in which the nearest permute is none."""
        nearest = self.graph.producer(self.layouts[0], PERMUTE)
        if nearest is None:
            raise NoMatch
        moved = order(self.graph, nearest)
        return tuple(map(moved.index, range(len(moved))))


class _Reshaped(_Region):
    """The last `kept` axes of each value stay as they are, and `leading` replaces the others."""

    saves_memory = True  # it leaves a reshape that keeps `FuseOps` from delaying a matmul

    def _is_delayed(self, expr: relax.Expr) -> bool:
        draft = self.graph.draft
        node = draft.node(expr)
        if node is None or not transposes_weight(draft.value(node)):
            return False
        return is_delayed_by_fusion(node, draft.users)

    def plan(self, leading: list[Size], kept: int) -> None:
        self._leading, self._kept = leading, kept
        self.has_matmul, self.remade = False, 0

    def moved(self, expr: relax.Expr, layout: Layout) -> Any:
        graph, is_own = self.graph, handle(expr) in self.own
        call = graph.producer(expr, *RESHAPES, *(_RESHAPEABLE if is_own else ()))
        if call is None or not self._spans(expr):
            return None
        name, args, rank = op_name(call), [*call.args], len(graph.shape(expr))
        if self.saves_memory and self._is_delayed(args[0] if name in RESHAPES else expr):
            raise NoMatch
        if name in RESHAPES:
            new = reshape(graph, args[0], graph.shape(args[0]), self._shape(expr))
            self.saved += is_own - (new is not args[0])
            self.remade += not is_own and new is not args[0]
            return new
        if name in ELEMENTWISE:
            return self._on(call, args, [*range(len(args))], rank)
        if name == _MATMUL:
            ranks = [len(graph.shape(each)) for each in args]
            self.has_matmul = True
            if ranks == [rank, 2] and self._kept >= 1:
                return self._on(call, args, [0], rank)
            return (
                self._on(call, args, [0, 1], rank) if self._kept >= 2 and min(ranks) >= 2 else None
            )
        mixed = [axis - rank for axis in own_axes(graph, call)]
        if len(graph.shape(args[0])) != rank or min(mixed, default=-rank - 1) < -self._kept:
            return None
        new = self._on(call, args, [0], rank)
        return None if new is None else along(call, new.args, mixed)

    def _on(self, call: relax.Call, args: list[relax.Expr], positions: list[int], rank: int) -> Any:
        outer = self.graph.shape(call)[: rank - self._kept]
        full = [
            at
            for at in positions
            if all_equal(self._outer(args[at]), outer) and self._spans(args[at])
        ]
        new = dict(zip(full, self.operands([args[at] for at in full], ()), strict=True))
        if all(each is None for each in new.values()):
            return None
        for at in positions:
            own = self._outer(args[at])
            if new.get(at) is not None:
                args[at] = new[at]
            elif at in full and not (are_ones(own) and len(own) <= len(self._leading)):
                self.charge(args[at])
                args[at] = reshaped(args[at], self._shape(args[at]))
            elif not are_ones(own) or len(own) > len(self._leading):
                raise NoMatch
        return with_operands(call, *args)

    def _outer(self, expr: relax.Expr) -> list[Size]:
        shape = self.graph.shape(expr)
        return shape[: max(len(shape) - self._kept, 0)]

    def _spans(self, expr: relax.Expr) -> bool:
        is_long = len(self.graph.shape(expr)) >= self._kept and not is_inline_scalar(expr)
        return is_long and equal(size(math.prod(self._outer(expr))), size(math.prod(self._leading)))

    def _shape(self, expr: relax.Expr) -> list[Size]:
        return self._leading + self.graph.shape(expr)[len(self._outer(expr)) :]


@rule(
    PERMUTE,
    of=_PERMEABLE,
    examples=[
        lambda x, y, p, q: op.permute_dims(op.permute_dims(x, p) * y, q),
        lambda x, p, q, axis: op.permute_dims(op.nn.softmax(op.permute_dims(x, p), axis), q),
    ],
)
def cancel_permutes(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """permute(f(permute(x))) = f(x)"""
    region = _Permuted(graph, _PERMEABLE, [PERMUTE])
    (new,) = region.operands(call.args, tuple(order(graph, call)))
    return new if region.saved >= 0 and region.is_spent() else None


@rule(
    *ELEMENTWISE,
    of=PERMUTE,
    examples=[lambda x, y, p: op.permute_dims(x, p) - op.permute_dims(y, p)],
)
def share_permute(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """permute(x) + permute(y) = permute(x + y)"""
    if len(call.args) < 2:
        return None
    region = _Permuted(graph, _PERMEABLE, [PERMUTE])
    layout = region.undoing()
    if len(region.layouts) < 2 or len(layout) != len(graph.shape(call)):
        return None
    new = region.rebuilt(call, layout)
    is_gain = new is not None and region.saved >= 2 and region.is_spent()
    return permuted(new, [*map(layout.index, range(len(layout)))]) if is_gain else None


@rule(
    *REDUCTIONS,
    of=[*_PERMEABLE, PERMUTE],
    examples=[lambda x, p, axis, keep: op.sum(op.permute_dims(x, p), axis, keep)],
)
def reduce_before_permute(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """sum(f(permute(x))) = permute(sum(f(x))), if the terms keep their order"""
    region = _Permuted(graph, _PERMEABLE, [PERMUTE])
    layout, mixed = region.undoing(), sorted(own_axes(graph, call))
    if len(layout) != len(graph.shape(call.args[0])) or not mixed:
        return None
    over = [layout.index(axis) for axis in mixed]
    if over != sorted(over) and not (is_integer(graph, call) and op_name(call) != "relax.mean"):
        return None
    (new,) = region.operands(call.args, layout)
    if new is None or region.saved < 1 or not region.is_spent():
        return None
    left = [axis for axis in layout if call.attrs.keepdims or axis not in mixed]
    return permuted(along(call, [new], sorted(over)), [*map(left.index, sorted(left))])


@rule(
    *RESHAPES,
    of=_RESHAPEABLE,
    examples=[
        lambda x, y, s, t: op.reshape(op.reshape(x, s) + y, t),
        lambda x, w, s, t: op.reshape(op.matmul(op.reshape(x, s), w), t),
    ],
)
def cancel_reshapes(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """reshape(f(reshape(x))) = f(x), where f may hold matmuls"""
    return _cancelled(call, graph, _Reshaped(graph, _RESHAPEABLE, RESHAPES))


@rule(*RESHAPES, of=_RESHAPEABLE)
def cancel_every_reshape(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """As `cancel_reshapes`, for a build whose matmuls read their weights as they lie"""
    region = _Reshaped(graph, _RESHAPEABLE, RESHAPES)
    region.saves_memory = False
    return _cancelled(call, graph, region)


def _cancelled(call: relax.Call, graph: RuleGraph, region: _Reshaped) -> Any:
    old, new = graph.shape(call.args[0]), graph.shape(call)
    kept = next(
        (n for n, pair in enumerate(zip(old[::-1], new[::-1], strict=False)) if not equal(*pair)),
        min(len(old), len(new)),
    )
    region.plan(new[: len(new) - kept], kept)
    (result,) = region.operands(call.args[:1], ())
    # Matmuls that share a reshaped input all come to share its replacement.
    is_gain = region.saved + min(region.remade, region.has_matmul) >= 0
    return result if is_gain and region.is_spent() else None


@rule(
    *RESHAPES,
    of=_RESHAPEABLE,
    examples=[lambda x, w, s, t: op.reshape(op.matmul(op.reshape(x, s), w), t)],
)
def matmul_before_reshape(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """reshape(matmul(reshape(x), w)) = reshape(matmul(x, w))"""
    region = _Reshaped(graph, _RESHAPEABLE, RESHAPES)
    nearest = graph.producer(region.layouts[0], *RESHAPES)
    source = [] if nearest is None else graph.shape(nearest.args[0])
    if len(source) < 2 or not all_equal(source[-1:], graph.shape(nearest)[-1:]):
        return None
    region.plan(source[:-1], 1)
    (result,) = region.operands(call.args[:1], ())
    if result is None or not region.has_matmul or region.saved < 0 or not region.is_spent():
        return None
    return reshape(graph, result, source[:-1] + graph.shape(call.args[0])[-1:], graph.shape(call))


@rule(*REDUCTIONS, of=RESHAPES)
def reduce_all_of_reshape(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """sum(reshape(x)) = sum(x), over all axes"""
    inner = graph.producer(call.args[0], *RESHAPES)
    is_all = inner is not None and graph.shape(call) == [] and graph.shape(inner.args[0]) != []
    return with_operands(call, inner.args[0], axis=None) if is_all and graph.shape(inner) else None


@rule(
    *CONVOLUTIONS, of=PAD, examples=[lambda x, w: op.nn.conv1d(op.nn.pad(x, [0, 0, 0, 0, 1, 2]), w)]
)
def pad_in_convolution(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """conv(pad(x, zeros)) = conv(x, padding)"""
    pad, layout = sole_producer(graph, call.args[0], PAD), str(call.attrs.data_layout)
    if pad is None or fill_of(pad) != (0.0).hex() or not layout.isupper():
        return None
    given = widths(pad)
    spatial = [layout.index(name) for name in "DHW" if name in layout]
    if spatial != sorted(spatial):  # TVM's kernels apply the padding by position, not by name
        return None
    added = [given[2 * axis + side] for side in (0, 1) for axis in spatial]
    padding = [int(old) + new for old, new in zip(call.attrs.padding, added, strict=True)]
    return (
        with_operands(call, pad.args[0], call.args[1], padding=padding)
        if sum(added) == sum(given)
        else None
    )


RULES = [
    cancel_permutes,
    share_permute,
    reduce_before_permute,
    cancel_reshapes,
    matmul_before_reshape,
    reduce_all_of_reshape,
    pad_in_convolution,
]
