"""One function for each command. Each returns the exit status."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import tvm

from relax_cse.backend.build import build as build_module
from relax_cse.backend.equivalence import check_equivalent
from relax_cse.backend.lowering import obstacle
from relax_cse.cli import bench, catalogue, files, models, page, script, tables
from relax_cse.cli.errors import BAD_INPUT, DIFFERENT, DONE, InputError
from relax_cse.cli.terminal import Terminal
from relax_cse.frontend.errors import explained
from relax_cse.ir.program import Program, functions_of, is_public
from relax_cse.pipeline import census
from relax_cse.pipeline.report import Report, amount

_FAST_MATH_TOLERANCE = 1e-4


def optimize(options: Namespace, terminal: Terminal) -> int:
    output = options.output or (None if options.json else "-")
    if output == "-" and options.json:
        raise InputError("--json and the program cannot both go to stdout; give -o a file")
    if output not in (None, "-"):
        if Path(output).suffix.lower() not in (".py", ".json") and output != "/dev/null":
            raise InputError(f"cannot write {output}: the formats are .py and .json")
        files.check_destination(output, options.html)
    before, after, report = _optimized(options, terminal)
    findings = report.to_dict()
    status = DONE
    if options.check:
        default = _FAST_MATH_TOLERANCE if options.fast_math else 0.0
        status, findings["check"] = _compare(before, after, options, terminal, default)
    if output is not None and status == DONE:
        _write_module(after, output, terminal)
        with terminal.step("checking that it can be built"):
            if found := obstacle(after):
                terminal.say(f"Warning: the output cannot be built: {found}", "yellow")
    if options.json:
        terminal.json(findings)
    tables.show_summary(terminal, report)
    return status


def explain(options: Namespace, terminal: Terminal) -> int:
    _, _, report = _optimized(options, terminal)
    if options.json:
        findings = report.to_dict()
        terminal.json({key: findings[key] for key in ("merges", "refusals")})
    else:
        is_script = Path(options.input).suffix.lower() == ".py"
        tables.show_decisions(terminal, report, options.input if is_script else None)
    return DONE


def check(options: Namespace, terminal: Terminal) -> int:
    if options.a == options.b == "-":
        raise InputError("only one of the two modules can come from stdin")
    first = _load(options.a, options, terminal)
    # B may name its inputs otherwise.
    second = _load(options.b, options, terminal, is_strict=False)
    if extra := sorted(_public(second) - _public(first)):
        terminal.say(f"Not compared, since only B has them: {', '.join(extra)}")
    status, findings = _compare(first, second, options, terminal)
    if options.json:
        terminal.json(findings)
    return status


def build(options: Namespace, terminal: Terminal) -> int:
    if not options.output and not options.bench:
        raise InputError("give -o FILE.so to write the library, or --bench to time it")
    if options.output:
        if Path(options.output).suffix.lower() not in (".so", ".tar", ".dylib", ".dll"):
            raise InputError(f"cannot write {options.output}: a library is a .so or a .tar file")
        files.check_destination(options.output, options.input)
    target = _target(options)
    mod = _load(options.input, options, terminal)
    with terminal.step("compiling"), explained(f"cannot build {models.label(options.input)}"):
        executable = build_module(mod, target)
    if options.output:
        with terminal.step("linking"), files.replacing(options.output) as path:
            executable.export_library(str(path))
        terminal.say(f"Wrote {options.output}")
    report = executable.report
    findings: dict[str, Any] = {"kernels": len(report.kernels), "launches": report.launches}
    findings["unscheduled"] = [kernel.name for kernel in report.unscheduled]
    terminal.say(str(report))
    if options.bench:
        findings["seconds"] = bench.compare(mod, executable, target, terminal)
    if options.json:
        terminal.json(findings)
    return DONE


def passes(options: Namespace, terminal: Terminal) -> int:
    rows = [(name, *about) for name, about in catalogue.OURS.items()]
    if options.json:
        terminal.json([dict(zip(("name", "runs", "summary"), row, strict=True)) for row in rows])
    else:
        terminal.show(tables.table(("Pass", "Runs", "What it does"), rows, numbers=False))
        terminal.say("\n--passes also takes TVM's passes, such as LegalizeOps or tvm.FoldConstant.")
    return DONE


def _load(
    name: str, options: Namespace, terminal: Terminal, is_strict: bool = True
) -> tvm.IRModule:
    with terminal.step(f"reading {models.label(name)}"):
        return models.load(name, dict(options.shape), options.module, is_strict)


def _public(mod: tvm.IRModule) -> set[str]:
    return {name for name, function in functions_of(mod).items() if is_public(name, function)}


def _optimized(options: Namespace, terminal: Terminal) -> tuple[tvm.IRModule, tvm.IRModule, Report]:
    if options.html:
        files.check_destination(options.html, options.input)
    with explained("bad option"):
        manager = catalogue.manager(options)
    before = _load(options.input, options, terminal)
    with terminal.step("optimising"), explained(f"cannot optimise {models.label(options.input)}"):
        after, report = manager.run(before)
    if options.html:
        with terminal.step(f"writing {options.html}"):
            title = Path(models.label(options.input)).name
            files.write_text(options.html, page.render(title, before, after, report))
        terminal.say(f"Wrote {options.html}")
    return before, after, report


def _compare(
    first: tvm.IRModule,
    second: tvm.IRModule,
    options: Namespace,
    terminal: Terminal,
    default: float = 0.0,
) -> tuple[int, dict[str, Any]]:
    rtol, atol = (default if each is None else each for each in (options.rtol, options.atol))
    with terminal.step("building and running both"), explained("cannot compare"):
        found = check_equivalent(first, second, rtol=rtol, atol=atol, seed=options.seed)
    findings = {key: getattr(found, key) for key in ("verdict", "function", "explanation")}
    if found.verdict in ("equal", "different"):
        terminal.say(f"Results are {found}", "green" if found else "bold red")
        return DONE if found else DIFFERENT, findings
    words = str(found).replace("pass `inputs`", "give it a type, or a --shape")
    terminal.error(f"the check {words}" if found.verdict == "failed" else f"the check is {words}")
    return BAD_INPUT, findings


def _write_module(mod: tvm.IRModule, output: str, terminal: Terminal) -> None:
    if output == "-" and terminal.data_is_seen:
        terminal.data(mod.script())
        if "metadata[" in mod.script():
            size = amount(census.constant_bytes(Program(mod)), "B")
            terminal.say(f"The constants ({size}) are not shown. -o, or a pipe, gets them too.")
        return
    with terminal.step(f"writing {output}"), explained(f"cannot write {output}"):
        is_json = Path(output).suffix.lower() == ".json"
        text, is_proper = (tvm.ir.save_json(mod), True) if is_json else script.write(mod)
    if not is_proper:
        terminal.say("TVMScript cannot express this module, so the script holds it as JSON.")
    if output == "-":
        terminal.data(text)
    else:
        files.write_text(output, text + "\n")
        terminal.say(f"Wrote {output}")


def _target(options: Namespace) -> Any:
    with explained("bad --target"):
        target = (
            json.loads(options.target) if options.target.lstrip()[:1] == "{" else options.target
        )
    if options.arch:
        if target != "cuda":
            raise InputError("--arch goes with --target cuda")
        return {"kind": "cuda", "arch": options.arch}
    if target == "cuda" and not tvm.cuda().exist:
        raise InputError("no CUDA device was found. To build for one, name it, as in --arch sm_90")
    return target
