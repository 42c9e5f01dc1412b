"""One function for each command. Each returns the exit status."""

import contextlib
import functools
import gc
import json
import platform
from argparse import Namespace
from pathlib import Path
from typing import Any

import tvm

from relax_cse.backend import description, targets
from relax_cse.backend.build import build as build_module
from relax_cse.backend.lowering import obstacle
from relax_cse.backend.profiling import kernel_table, profile
from relax_cse.check import bisection
from relax_cse.check.library import source_of
from relax_cse.cli import bench, catalogue, checks, files, models
from relax_cse.cli.errors import DIFFERENT, DONE, InputError
from relax_cse.cli.libraries import read_library, show_ports
from relax_cse.cli.render import page, tables
from relax_cse.cli.render.terminal import Terminal
from relax_cse.frontend import saving
from relax_cse.frontend.loading import File
from relax_cse.ir.program import Program, functions_of, is_public
from relax_cse.pipeline import census
from relax_cse.pipeline.report import Report, amount
from relax_cse.runtime.host import has_cuda_device, why_no_gpu
from relax_cse.runtime.library import opened
from relax_cse.support.errors import explained
from relax_cse.support.files import replacing, write_text
from relax_cse.support.tables import table


def optimize(options: Namespace, terminal: Terminal) -> int:
    output = options.output or (None if options.json else "-")
    if output == "-" and options.json:
        raise InputError("--json and the program cannot both go to stdout; give -o a file")
    if options.external_weights and output in (None, "-"):
        raise InputError("--external-weights needs -o FILE, beside which to put them")
    if output not in (None, "-"):
        if Path(output).suffix.lower() not in (".py", ".json") and output != "/dev/null":
            raise InputError(f"cannot write {output}: the formats are .py and .json")
        files.check_destination(output, options.html)
    inputs = files.read_arrays(options.inputs)
    file, before, after, report = _optimized(options, terminal)
    findings = report.to_dict()
    status = DONE
    if options.check:
        status = checks.optimised(file, before, after, inputs, options, terminal, findings)
    if output is not None and status == DONE:
        _write_module(after, output, options, terminal)
        with terminal.step("checking that it can be built"):
            if found := obstacle(after):
                terminal.say(f"Warning: the output cannot be built: {found}", "yellow")
    if options.json:
        terminal.json(findings)
    tables.show_summary(terminal, report)
    return status


def explain(options: Namespace, terminal: Terminal) -> int:
    *_, report = _optimized(options, terminal)
    if options.json:
        findings = report.to_dict()
        terminal.json({key: findings[key] for key in ("merges", "refusals")})
    else:
        is_script = Path(options.input).suffix.lower() == ".py"
        tables.show_decisions(terminal, report, options.input if is_script else None)
    return DONE


def bisect(options: Namespace, terminal: Terminal) -> int:
    compare = functools.partial(checks.compare, files.read_arrays(options.inputs), options)
    chosen = catalogue.pipeline_options(options)
    _, mod = models.load(options.input, options, terminal)
    with terminal.step("bisecting"), explained(f"cannot bisect {models.label(options.input)}"):
        found = bisection.bisect(mod, compare, **chosen)
    if options.json:
        decision = found.decision.to_dict() if found and found.decision else {}
        made = found and decision | {"number": found.number, "diff": found.diff}
        terminal.json({"culprit": made})
    terminal.say(str(found or "No rewrite changes a result."))
    return DIFFERENT if found else DONE


def check(options: Namespace, terminal: Terminal) -> int:
    if options.a == options.b == "-":
        raise InputError("only one of the two modules can come from stdin")
    inputs = files.read_arrays(options.inputs)
    if models.is_library(options.a):
        raise InputError("give the model first, and then its library")
    if models.is_library(options.b):
        library = read_library(options.b, terminal)
        with terminal.step(f"reading {models.label(options.a)}"):
            file = models.opened(options.a)
            mod = source_of(file, library, dict(options.shape), options.module)
        status, findings = checks.library(file, mod, library, inputs, options, terminal)
    else:
        _, first = models.load(options.a, options, terminal)
        # B may name its inputs otherwise.
        _, second = models.load(options.b, options, terminal, is_strict=False)
        if extra := sorted(_public(second) - _public(first)):
            terminal.say(f"Not compared, since only B has them: {', '.join(extra)}")
        status, findings = checks.modules(first, second, inputs, options, terminal)
    if options.json:
        terminal.json(findings)
    return status


