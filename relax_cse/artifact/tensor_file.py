"""Writes and maps safetensors files in which each tensor is aligned, so that kernels can read it.

The `safetensors` package aligns to 8 bytes only, and copies each tensor that it hands out.
"""

import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ALIGNMENT = 64
DTYPES = {"bool": "BOOL", "bfloat16": "BF16"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}"
    for kind in ("int", "uint", "float")
    for bits in (8, 16, 32, 64)
    if f"{kind}{bits}" != "float8"
}


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: Any  # an array of bytes


def write(path: Path, tensors: Mapping[str, Stored]) -> None:
    """The format allows no gaps, so tensors of zeros fill them."""
    header, parts, end = {}, [], 0
    for name, tensor in tensors.items():
        gap = np.zeros(-end % ALIGNMENT, "uint8")
        filler = {f"padding.{name}": Stored("uint8", gap.shape, gap)} if gap.size else {}
        for key, (dtype, shape, data) in (filler | {name: tensor}).items():
            place = [end, end := end + data.size]
            header[key] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": place}
            parts.append(data)
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    with path.open("wb") as file:
        file.writelines([struct.pack("<Q", len(text)), text, *parts])


def mapped(path: Path) -> dict[str, Stored]:
    """Writes to the tensors stay in this process."""
    size, names = path.stat().st_size, {code: name for name, code in DTYPES.items()}
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > size:
            raise ValueError("it is cut short, or is no safetensors file")
        header = json.loads(file.read(start - 8))
        data = np.memmap(file, "uint8", "c")[start:]
    header.pop("__metadata__", None)
    if any(each["data_offsets"][1] > data.size for each in header.values()):
        raise ValueError("it is cut short")
    return {
        name: Stored(names[x["dtype"]], tuple(x["shape"]), data[slice(*x["data_offsets"])])
        for name, x in header.items()
        if x["dtype"] in names
    }
