"""The files that commands write."""

import io
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from relax_cse.support.errors import InputError, explained
from relax_cse.support.files import replacing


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


def write_arrays(name: str, arrays: Mapping[str, Any]) -> None:
    """As `np.savez`, which would take an array named "file" for its own argument."""
    with replacing(name) as path, zipfile.ZipFile(path, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read_arrays(name: str | None) -> dict[str, Any] | None:
    """Those of `--inputs`."""
    if name is None:
        return None
    with explained(f"cannot read {name}"):
        if not zipfile.is_zipfile(io.BytesIO(data := Path(name).read_bytes())):
            raise ValueError('it is not a .npz file. Write it as np.savez("in.npz", name=array)')
        with np.load(io.BytesIO(data)) as file:
            return dict(file)
