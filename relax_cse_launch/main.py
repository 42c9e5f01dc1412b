"""The entry point."""

import argparse
import contextlib
import importlib
import sys
from collections.abc import Iterator, Sequence

from relax_cse_launch.parser import make_parser
from relax_cse_launch.supervisor import BAD_INPUT, announce, supervised


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    return supervised(lambda: _run(options))


def _run(options: argparse.Namespace) -> int:
    announce("step", "loading TVM")
    try:
        with _torch_hidden():
            command = importlib.import_module("relax_cse.cli.main")
            command.find(options.command)
    except ImportError as error:
        print(f"relax-cse: error: {error}", file=sys.stderr, flush=True)
        return BAD_INPUT
    return int(command.run(options))


@contextlib.contextmanager
def _torch_hidden() -> Iterator[None]:
    """TVM would import it, for seconds and 200 MB, though no command passes TVM a torch tensor."""
    is_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["torch"]
