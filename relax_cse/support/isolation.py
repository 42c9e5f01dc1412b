"""Runs a job in a child process, so that a crash in compiled code cannot take the caller along."""

import faulthandler
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

_STACK_BYTES = 64 << 20  # TVM's passes recurse


class ChildError(Exception):
    """The job raised, crashed or ran out of time. The message reads on from a subject."""


def isolated(job: Callable[[], Iterable[T]], timeout: float) -> Iterator[T]:
    """What `job` yields, with at most `timeout` seconds for each item.

    The child is forked, so it has the packed functions that the caller has registered.
    """
    reader, writer = Pipe(duplex=False)
    _flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of threads, which `_child` minds
        pid = os.fork()
    if pid == 0:
        _child(job, writer)
    writer.close()
    status = None
    try:
        while reader.poll(timeout):
            try:
                kind, item = reader.recv()
            except (EOFError, OSError):
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
                raise ChildError(f"crashed with {cause}") from None
            if kind == "done":
                return
            if kind == "error":
                raise ChildError(f"raised {item}")
            yield item
        raise ChildError(f"took more than {timeout:g} seconds")
    finally:
        reader.close()
        if status is None:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"


def _child(job: Callable[[], Iterable[Any]], writer: Connection) -> NoReturn:
    def work() -> None:
        last: tuple[str, Any] = "done", None
        try:
            for item in job():
                writer.send(("item", item))
        except Exception as error:
            last = "error", describe(error)
        _flush()
        writer.send(last)

    try:
        faulthandler.disable()
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # the parent reports it
        # The workers of TVM's pool are gone after a fork, and a launch would wait on them for
        # ever. But each thread has a pool of its own, so a new thread starts a new one.
        threading.stack_size(_STACK_BYTES)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    finally:
        os._exit(0)


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        if stream is not None:
            stream.flush()
