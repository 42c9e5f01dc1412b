"""Sizes TVM's pool of threads. Each thread that runs kernels has a pool of its own."""

import ctypes
import functools
import itertools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from . import native

T = TypeVar("T")

_SHARE_THESE_CORES = -3  # TVM's mode in which every worker may run on any of the listed cores


def check(threads: object) -> None:
    if threads is not None and (type(threads) is not int or threads < 1):
        raise ValueError(f"threads must be None or an integer from 1 up, not {threads!r}")


def _cores() -> list[int]:
    is_known = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0) if is_known else range(os.cpu_count() or 1))


def default_count() -> int:
    return int(os.environ.get("TVM_NUM_THREADS") or 0) or len(_cores())


def configure(threads: int | None) -> None:
    """Left alone, TVM takes half of the machine's cores, and pins itself to the first of them."""
    cores, count = _cores(), threads or default_count()
    listed = itertools.islice(itertools.cycle(cores), max(count, len(cores)))  # one for each worker
    native.function("runtime.config_threadpool")(_SHARE_THESE_CORES, count, [*map(str, listed)])


class Runner:
    """Runs jobs for one caller at a time, and never gives the caller's own thread a pool.

    Such a pool would outlast the call, and would end a forked child with an abort.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._helpers: dict[int, ThreadPoolExecutor] = {}  # by process

    def run(self, is_quick: bool, job: Callable[..., T], *arguments: Any) -> tuple[T, float]:
        """Its result, and the seconds that it took. A quick job is not worth waking a thread."""
        if (is_quick or self._count == 1) and (concurrency := _concurrency()):
            get, limit = concurrency
            before = get()
            limit(1)
            try:
                return _timed(job, arguments)
            finally:
                limit(before)
        if (process := os.getpid()) not in self._helpers:
            self._helpers[process] = ThreadPoolExecutor(1, "relax_cse", configure, (self._count,))
        return self._helpers[process].submit(_timed, job, arguments).result()


def _timed(job: Callable[..., T], arguments: tuple[Any, ...]) -> tuple[T, float]:
    start = time.perf_counter()
    return job(*arguments), time.perf_counter() - start


@functools.cache
def _concurrency() -> tuple[Any, Any] | None:
    """TVM's getter and setter of this thread's limit, at which a parallel loop needs no pool."""
    native.load()
    try:
        symbols = ctypes.PyDLL(None)
        return (
            symbols["_ZN3tvm7runtime9threading14MaxConcurrencyEv"],
            symbols["_ZN3tvm7runtime9threading17SetMaxConcurrencyEi"],
        )
    except (AttributeError, OSError, TypeError):
        return None
