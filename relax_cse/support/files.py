"""Writes a file whole, or not at all."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from relax_cse.support.errors import explained
from relax_cse_launch.supervisor import announce


@contextlib.contextmanager
def replacing(name: str, explains: bool = True) -> Iterator[Path]:
    """Gives a path to write to. It takes the place of `name` if the block ends well.

    Files written beside that path go beside the file that `name` resolves to: all of them, or none.
    If it `explains`, any failure becomes an `InputError`.
    """
    with explained(f"cannot write {name}") if explains else contextlib.nullcontext():
        if os.path.exists(name) and not os.path.isfile(name):  # such as /dev/null
            yield Path(name)
            return
        path = Path(os.path.realpath(name))  # so that a link stays a link
        with tempfile.TemporaryDirectory(prefix=".relax-cse-", dir=path.parent) as scratch:
            announce("scratch", scratch)
            # TVM tells a library's format by its extension.
            partial = Path(scratch, Path(name).stem + Path(name).suffix.lower())
            yield partial
            _move(partial, path)


def _move(partial: Path, path: Path) -> None:
    places = {each: _place(each, partial, path) for each in sorted(partial.parent.iterdir())}
    for new, place in places.items():
        if new.is_file():
            with new.open("rb") as written:
                os.fsync(written.fileno())
            if place.is_file():
                shutil.copymode(place, new)
    parked = []
    with contextlib.ExitStack() as undo:
        for new, place in places.items():
            if new == partial:
                continue
            if place.exists() and place.is_dir() == new.is_dir():
                # Not in the scratch folder, which is removed even if this process is killed.
                parked.append(place.replace(f"{place}.{uuid.uuid4().hex[:8]}.old"))
                undo.callback(parked[-1].replace, place)
            undo.callback(new.replace(place).replace, new)
        if partial in places:  # a user's `fcompile` need not write it
            partial.replace(path)
        undo.pop_all()
    for each in parked:
        shutil.rmtree(each) if each.is_dir() else each.unlink()


def _place(new: Path, partial: Path, path: Path) -> Path:
    """A file whose name extends that of `partial` extends that of `path` alike."""
    rest = new.name.removeprefix(partial.name)
    return Path(os.path.realpath(path.with_name(rest if rest == new.name else path.name + rest)))


def write_text(name: str, text: str) -> None:
    with replacing(name) as path:
        path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
