"""A process for the checks in `builds.py`, which is replaced when one of them crashes it."""

import multiprocessing
import os
import traceback

from tests.differential.builds import OURS, THEIRS

THEY_FAIL = "TVM alone fails"
_PATIENCE = 300  # seconds, for one step
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__])


class Child:
    def __init__(self):
        self._process = self._pipe = None

    def run(self, check, *args):
        """The notes of `check`. A failure while TVM alone was at work is a note too."""
        if self._process is None:
            self._pipe, other_end = _CONTEXT.Pipe()
            self._process = _CONTEXT.Process(target=_serve, args=[other_end], daemon=True)
            self._process.start()
            other_end.close()
        self._pipe.send((check, args))
        notes, turn = [], OURS
        while isinstance(message := self._receive(), str):
            if message in (THEIRS, OURS):
                turn = message
            else:
                notes.append(message)
        if message is not None and turn == OURS:
            raise message
        return notes if message is None else [*notes, THEY_FAIL]

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None

    def _receive(self):
        try:
            if self._pipe.poll(_PATIENCE):
                return self._pipe.recv()
            problem = "hung"
        except EOFError:
            problem = "crashed"
        self.close()
        return AssertionError(f"the process {problem}")


def _serve(pipe):
    os.environ["TVM_NUM_THREADS"] = "2"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # TVM warns of much that is meant
    while True:
        check, args = pipe.recv()
        try:
            for note in check(*args):
                pipe.send(note)
            pipe.send(None)
        except Exception as error:
            pipe.send(AssertionError(f"{str(error)[:2000]}\n{traceback.format_exc(-4)}"))
