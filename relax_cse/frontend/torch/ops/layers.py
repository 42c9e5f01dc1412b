"""Matrix products, attention, norms and recurrent layers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from relax_cse.frontend.tensors import layers, layout, recurrent, reductions
from relax_cse.frontend.tensors.arithmetic import maximum, rsqrt, sigmoid, tanh, where, wide
from relax_cse.frontend.tensors.layers import linear, matmul
from relax_cse.frontend.tensors.recurrent import Cell
from relax_cse.frontend.tensors.tensor import Tensor, equal
from relax_cse.frontend.torch.registry import cast, converts
from relax_cse.support.errors import Refusal


@converts("matmul mm bmm mv dot")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b)


@converts("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(wide(x), wide(weight), None if bias is None else wide(bias)).astype(x.dtype)


@converts("addmm addmv baddbmm")
def _add_product(c: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any, out: str) -> Tensor:
    """A `beta` of 0 drops `c`, even its NaNs."""
    result = matmul(wide(a), wide(b))
    result = result if alpha == 1 else result * cast(alpha, result.dtype)
    if beta != 0:
        result += wide(c) if beta == 1 else wide(c) * cast(beta, result.dtype)
    return result.astype(out)


@converts("addbmm")
def _add_products(c: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any, out: str) -> Tensor:
    inner = a.shape[0] * a.shape[2]
    wide_a = layout.reshape(layout.permute(a, [1, 0, 2]), [a.shape[1], inner])
    tall_b = layout.reshape(b, [inner, b.shape[2]])
    return _add_product(c, wide_a, tall_b, beta=beta, alpha=alpha, out=out)


def _rowwise(function: Any, x: Tensor, axis: int, half_to_float: bool, /, *, out: str) -> Tensor:
    rows = layout.reshape(x.astype(out), x.shape or [1])
    return layout.reshape(function(rows, axis), x.shape)


converts("_softmax")(functools.partial(_rowwise, layers.softmax))
converts("_log_softmax")(functools.partial(_rowwise, layers.log_softmax))


@converts("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: Any,
    enable_gqa: bool,
) -> Tensor:
    q, k, v = wide(query), wide(key), wide(value)
    if enable_gqa:
        k, v = (_repeat_heads(each, q.shape[-3]) for each in (k, v))
    factor = rsqrt(cast(q.shape[-1], "float64")) if scale is None else scale
    scores = matmul(q, layout.move_axis(k, -1, -2)) * cast(factor, q.dtype)
    if is_causal:
        is_past = layout.positions(scores.shape, -1) <= layout.positions(scores.shape, -2)
        scores = where(is_past, scores, -math.inf)
    if mask is not None:
        is_flags = mask.dtype == "bool"
        scores += where(mask, 0, cast(-math.inf, q.dtype)) if is_flags else mask.astype(q.dtype)
    weights = layers.softmax(scores, -1)
    if mask is not None:  # a row that sees nothing gives zeros
        is_hidden = equal(scores, -math.inf).astype("int8")
        is_blind = reductions.amin(is_hidden, [-1], True).astype("bool")
        weights = where(is_blind, 0, weights)
    if dropout:
        weights = layers.dropout(weights, cast(dropout, "float32"))[0]
    return matmul(weights, v).astype(query.dtype)


def _repeat_heads(x: Tensor, heads: Any) -> Tensor:
    *batch, own, length, width = x.shape
    spread = layout.broadcast_to(
        layout.unsqueeze(x, -3), [*batch, own, heads // own, length, width]
    )
    return layout.reshape(spread, [*batch, heads, length, width])


@converts("native_layer_norm")
def _layer_norm(x: Tensor, shape: Sequence[Any], weight: Any, bias: Any, epsilon: float) -> Any:
    moments = functools.cache(lambda: layers.moments(wide(x), range(-len(shape), 0), epsilon))
    result = layers.layer_norm(x, -len(shape), weight, bias, epsilon)
    return result, lambda: moments()[0].astype(x.dtype), lambda: moments()[1].astype(x.dtype)


@converts("group_norm")
def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, epsilon: float, cudnn: bool) -> Any:
    return layers.group_norm(x, groups, weight, bias, epsilon)


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    epsilon: float,
) -> Any:
    """The momentum concerns only training."""
    none = layout.empty([0], x.dtype)
    return layers.batch_norm(x, mean, variance, weight, bias, epsilon), none, none


def _recurrent(
    cell: Callable[[recurrent.Projection, Any], Cell],
    x: Tensor,
    initial: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    /,
) -> Any:
    if train and dropout and depth > 1:
        raise Refusal("dropout between its layers is not supported")
    initial = [initial] if isinstance(initial, Tensor) else initial
    directions = [False, True] if bidirectional else [False]
    each = len(weights) // (depth * len(directions))
    x = layout.move_axis(x, int(batch_first), 0)
    states: list[list[Tensor]] = []
    for _ in range(depth):
        outputs = []
        for backwards in directions:
            index = len(states)
            first, second, *rest = weights[index * each :][:each]
            early, late, *projection = rest if has_biases else (None, None, *rest)
            step = cell(recurrent.projection(second, late), projection[0] if projection else None)
            state = [layout.row(part, index) for part in initial]
            output, last = recurrent.run(step, linear(x, first, early), state, backwards)
            outputs.append(output)
            states.append(last)
        x = layout.concat(outputs, 2)
    lasts = (layout.stack(parts, 0) for parts in zip(*states, strict=True))
    return layout.move_axis(x, 0, int(batch_first)), *lasts


_CELLS: dict[str, Callable[[recurrent.Projection, Any], Cell]] = {
    "rnn_tanh": lambda hidden, _: recurrent.plain(hidden, tanh),
    "rnn_relu": lambda hidden, _: recurrent.plain(hidden, lambda x: maximum(x, 0)),
    "gru": lambda hidden, _: recurrent.gru(hidden, "rzn", [sigmoid, tanh], resets_late=True),
    "lstm": lambda hidden, p: recurrent.lstm(hidden, "ifco", [sigmoid, tanh, tanh], None, p),
}
for _name, _cell in _CELLS.items():
    converts(f"relax_cse.{_name}")(functools.partial(_recurrent, _cell))
