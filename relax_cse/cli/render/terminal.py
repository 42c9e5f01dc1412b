"""The two output streams: data on stdout, and words on stderr."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from rich.console import Console, RenderableType
from rich.text import Text

from relax_cse.support.tables import plain
from relax_cse_launch.supervisor import announce


class _Pipe(io.FileIO):
    """A reader that has had enough, such as `head`, must change neither the work nor the status."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


class Terminal:
    """While it is open, whatever else writes to either stream is dropped, or sent to stderr.

    TVM, the importers and the user's own script all print, and would spoil the data.
    """

    def __init__(self, shows_all: bool = False) -> None:
        self._exit = contextlib.ExitStack()
        rest = os.dup(2) if shows_all else os.devnull
        self._rest = self._exit.enter_context(open(rest, "w", 1, "utf-8", "ignore"))  # noqa: SIM115
        self.last_step = "starting"
        self._data = self._take(1, "stdout", encoding="utf-8")
        words = self._take(2, "stderr", errors="backslashreplace")
        # A table that is piped must not be cut to fit a screen.
        width = None if words.isatty() else 1000
        self._console = Console(file=words, width=width, highlight=False, markup=False, emoji=False)

    def __enter__(self) -> "Terminal":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # a failure to write has been reported
            self._exit.close()

    def _take(self, number: int, name: str, **text: Any) -> TextIO:
        getattr(sys, name).flush()
        own: TextIO = self._exit.enter_context(
            io.TextIOWrapper(io.BufferedWriter(_Pipe(os.dup(number), "w")), **text)
        )
        self._exit.callback(os.dup2, own.fileno(), number)
        os.dup2(self._rest.fileno(), number)
        self._exit.enter_context(getattr(contextlib, f"redirect_{name}")(self._rest))
        return own

    @property
    def data_is_seen(self) -> bool:
        """Whether stdout is a screen."""
        return self._data.isatty()

    def data(self, text: str) -> None:
        self.stream([text])

    def stream(self, pieces: Iterable[str]) -> None:
        """As `data`, for a text that is too large to hold whole."""
        self._data.writelines(pieces)
        print(file=self._data, flush=True)

    def json(self, value: object) -> None:
        self.data(json.dumps(value, indent=2))

    def show(self, table: RenderableType) -> None:
        self._console.print(table)

    def say(self, text: str = "", style: str = "") -> None:
        self._console.print(plain(text, style), soft_wrap=True)

    def error(self, text: str) -> None:
        line = Text.assemble(("relax-cse: error: ", "bold red"), plain(text))
        self._console.print(line, soft_wrap=True)

    @contextlib.contextmanager
    def step(self, doing: str) -> Iterator[None]:
        self.last_step = doing
        announce("step", doing)
        with contextlib.ExitStack() as stack:
            if self._console.is_terminal:
                stack.enter_context(self._console.status(plain(doing)))
            yield
