"""The entry point."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from relax_cse_launch.parser import make_parser
from relax_cse_launch.supervisor import BAD_INPUT, announce, supervised


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    return supervised(lambda: _run(options))


def _run(options: argparse.Namespace) -> int:
    announce("step", "loading TVM")
    if options.command in ("run", "bundle"):
        # `tvm_ffi` would import torch, which takes seconds. This process is the command's own.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        command = importlib.import_module("relax_cse.cli.main")
    except ImportError as error:
        print(f"relax-cse: error: {error}", file=sys.stderr, flush=True)
        return BAD_INPUT
    return int(command.run(options))
