"""Writes a module as TVMScript or JSON, without ever holding its weights as text."""

import base64
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm

from relax_cse.frontend import weight_store
from relax_cse.frontend.weight_store import Weights
from relax_cse.ir import script
from relax_cse.support.files import replacing

MANIFEST = "relax_cse.weights"  # an attribute of a stored module whose weights are outside
_CHUNK = 3 << 20  # bytes. Base 64 takes three at a time.


def text(mod: tvm.IRModule, is_json: bool) -> tuple[Iterator[str], bool]:
    """The text in pieces, and whether it is proper, as `script.write` says."""
    small, tensors = Weights(mod).with_stand_ins()
    whole, is_proper = (tvm.ir.save_json(small), True) if is_json else script.write(small)
    return _spliced(whole, tensors), is_proper


def save(mod: tvm.IRModule, name: str, external_weights: bool | None = None) -> bool:
    """The extension of `name` gives the format. Says whether the text is proper."""
    with replacing(name) as path:
        if (own := Weights(mod)).stay_outside(external_weights) and not path.exists():
            mod, manifest = own.written_beside(path)
            mod = mod.with_attr(MANIFEST, json.dumps(manifest))
        pieces, is_proper = text(mod, Path(name).suffix.lower() == ".json")
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.writelines(pieces)
            file.write("\n")
    return is_proper


def _spliced(whole: str, tensors: dict[bytes, Any]) -> Iterator[str]:
    """A tensor is a string in base 64, whose slashes may be escaped."""
    pieces = re.split(r"(P6G0lvBAXt0(?:\\*/|[\w+=])*)", whole)
    plain = {piece: piece.replace("\\", "") for piece in pieces[1::2]}
    records = {piece: base64.b64decode(each) for piece, each in plain.items() if len(each) == 88}
    weight_store.check_found(tensors, records.values())  # before any piece is written
    return _encoded(pieces, {piece: tensors[x] for piece, x in records.items() if x in tensors})


def _encoded(pieces: list[str], tensors: dict[str, Any]) -> Iterator[str]:
    for piece in pieces:
        if (tensor := tensors.get(piece)) is None:
            yield piece
            continue
        header, data = weight_store.record(tensor)
        first = -len(header) % 3
        yield base64.b64encode(header + data[:first].tobytes()).decode()
        for start in range(first, data.size, _CHUNK):
            yield base64.b64encode(data[start : start + _CHUNK]).decode()
