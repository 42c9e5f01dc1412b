"""Where the time of a call goes, kernel by kernel."""

import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.table import Table
from tvm import relax

from relax_cse.backend.cpu.kernels.flops import flops
from relax_cse.backend.executable import Executable
from relax_cse.runtime import threads as pools
from relax_cse.runtime.arguments import checked, placed
from relax_cse.runtime.library import opened
from relax_cse.support.tables import as_text, table

# At least. Each launch counts with its fastest, and new threads take a while to find their cores.
_ROUNDS, _SECONDS = 5, 0.5


class KernelTime(NamedTuple):
    name: str  # which lists the ops that it was made from
    shape: tuple[int, ...]  # of its result
    launches: int
    seconds: float  # of all those
    flops: float


@dataclass(frozen=True)
class Profile:
    kernels: tuple[KernelTime, ...]  # the slowest first

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.kernels)

    def __str__(self) -> str:
        return as_text(kernel_table(self))


def kernel_table(found: Profile) -> Table:
    rows = [
        (
            each.name,
            " x ".join(map(str, each.shape)),
            each.launches,
            f"{1e3 * each.seconds:.3f}",
            f"{each.seconds / found.seconds:.1%}",
            f"{each.flops / each.seconds / 1e9:.1f}",
        )
        for each in found.kernels
    ]
    return table(("Kernel", "Result", "Launches", "Time (ms)", "Share", "GFLOP/s"), rows)


def profile(
    executable: Executable,
    inputs: Mapping[str, Any],
    threads: int | None = None,
    *,
    weights: Mapping[str, Any] | None = None,
) -> Profile:
    """Time each kernel within whole calls, so that it finds the caches as it does in use.

    Args:
        executable: What `build` returns.
        inputs, threads, weights: As for `Model`.
    """
    if not isinstance(executable, Executable):
        raise TypeError(f"only what `build` returns can be profiled, not {executable!r}")
    pools.check(threads)
    library = opened(executable)
    device = library.device_named()
    library = library.given(weights, device)
    arguments = [placed(*each, device) for each in checked(library.model.inputs, inputs)]
    kernels = {var.name_hint: each for var, each in executable._kernels.functions_items()}
    times: defaultdict[tuple[tuple[str, Any], int], list[float]] = defaultdict(list)
    launches: list[tuple[str, Any]] = []
    start = 0.0

    def watch(_: Any, name: str, is_before: bool, __: Any, *args: Any) -> None:
        nonlocal start
        if name in kernels:
            device.sync()
            if not is_before:
                times[launches[-1], len(launches)].append(time.perf_counter() - start)
                return
            launches.append((name, tuple(tuple(getattr(x, "shape", None) or ()) for x in args)))
            numbers[launches[-1]] = [getattr(x, "shape", x) for x in args]
            start = time.perf_counter()

    numbers: dict[tuple[str, Any], list[Any]] = {}
    machine, untimed = (relax.VirtualMachine(library.module, device) for _ in range(2))
    machine.set_instrument(watch)
    with ThreadPoolExecutor(1, "relax_cse", pools.configure, (threads,)) as thread:
        rounds, end = 0, time.perf_counter() + _SECONDS
        while (rounds := rounds + 1) <= _ROUNDS or time.perf_counter() < end:
            state = thread.submit(library.initial_state, untimed, device).result()
            launches.clear()
            thread.submit(
                library.bound(machine, library.description.function, device), *arguments, *state
            ).result()
    best: defaultdict[tuple[str, Any], list[float]] = defaultdict(list)
    for ((name, shapes), _), seconds in times.items():
        best[name, shapes].append(min(seconds))
    found = (
        KernelTime(
            name,
            shapes[-1],
            len(each),
            sum(each),
            len(each) * flops(kernels[name], numbers[name, shapes]),
        )
        for (name, shapes), each in best.items()
    )
    return Profile(tuple(sorted(found, key=lambda each: -each.seconds)))
