"""Reductions and scans."""

import functools
from collections.abc import Callable
from typing import Any

from relax_cse.frontend.tensors import layout, reductions
from relax_cse.frontend.tensors.arithmetic import absolute, maximum, power, sqrt, wide
from relax_cse.frontend.tensors.sizes import product
from relax_cse.frontend.tensors.tensor import Tensor
from relax_cse.frontend.torch.registry import cast, converts


def _axes(x: Tensor, given: Any) -> list[int]:
    """None and an empty list both mean every axis. A scalar may be given an axis too."""
    listed = [given] if isinstance(given, int) else given or range(x.ndim)
    return [*listed] if x.ndim else []


def _reduce(function: Any, x: Tensor, axes: Any = None, keep: bool = False, /, *, out: str) -> Any:
    return function(x.astype(out), _axes(x, axes), keep)


for _names, _function in {
    "sum sum.dim_IntList": reductions.total,
    "prod prod.dim_int": reductions.product,
    "mean mean.dim": reductions.mean,
    "amax max": reductions.amax,
    "amin min": reductions.amin,
    "logsumexp": reductions.log_sum_exp,
}.items():
    converts(_names)(functools.partial(_reduce, _function))


def _logical(function: Any, x: Tensor, axes: Any = None, keep: bool = False, /, *, out: str) -> Any:
    return function(x.astype("bool"), [] if axes == [] else _axes(x, axes), keep).astype(out)


converts("any any.dim any.dims")(functools.partial(_logical, reductions.amax))
converts("all all.dim all.dims")(functools.partial(_logical, reductions.amin))


def _primitive(function: Any, x: Tensor, axes: Any, /, *, output_dtype: Any, out: str) -> Any:
    return function(x.astype(out), axes)


for _name, _function in {
    "sum": reductions.total,
    "prod": reductions.product,
    "amax": reductions.amax,
    "amin": reductions.amin,
}.items():
    converts(f"prims.{_name}")(functools.partial(_primitive, _function))


@converts("var.correction")
def _variance(x: Tensor, axes: Any, *, correction: Any, keepdim: bool) -> Tensor:
    exact, axes = wide(x), _axes(x, axes)
    centred = exact - reductions.mean(exact, axes, True)
    count = cast(product(x.shape[axis] for axis in axes), exact.dtype)
    freedom = maximum(count - (1 if correction is None else correction), 0)
    return (reductions.total(centred * centred, axes, keepdim) / freedom).astype(x.dtype)


@converts("var_mean.correction")
def _variance_and_mean(x: Tensor, axes: Any, *, correction: Any, keepdim: bool) -> Any:
    variance = _variance(x, axes, correction=correction, keepdim=keepdim)
    return variance, reductions.mean(x, _axes(x, axes), keepdim)


@converts("linalg_vector_norm")
def _norm(x: Tensor, order: Any, axes: Any, keep: bool, *, out: str) -> Tensor:
    sizes, how = absolute(wide(x.astype(out))), (_axes(x, axes), keep)
    if abs(order) == float("inf"):
        return (reductions.amax if order > 0 else reductions.amin)(sizes, *how).astype(out)
    if order in (0, 1):
        terms = sizes if order else sizes.astype("bool").astype(sizes.dtype)
        return reductions.total(terms, *how).astype(out)
    sums = reductions.total(sizes * sizes if order == 2 else power(sizes, order), *how)
    return (sqrt(sums) if order == 2 else power(sums, 1 / order)).astype(out)


def _arg(largest: bool, x: Tensor, axis: int | None, keep: bool, /) -> Tensor:
    if axis is not None and x.ndim:
        return reductions.arg_extreme(x, axis, largest, keep)
    place = reductions.arg_extreme(layout.reshape(x, [x.size]), 0, largest, False)
    return layout.reshape(place, [1] * x.ndim * keep)


def _extreme(largest: bool, x: Tensor, axis: int, keep: bool, /) -> Any:
    best = (reductions.amax if largest else reductions.amin)(x, _axes(x, axis), keep)
    return best, lambda: _arg(largest, x, axis, keep)


for _name, _largest in ("max", True), ("min", False):
    converts(f"arg{_name}")(functools.partial(_arg, _largest))
    converts(f"{_name}.dim")(functools.partial(_extreme, _largest))


def _scan(function: Callable[..., Tensor], x: Tensor, axis: int, /, *, out: str) -> Tensor:
    return function(x.astype(out), axis) if x.ndim else x.astype(out)


converts("cumsum")(functools.partial(_scan, reductions.cumsum))
converts("cumprod")(functools.partial(_scan, reductions.cumprod))


@converts("_cdist_forward")
def _distances(a: Tensor, b: Tensor, order: float, method: Any, *, out: str) -> Tensor:
    """The method only chooses how they are computed."""
    return _norm(layout.unsqueeze(a, -2) - layout.unsqueeze(b, -3), order, -1, False, out=out)
