"""Matrix products, activations, norms and random draws."""

from collections.abc import Sequence
from typing import Any

from tvm import relax, tirx

from relax_cse.frontend.tensors import broadcasting, layout, reductions
from relax_cse.frontend.tensors.arithmetic import rsqrt, where, widened
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor, emit, held, stretched
from relax_cse.support.errors import Refusal


@widened
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == "bool":
        return matmul(a.astype("int32"), b.astype("int32")).astype("bool")
    if 0 in (a.ndim, b.ndim):
        raise Refusal("a scalar is not a matrix")
    if b.ndim == 1:
        return layout.squeeze(matmul(a, layout.unsqueeze(b, 1)), -1)
    if a.ndim == 1:
        return layout.squeeze(matmul(layout.unsqueeze(a, 0), b), -2)
    batch = broadcasting.common_shape(a.shape[:-2], b.shape[:-2])
    inner = b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]
    a, b = (stretched(each, (*batch, *each.shape[-2:])) for each in (a, b))
    a, b = held(a, (*a.shape[:-1], inner)), held(b, (*b.shape[:-2], inner, b.shape[-1]))
    if 0 in a.shape or 0 in b.shape:
        return layout.full((*batch, a.shape[-2], b.shape[-1]), 0, a.dtype)
    return emit(relax.op.matmul(a.expr, b.expr))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weight` has a row for each output."""
    result = matmul(x, layout.permute(weight, range(weight.ndim)[::-1]))
    return result if bias is None else result + bias


@widened
def softmax(x: Tensor, axis: int) -> Tensor:
    return x if 0 in x.shape else emit(relax.op.nn.softmax(x.expr, x.axis(axis)))


@widened
def log_softmax(x: Tensor, axis: int) -> Tensor:
    return x if 0 in x.shape else emit(relax.op.nn.log_softmax(x.expr, x.axis(axis)))


@widened
def gelu(x: Tensor, approximate: str) -> Tensor:
    ops = {"none": relax.op.nn.gelu, "tanh": relax.op.nn.gelu_tanh}
    return emit(option("approximate", approximate, ops)(x.expr))


def option(name: str, value: Any, known: dict[Any, Any]) -> Any:
    if value not in known:
        raise Refusal(f"{name}={value!r} is not supported")
    return known[value]


def moments(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean, and one over the standard deviation, with the axes kept."""
    return reductions.mean(x, axes, True), rsqrt(reductions.variance(x, axes, True) + epsilon)


@widened
def layer_norm(
    x: Tensor, axis: int, weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> Tensor:
    """Over the axes from `axis` on."""
    axes, inner = [*range(x.axis(axis), x.ndim)], x.shape[x.axis(axis) :]
    if 0 in x.shape:
        return x
    if not all(isinstance(size, int) for size in inner) or x.dtype != "float32":
        mean, scale = moments(x, axes, epsilon)
        return affine((x - mean) * scale, weight, bias)
    if any(each is not None and each.shape != inner for each in (weight, bias)):
        return affine(layer_norm(x, axis, None, None, epsilon), weight, bias)
    gamma = layout.full(inner, 1, x.dtype) if weight is None else weight.astype(x.dtype)
    beta = layout.full(inner, 0, x.dtype) if bias is None else bias.astype(x.dtype)
    return emit(relax.op.nn.layer_norm(x.expr, gamma.expr, beta.expr, axes, epsilon))


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight.astype(x.dtype)
    return x if bias is None else x + bias.astype(x.dtype)


def per_channel(values: Tensor | None, x: Tensor) -> Any:
    """A vector, shaped to run along axis 1 of `x`."""
    if values is None:
        return None
    return layout.along(held(values.astype(x.dtype), x.shape[1:2]), 1, x.ndim)


@widened
def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> Tensor:
    grouped = layout.reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    mean, scale = moments(grouped, range(2, grouped.ndim), epsilon)
    normal = layout.reshape((grouped - mean) * scale, x.shape)
    return affine(normal, per_channel(weight, x), per_channel(bias, x))


@widened
def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
) -> Tensor:
    scale = affine(rsqrt(per_channel(variance, x) + epsilon), per_channel(weight, x), None)
    return affine(x - per_channel(mean, x), scale, per_channel(bias, x))


def random(kind: str, shape: Sequence[Dim], dtype: str) -> Tensor:
    """Standard "normal" or "uniform" values, drawn on each call by TVM's generator for CPUs."""
    if dtype not in ("float32", "float64") and kind == "uniform":
        raise Refusal(f"uniform draws of {dtype} could be rounded up to their excluded end")
    if 0 in shape:
        return layout.empty(shape, dtype)
    ty = relax.TensorType(current().shape(shape), "float32")
    ends = [tirx.FloatImm("float64", each) for each in (0, 1)]
    return emit(relax.call_dps_packed(f"tvm.contrib.random.{kind}", ends, ty)).astype(dtype)


@widened
def _dropped(x: Tensor, kept: Tensor, rate: Tensor) -> Tensor:
    return x * where(kept, 1 / (1 - rate), 0).astype(x.dtype)


def dropout(x: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """The result in training mode, and which elements it keeps. `rate` is a float32."""
    kept = random("uniform", x.shape, "float32") >= rate
    return _dropped(x, kept, rate), kept
