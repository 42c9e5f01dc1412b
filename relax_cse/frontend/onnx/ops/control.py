"""If, Loop and Scan."""

from collections.abc import Sequence
from typing import Any

from relax_cse.frontend.onnx.registry import Node, Subgraph, converts
from relax_cse.frontend.tensors import control, layout, sizes, values
from relax_cse.frontend.tensors.control import Step
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor, constant, held
from relax_cse.support.errors import NeedsNumber, Refusal


@converts("If")
def _if(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return (*control.branch(values.truth(condition), then_branch.run, else_branch.run),)


@converts("Loop")
def _loop(most: Any = None, starts: Any = None, *initial: Any, body: Subgraph) -> tuple[Any, ...]:
    count = sizes.LARGEST if most is None else sizes.maximum(values.integer(most), 0)
    kept = len(initial)

    def step(index: Dim, state: Sequence[Any]) -> Step:
        scalars = zip((constant(index, "int64"), constant(True)), body.ranks, strict=False)
        goes_on, *results = body.run(*(layout.reshape(x, [1] * n) for x, n in scalars), *state)
        return Step(results[:kept], results[kept:], goes_on)

    if all(isinstance(each, Tensor) for each in initial):
        state, outputs = control.loop(count, initial, step, starts)
        return *state, *outputs
    # A sequence is a Python list, so a loop that carries one is unrolled.
    last, rows = Step(initial, (), starts), []
    for index in range(int(count)):
        if last.goes_on is not None and not int(values.truth(last.goes_on)):
            break
        if index > control.MAX_UNROLLED:
            raise NeedsNumber(f"it carries a sequence for over {control.MAX_UNROLLED} steps")
        last = step(index, last.state)
        rows.append(last.outputs)
    return *last.state, *(layout.stack(column, 0) for column in zip(*rows, strict=True))


@converts("Scan")
def _scan(
    *inputs: Tensor,
    body: Subgraph,
    node: Node,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> tuple[Tensor, ...]:
    if node.version < 9:
        raise Refusal("the Scan of opset 8 is not supported")
    kept = len(inputs) - num_scan_inputs
    scanned = []
    for index, x in enumerate(inputs[kept:]):
        x = layout.move_axis(x, scan_input_axes[index] if scan_input_axes else 0, 0)
        scanned.append(
            layout.flip(x, 0) if scan_input_directions and scan_input_directions[index] else x
        )
    count = scanned[0].shape[0]
    scanned = [held(x, (count, *x.shape[1:])) for x in scanned]

    def step(index: Dim, state: list[Tensor]) -> Step:
        results = body.run(*state, *(layout.row(x, index) for x in scanned))
        return Step(results[:kept], results[kept:])

    state, outputs = control.loop(count, inputs[:kept], step)
    for index, x in enumerate(outputs):
        x = layout.flip(x, 0) if scan_output_directions and scan_output_directions[index] else x
        state.append(layout.move_axis(x, 0, scan_output_axes[index] if scan_output_axes else 0))
    return (*state,)
