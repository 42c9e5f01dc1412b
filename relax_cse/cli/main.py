"""Runs a command, and turns any failure into one message."""

import argparse
import importlib
import traceback
from collections.abc import Callable, Sequence

from relax_cse.cli.errors import BAD_INPUT, INTERRUPTED, InputError
from relax_cse.cli.render.terminal import Terminal
from relax_cse.support.errors import cause
from relax_cse_launch.parser import make_parser

_HOMES = {"run": "libraries", "bundle": "libraries", "rules": "rules", "why_not": "rules"}


def main(argv: Sequence[str] | None = None) -> int:
    """In this process, where a crash is not caught."""
    return run(make_parser().parse_args(argv))


def run(options: argparse.Namespace) -> int:
    with Terminal(options.debug) as terminal:
        try:
            return int(find(options.command)(options, terminal))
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


def find(command: str) -> Callable[[argparse.Namespace, Terminal], int]:
    """Only its own module is imported, since most of them load the compiler."""
    name = command.replace("-", "_")
    home = _HOMES.get(name, "commands")
    if home != "libraries":
        importlib.import_module("relax_cse._versions")
    return getattr(importlib.import_module(f"relax_cse.cli.{home}"), name)  # type: ignore[no-any-return]
