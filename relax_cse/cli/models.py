"""The models that a command line names."""

import sys
from argparse import Namespace
from pathlib import Path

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


def load(
    name: str, options: Namespace, terminal: Terminal, is_strict: bool = True
) -> tuple[File, tvm.IRModule]:
    with terminal.step(f"reading {label(name)}"):
        file = opened(name)
        return file, read(file, dict(options.shape), options.module, is_strict)
