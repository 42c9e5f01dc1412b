"""Runs a job in a child process, so that a crash in compiled code cannot take the caller along."""

import contextlib
import faulthandler
import functools
import itertools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from relax_cse.support.tvm_lock import building
from relax_cse_launch.child import Child

T = TypeVar("T")
R = TypeVar("R")

_STACK_BYTES = 64 << 20  # TVM's passes recurse


class ChildError(Exception):
    """The job raised, crashed or ran out of time. The message reads on from a subject."""


class Remote(Generic[T]):
    """An object that `make` makes in a child, where functions are then applied to it.

    The child is forked, so it has the packed functions that the caller has registered. Each step
    may take `timeout` seconds. If it `is_quiet`, what it prints is dropped. Unless it `is_apart`,
    all is done in this process, as it must be for a GPU.
    """

    def __init__(
        self, make: Callable[[], T], timeout: float, is_quiet: bool = False, is_apart: bool = True
    ) -> None:
        self._timeout, self._is_made = timeout, False
        self._child, self._local = None, functools.cache(make)
        if is_apart:
            with building():
                self._child = Child(lambda to_parent: _serve(make, to_parent, is_quiet))

    def wait(self) -> None:
        """Until the object has been made."""
        if self._child is None:
            self._local()
        elif not self._is_made:
            self._answer(self._child)
        self._is_made = True

    def apply(self, function: Callable[..., R], *arguments: Any) -> R:
        """`function(object, *arguments)`. The function and all that passes must pickle."""
        self.wait()
        if self._child is None:
            return function(self._local(), *arguments)
        with contextlib.suppress(OSError):  # if it has died, the answer says how
            self._child.messages.send((function, arguments))
        return self._answer(self._child)  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._child is not None:
            self._child.close()

    def _answer(self, child: Child) -> Any:
        if not child.messages.poll(self._timeout):
            raise ChildError(f"took more than {self._timeout:g} seconds")
        try:
            result, error = child.messages.recv()
        except (EOFError, OSError):
            status = child.wait()
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise ChildError(f"crashed with {cause}") from None
        if error is not None:
            raise ChildError(f"raised {error}")
        return result


def isolated(job: Callable[[], Iterable[T]], timeout: float, is_quiet: bool = False) -> Iterator[T]:
    """What `job` yields in a child, with at most `timeout` seconds for each item."""
    with contextlib.closing(Remote(lambda: iter(job()), timeout, is_quiet)) as remote:
        while items := remote.apply(_next):
            yield from items


def _next(items: Iterator[T]) -> list[T]:
    return [*itertools.islice(items, 1)]


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"


def _serve(make: Callable[[], Any], to_parent: Connection, is_quiet: bool) -> int:
    def answer(step: Callable[..., Any], *arguments: Any) -> None:
        try:
            to_parent.send((step(*arguments), None))
        except Exception as error:
            to_parent.send((None, describe(error)))

    def work() -> None:
        made: list[Any] = []
        answer(lambda: made.append(make()))
        with contextlib.suppress(EOFError, OSError):  # the parent is done
            while made:
                function, arguments = to_parent.recv()
                answer(function, *made, *arguments)

    faulthandler.disable()
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # the parent reports it
    if is_quiet:
        for descriptor in 1, 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    # The parent's streams hold its unwritten text, and may be locked by one of its threads. They
    # are kept, since to finalise them would flush them.
    _inherited = sys.stdout, sys.stderr
    with contextlib.suppress(OSError):  # a daemon may have closed them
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
