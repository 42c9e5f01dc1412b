"""The entry point."""

import argparse
import importlib
import traceback
from collections.abc import Sequence

from relax_cse.cli.errors import BAD_INPUT, INTERRUPTED, InputError
from relax_cse.cli.parser import make_parser
from relax_cse.cli.supervisor import supervised
from relax_cse.support.errors import cause


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    return supervised(lambda: _run(options))


def _run(options: argparse.Namespace) -> int:
    from relax_cse.cli.render.terminal import Terminal  # `--help` does not wait for rich either

    with Terminal(options.debug) as terminal:
        try:
            with terminal.step("loading TVM"):
                importlib.import_module("relax_cse._api")
                commands = importlib.import_module("relax_cse.cli.commands")
            return int(getattr(commands, options.command)(options, terminal))
        except KeyboardInterrupt:
            return INTERRUPTED
        except Exception as error:
            if options.debug:
                terminal.say(traceback.format_exc())
            is_clear = isinstance(error, InputError | ImportError)
            terminal.error(
                str(error) if is_clear else f"{terminal.last_step} failed: {cause(error)}"
            )
        return BAD_INPUT
