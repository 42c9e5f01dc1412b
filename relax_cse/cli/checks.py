"""The checks that commands make, and how their findings are told. Each gives an exit status."""

from argparse import Namespace
from typing import Any

import tvm

from relax_cse.backend.build import build
from relax_cse.check import policy
from relax_cse.check.compare import Tolerance
from relax_cse.check.comparison import Comparison
from relax_cse.check.library import Check
from relax_cse.cli.errors import BAD_INPUT, DIFFERENT, DONE
from relax_cse.cli.render.terminal import Terminal
from relax_cse.frontend.loading import File
from relax_cse.runtime.library import Library, opened
from relax_cse.support.errors import explained

Arrays = dict[str, Any] | None
Finding = tuple[int, dict[str, Any]]


def modules(
    first: tvm.IRModule,
    second: tvm.IRModule,
    inputs: Arrays,
    options: Namespace,
    terminal: Terminal,
) -> Finding:
    with terminal.step("building and running both"), explained("cannot compare"):
        return _told(compare(inputs, options, first, second), terminal)


def compare(
    inputs: Arrays, options: Namespace, first: tvm.IRModule, second: tvm.IRModule
) -> Comparison:
    is_loose = getattr(options, "fast_math", False)
    return policy.compare(first, second, inputs, options.rtol, options.atol, options.seed, is_loose)


def library(
    file: File,
    mod: tvm.IRModule,
    built: Library,
    inputs: Arrays,
    options: Namespace,
    terminal: Terminal,
) -> Finding:
    tolerance = Tolerance.given(options.rtol, options.atol)
    check = Check(file, mod, built, tolerance, getattr(options, "fast_math", False))
    with terminal.step("running the library beside its source"), explained("cannot compare"):
        return _told(check.run(inputs, options.seed, policy.TIMEOUT), terminal)


def optimised(
    file: File,
    before: tvm.IRModule,
    after: tvm.IRModule,
    inputs: Arrays,
    options: Namespace,
    terminal: Terminal,
    findings: dict[str, Any],
) -> int:
    """Makes the checks that `policy` chooses, until one fails."""
    status = DONE
    if policy.compares_modules(file, before):
        status, findings["check"] = modules(before, after, inputs, options, terminal)
    if policy.compares_with_source(file) and status == DONE:
        with terminal.step("compiling"), explained(f"cannot build {file.name}"):
            built = opened(build(after, optimize=False))
        # A tolerance that was given for the passes would be too tight for another runtime.
        own = (
            Namespace(**vars(options) | {"rtol": None, "atol": None})
            if "check" in findings
            else options
        )
        status, findings["import_check"] = library(file, before, built, inputs, own, terminal)
        if status != DONE or "check" not in findings:
            findings["check"] = findings["import_check"]
    return status


def _told(found: Comparison, terminal: Terminal) -> Finding:
    findings = {key: getattr(found, key) for key in ("verdict", "function", "explanation")}
    findings |= {"unchecked": found.unchecked} if found.unchecked else {}
    if found.verdict in ("equal", "different"):
        terminal.say(f"Results are {found}", "green" if found else "bold red")
        return DONE if found else DIFFERENT, findings
    words = str(found).replace("pass `inputs`", "give it a type, a --shape, or --inputs")
    terminal.error(f"the check {words}" if found.verdict == "failed" else f"the check is {words}")
    return BAD_INPUT, findings
