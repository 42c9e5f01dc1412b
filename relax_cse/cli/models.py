"""The models that a command line names."""

import io
import sys
import zipfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from relax_cse.cli.render.terminal import Terminal
from relax_cse.frontend.loading import File, read
from relax_cse.runtime.library import SUFFIXES
from relax_cse.support.errors import explained


def label(name: str) -> str:
    return "<stdin>" if name == "-" else name


def opened(name: str) -> File:
    with explained(f"cannot read {label(name)}"):
        return File.piped(label(name), sys.stdin.buffer.read()) if name == "-" else File.of(name)


def is_library(name: str) -> bool:
    return Path(name).suffix.lower() in SUFFIXES


def arrays(name: str | None) -> dict[str, Any] | None:
    """Those of `--inputs`."""
    if name is None:
        return None
    with explained(f"cannot read {name}"):
        if not zipfile.is_zipfile(io.BytesIO(data := Path(name).read_bytes())):
            raise ValueError('it is not a .npz file. Write it as np.savez("in.npz", name=array)')
        with np.load(io.BytesIO(data)) as file:
            return dict(file)


def load(
    name: str, options: Namespace, terminal: Terminal, is_strict: bool = True
) -> tuple[File, tvm.IRModule]:
    with terminal.step(f"reading {label(name)}"):
        file = opened(name)
        return file, read(file, dict(options.shape), options.module, is_strict)
