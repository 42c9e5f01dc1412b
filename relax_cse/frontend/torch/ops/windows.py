"""Convolutions and pooling."""

import functools
from collections.abc import Sequence
from typing import Any

from relax_cse.frontend.tensors import indexing, layout, reductions, sizes, windows
from relax_cse.frontend.tensors.arithmetic import wide
from relax_cse.frontend.tensors.tensor import Tensor
from relax_cse.frontend.tensors.windows import Window
from relax_cse.frontend.torch.registry import converts


def _each(rank: int, given: Any) -> list[Any]:
    """One number stands for all axes."""
    listed = [*given] if isinstance(given, Sequence) else [given]
    return listed * rank if len(listed) == 1 else listed


def _sliding(rank: int, kernel: Any, stride: Any, dilation: Any, padding: Any, ceil: bool) -> Any:
    columns = (_each(rank, each) for each in (kernel, stride or kernel, dilation, padding))
    return [Window(int(k), int(s), int(d), p, p, ceil) for k, s, d, p in zip(*columns, strict=True)]


@converts("convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Tensor:
    found = _sliding(weight.ndim - 2, weight.shape[2:], stride, dilation, padding, False)
    if not transposed:
        return windows.convolve(x, weight, bias, found, groups)
    pairs = zip(found, _each(len(found), output_padding), strict=True)
    found = [each._replace(after=each.after - extra) for each, extra in pairs]
    return windows.convolve_transposed(x, weight, bias, found, groups)


def _max_pool(
    rank: int, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool, /
) -> Any:
    found, plane = _sliding(rank, kernel, stride, dilation, padding, ceil), x.shape[-rank:]

    def places() -> Tensor:
        return windows.max_pool_places(
            x, found, layout.reshape(layout.iota(sizes.product(plane)), plane)
        )

    return windows.max_pool(x, found), places


def _average_pool(
    rank: int,
    x: Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    counts_padding: bool,
    divisor: int | None,
    /,
) -> Tensor:
    found = _sliding(rank, kernel, stride, 1, padding, ceil)
    exact = wide(x) if x.is_float else x.astype("float64")
    if divisor is None:
        return windows.average_pool(exact, found, counts_padding).astype(x.dtype)
    return (windows.window_sum(exact, found) / divisor).astype(x.dtype)


def _adaptive_max_pool(x: Tensor, counts: Sequence[Any]) -> Any:
    """The last axis goes first, so that of equal values the first in memory wins."""
    plane = x.shape[-len(counts) :]
    origins = layout.broadcast_to(layout.reshape(layout.iota(sizes.product(plane)), plane), x.shape)
    for axis, count in reversed([*enumerate(counts, x.ndim - len(counts))]):
        places, _ = windows.adaptive_windows(x.shape[axis], count)
        x, origins = (indexing.take_within(each, places, axis) for each in (x, origins))
        best = reductions.arg_extreme(x, axis + 1, largest=True, keep=True)
        origins = layout.squeeze(indexing.take_along(origins, best, axis + 1), axis + 1)
        x = reductions.amax(x, [axis + 1])
    return x, origins


for _rank in 2, 3:
    converts(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    converts(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    converts(f"adaptive_max_pool{_rank}d")(_adaptive_max_pool)
    converts(f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d")(
        lambda x, counts, *, rank=_rank: windows.adaptive_average_pool(x, _each(rank, counts))
    )
