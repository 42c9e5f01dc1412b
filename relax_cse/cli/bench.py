"""Times a build beside TVM's stock build of the same module."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tvm
from tvm import relax

from relax_cse.backend import description, targets
from relax_cse.check.inputs import UnknownTypeError, generate
from relax_cse.cli.errors import InputError
from relax_cse.cli.render.terminal import Terminal
from relax_cse.support.isolation import ChildError, isolated
from relax_cse.support.tables import table

_ROUNDS, _ROUND_MS = 5, 100
_TIMEOUT = 3600.0


def compare(mod: tvm.IRModule, ours: Any, target: Any, terminal: Terminal) -> dict[str, Any]:
    """The seconds for a call of each, in its best round. None if the stock build does not run."""
    if (name := description.entry(mod)) is None:
        raise InputError("there is no public function to time")
    device = tvm.device(targets.resolve(target).get_target_device_type())
    if not device.exist:
        raise InputError(f"--bench needs the device that it was built for, and found no {device}")
    try:
        arguments = next(generate(mod, name, 0, {})).arguments
    except UnknownTypeError as error:
        raise InputError(f"cannot time `{name}`: {error}") from None

    def timed(build: Callable[[], Any]) -> float:
        def job() -> Iterator[float]:
            yield _fastest(build(), name, arguments, device)

        # A stock build may crash. But a GPU cannot be used after a fork.
        return min(isolated(job, _TIMEOUT) if device == tvm.cpu() else job())

    seconds: dict[str, Any] = {"stock": None}
    with terminal.step("timing our build"):
        seconds["relax_cse"] = timed(lambda: ours)
    rows = [("relax-cse", f"{1e3 * seconds['relax_cse']:.3f}", "")]
    try:
        with terminal.step("timing the stock build"):
            seconds["stock"] = stock = timed(lambda: tvm.compile(mod, target))
        speed_up = f"{stock / seconds['relax_cse']:.1f}x"
        rows = [("tvm.compile", f"{1e3 * stock:.3f}", "1.0x"), (*rows[0][:2], speed_up)]
    except ChildError as error:
        terminal.say(f"The stock build could not be timed: it {str(error)[:300]}")
    terminal.say()
    terminal.show(table((f"Build of {name}", "Call (ms)", "Speed"), rows))
    return seconds


def _fastest(executable: Any, name: str, arguments: tuple[Any, ...], device: Any) -> float:
    def placed(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(placed, value))
        return tvm.runtime.tensor(value, device) if isinstance(value, np.ndarray) else value

    machine = relax.VirtualMachine(executable, device)
    machine.save_function(name, "timed", *placed(arguments), include_return=False)
    return float(machine.time_evaluator("timed", device, 1, _ROUNDS, _ROUND_MS)().min)
