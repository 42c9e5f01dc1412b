"""Sizes TVM's pool of threads. Each thread that runs kernels has a pool of its own."""

import itertools
import os

import tvm

_SHARE_THESE_CORES = -3  # TVM's mode in which every worker may run on any of the listed cores


def configure(threads: int | None) -> None:
    """Left alone, TVM takes half of the machine's cores, and pins itself to the first of them."""
    is_known = hasattr(os, "sched_getaffinity")
    cores = sorted(os.sched_getaffinity(0) if is_known else range(os.cpu_count() or 1))
    count = threads or int(os.environ.get("TVM_NUM_THREADS") or 0) or len(cores)
    listed = itertools.islice(itertools.cycle(cores), max(count, len(cores)))  # one for each worker
    tvm.get_global_func("runtime.config_threadpool")(_SHARE_THESE_CORES, count, [*map(str, listed)])
