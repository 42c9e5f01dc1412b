"""Slices, splits, concats, pads and takes that undo or repeat one another."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from tvm import relax
from tvm.relax import op

from relax_cse.ir.ffi import op_name, whole_of
from relax_cse.rewrite.graph import NoMatch, RuleGraph
from relax_cse.rewrite.rule import rule
from relax_cse.rules.terms import (
    at_most,
    axes,
    const,
    is_only_used_here,
    size,
    sole_producer,
    with_operands,
)
from relax_cse.sizes.arithmetic import Size, all_equal, equal

SLICE, CONCAT, TAKE = "relax.strided_slice", "relax.concat", "relax.take"
PAD, _SPLIT = "relax.nn.pad", "relax.split"
_MAX_PARTS = 32  # of a concat that is made of others, or a chain of n would cost n squared


class Span(NamedTuple):
    """The positions that are kept along one axis. All of them exist."""

    start: Size
    length: Size
    step: int = 1

    @property
    def end(self) -> Size:
        return size(self.start + (self.length - 1) * self.step + 1)


class Part(NamedTuple):
    """A tensor, and a span for each of its axes."""

    whole: relax.Expr
    spans: list[Span]


@rule(SLICE, "field", of=[SLICE, "field", _SPLIT])
def slice_of_slice(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """x[a:b][c:d] = x[a + c : a + d]"""
    if (outer := part_of(graph, call)) is None:
        return None
    if _is_whole(graph, outer):
        return outer.whole
    inner = part_of(graph, graph.producer(outer.whole, SLICE, "field")) if op_name(call) else None
    if inner is None:
        return None
    spans = [
        Span(size(old.start + new.start * old.step), new.length, old.step * new.step)
        for old, new in zip(inner.spans, outer.spans, strict=True)
    ]
    return _sliced(graph, Part(inner.whole, spans))


@rule(SLICE, "field", of=[CONCAT, _SPLIT])
def slice_of_concat(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """concat(x, y)[:len(x)] = x"""
    outer = part_of(graph, call)
    if outer is None or (joined := graph.producer(outer.whole, CONCAT)) is None:
        return None
    parts, axis = _parts_of(graph, joined)
    span, lengths = outer.spans[axis], [graph.shape(each)[axis] for each in parts]
    starts = [*map(size, itertools.accumulate(lengths, initial=0))]
    first = max(at for at in range(len(parts)) if not at or at_most(graph, starts[at], span.start))
    last = next(
        (at for at in range(first, len(parts)) if at_most(graph, span.end, starts[at + 1])),
        len(parts) - 1,
    )
    spans = [
        *outer.spans[:axis],
        span._replace(start=size(span.start - starts[first])),
        *outer.spans[axis + 1 :],
    ]
    if first == last:
        inner = Part(parts[first], spans)
        # A split stays for its other fields, so a slice in place of this one would add a call.
        return _sliced(graph, inner) if op_name(call) or _is_whole(graph, inner) else None
    if last - first + 1 == len(parts) or not op_name(call) or graph.user_count(outer.whole) > 1:
        return None
    shape = graph.shape(joined)
    shape[axis] = size(starts[last + 1] - starts[first])
    return _sliced(
        graph, Part(with_operands(joined, relax.Tuple(parts[first : last + 1])), spans), shape
    )


@rule(SLICE, of=PAD)
def slice_of_pad(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """pad(x, (a, b))[a : a + len(x)] = x"""
    outer = part_of(graph, call)
    if outer is None or (padded := graph.producer(outer.whole, PAD)) is None:
        return None
    x, before = padded.args[0], widths(padded)[::2]
    spans = [
        span._replace(start=size(span.start - n))
        for span, n in zip(outer.spans, before, strict=True)
    ]
    is_inside = all(
        at_most(graph, 0, span.start) and at_most(graph, span.end, n)
        for span, n in zip(spans, graph.shape(x), strict=True)
    )
    return _sliced(graph, Part(x, spans)) if is_inside else None


@rule(CONCAT)
def empty_parts(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """concat(empty, x) = x"""
    parts, axis = _parts_of(graph, call)
    kept = [each for each in parts if not equal(graph.shape(each)[axis], 0)]
    return _joined(call, kept) if 0 < len(kept) < len(parts) else None


@rule(CONCAT, of=CONCAT)
def concat_of_concat(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """concat(concat(x, y), z) = concat(x, y, z)"""
    parts, axis = _parts_of(graph, call)
    for at, part in enumerate(parts):
        if (inner := sole_producer(graph, part, CONCAT)) is not None:
            own, own_axis = _parts_of(graph, inner)
            if own_axis == axis and len(parts) + len(own) <= _MAX_PARTS:
                return _joined(call, [*parts[:at], *own, *parts[at + 1 :]])
    return None


@rule(CONCAT, of=[SLICE, "field"])
def adjacent_parts(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """concat(x[a:b], x[b:c]) = x[a:c]"""
    given, axis = _parts_of(graph, call)
    runs: list[tuple[Part | None, list[Any]]] = []
    for each in given:
        part = part_of(graph, graph.producer(each, SLICE, "field"))
        if runs and (longer := _extended(graph, runs[-1][0], part, axis)):
            runs[-1] = longer, [*runs[-1][1], each]
        else:
            runs.append((part, [each]))
    parts = []
    for part, run in runs:
        are_spent = all(sole_producer(graph, each, SLICE) is not None for each in run)
        is_gain = part and len(run) > 1 and (are_spent or _is_whole(graph, part))
        parts += [_sliced(graph, part)] if part and is_gain else run
    return _joined(call, parts) if len(parts) < len(given) else None


@rule(
    lambda x, a, b, fill: op.nn.pad(op.nn.pad(x, a, "constant", fill), b, "constant", fill),
    where=lambda x, a, b, call, graph: (
        is_only_used_here(graph, call)
        and len(a) == len(b) == 2 * x.ty.ndim
        and min(a + b, default=0) >= 0
    ),
)
def pad_of_pad(x: relax.Expr, a: list[int], b: list[int], fill: float) -> relax.Expr:
    """pad(pad(x, a), b) = pad(x, a + b), with one constant"""
    return op.nn.pad(x, [*map(sum, zip(a, b, strict=True))], "constant", fill)


@rule(lambda x, axis: op.flip(op.flip(x, axis), axis))
def flip_of_flip(x: relax.Expr) -> relax.Expr:
    """flip(flip(x)) = x"""
    return x


@rule(TAKE, of=["literal", "relax.arange"])
def take_of_range(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """take(x, arange(a, b)) = x[a:b], if that is x, or joins a slice or a pad"""
    x, sliced = call.args[0], take_as_slice(call, graph)
    # Alone, a slice is no less work, and `Gradient` has no rule for one.
    is_gain = sliced is not None and (
        sliced.same_as(x) or graph.producer(x, SLICE, PAD) is not None
    )
    return sliced if is_gain else None


@rule(TAKE, of=["literal", "relax.arange"])
def take_as_slice(call: relax.Call, graph: RuleGraph) -> relax.Expr | None:
    """take(x, arange(a, b)) = x[a:b]"""
    (x, indices), axis = call.args, _axis(graph, call)
    if (counted := graph.producer(indices, "relax.arange")) is not None:
        start, _, step = map(size, counted.args)
    elif (known := graph.constant(indices)) is not None and known.ndim == 1 and known.size:
        steps = np.unique(np.diff(known.astype("int64")))
        start, step = int(known[0]), int(steps[0]) if len(steps) == 1 else int(not len(steps))
    else:
        return None
    if type(step) is not int or step < 1:
        return None
    spans = [Span(0, n) for n in graph.shape(x)]
    span, n = Span(start, graph.shape(indices)[0], step), spans[axis].length
    # A narrow dtype could wrap around within the range.
    fits = graph.dtype(indices) == "int64" or (
        type(n) is int and n <= np.iinfo(graph.dtype(indices)).max
    )
    spans[axis] = span
    is_inside = fits and at_most(graph, 0, start) and at_most(graph, span.end, n)
    return _sliced(graph, Part(x, spans)) if is_inside else None


def _are_known_indices(i: relax.Expr, j: relax.Expr, call: relax.Call, graph: RuleGraph) -> bool:
    first, second = graph.constant(i), graph.constant(j)
    if first is None or second is None or first.ndim != 1 or graph.user_count(call.args[0]) > 1:
        return False
    return bool(np.isin(second, range(len(first))).all())


@rule(
    lambda x, i, j, axis, mode, other_mode: op.take(op.take(x, i, axis, mode), j, axis, other_mode),
    where=_are_known_indices,
)
def take_of_take(
    x: relax.Expr, i: relax.Expr, j: relax.Expr, axis: int, mode: str, graph: RuleGraph
) -> relax.Expr:
    """take(take(x, i), j) = take(x, i[j]), for constant indices"""
    return op.take(x, const(graph.constant(i)[graph.constant(j)], graph.dtype(i)), axis, mode)


def widths(pad: relax.Call) -> list[int]:
    """Before and after each axis. TVM takes a shorter list to be for the last ones."""
    given = [*map(int, pad.attrs.pad_width)]
    if len(given) != 2 * pad.ty.ndim or min(given, default=0) < 0:
        raise NoMatch
    return given


def fill_of(pad: relax.Call) -> str | None:
    """The constant that it pads with, in a form that tells the two zeros apart."""
    return float(pad.attrs.pad_value).hex() if pad.attrs.pad_mode == "constant" else None


def bounds(graph: RuleGraph, call: relax.Call) -> list[tuple[int, Size, Size, Size]]:
    """The axis, begin, end and step of each cut of a `strided_slice`, as they are written."""
    listed, begins, ends, *steps = ([*map(size, graph.fields(each))] for each in call.args[1:])
    if {*map(type, listed)} - {int}:
        raise NoMatch
    cut = axes(graph, listed, call.args[0])
    if len({*cut}) < len(cut):
        raise NoMatch
    return [*zip(cut, begins, ends, steps[0] if steps else [1] * len(cut), strict=True)]


def part_of(graph: RuleGraph, value: Any) -> Part | None:
    """What a slice, or a field of a split, holds."""
    if value is None:
        return None
    if op_name(value) == SLICE:
        x = value.args[0]
        spans = [Span(0, n) for n in graph.shape(x)]
        for axis, *ends in bounds(graph, value):
            if not (span := _span(graph, spans[axis].length, value.attrs.assume_inbound, *ends)):
                return None
            spans[axis] = span
        return Part(x, spans)
    if (split := graph.producer(whole_of(value), _SPLIT)) is None:
        return None
    x, axis = split.args[0], _axis(graph, split)
    fields = getattr(split.ty, "fields", ())
    lengths = [graph.shape(relax.Var("field", ty))[axis] for ty in fields]
    spans = [Span(0, n) for n in graph.shape(x)]
    # Indices that are out of order or out of range give parts that do not add up.
    if not lengths or not equal(size(sum(lengths)), spans[axis].length):
        return None
    spans[axis] = Span(size(sum(lengths[: value.index])), lengths[value.index])
    return Part(x, spans)


def _span(
    graph: RuleGraph, n: Size, is_inbound: bool, begin: Size, end: Size, step: Size
) -> Span | None:
    def clipped(at: Size) -> Size:
        if is_inbound:
            is_outside = type(at) is int and (at < 0 or (type(n) is int and at > n))
            return None if is_outside else at
        if type(at) is int and at < 0:
            at = max(n + at, 0) if type(n) is int else size(n + at)
        if at_most(graph, n, at) or equal(at, 2**63 - 1):
            return n
        return at if at_most(graph, 0, at) and at_most(graph, at, n) else None

    begin, end = clipped(begin), clipped(end)
    if begin is None or end is None or type(step) is not int or step < 1:
        return None
    if type(begin) is type(end) is int:
        return Span(begin, len(range(begin, end, step)), step) if begin < end else None
    is_ordered = is_inbound or at_most(graph, begin, end)
    return Span(begin, size(end - begin)) if step == 1 and is_ordered else None


def _extended(graph: RuleGraph, left: Part | None, right: Part | None, axis: int) -> Part | None:
    if not left or not right or not graph.same(left.whole, right.whole):
        return None
    first, second = left.spans[axis], right.spans[axis]
    others = (
        pair for at, pair in enumerate(zip(left.spans, right.spans, strict=True)) if at != axis
    )
    if not (first.step == second.step == 1 and equal(first.end, second.start)):
        return None
    spans = [*left.spans]
    spans[axis] = Span(first.start, size(first.length + second.length))
    return Part(left.whole, spans) if all(all_equal(*pair) for pair in others) else None


def _is_whole(graph: RuleGraph, part: Part) -> bool:
    return _sliced(graph, part) is part.whole


def _sliced(graph: RuleGraph, part: Part, shape: list[Size] | None = None) -> relax.Expr:
    shape = graph.shape(part.whole) if shape is None else shape
    cuts = [
        (axis, span.start, span.end, span.step)
        for axis, (span, n) in enumerate(zip(part.spans, shape, strict=True))
        if not (equal(span.start, 0) and equal(span.length, n))
    ]
    if not cuts:
        return part.whole
    listed, begins, ends, steps = map(list, zip(*cuts, strict=True))
    is_static = {*map(type, (*begins, *ends, *(shape[axis] for axis in listed)))} == {int}
    strides = None if {*steps} == {1} else steps
    return relax.op.strided_slice(part.whole, listed, begins, ends, strides, not is_static)


def _parts_of(graph: RuleGraph, concat: relax.Call) -> tuple[list[Any], int]:
    parts = graph.fields(concat.args[0])
    if concat.attrs.axis is None or not parts:
        raise NoMatch
    return parts, axes(graph, concat.attrs.axis, parts[0])[0]


def _joined(concat: relax.Call, parts: list[relax.Expr]) -> relax.Expr:
    return parts[0] if len(parts) == 1 else with_operands(concat, relax.Tuple(parts))


def _axis(graph: RuleGraph, call: relax.Call) -> int:
    listed = axes(graph, call.attrs.axis, call.args[0])
    if len(listed) != 1:
        raise NoMatch
    return listed[0]


RULES = [
    slice_of_slice,
    slice_of_concat,
    slice_of_pad,
    empty_parts,
    concat_of_concat,
    adjacent_parts,
    pad_of_pad,
    flip_of_flip,
    take_of_range,
    take_of_take,
]
