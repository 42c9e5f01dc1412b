"""Puts the channels of a convolution last, and keeps them there for as long as the ops allow."""

from typing import Any

import numpy as np
import tvm
from tvm import relax

from relax_cse.backend.graph.forms import is_convolution
from relax_cse.backend.targets import Registers
from relax_cse.ir.ffi import handle, op_name
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import Rule, rule
from relax_cse.rules.layout import PERMUTE, join_permutes
from relax_cse.rules.sinking import CONVOLUTIONS
from relax_cse.rules.slicing import CONCAT, PAD, widths
from relax_cse.rules.terms import (
    ELEMENTWISE,
    REDUCTIONS,
    along,
    axes,
    const,
    order,
    own_axes,
    permuted,
    reshaped,
    with_operands,
)
from relax_cse.sizes.arithmetic import all_equal, are_ones

_TAKE = "relax.take"


def rules(registers: Registers) -> list[Rule]:
    derived: dict[
        int, tuple[Any, bool]
    ] = {}  # by handle: whether it stems from a convolution or a resize

    def stems(graph: RuleGraph, expr: Any, depth: int = 8) -> bool:
        if handle(expr) not in derived:
            call = graph.producer(expr) if depth else None
            args = (
                []
                if call is None
                else graph.fields(call.args[0])
                if op_name(call) == CONCAT
                else call.args
            )
            is_resize = op_name(call) == _TAKE and args[0].ty.ndim == expr.ty.ndim > 3
            is_source = is_resize or op_name(call) in CONVOLUTIONS
            found = is_source or any(stems(graph, x, depth - 1) for x in args)
            derived[handle(expr)] = expr, found
        return derived[handle(expr)][1]

    def is_turned(graph: RuleGraph, expr: Any, rank: int) -> bool:
        """Whether `expr` is the result of one, with its channels put first again."""
        inner = graph.producer(expr, PERMUTE)
        return (
            inner is not None
            and order(graph, inner) == _first(rank)
            and stems(graph, inner.args[0])
        )

    @rule(*ELEMENTWISE, *REDUCTIONS, CONCAT, PAD, of=PERMUTE)
    def keep_channels_last(call: Any, graph: RuleGraph) -> Any:
        """f(to_first(x)) = to_first(f(x))"""
        op = op_name(call)
        given = graph.fields(call.args[0]) if op == CONCAT else [*call.args]
        args = [each for each in given if type(each.ty) is not tvm.ir.PrimType]
        bounds = given[len(args) :]  # of a clip
        rank = max(len(graph.shape(each)) for each in args)
        turned = [rank > 2 and is_turned(graph, each, rank) for each in args]
        if not (all(turned) if op == CONCAT and rank == 3 else any(turned)):
            return None
        # On three axes a turn undoes itself, so the operands would take turns for ever.
        if rank == 3 and turned != [stems(graph, each) for each in args]:
            return None
        # The turns are undone here, so that no round is left without progress.
        pairs, first = zip(args, turned, strict=True), _first(rank)
        new = [
            graph.producer(each).args[0] if is_undone else _channels_last(graph, each, rank)
            for each, is_undone in pairs
        ]
        if op == CONCAT:
            return permuted(
                with_operands(
                    call, relax.Tuple(new), axis=first[axes(graph, call.attrs.axis, call)[0]]
                ),
                first,
            )
        if op == PAD:
            sides = [widths(call)[2 * axis + side] for axis in _last(rank) for side in (0, 1)]
            return (
                permuted(with_operands(call, *new, pad_width=sides), first)
                if call.attrs.pad_mode == "constant"
                else None
            )
        if op in ELEMENTWISE:
            return permuted(with_operands(call, *new, *bounds), first)
        mixed = own_axes(graph, call)
        left = [axis for axis in _last(rank) if call.attrs.keepdims or axis not in mixed]
        # The order of its terms decides which NaNs a maximum keeps.
        if 1 in mixed and len(mixed) > 1:
            return None
        return permuted(
            along(call, new, sorted(first[axis] for axis in mixed)),
            [*map(left.index, sorted(left))],
        )

    @rule(_TAKE, of=[PERMUTE, "relax.reshape"])
    def take_channels_last(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
        """take(to_first(x), i, axis) = to_first(take(x, i, axis - 1)), as in a resize"""
        x, indices = call.args
        rank = len(graph.shape(x))
        if rank < 4 or call.attrs.axis is None or getattr(indices.ty, "ndim", 0) != 1:
            return None
        (axis,) = axes(graph, call.attrs.axis, x)
        if axis < 2 or (stored := _stored_last(graph, x)) is None:
            return None
        taken = with_operands(call, stored, indices, axis=axis - 1)
        return permuted(taken, _first(rank))

    @rule(*CONVOLUTIONS)
    def convolve_channels_last(call: Any, graph: RuleGraph) -> Any:
        """conv(x, w) = to_first(conv(to_last(x), w))"""
        attrs, (x, w) = call.attrs, call.args
        names = "DHW"[5 - len(graph.shape(call)) :]
        image, kernel = f"N{names}C", f"{names}IO"
        if (
            attrs.out_layout == image
            or graph.analysis.effects.has_writes(graph.site)
            or not is_convolution(graph, call, registers)
        ):
            return None
        x = permuted(x, [*map(attrs.data_layout.index, image)])
        w = permuted(w, [*map(attrs.kernel_layout.index, kernel)])
        new = with_operands(call, x, w, data_layout=image, kernel_layout=kernel, out_layout=image)
        return permuted(new, [*map(image.index, attrs.out_layout)])

    return [convolve_channels_last, join_permutes, keep_channels_last, take_channels_last]


def _stored_last(graph: RuleGraph, image: relax.Expr) -> relax.Expr | None:
    """The image with its channels last, if it is made from that, or from a list of its pixels."""
    (count, channels, *lengths), split = graph.shape(image), graph.producer(image, "relax.reshape")
    turned = graph.producer(image if split is None else split.args[0], PERMUTE)
    if turned is None or turned.ty.ndim < 3 or order(graph, turned) != _first(turned.ty.ndim):
        return None
    if split is None:
        return turned.args[0]
    is_by_pixel = all_equal(graph.shape(turned)[:2], [count, channels])
    return reshaped(turned.args[0], [count, *lengths, channels]) if is_by_pixel else None


def _first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _channels_last(graph: RuleGraph, expr: Any, rank: int) -> Any:
    shape = graph.shape(expr)
    if are_ones(shape) and len(shape) < rank:
        return expr
    if (known := graph.constant(expr)) is not None:
        return const(
            np.moveaxis(known.reshape((1,) * (rank - len(shape)) + known.shape), 1, -1),
            str(known.dtype),
        )
    whole = relax.op.expand_dims(expr, [*range(rank - len(shape))]) if len(shape) < rank else expr
    return permuted(whole, _last(rank))
