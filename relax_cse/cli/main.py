"""Runs a command, and turns any failure into one message."""

import argparse
import traceback
from collections.abc import Callable, Sequence

from relax_cse.cli import commands, rules
from relax_cse.cli.errors import BAD_INPUT, INTERRUPTED, InputError
from relax_cse.cli.render.terminal import Terminal
from relax_cse.support.errors import cause
from relax_cse_launch.parser import make_parser


def main(argv: Sequence[str] | None = None) -> int:
    """In this process, where a crash is not caught."""
    return run(make_parser().parse_args(argv))


def run(options: argparse.Namespace) -> int:
    with Terminal(options.debug) as terminal:
        try:
            return int(_command(options.command.replace("-", "_"))(options, terminal))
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


def _command(name: str) -> Callable[[argparse.Namespace, Terminal], int]:
    return getattr(rules, name, None) or getattr(commands, name)  # type: ignore[no-any-return]
