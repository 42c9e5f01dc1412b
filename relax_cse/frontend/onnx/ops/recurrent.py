"""RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from relax_cse.frontend.onnx.ops.quantisation import dynamic_matmul
from relax_cse.frontend.onnx.registry import MICROSOFT, converts
from relax_cse.frontend.tensors import layout as shapes
from relax_cse.frontend.tensors import recurrent, values
from relax_cse.frontend.tensors.arithmetic import clip as clipped
from relax_cse.frontend.tensors.arithmetic import maximum, sigmoid, softplus, softsign, tanh, where
from relax_cse.frontend.tensors.layers import option
from relax_cse.frontend.tensors.recurrent import Activation, Cell, Projection
from relax_cse.frontend.tensors.tensor import Tensor
from relax_cse.support.errors import Refusal

_ACTIVATIONS: dict[str, Activation] = {
    "relu": lambda x: maximum(x, 0),
    "sigmoid": sigmoid,
    "softplus": softplus,
    "softsign": softsign,
    "tanh": tanh,
}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Weights(NamedTuple):
    """For each direction, a row for each output. With a scale, they are quantised."""

    rows: Tensor
    scale: Tensor | None = None
    zero: Any = None

    def projection(self, direction: int, bias: Tensor | None) -> Projection:
        rows = shapes.row(self.rows, direction)
        if self.scale is None:
            return recurrent.projection(rows, bias)
        scale, zero = shapes.row(self.scale, direction), shapes.row(self.zero, direction)
        return lambda x: dynamic_matmul(x, shapes.move_axis(rows, 0, 1), scale, zero, bias)


def _layer(
    cell: Callable[[int, Projection, list[Activation]], Cell],
    usual: list[str],
    inputs: Sequence[Any],
    initial: Sequence[Tensor | None],
    *,
    direction: str = "forward",
    activations: list[str] | None = None,
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    """`cell` makes that of one direction. `layout` 1 has the batch first."""
    x, w, r, b, lengths = inputs
    w, r = (each if isinstance(each, _Weights) else _Weights(each) for each in (w, r))
    directions, (_, outputs_each, width) = option("direction", direction, _DIRECTIONS), r.rows.shape
    if hidden_size not in (None, width):
        raise Refusal(f"its hidden_size is {hidden_size}, but its weights have {width}")
    names = [name.lower() for name in activations or usual * len(directions)]
    functions = [option("activations", name, _ACTIVATIONS) for name in names]
    x = shapes.move_axis(x, layout, 0)
    if lengths is not None:
        fits = (lengths >= 0) & (lengths.astype("int64") <= x.shape[0])
        values.require_all(fits, "a length exceeds that of the input")
    outputs, states = [], []
    for index, backwards in enumerate(directions):
        early, late = (
            (None, None) if b is None else shapes.split(shapes.row(b, index), [outputs_each] * 2, 0)
        )
        own = functions[index * len(usual) :][: len(usual)]
        if clip is not None:  # the gates and the candidate, and not the memory of an LSTM
            own[:2] = [_after_clip(function, clip) for function in own[:2]]
        state = [
            shapes.full([x.shape[1], width], 0, x.dtype)
            if each is None
            else shapes.row(shapes.move_axis(each, layout, 0), index)
            for each in initial
        ]
        step = cell(index, r.projection(index, late), own)
        projected = w.projection(index, early)(x)
        output, last = recurrent.run(step, projected, state, backwards, lengths)
        if lengths is not None:
            last = [where(shapes.unsqueeze(lengths > 0, 1), each, 0) for each in last]
        outputs.append(output)
        states.append(last)
    whole = shapes.stack(outputs, 1)
    lasts = (shapes.stack(parts, layout) for parts in zip(*states, strict=True))
    return shapes.move_axis(whole, 2, 0) if layout else whole, *lasts


def _after_clip(function: Activation, limit: float) -> Activation:
    return lambda x: function(clipped(x, -limit, limit))


@converts("RNN")
def _rnn(
    x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, h: Any = None, **how: Any
) -> Any:
    def cell(_: int, hidden: Projection, functions: list[Activation]) -> Cell:
        return recurrent.plain(hidden, *functions)

    return _layer(cell, ["Tanh"], [x, w, r, b, lengths], [h], **how)


@converts("GRU")
def _gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    *,
    linear_before_reset: int = 0,
    **how: Any,
) -> Any:
    def cell(_: int, hidden: Projection, functions: list[Activation]) -> Cell:
        return recurrent.gru(hidden, "zrn", functions, bool(linear_before_reset))

    return _layer(cell, ["Sigmoid", "Tanh"], [x, w, r, b, lengths], [h], **how)


@converts("LSTM")
def _lstm(
    x: Tensor,
    w: Tensor | _Weights,
    r: Tensor | _Weights,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    c: Any = None,
    p: Any = None,
    *,
    input_forget: int = 0,
    **how: Any,
) -> Any:
    def cell(index: int, hidden: Projection, functions: list[Activation]) -> Cell:
        peepholes = None if p is None else recurrent.gates(shapes.row(p, index), "iof")
        return recurrent.lstm(hidden, "iofc", functions, peepholes, None, bool(input_forget))

    return _layer(cell, ["Sigmoid", "Tanh", "Tanh"], [x, w, r, b, lengths], [h, c], **how)


@converts("DynamicQuantizeLSTM", MICROSOFT)
def _quantised_lstm(x: Tensor, w: Tensor, r: Tensor, *given: Any, **how: Any) -> Any:
    """`given` ends with a scale and a zero point for `w` and for `r`, whose rows are inputs."""
    *others, w_scale, w_zero, r_scale, r_zero = given
    early = _Weights(shapes.move_axis(w, 1, 2), w_scale, w_zero)
    return _lstm(x, early, _Weights(shapes.move_axis(r, 1, 2), r_scale, r_zero), *others, **how)
