"""The commands that take a library, and so need nothing of the compiler."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from relax_cse.artifact.description import Port
from relax_cse.cli import bundling, files
from relax_cse.cli.errors import DONE
from relax_cse.cli.render.terminal import Terminal
from relax_cse.runtime.library import Library, opened
from relax_cse.runtime.model import Model
from relax_cse.support.errors import explained
from relax_cse.support.tables import table


def run(options: Namespace, terminal: Terminal) -> int:
    if options.output:
        files.check_destination(options.output, options.library, options.inputs)
    inputs, library = files.read_arrays(options.inputs), read_library(options.library, terminal)
    with terminal.step("running"), explained(f"cannot run {options.library}"):
        model = Model(
            library, options.device or library.description.device or "cpu", options.threads
        )
        outputs = model.run(inputs or {}, function=options.function)
    if options.output:
        files.write_arrays(options.output, outputs)
        terminal.say(f"Wrote {options.output}")
    ports = [Port(name, str(x.dtype), x.shape) for name, x in outputs.items()]
    show_ports({"outputs": ports}, options, terminal)
    return DONE


def bundle(options: Namespace, terminal: Terminal) -> int:
    with terminal.step(f"writing {options.output}"), explained(f"cannot bundle {options.library}"):
        names = bundling.write(Path(options.library), Path(options.output), options.wheel)
    if options.json:
        terminal.json({"files": names})
    terminal.say(f"Wrote {options.output}")
    return DONE


def show_ports(
    sides: dict[str, Any], options: Namespace, terminal: Terminal, facts: Any = None
) -> None:
    if options.json:
        listed = {side: [port._asdict() for port in ports] for side, ports in sides.items()}
        terminal.json(listed | (facts or {}))
        return
    rows = [
        (side.rstrip("s"), port.name, str(port)) for side, ports in sides.items() for port in ports
    ]
    terminal.show(table(("Kind", "Name", "Type"), rows, numbers=False))
    if facts and facts["device"]:
        terminal.say(f"Built for {facts['device']} ({facts['target']})")


def read_library(name: str, terminal: Terminal) -> Library:
    with terminal.step(f"reading {name}"), explained(f"cannot read {name}"):
        return opened(name)
