"""Writes a file whole, or not at all."""

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from relax_cse.support.errors import explained
from relax_cse_launch.supervisor import announce


@contextlib.contextmanager
def replacing(name: str) -> Iterator[Path]:
    """Gives a path to write to. It takes the place of `name` if the block ends well.

    Files written under that path and a further suffix go beside `name`: all of them, or none.
    """
    path = Path(os.path.realpath(name))  # so that a link stays a link
    with explained(f"cannot write {name}"):
        if path.exists() and not path.is_file():  # such as /dev/null
            yield path
            return
        with tempfile.TemporaryDirectory(prefix=".relax-cse-", dir=path.parent) as scratch:
            announce("scratch", scratch)
            # TVM tells a library's format by its extension.
            partial = Path(scratch, "partial" + Path(name).suffix.lower())
            yield partial
            if path.exists():
                shutil.copymode(path, partial)
            moves = {
                each: Path(os.path.realpath(name + each.name.removeprefix(partial.name)))
                for each in Path(scratch).glob(f"{glob.escape(partial.name)}.*")
            }
            _move(moves, partial, path)


def _move(companions: dict[Path, Path], partial: Path, path: Path) -> None:
    for each in *companions, partial:
        with each.open("rb") as written:
            os.fsync(written.fileno())
    with contextlib.ExitStack() as undo:
        for new, place in companions.items():
            if place.is_file():
                undo.callback(place.replace(f"{new}.old").replace, place)
            undo.callback(new.replace(place).unlink)
        partial.replace(path)
        undo.pop_all()


def write_text(name: str, text: str) -> None:
    with replacing(name) as path:
        path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
