"""Weights that lie in a file beside their program, and the manifest that ties the two."""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..support.errors import InputError, explained
from . import tensor_file
from .tensor_file import Stored

SUFFIX = ".safetensors"  # after the whole name of the program, so that no two share a file
FORMAT = 1  # of a manifest

# Lists the weights that each function takes last, and the type and checksum of each weight.
Manifest = Mapping[str, Any]


def identity(tensor: Stored) -> list[Any]:
    return [tensor.dtype, [*tensor.shape], zlib.crc32(tensor.data)]


def mapped_beside(program: str, manifest: Manifest) -> dict[str, Stored]:
    if manifest["format"] > FORMAT:
        raise InputError(f"{program} was written by a later release of relax_cse. Upgrade this one")
    path = file_beside(program)
    if not path.is_file():
        raise InputError(f"{program} keeps its weights in {path}, which is missing")
    with explained(f"cannot read the weights in {path}"):
        found = tensor_file.mapped(path)
    for name, wanted in manifest["tensors"].items():
        if name not in found or identity(found[name]) != wanted:
            raise InputError(
                f"{path} is damaged, or holds the weights of another program than {program}: "
                f"`{name}` {'differs' if name in found else 'is missing'}"
            )
    return {name: found[name] for name in manifest["tensors"]}


def file_beside(program: str) -> Path:
    """Beside the target of a link. Or else beside the link, as where each file is linked apart."""
    named = Path(program + SUFFIX)
    if not os.path.islink(program):
        return named
    resolved = Path(os.path.realpath(program) + SUFFIX)
    return named if named.is_file() and not resolved.is_file() else resolved