def build(options: Namespace, terminal: Terminal) -> int:
    is_profiled = options.profile or options.html
    if not (options.output or options.bench or options.check or is_profiled):
        raise InputError("give -o FILE.so to write the library, or --bench to time it")
    if options.output:
        if not models.is_library(options.output):
            raise InputError(f"cannot write {options.output}: a library is a .so or a .tar file")
        files.check_destination(options.output, options.input, options.inputs)
    if options.html:
        files.check_destination(options.html, options.input, options.inputs, options.output)
    target, inputs = _target(options), files.read_arrays(options.inputs)
    if options.check and options.arch and not has_cuda_device():
        raise InputError(f"--check must run the library, but {why_no_gpu()}")
    if (options.check or options.bench or is_profiled) and not options.arch:
        with explained("bad --target"):
            built_for = targets.architecture(targets.resolve(target))
        if built_for != platform.machine():
            raise InputError(
                f"a library for {built_for} cannot be run here, to check it or time it"
            )
    file, mod = models.load(options.input, options, terminal)
    with terminal.step("compiling"), explained(f"cannot build {file.name}"):
        executable = build_module(mod, target, fast_math=options.fast_math)
    report, status = executable.report, DONE
    findings: dict[str, Any] = {"kernels": len(report.kernels), "launches": report.launches}
    findings["unscheduled"] = [kernel.name for kernel in report.unscheduled]
    terminal.say(str(report))

    def checked(built: Any) -> int:
        if not options.check:
            return DONE
        status, findings["check"] = checks.library(
            file, mod, opened(built), inputs, options, terminal
        )
        return status

    if options.output:
        # The very file is checked, and takes its place only if it passes.
        with contextlib.suppress(files.Abandoned), replacing(options.output) as path:
            with terminal.step("linking"):
                compiler = {"cc": options.cc} if options.cc else {}
                executable.export_library(
                    str(path), external_weights=options.external_weights, **compiler
                )
            if path.is_file() and not (options.bench or is_profiled):
                del executable  # which has a second copy of the weights
                gc.collect()
            if (status := checked(path if path.is_file() else executable)) != DONE:
                raise files.Abandoned
        terminal.say(f"{'Wrote' if status == DONE else 'Did not write'} {options.output}")
    else:
        status = checked(executable)
    if (options.bench or is_profiled) and status == DONE:
        inputs = bench.inputs_for(mod, inputs, terminal)
        if options.bench:
            onnx = Path(options.input) if file.kind == ".onnx" else None
            findings["seconds"] = bench.compare(mod, executable, target, inputs, onnx, terminal)
        if is_profiled:
            findings["profile"] = _profiled(executable, inputs, options, terminal)
    if options.json:
        terminal.json(findings)
    return status


def _profiled(executable: Any, inputs: Any, options: Namespace, terminal: Terminal) -> list[Any]:
    with terminal.step("timing each kernel"), explained("cannot profile"):
        found = profile(executable, inputs)
    terminal.say()
    terminal.show(kernel_table(found))
    if options.html:
        write_text(options.html, page.render_profile(Path(options.input).name, found))
        terminal.say(f"Wrote {options.html}")
    return [each._asdict() for each in found.kernels]


def inspect(options: Namespace, terminal: Terminal) -> int:
    facts: dict[str, Any] = {}
    if models.is_library(options.file):
        library = read_library(options.file, terminal)
        facts = {
            key: getattr(library.description, key) for key in ("device", "target", "instructions")
        }
        sides: Any = library.model.inputs, library.model.outputs, library.model.state
    else:
        _, mod = models.load(options.file, options, terminal)
        if (name := description.entry(mod)) is None:
            raise InputError(f"{models.label(options.file)} has no public Relax function")
        sides = *description.ports(mod[name]), description.state(mod[name])
    named = {"inputs": sides[0], "outputs": sides[1]} | ({"state": sides[2]} if sides[2] else {})
    show_ports(named, options, terminal, facts)
    return DONE


def passes(options: Namespace, terminal: Terminal) -> int:
    rows = [(name, *about) for name, about in catalogue.OURS.items()]
    if options.json:
        terminal.json([dict(zip(("name", "runs", "summary"), row, strict=True)) for row in rows])
    else:
        terminal.show(table(("Pass", "Runs", "What it does"), rows, numbers=False))
        terminal.say("\n--passes also takes TVM's passes, such as LegalizeOps or tvm.FoldConstant.")
    return DONE


def _public(mod: tvm.IRModule) -> set[str]:
    return {name for name, function in functions_of(mod).items() if is_public(name, function)}


def _optimized(
    options: Namespace, terminal: Terminal
) -> tuple[File, tvm.IRModule, tvm.IRModule, Report]:
    if options.html:
        files.check_destination(options.html, options.input)
    with explained("bad option"):
        manager = catalogue.manager(options)
    file, before = models.load(options.input, options, terminal)
    with terminal.step("optimising"), explained(f"cannot optimise {models.label(options.input)}"):
        after, report = manager.run(before)
    if options.html:
        with terminal.step(f"writing {options.html}"):
            title = Path(models.label(options.input)).name
            write_text(options.html, page.render(title, before, after, report))
        terminal.say(f"Wrote {options.html}")
    return file, before, after, report


def _write_module(mod: tvm.IRModule, output: str, options: Namespace, terminal: Terminal) -> None:
    if output == "-" and terminal.data_is_seen:
        terminal.data(mod.script())
        if "metadata[" in mod.script():
            size = amount(census.constant_bytes(Program(mod)), "B")
            terminal.say(f"The constants ({size}) are not shown. -o, or a pipe, gets them too.")
        return
    with terminal.step(f"writing {output}"), explained(f"cannot write {output}"):
        if output == "-":
            pieces, is_proper = saving.text(mod, is_json=False)
        else:
            is_proper = saving.save(mod, output, options.external_weights)
    if not is_proper:
        terminal.say("TVMScript cannot express this module, so the script holds it as JSON.")
    if output == "-":
        terminal.stream(pieces)
    else:
        terminal.say(f"Wrote {output}")


def _target(options: Namespace) -> Any:
    with explained("bad --target"):
        target = (
            json.loads(options.target) if options.target.lstrip()[:1] == "{" else options.target
        )
    if target == "aarch64":
        target = {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}
    if options.arch:
        if target != "cuda":
            raise InputError("--arch goes with --target cuda")
        return {"kind": "cuda", "arch": options.arch}
    if target == "cuda" and not has_cuda_device():
        raise InputError(f"{why_no_gpu()}. To build for one, name it, as in --arch sm_90")
    return target
