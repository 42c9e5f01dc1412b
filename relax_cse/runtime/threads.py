"""Sizes TVM's pool of threads. Each thread that runs kernels has a pool of its own."""

import itertools
import os

import tvm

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
    tvm.get_global_func("runtime.config_threadpool")(_SHARE_THESE_CORES, count, [*map(str, listed)])
