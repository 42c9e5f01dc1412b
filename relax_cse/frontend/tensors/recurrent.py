"""The cells of recurrent layers, and their run over a sequence of any length."""

import functools
from collections.abc import Callable, Sequence

from relax_cse.frontend.tensors import control, layout
from relax_cse.frontend.tensors.arithmetic import where
from relax_cse.frontend.tensors.layers import linear
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor, held

Activation = Callable[[Tensor], Tensor]
Projection = Callable[[Tensor], Tensor]  # of an input or a state, to a block for each gate
# From the projected input of one step and the state, to the next, whose first part is the output.
Cell = Callable[[Tensor, Sequence[Tensor]], list[Tensor]]

_UNROLLED = 16  # steps in one pass of the loop, which costs as much as several of them


def projection(weight: Tensor, bias: Tensor | None) -> Projection:
    return lambda x: linear(x, weight, bias)


def run(
    cell: Cell, x: Tensor, state: Sequence[Tensor], backwards: bool, lengths: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """`x` is (time, batch, gates). Past its length, a sequence keeps its state and gives zeros."""
    count = x.shape[0]

    # For each step, its input, and which sequences have not ended.
    series = [x]
    if lengths is not None:
        series.append(
            layout.unsqueeze(lengths.astype("int64"), 1) > layout.along(layout.iota(count), 0, 3)
        )

    def advance(
        old: Sequence[Tensor], given: Tensor, is_live: Tensor | None = None
    ) -> control.Step:
        new = cell(given, old)
        if is_live is None:
            return control.Step(new, new[:1])
        kept = [where(is_live, a, b) for a, b in zip(new, old, strict=True)]
        return control.Step(kept, [where(is_live, new[0], 0)])

    def block(done: Dim, size: int, index: Dim, now: Sequence[Tensor]) -> control.Step:
        """`size` steps. Their outputs are in the order of the steps."""
        first = done + index * size
        start = count - first - size if backwards else first
        rows = [
            *zip(
                *(layout.rows(layout.narrow(each, 0, start, size)) for each in series), strict=True
            )
        ]
        outputs = []
        for given in rows[::-1] if backwards else rows:
            now, (output,), _ = advance(now, *given)
            outputs.append(output)
        return control.Step(now, [layout.stack(outputs, 0)])

    last, parts = [held(s, (x.shape[1], s.shape[1])) for s in state], []
    blocks, rest = count // _UNROLLED, count % _UNROLLED
    for done, size, repeats in (0, _UNROLLED, blocks), (count - rest, 1, rest):
        if repeats != 0 or (count == 0 and size == 1):
            last, (outputs,) = control.loop(repeats, last, functools.partial(block, done, size))
            parts.append(layout.reshape(outputs, [repeats * size, x.shape[1], state[0].shape[1]]))
    outputs = layout.concat(parts, 0)
    return layout.flip(outputs, 0) if backwards else outputs, last


def gates(x: Tensor, order: str, axis: int = -1) -> dict[str, Tensor]:
    """Equal parts of `x`, each under a letter of `order`."""
    parts = layout.split(x, [x.shape[axis] // len(order)] * len(order), axis)
    return dict(zip(order, parts, strict=True))


def plain(hidden: Projection, f: Activation) -> Cell:
    return lambda x, state: [f(x + hidden(state[0]))]


def gru(
    hidden: Projection, order: str, activations: Sequence[Activation], resets_late: bool
) -> Cell:
    """`order` has r for the reset gate, z for the update gate and n for the candidate."""
    f, g = activations

    def cell(x: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (h,) = state
        now, past = gates(x, order), gates(hidden(h), order)
        reset, update = f(now["r"] + past["r"]), f(now["z"] + past["z"])
        recalled = reset * past["n"] if resets_late else gates(hidden(reset * h), order)["n"]
        return [(1 - update) * g(now["n"] + recalled) + update * h]

    return cell


def lstm(
    hidden: Projection,
    order: str,
    activations: Sequence[Activation],
    peepholes: dict[str, Tensor] | None = None,
    narrowing: Tensor | None = None,
    couples_gates: bool = False,
) -> Cell:
    """`order` has i, f and o for the input, forget and output gates, and c for the candidate."""
    f, g, h = activations

    def cell(x: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        sums = gates(x + hidden(state[0]), order)

        def gate(name: str, memory: Tensor) -> Tensor:
            return f(sums[name] if peepholes is None else sums[name] + peepholes[name] * memory)

        admit = gate("i", state[1])
        keep = 1 - admit if couples_gates else gate("f", state[1])
        memory = keep * state[1] + admit * g(sums["c"])
        output = gate("o", memory) * h(memory)
        return [output if narrowing is None else linear(output, narrowing), memory]

    return cell
