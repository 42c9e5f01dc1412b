"""Does the work in a child process.

TVM crashes on some bad input, and does not heed Ctrl-C while it computes. The parent can report the
one, act on the other, and remove whatever the child had half written.
"""

import json
import os
import shutil
import signal
import sys
from collections.abc import Callable
from typing import TextIO

BAD_INPUT = 2
_to_parent: TextIO | None = None


def announce(kind: str, text: str) -> None:
    """Tell the parent of the current "step", or of a "scratch" folder to remove at the end."""
    if _to_parent is not None:
        print(json.dumps([kind, text]), file=_to_parent, flush=True)


def supervised(work: Callable[[], int]) -> int:
    if not hasattr(os, "fork"):
        return work()
    stops = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)  # until each side is ready for them
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        global _to_parent
        os.close(reader)
        _to_parent = os.fdopen(writer, "w")
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)
        status = BAD_INPUT
        try:
            status = work()
        finally:
            os._exit(status)
    os.close(writer)
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        os.kill(child, signal.SIGKILL)

    for number in stops:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # unreaped, so its number is not reused
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    step = _clean_up(reader)
    return status if status >= 0 else _report(received[0] if received else -status, stops, step)


def _clean_up(reader: int) -> str:
    """Remove the child's scratch folders, and give the last step that it began."""
    step = "starting"
    os.set_blocking(reader, False)  # a process that the child started may hold the pipe open
    with os.fdopen(reader, "rb") as pipe:
        for line in (pipe.read() or b"").splitlines():
            kind, text = json.loads(line)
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
