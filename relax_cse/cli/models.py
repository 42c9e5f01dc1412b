"""The models that a command line names."""

import sys
from collections.abc import Mapping
from pathlib import Path

import tvm

from relax_cse.frontend.errors import explained
from relax_cse.frontend.loading import read
from relax_cse.frontend.shapes import Shape


def label(name: str) -> str:
    return "<stdin>" if name == "-" else name


def load(
    name: str, fixed: Mapping[str, Shape], wanted: str | None, is_strict: bool = True
) -> tvm.IRModule:
    """As `relax_cse.load`, but `-` is stdin, and the terminal decides what is printed."""
    with explained(f"cannot read {label(name)}"):
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    return read(data, label(name), fixed, wanted, is_strict)
