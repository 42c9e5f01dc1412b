"""Runs a job in a child process, so that a crash in compiled code cannot take the caller along."""

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from relax_cse.support.tvm_lock import building
from relax_cse_launch.child import Child

T = TypeVar("T")

_STACK_BYTES = 64 << 20  # TVM's passes recurse


class ChildError(Exception):
    """The job raised, crashed or ran out of time. The message reads on from a subject."""


def isolated(job: Callable[[], Iterable[T]], timeout: float, is_quiet: bool = False) -> Iterator[T]:
    """What `job` yields, with at most `timeout` seconds for each item.

    The child is forked, so it has the packed functions that the caller has registered. If it
    `is_quiet`, what it prints is dropped.
    """
    with building():
        child = Child(lambda to_parent: _serve(job, to_parent, is_quiet))
    with child:
        while child.messages.poll(timeout):
            try:
                kind, item = child.messages.recv()
            except (EOFError, OSError):
                status = child.wait()
                cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
                raise ChildError(f"crashed with {cause}") from None
            if kind == "done":
                return
            if kind == "error":
                raise ChildError(f"raised {item}")
            yield item
        raise ChildError(f"took more than {timeout:g} seconds")


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"


def _serve(job: Callable[[], Iterable[Any]], to_parent: Connection, is_quiet: bool) -> int:
    def work() -> None:
        last: tuple[str, Any] = "done", None
        try:
            for item in job():
                to_parent.send(("item", item))
        except Exception as error:
            last = "error", describe(error)
        to_parent.send(last)

    faulthandler.disable()
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # the parent reports it
    if is_quiet:
        for descriptor in 1, 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    # The parent's streams hold its unwritten text, and may be locked by one of its threads. They
    # are kept, since to finalise them would flush them.
    _inherited = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = (
        open(descriptor, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        for descriptor in (1, 2)
    )
    # The workers of TVM's pool are gone after a fork, and a launch would wait on them for ever.
    # But each thread has a pool of its own, so a new thread starts a new one.
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    return 0
