"""Does the work in a child process.

TVM crashes on some bad input, and does not heed Ctrl-C while it computes. The parent can report the
one, act on the other, and remove whatever the child had half written.
"""

import contextlib
import os
import shutil
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection

from relax_cse_launch.child import Child

BAD_INPUT = 2
_to_parent: Connection | None = None


def announce(kind: str, text: str) -> None:
    """Tell the parent of the current "step", or of a "scratch" folder to remove at the end."""
    if _to_parent is not None:
        _to_parent.send((kind, text))


def supervised(work: Callable[[], int]) -> int:
    if not hasattr(os, "fork"):
        return work()
    stops = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)  # until each side is ready for them
    received: list[int] = []

    def serve(to_parent: Connection) -> int:
        global _to_parent
        _to_parent = to_parent
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)
        return work()

    def stop(number: int, _: object) -> None:
        received.append(number)
        child.kill()

    with contextlib.closing(Child(serve, BAD_INPUT)) as child:
        for number in stops:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, stop)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)
        # It is left unreaped, so that `stop` cannot kill another process that has its number.
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        signal.pthread_sigmask(signal.SIG_BLOCK, stops)
        status, step = child.wait(), _clean_up(child.messages)
    return status if status >= 0 else _report(received[0] if received else -status, stops, step)


def _clean_up(messages: Connection) -> str:
    """Remove the child's scratch folders, and give the last step that it began."""
    step = "starting"
    with contextlib.suppress(EOFError):
        while messages.poll():  # not to the end: a process that the child started may hold it open
            kind, text = messages.recv()
            if kind == "scratch":
                shutil.rmtree(text, ignore_errors=True)
            else:
                step = text
    return step


def _report(number: int, stops: set[signal.Signals], step: str) -> int:
    if sys.stderr.isatty():
        sys.stderr.write("\r\x1b[2K\x1b[?25h")  # the spinner had hidden the cursor
    if number in stops:
        print("relax-cse: interrupted", file=sys.stderr)
        return 128 + number
    what = (
        "the process was killed, perhaps for lack of memory,"
        if number == signal.SIGKILL
        else (f"TVM crashed ({signal.strsignal(number)})")
    )
    print(f"relax-cse: error: {what} while {step}", file=sys.stderr)
    return BAD_INPUT
