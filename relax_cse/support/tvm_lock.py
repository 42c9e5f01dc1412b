"""Lets one thread at a time into the parts of TVM that are not safe for two.

TVM's Python code keeps the current block builder, and the tag of the op that it is lowering, in
globals. A second thread would make a build fail, and so a fold or a fusion be missed. Its C++ and
LLVM take locks, which a child that was forked meanwhile would wait on for ever.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

_lock = threading.RLock()


@contextlib.contextmanager
def building() -> Iterator[None]:
    with _lock:
        yield


def _renew() -> None:
    """A child inherits the lock, but not the thread that would release it."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew)
