"""Tells the time of a build, beside TVM's stock build and other runtimes."""

from pathlib import Path
from typing import Any

import tvm

from relax_cse.backend import description, targets
from relax_cse.check import timing
from relax_cse.check.inputs.generation import generate
from relax_cse.check.inputs.values import UnknownTypeError
from relax_cse.cli.errors import InputError
from relax_cse.cli.render.terminal import Terminal
from relax_cse.runtime.arguments import checked
from relax_cse.support.isolation import ChildError
from relax_cse.support.tables import table


def inputs_for(
    mod: tvm.IRModule, given: dict[str, Any] | None, terminal: Terminal
) -> dict[str, Any]:
    """Those that the user gave, or generated ones. Either way, their shapes are told."""
    if (name := description.entry(mod)) is None:
        raise InputError("there is no public function to time")
    ports = tuple(description.ports(mod[name])[0])
    try:
        values = (
            next(generate(mod, name, 0, {})).arguments[: len(ports)]
            if given is None
            else [value for _, value in checked(ports, given)]
        )
    except UnknownTypeError as error:
        raise InputError(f"cannot time `{name}`: {error}") from None
    inputs = {port.name: value for port, value in zip(ports, values, strict=True)}
    shapes = (f"{key} {[*x.shape]}" for key, x in inputs.items() if hasattr(x, "shape"))
    terminal.say(f"Timing `{name}` with {', '.join(shapes) or 'no tensors'}")
    return inputs


def compare(
    mod: tvm.IRModule,
    ours: Any,
    target: Any,
    inputs: dict[str, Any],
    onnx: Path | None,
    terminal: Terminal,
) -> dict[str, Any]:
    """The seconds for a call of each, in its best round. None if the stock build does not run."""
    device = tvm.device(targets.resolve(target).get_target_device_type())
    if not device.exist:
        raise InputError(f"--bench needs the device that it was built for, and found no {device}")
    seconds: dict[str, Any] = {"stock": None}
    with terminal.step("timing our build"):
        seconds |= timing.beside_peers(ours, device, inputs, onnx)
    try:
        with terminal.step("timing the stock build"):
            seconds |= timing.of_stock(mod, target, device, inputs)
    except ChildError as error:
        terminal.say(f"The stock build could not be timed: it {str(error)[:300]}")
    labels = {"stock": "tvm.compile", "relax_cse": "relax-cse"}
    rows = [
        (labels.get(name, name), f"{1e3 * each:.3f}", f"{each / seconds['relax_cse']:.2f}")
        for name, each in seconds.items()
        if each is not None
    ]
    terminal.say()
    terminal.show(table(("Runtime", "Call (ms)", "Over ours"), rows))
    return seconds
