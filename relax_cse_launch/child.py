"""The one way to start a child process. It is here because the command needs it before TVM."""

import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe


class Child:
    """A fork of this process that runs `work`, and exits with the status that `work` returns.

    `work` is given the other end of `messages`.
    """

    def __init__(self, work: Callable[[Connection], int], failure: int = 1) -> None:
        self.messages, to_parent = Pipe()
        self._status: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            status = failure
            try:
                self.messages.close()
                status = work(to_parent)
            finally:
                os._exit(status)
        to_parent.close()

    def close(self) -> None:
        self.messages.close()
        self.kill()
        self.wait()

    def kill(self) -> None:
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        """The exit status, or minus the number of the signal that ended it."""
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status
