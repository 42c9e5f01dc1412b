"""Runs collected tests in a forked process, which a mutant is free to spoil or crash."""

import json
import os
import signal
import time
import traceback
from typing import NamedTuple

from _pytest.runner import runtestprotocol


class Outcome(NamedTuple):
    test: str
    failure: str | None  # a traceback, CRASH or TIMEOUT
    seconds: float
    seen: list[int]  # the mutants that came into play, if they were watched


CRASH, TIMEOUT = "crash", "timeout"


def run(items, prepare, limit):
    """The outcomes of `items`, up to the first that fails.

    The child first calls `prepare` with a set for `Outcome.seen`. A test may take `limit(item)`
    seconds.
    """
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            _child(items, prepare, limit, os.fdopen(writer, "w", buffering=1))
        except BaseException:
            os.write(writer, f"{json.dumps(traceback.format_exc())}\n".encode())
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as lines:
        messages = [*map(json.loads, lines)]
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if messages and isinstance(messages[-1], str):
        raise ChildProcessError(messages[-1])
    outcomes = [Outcome(*message) for message in messages]
    if status:
        failure = TIMEOUT if status == -signal.SIGALRM else CRASH
        outcomes.append(Outcome(items[len(outcomes)].nodeid, failure, 0, []))
    return outcomes


def _child(items, prepare, limit, pipe):
    for stream in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    prepare(seen := set())
    for item, following in zip(items, [*items[1:], None], strict=True):
        seen.clear()
        signal.setitimer(signal.ITIMER_REAL, limit(item))  # with no handler, it stops C++ too
        start = time.process_time()
        reports = runtestprotocol(item, log=False, nextitem=following)
        signal.setitimer(signal.ITIMER_REAL, 0)
        failure = next((each.longreprtext for each in reports if each.failed), None)
        outcome = Outcome(item.nodeid, failure, time.process_time() - start, [*seen])
        print(json.dumps(outcome), file=pipe)
        if failure:
            return
