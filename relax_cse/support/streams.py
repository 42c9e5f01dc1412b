"""Keeps libraries from printing. TVM writes to the descriptors, and loggers hold on to streams."""

import contextlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import IO, Any

_ONE_AT_A_TIME = threading.RLock()  # the descriptors belong to the whole process
# A child of a fork inherits the lock but not the thread that would release it.
os.register_at_fork(after_in_child=lambda: globals().update(_ONE_AT_A_TIME=threading.RLock()))


@contextlib.contextmanager
def silence() -> Iterator[None]:
    with (
        open(os.devnull, "w", encoding="utf-8", errors="ignore") as void,
        _redirected(1, void),
        _redirected(2, void),
        contextlib.redirect_stdout(void),
        contextlib.redirect_stderr(void),
    ):
        yield


@contextlib.contextmanager
def without_lines(noise: bytes) -> Iterator[None]:
    """Hold back stderr during the block, and then pass on the lines that do not have `noise`."""
    with _ONE_AT_A_TIME, tempfile.TemporaryFile() as held:
        try:
            with _redirected(2, held):
                yield
        finally:
            held.seek(0)
            os.write(2, b"".join(line for line in held if noise not in line))


@contextlib.contextmanager
def _redirected(descriptor: int, file: IO[Any]) -> Iterator[None]:
    with _ONE_AT_A_TIME:
        _flush()
        saved = os.dup(descriptor)
        try:
            os.dup2(file.fileno(), descriptor)
            yield
        finally:
            _flush()
            os.dup2(saved, descriptor)
            os.close(saved)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
