"""The entry point."""

import argparse
import importlib
from collections.abc import Sequence

from relax_cse.cli.errors import BAD_INPUT, INTERRUPTED, InputError, cause
from relax_cse.cli.parser import make_parser
from relax_cse.cli.supervisor import supervised


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    return supervised(lambda: _run(options))


def _run(options: argparse.Namespace) -> int:
    from relax_cse.cli.terminal import Terminal  # `--help` does not wait for rich either

    with Terminal() as terminal:
        try:
            with terminal.step("loading TVM"):
                importlib.import_module("relax_cse._api")
                commands = importlib.import_module("relax_cse.cli.commands")
            return int(getattr(commands, options.command)(options, terminal))
        except KeyboardInterrupt:
            return INTERRUPTED
        except (InputError, ImportError) as error:
            terminal.error(str(error))
        except Exception as error:
            terminal.error(f"{terminal.last_step} failed: {cause(error)}")
        return BAD_INPUT
