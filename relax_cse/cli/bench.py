"""Times a build: kernel by kernel, or beside TVM's stock build and other runtimes."""

import contextlib
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tvm

from relax_cse.backend import description, targets
from relax_cse.check import peers
from relax_cse.check.inputs.generation import UnknownTypeError, generate
from relax_cse.cli.errors import InputError
from relax_cse.cli.render.terminal import Terminal
from relax_cse.runtime import threads
from relax_cse.runtime.arguments import checked
from relax_cse.runtime.model import Model
from relax_cse.support.isolation import ChildError, isolated
from relax_cse.support.tables import table

_ROUNDS, _ROUND_SECONDS = 5, 0.1
_PAUSE = 0.15  # for the threads of the last runtime to stop spinning
_TIMEOUT = 3600.0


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
    is_cpu = device == tvm.cpu()

    def built(executable: Any) -> peers.Job:
        model = Model(executable, device.type)

        def job() -> Any:
            model.reset()  # or a cache would fill up
            return model.run(inputs)

        return job

    def in_turns() -> Iterator[dict[str, float]]:
        jobs = {"relax_cse": built(ours)}
        for name, make in peers.RUNTIMES.items() if onnx and is_cpu else ():
            with contextlib.suppress(Exception):  # it is not installed, or does not take the file
                (job := make(onnx, inputs, threads.default_count()))()  # type: ignore[arg-type]
                jobs[name] = job
        yield _fastest(jobs)

    def stock() -> Iterator[dict[str, float]]:
        described = description.attached(mod, description.facts_of(mod, targets.resolve(target)))
        yield _fastest({"stock": built(tvm.compile(described, target))})

    def timed(job: Callable[[], Iterator[dict[str, float]]]) -> dict[str, float]:
        # A stock build may crash. But a GPU cannot be used after a fork.
        return [*(isolated(job, _TIMEOUT) if is_cpu else job())][-1]

    seconds: dict[str, Any] = {"stock": None}
    with terminal.step("timing our build"):
        seconds |= timed(in_turns)
    try:
        with terminal.step("timing the stock build"):
            seconds |= timed(stock)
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


def _fastest(jobs: dict[str, peers.Job]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(_ROUNDS):
        for name, job in jobs.items():
            time.sleep(_PAUSE * (len(jobs) > 1))
            end = time.perf_counter() + _ROUND_SECONDS
            while time.perf_counter() < end:
                times[name].append(timeit.timeit(job, number=1))
    return {name: min(each) for name, each in times.items()}
