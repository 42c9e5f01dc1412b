"""Runs a job in a child process, under caps on memory and time. It needs Linux."""

import multiprocessing
import resource
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Failure(Exception):
    """The job raised an error, crashed or reached a cap."""


class Cost(NamedTuple):
    seconds: float  # of processor time
    bytes: int  # by which resident memory rose, at its peak


def in_child(job: Callable[[], T], seconds: int, memory: int) -> T:
    """The child is forked, so it starts with all that the caller has built."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work() -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        try:
            sender.send(job())
        except Failure as failure:
            sender.send(failure)
        except Exception as error:
            sender.send(Failure(f"{type(error).__name__}: {error}"[:200]))

    child = context.Process(target=work)
    child.start()
    sender.close()
    try:
        result = receiver.recv()
    except EOFError:
        child.join()
        is_late = child.exitcode == -signal.SIGXCPU
        result = Failure(f"over {seconds} s" if is_late else f"crashed with code {child.exitcode}")
    child.join()
    if isinstance(result, Failure):
        raise result
    return result


def measured(job: Callable[[], T]) -> tuple[T, Cost]:
    """Unlike `tracemalloc`, this sees what TVM allocates too."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    # Under a cap on processor time, the clock of the whole process only moves in ticks.
    before, start = _peak(), time.thread_time()
    result = job()
    return result, Cost(time.thread_time() - start, _peak() - before)


def _peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
