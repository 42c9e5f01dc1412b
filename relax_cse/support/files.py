"""Writes a file whole, or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from relax_cse.support.errors import explained
from relax_cse_launch.supervisor import announce


@contextlib.contextmanager
def replacing(name: str) -> Iterator[Path]:
    """Gives a path to write to. It takes the place of `name` if the block ends well."""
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
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            partial.replace(path)


def write_text(name: str, text: str) -> None:
    with replacing(name) as path:
        path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
