"""Timing, and tables to print it in."""

import gc
import time
import tracemalloc
from collections.abc import Callable, Sequence


def best_seconds(
    jobs: Sequence[Callable[[], object]],
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """The fastest run of each job. They take turns, so that all meet the same quiet spells."""
    times: list[list[float]] = [[] for _ in jobs]
    gc.collect()
    for _ in range(rounds):
        for job, record in zip(jobs, times, strict=True):
            start = clock()
            job()
            record.append(clock() - start)
    return [*map(min, times)]


def best_seconds_in_bursts(jobs: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """As `best_seconds`, for jobs whose threads spin for a while after their work.

    Each turn is a pause, for the last job's threads to go to sleep, and then a burst of runs.
    A job that takes over a second gets two turns.
    """
    times: list[list[float]] = [[] for _ in jobs]
    for turn in range(rounds):
        for job, record in zip(jobs, times, strict=True):
            if turn >= 2 and min(record) > 1:
                continue
            time.sleep(0.15)
            end = time.perf_counter() + 0.2
            while (start := time.perf_counter()) < end:
                job()
                record.append(time.perf_counter() - start)
    return [*map(min, times)]


def peak_bytes(job: Callable[[], object]) -> int:
    """The most memory that Python and NumPy hold at once for `job`."""
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def header(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
