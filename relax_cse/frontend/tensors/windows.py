"""Convolutions and pooling, over the axes after the batch and the channels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import relax, te

from relax_cse.frontend.tensors import layout, reductions, sizes
from relax_cse.frontend.tensors.arithmetic import floor_divide, isnan, minimum, where, widened
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.indexing import take_within
from relax_cse.frontend.tensors.layers import option, per_channel
from relax_cse.frontend.tensors.layout import pad, permute, reshape
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Operand, Tensor, compute, constant, emit, equal, held

_CONVOLUTIONS = {1: relax.op.nn.conv1d, 2: relax.op.nn.conv2d, 3: relax.op.nn.conv3d}


class Window(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0
    rounds_up: bool = False  # a last window may overhang, if it starts before the end's padding

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, length: Dim) -> Dim:
        slack = length + self.before + self.after - self.reach
        slack += self.stride - 1 if self.rounds_up else 0
        current().require(
            sizes.less_equal(0, slack),
            f"a size of {length} is too small for a window of {self.reach}",
        )
        count = slack // self.stride + 1
        if self.rounds_up:
            return sizes.minimum(count, (length + self.before - 1) // self.stride + 1)
        return count


@widened
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int
) -> Tensor:
    op = option("the number of spatial axes", len(windows), _CONVOLUTIONS)
    x = held(x, layout.replaced(x.shape, 1, weight.shape[1] * groups))
    counts = [each.positions(length) for each, length in zip(windows, x.shape[2:], strict=True)]
    padding = [each.before for each in windows] + [each.after for each in windows]
    if not all(isinstance(width, int) and width >= 0 for width in padding):
        x, padding = pad(x, [(each.before, each.after) for each in windows]), [0] * len(padding)
    if 0 in x.shape or 0 in weight.shape:
        result = layout.full([x.shape[0], weight.shape[0], *counts], 0, x.dtype)
    else:
        strides, dilations = [each.stride for each in windows], [each.dilation for each in windows]
        result = emit(op(x.expr, weight.expr, strides, padding, dilations, groups))
    return result if bias is None else result + per_channel(bias, result)


@widened
def convolve_transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int
) -> Tensor:
    """The padding of `windows` is cut from the result, or added to it if it is negative.

    Every `stride`-th output, a phase, is an ordinary convolution with some of the taps. So phases
    are computed as extra channels and then interleaved. No zero is inserted, among the inputs or
    among the taps, which would cost time and spread a NaN.
    """
    rank, inputs, outputs = len(windows), weight.shape[0], weight.shape[1]
    x = held(x, layout.replaced(x.shape, 1, inputs))
    spans = [-(-each.reach // each.stride) for each in windows]  # in the input
    lengths = [length + span - 1 for length, span in zip(x.shape[2:], spans, strict=True)]

    def phases(chosen: list[_Phases]) -> Tensor:
        """(batch, channel, *phases, *places), for these phases of the first axes and all others."""
        if len(chosen) < rank:
            sets = _phases(windows[len(chosen)])
            whole = layout.concat([phases([*chosen, each]) for each in sets], 2 + len(chosen))
            order = np.argsort([phase for each in sets for phase in each.numbers])
            is_sorted = (np.diff(order) == 1).all()
            return whole if is_sorted else take_within(whole, constant(order), 2 + len(chosen))
        shape = [x.shape[0], groups * outputs, *(len(each.numbers) for each in chosen), *lengths]
        if not all(each.shifts for each in chosen):
            return layout.full(shape, 0, x.dtype)
        own = weight
        for axis, each in reversed([*enumerate(chosen, 2)]):
            own = take_within(own, constant(each.taps, "int64"), axis)
        own = reshape(own, [groups, inputs // groups, *own.shape[1:]])
        own = permute(own, [0, 2, *range(3, own.ndim, 2), 1, *range(4, own.ndim, 2)])
        own = reshape(own, [-1, inputs // groups, *(len(each.shifts) for each in chosen)])
        moves = [each.window(span) for each, span in zip(chosen, spans, strict=True)]
        return reshape(convolve(x, own, None, moves, groups), shape)

    whole = permute(phases([]), [0, 1, *(at for i in range(rank) for at in (2 + rank + i, 2 + i))])
    places = (length * each.stride for length, each in zip(lengths, windows, strict=True))
    cuts = [
        (-each.before, each.reach - span * each.stride - each.after)
        for each, span in zip(windows, spans, strict=True)
    ]
    result = pad(reshape(whole, [*whole.shape[:2], *places]), cuts)
    return result if bias is None else result + per_channel(bias, result)


class _Phases(NamedTuple):
    """The phases along one axis of a transposed convolution that read the same inputs."""

    shifts: tuple[int, ...]  # how far back each tap reads, the farthest first
    numbers: list[int]
    taps: list[list[int]]  # of each phase

    def window(self, span: int) -> Window:
        farthest, nearest, count = self.shifts[0], self.shifts[-1], len(self.shifts)
        dilation = (farthest - nearest) // (count - 1) if count > 1 else 1
        return Window(count, 1, dilation, farthest, span - 1 - nearest)


def _phases(window: Window) -> list[_Phases]:
    found: dict[tuple[int, ...], _Phases] = {}
    for phase in range(window.stride):
        offsets = {tap: tap * window.dilation for tap in reversed(range(window.size))}
        taps = [tap for tap, offset in offsets.items() if offset % window.stride == phase]
        shifts = tuple(offsets[tap] // window.stride for tap in taps)
        alike = found.setdefault(shifts, _Phases(shifts, [], []))
        alike.numbers.append(phase)
        alike.taps.append(taps)
    return [*found.values()]


def unfold(x: Tensor, windows: Sequence[Window], filler: Operand = 0) -> Tensor:
    """The last axes count windows, and new ones after them run through each window."""
    rank, first = len(windows), x.ndim - len(windows)
    counts, widths = _extent(x, windows)
    shape = [*x.shape[:first], *counts, *(each.size for each in windows)]

    def element(at: Any, data: Any) -> Any:
        places = zip(windows, at[first:-rank], at[-rank:], strict=True)
        return data(*at[:first], *(i * w.stride + k * w.dilation for w, i, k in places))

    if 0 in shape:
        return layout.empty(shape, x.dtype)
    return compute("windows", shape, element, pad(x, widths, filler))


def _extent(x: Tensor, windows: Sequence[Window]) -> tuple[list[Dim], list[tuple[Dim, Dim]]]:
    """How many windows there are along each axis, and the padding that they read."""
    lengths = x.shape[x.ndim - len(windows) :]
    return (
        [each.positions(length) for each, length in zip(windows, lengths, strict=True)],
        [(each.before, each.after + (each.stride - 1) * each.rounds_up) for each in windows],
    )


def window_sum(x: Tensor, windows: Sequence[Window]) -> Tensor:
    return reductions.total(unfold(x, windows), range(-len(windows), 0))


@widened
def average_pool(x: Tensor, windows: Sequence[Window], counts_padding: bool) -> Tensor:
    sums, divisor = window_sum(x, windows), None
    for axis, each in enumerate(windows, x.ndim - len(windows)):
        length = x.shape[axis]
        low, high = (-each.before, length + each.after) if counts_padding else (0, length)
        if not each.rounds_up and (counts_padding or (each.before, each.after) == (0, 0)):
            count = layout.full([], each.size, "int64")
        else:
            starts = layout.positions(sums.shape, axis) * each.stride - each.before
            places = layout.unsqueeze(starts, -1) + layout.iota(each.size) * each.dilation
            count = reductions.total(((places >= low) & (places < high)).astype("int64"), [-1])
        divisor = count if divisor is None else divisor * count
    return sums if divisor is None else sums / divisor.astype(x.dtype)


def max_pool(x: Tensor, windows: Sequence[Window]) -> Tensor:
    rank, lowest = len(windows), reductions.lowest(x.dtype)
    counts, widths = _extent(x, windows)
    is_static = all(type(each.size) is int for each in windows)
    if not (is_static and x.ndim == rank + 2) or 0 in [*x.shape, *counts]:
        return reductions.amax(unfold(x, windows, lowest), range(-rank, 0))

    def element(at: Any, data: Any) -> Any:
        taps = [te.reduce_axis((0, each.size), f"k{axis}") for axis, each in enumerate(windows)]
        places = zip(windows, at[1:-1], taps, strict=True)
        value = data(at[0], *(i * w.stride + k * w.dilation for w, i, k in places), at[-1])
        return (reductions.extreme_reducer(1) if x.is_float else te.max)(value, axis=taps)

    # The channels come last, as in the convolutions around it, so a build drops both transposes.
    padded = permute(pad(x, widths, lowest), [0, *range(2, rank + 2), 1])
    pooled = compute("max_pool", [x.shape[0], *counts, x.shape[1]], element, padded)
    return permute(pooled, [0, rank + 1, *range(1, rank + 1)])


def max_pool_places(x: Tensor, windows: Sequence[Window], places: Tensor) -> Tensor:
    """For each window, the element of `places` that lies at its first maximum."""
    rank = len(windows)
    values, places = unfold(x, windows, reductions.lowest(x.dtype)), unfold(places, windows, -1)
    best = layout.unsqueeze(max_pool(x, windows), *range(-rank, 0))
    wins = (equal(values, best) | isnan(values)) & (places >= 0)
    return reductions.amin(where(wins, places, sizes.LARGEST), range(-rank, 0))


@widened
def adaptive_average_pool(x: Tensor, counts: Sequence[Dim]) -> Tensor:
    first = x.ndim - len(counts)
    whole = [axis for axis, count in enumerate(counts, first) if count == 1]
    x = reductions.mean(x, whole, True)
    for axis, count in enumerate(counts, first):
        if (length := x.shape[axis]) != count:
            places, inside = adaptive_windows(length, count)
            trailing = range(2, 1 + x.ndim - axis)
            picked = where(layout.unsqueeze(inside, *trailing), take_within(x, places, axis), 0)
            widths = layout.along(reductions.total(inside.astype(x.dtype), [1]), axis, x.ndim)
            x = reductions.total(picked, [axis + 1]) / widths
    return x


def adaptive_windows(length: Dim, count: Dim) -> tuple[Tensor, Tensor]:
    """A row of places for each of `count` windows that cover `length`, and which belong to it.

    A short row ends in repeats of its last place.
    """
    current().require(sizes.less(0, length), "an empty axis cannot be pooled")
    index = layout.unsqueeze(layout.iota(count), 1)
    widest = length // count + (0 if length % count == 0 else 2)
    places = floor_divide(index * length, count) + layout.iota(widest)
    last = floor_divide((index + 1) * length - 1, count)
    return minimum(places, last), places <= last
