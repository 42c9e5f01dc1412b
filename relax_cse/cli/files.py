"""Writes a file whole, or not at all."""

import contextlib
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from relax_cse.cli.supervisor import announce
from relax_cse.support.errors import InputError, explained


class Abandoned(InputError):
    """Raised in `replacing`, to leave the destination as it was."""


def check_destination(name: str, *others: str | None) -> None:
    """Fail now, not after the work. `others` are files that `name` must not overwrite."""
    path = Path(os.path.realpath(name))
    if name == "-" or name.startswith(("/dev/std", "/dev/fd/")):
        raise InputError(f"cannot write {name}: name a file")
    if path.is_dir():
        raise InputError(f"cannot write {name}: it is a folder")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {name}: there is no folder {Path(name).parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write {name}: permission denied")
    for other in filter(None, others):
        if other != "-" and Path(os.path.realpath(other)) == path:
            raise InputError(f"cannot write {name}: that would overwrite {other}")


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


def write_arrays(name: str, arrays: Mapping[str, Any]) -> None:
    """As `np.savez`, which would take an array named "file" for its own argument."""
    with replacing(name) as path, zipfile.ZipFile(path, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
