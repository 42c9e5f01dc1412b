"""Ops that make, move and cut tensors. Known elements stay known through them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax, tirx

from relax_cse.frontend.tensors import broadcasting, sizes
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import (
    Operand,
    Tensor,
    axis_of,
    compute,
    constant,
    elements,
    emit,
    held,
    is_foldable,
    like,
    stretched,
)
from relax_cse.support.errors import Refusal


def replaced(shape: Sequence[Dim], axis: int, *new: Dim) -> tuple[Dim, ...]:
    return (*shape[:axis], *new, *shape[axis + 1 :])


def empty(shape: Sequence[Dim], dtype: str) -> Tensor:
    """A tensor that has no elements. Many of TVM's ops mistake a size of 0."""
    if all(isinstance(size, int) for size in shape):
        return constant(np.zeros([*map(int, shape)]), dtype)
    return emit(relax.op.zeros(current().shape(shape), dtype))


def _moved(
    shape: Sequence[Dim], fold: Callable[..., Any], make: Callable[[], Tensor], *operands: Tensor
) -> Tensor:
    dtype = operands[0].dtype
    if 0 in shape:
        return empty(shape, dtype)
    if is_foldable(shape, *operands):
        is_plain = all(each.is_constant for each in operands)
        return constant(fold(*(x.known if is_plain else elements(x) for x in operands)), dtype)
    return held(make(), shape)


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """One size may be -1. A size of 0 means 0."""
    shape, message = tuple(shape), f"{[*x.shape]} cannot be reshaped to {[*shape]}"
    if -1 in shape:
        others = sizes.product(size for size in shape if size != -1)
        current().require(int(shape.count(-1) == 1 and others != 0), message)
        shape = replaced(shape, shape.index(-1), x.size // others)
    if shape == x.shape:
        return x
    for size in shape:
        current().require(sizes.less_equal(0, size), message)
    current().require(sizes.equal(sizes.product(shape), x.size), message)
    if x.is_constant and all(isinstance(size, int) for size in shape):
        return constant(x.known.reshape(shape))

    def make() -> Tensor:
        spelt = current().shape(shape)
        are_products = all(len(sizes.terms(size)) == 1 for size in (*x.shape, *shape))
        if are_products and sizes.product(shape) == x.size:
            return emit(relax.op.reshape(x.expr, spelt))
        # TVM must analyse the op's kernel to find that it is a view, and may fail on these sizes.
        view = current().bind(relax.op.memory.view(x.expr, spelt))
        return Tensor(tuple(shape), x.dtype, view)

    return _moved(shape, lambda a: a.reshape(shape), make, x)


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    rank, rest = x.ndim + len(axes), iter(x.shape)
    new = {axis_of(axis, rank) for axis in axes}
    if len(new) < len(axes):
        raise Refusal(f"the axes {[*axes]} name one axis twice")
    return reshape(x, [1 if axis in new else next(rest) for axis in range(rank)])


def squeeze(x: Tensor, *axes: int) -> Tensor:
    gone = {*map(x.axis, axes)}
    x = held(x, [1 if axis in gone else size for axis, size in enumerate(x.shape)])
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


def squeeze_units(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Drop those of `axes` whose size is 1. A rank cannot vary, so a symbol must not be 1."""
    for size in (x.shape[axis] for axis in axes if x.shape[axis] != 1):
        message = f"a dynamic size of 1 would change the rank. Fix `{size}` with --shape"
        current().require(1 - sizes.equal(size, 1), message)
    return squeeze(x, *(axis for axis in axes if x.shape[axis] == 1))


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to run along `axis` when it is broadcast to `rank` axes."""
    return reshape(x, [x.size, *[1] * (rank - 1 - axis)])


def permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    order = [*map(x.axis, axes)]
    if sorted(order) != [*range(x.ndim)]:
        raise Refusal(f"{[*axes]} is not an order of {x.ndim} axes")
    if order == sorted(order):
        return x
    shape = [x.shape[axis] for axis in order]
    return _moved(
        shape, lambda a: a.transpose(order), lambda: emit(relax.op.permute_dims(x.expr, order)), x
    )


def unpermute(x: Tensor, axes: Sequence[int]) -> Tensor:
    return permute(x, [axes.index(axis) for axis in range(x.ndim)])


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != x.axis(source)]
    order.insert(x.axis(destination), x.axis(source))
    return permute(x, order)


def broadcast_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    for size in shape:
        current().require(sizes.less_equal(0, size), f"the shape {[*shape]} has a negative size")
    message = f"{[*x.shape]} cannot be broadcast to {[*shape]}"
    current().require(int(x.ndim <= len(shape)), message)
    for have, want in zip(x.shape[::-1], shape[::-1], strict=False):
        if broadcasting.may_repeat(have, want):
            current().require(sizes.either(sizes.equal(have, want), sizes.equal(have, 1)), message)
    x = stretched(x, shape)
    if x.shape == tuple(shape):
        return x
    return _moved(
        shape,
        lambda a: np.broadcast_to(a, [*map(int, shape)]).copy(),
        lambda: emit(relax.op.broadcast_to(x.expr, current().shape(shape))),
        x,
    )


def broadcast(*tensors: Tensor) -> list[Tensor]:
    shape = broadcasting.common_shape(*(each.shape for each in tensors))
    return [broadcast_to(each, shape) for each in tensors]


def full(shape: Sequence[Dim], value: Operand, dtype: str) -> Tensor:
    scalar = value.astype(dtype) if isinstance(value, Tensor) else constant(value, dtype)
    return broadcast_to(reshape(scalar, ()), shape)


def iota(count: Dim) -> Tensor:
    """0, 1, 2 and so on."""
    if is_foldable([count]):
        return constant(np.arange(int(count)), "int64")
    return emit(relax.op.arange(0, current().spell(count), 1, "int64"))


def progression(steps: Tensor, start: Tensor, delta: Tensor) -> Tensor:
    """`start + steps * delta`, with no op for a start of 0 or a delta of 1."""
    steps = steps if delta.is_constant and delta.known == 1 else steps * delta
    return steps if start.is_constant and start.known == 0 else steps + start


def positions(shape: Sequence[Dim], axis: int) -> Tensor:
    """Each element's index along `axis`, in a tensor that broadcasts to `shape`."""
    return along(iota(shape[axis]), axis % len(shape), len(shape))


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    axis, first = tensors[0].axis(axis), tensors[0]
    parts = [held(x, replaced(first.shape, axis, *x.shape[axis : axis + 1])) for x in tensors]
    parts = [x for x in parts if x.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    return _moved(
        replaced(first.shape, axis, sum(x.shape[axis] for x in parts)),
        lambda *arrays: np.concatenate(arrays, axis),
        lambda: emit(relax.op.concat([x.expr for x in parts], axis)),
        *parts,
    )


def stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return concat([unsqueeze(each, axis) for each in tensors], axis)


def narrow(x: Tensor, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Tensor:
    """`count` elements from `start` on, all of which the caller knows to exist."""
    axis = x.axis(axis)
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    shape = replaced(x.shape, axis, count)

    def make() -> Tensor:
        if isinstance(step, int) and step > 0:
            first, end = current().spell(start), current().spell(start + (count - 1) * step + 1)
            if all(isinstance(each, int) for each in (start, count)):
                return emit(relax.op.strided_slice(x.expr, [axis], [first], [end], [step], True))
        return compute("slice", shape, element, x, start, step)

    def element(at: Any, data: Any, first: Any, stride: Any) -> Any:
        return data(*replaced(at, axis, first + at[axis] * stride))

    def fold(array: Any) -> Any:
        return array.take(int(start) + np.arange(int(count)) * int(step), axis)

    is_fixed = isinstance(start, int) and isinstance(step, int)
    return _moved(shape, fold, make, x) if is_fixed or 0 in shape else make()


def row(x: Tensor, index: Dim, axis: int = 0) -> Tensor:
    """The slice at `index`, which the caller knows to exist, without that axis."""
    return squeeze(narrow(x, axis, index, 1), axis)


def rows(x: Tensor) -> list[Tensor]:
    """All slices along the first axis, from one kernel, so that their users' kernels are alike."""
    count = int(x.shape[0])
    if count < 2 or x.known is not None or 0 in x.shape:
        return [row(x, index) for index in range(count)]
    parts = current().bind(relax.op.split(x.expr, count, 0))
    return [squeeze(emit(relax.TupleGetItem(parts, index)), 0) for index in range(count)]


def slice_axis(x: Tensor, axis: int, start: Dim, end: Dim, step: Dim = 1) -> Tensor:
    """As in Python: a negative bound counts from the end, and one beyond either end is clamped."""
    return narrow(x, axis, *slice_range(x.shape[x.axis(axis)], start, end, step), step)


def slice_range(size: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim]:
    """The first index of a slice, and how many there are."""
    current().require(1 - sizes.equal(step, 0), "the step of a slice is 0")
    backwards = sizes.less(step, 0)

    def clamped(bound: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= sizes.LARGEST:
            return (size if bound > 0 else 0) - backwards
        from_end = sizes.maximum(bound + size, -backwards)
        return sizes.select(sizes.less(bound, 0), from_end, sizes.minimum(bound, size - backwards))

    first, last = clamped(start), clamped(end)
    span = sizes.maximum(sizes.select(backwards, first - last, last - first), 0)
    stride = sizes.maximum(step, -step)
    return first, (span + stride - 1) // stride


def split(x: Tensor, counts: Sequence[Dim], axis: int) -> list[Tensor]:
    size = x.shape[x.axis(axis)]
    message = f"a size of {size} cannot be split into {[*counts]}"
    for holds in (*(sizes.less_equal(0, n) for n in counts), sizes.equal(sum(counts), size)):
        current().require(holds, message)
    return [narrow(x, axis, sum(counts[:index]), count) for index, count in enumerate(counts)]


def flip(x: Tensor, axis: int) -> Tensor:
    axis = x.axis(axis)
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def tile(x: Tensor, repeats: Sequence[Dim]) -> Tensor:
    pairs = [*zip(repeats, x.shape, strict=True)]
    apart = reshape(x, [size for _, own in pairs for size in (1, own)])
    spread = broadcast_to(apart, [size for pair in pairs for size in pair])
    return reshape(spread, [count * own for count, own in pairs])


def pad(x: Tensor, widths: Sequence[tuple[Dim, Dim]], value: Operand = 0) -> Tensor:
    """`widths` are for the last axes. One that is negative cuts."""
    widths = [(0, 0)] * (x.ndim - len(widths)) + [*widths]
    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    for size in shape:
        current().require(sizes.less_equal(0, size), "negative padding cuts more than there is")
    filler = reshape(like(value, x), ())
    if all(each == (0, 0) for each in widths):
        return x
    if 0 in x.shape or 0 in shape:
        return full(shape, filler, x.dtype)
    flat = [width for pair in widths for width in pair]
    if filler.is_constant and all(isinstance(width, int) and width >= 0 for width in flat):
        if is_foldable(shape, x):
            return constant(
                np.pad(x.known, np.array(widths), constant_values=filler.known), x.dtype
            )
        if x.dtype == "float32":  # the op holds its value as a float
            return emit(relax.op.nn.pad(x.expr, flat, pad_value=float(filler.known)))

    def element(at: Any, data: Any, outside: Any, *before: Any) -> Any:
        source = [index - offset for index, offset in zip(at, before, strict=True)]
        axes = [axis for axis, pair in enumerate(widths) if pair != (0, 0)]
        inside = (tirx.all(source[axis] >= 0, source[axis] < data.shape[axis]) for axis in axes)
        return tirx.if_then_else(tirx.all(*inside), data(*source), outside())

    return compute("pad", shape, element, x, filler, *flat[::2])
