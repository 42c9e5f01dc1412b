"""Times a build beside other runtimes, and TVM's stock build. Each counts with its fastest call."""

import contextlib
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tvm

from relax_cse.backend import description, targets
from relax_cse.check import peers
from relax_cse.runtime import threads
from relax_cse.runtime.model import Model
from relax_cse.support.isolation import isolated

Seconds = dict[str, float]  # for one call, by runtime

_ROUNDS, _ROUND_SECONDS = 5, 0.1
_PAUSE = 0.15  # for the threads of the last runtime to stop spinning
_TIMEOUT = 3600.0


def beside_peers(ours: Any, device: Any, inputs: dict[str, Any], onnx: Path | None) -> Seconds:
    """Our build takes turns with each runtime that can run the file `onnx`."""

    def in_turns() -> Iterator[Seconds]:
        jobs = {"relax_cse": _job(ours, device, inputs)}
        for name, make in peers.RUNTIMES.items() if onnx and device == tvm.cpu() else ():
            with contextlib.suppress(Exception):  # it is not installed, or does not take the file
                (job := make(onnx, inputs, threads.default_count()))()  # type: ignore[arg-type]
                jobs[name] = job
        yield _fastest(jobs)

    return _apart(in_turns, device)


def of_stock(mod: tvm.IRModule, target: Any, device: Any, inputs: dict[str, Any]) -> Seconds:
    """On a CPU, raises `ChildError` if what `tvm.compile` gives does not run."""

    def stock() -> Iterator[Seconds]:
        described = description.attached(mod, description.facts_of(mod, targets.resolve(target)))
        yield _fastest({"stock": _job(tvm.compile(described, target), device, inputs)})

    return _apart(stock, device)


def _job(executable: Any, device: Any, inputs: dict[str, Any]) -> peers.Job:
    model = Model(executable, device.type)

    def job() -> Any:
        model.reset()  # or a cache would fill up
        return model.run(inputs)

    return job


def _apart(work: Callable[[], Iterator[Seconds]], device: Any) -> Seconds:
    """A stock build may crash. But a GPU cannot be used after a fork."""
    return [*(isolated(work, _TIMEOUT) if device == tvm.cpu() else work())][-1]


def _fastest(jobs: dict[str, peers.Job]) -> Seconds:
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(_ROUNDS):
        for name, job in jobs.items():
            time.sleep(_PAUSE * (len(jobs) > 1))
            end = time.perf_counter() + _ROUND_SECONDS
            while time.perf_counter() < end:
                times[name].append(timeit.timeit(job, number=1))
    return {name: min(each) for name, each in times.items()}
