"""The commands and their options."""

import argparse
import importlib.metadata
import math
import re
from typing import Any

_INPUT = "TVMScript (.py), TVM JSON (.json), ONNX (.onnx), torch.export (.pt2), or - for stdin"
_EPILOG = """Exit status: 0 done, 1 results differ, 2 bad input or usage.
TVMScript, in a .py file or on stdin, is run as Python. Any other file is only data."""


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        try:
            print(f"relax-cse {importlib.metadata.version('relax-cse')}")
        except importlib.metadata.PackageNotFoundError:
            print("relax-cse (not installed)")
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="relax-cse",
        description="Removes redundant work from a TVM Relax program, checks it, and compiles it.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or a new option could break a script
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *inputs: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for label in inputs:
            sub.add_argument(label.lower(), metavar=label, help=_INPUT)
        if inputs:
            _add_input_options(sub)
        sub.add_argument("--json", action="store_true", help="print the findings to stdout as JSON")
        sub.add_argument(
            "--debug", action="store_true", help="show tracebacks, and what TVM prints"
        )
        return sub

    optimize = command("optimize", "remove redundant work, and show what went", "INPUT")
    optimize.add_argument("-o", "--output", help="a .py or .json file (default: stdout)")
    optimize.add_argument("--check", action="store_true", help="run both versions and compare")
    _add_pass_options(optimize)
    _add_check_options(optimize)

    _add_pass_options(command("explain", "list what merges, and why each duplicate stays", "INPUT"))

    bisect = command("bisect", "find the first rewrite that changes a result", "INPUT")
    _add_rule_options(bisect)
    _add_check_options(bisect)

    build = command("build", "optimise and compile to a shared library", "INPUT")
    build.add_argument("-o", "--output", help="the library, such as model.so")
    build.add_argument("--target", default="llvm", help="llvm (default), aarch64, cuda, or JSON")
    build.add_argument("--cc", metavar="PROGRAM", help="the C++ compiler to link with")
    build.add_argument("--arch", help="the GPU to build for without having it, such as sm_90")
    build.add_argument("--fast-math", action="store_true", help="allow float results to change")
    build.add_argument("--bench", action="store_true", help="time it beside other runtimes")
    build.add_argument("--profile", action="store_true", help="time each kernel")
    build.add_argument("--html", metavar="FILE", help="write that profile as a chart")
    build.add_argument("--check", action="store_true", help="run the library beside its source")
    _add_check_options(build)
    for each in optimize, build:
        each.add_argument(
            "--external-weights",
            action="store_const",
            const=True,
            help="put the weights in OUTPUT.safetensors (default: only above 2 GB)",
        )

    summary = "compare the results of two modules, or of a model and its library"
    _add_check_options(command("check", summary, "A", "B"))

    run = command("run", "run a library on arrays")
    run.add_argument("library", metavar="LIB", help="as `build` writes it")
    run.add_argument("--inputs", metavar="FILE.npz", help="the inputs, by name")
    run.add_argument("-o", "--output", metavar="FILE.npz", help="for the outputs, by name")
    run.add_argument("--device", help="such as cuda:1 (default: what it was built for)")
    run.add_argument("--threads", type=int, help="how many cores to use (default: all)")
    run.add_argument("--function", metavar="NAME", help="a public function, in place of the model")

    bundle = command("bundle", "write a folder that runs a library without the compiler")
    bundle.add_argument("library", metavar="LIB", help="as `build` writes it")
    bundle.add_argument("-o", "--output", metavar="DIR", required=True, help="the folder")
    bundle.add_argument("--wheel", metavar="FILE.whl", help="TVM's, for another kind of CPU")

    command("inspect", "list the inputs and outputs of a model or a library", "FILE")
    command("passes", "list the passes")
    rules = command("rules", "list the rules, or check them")
    rules.add_argument("file", nargs="?", metavar="FILE.py", help="your rules, in place of ours")
    rules.add_argument("--check", action="store_true", help="test each, and prove it if possible")

    why_not = command("why-not", "say what keeps a rule from applying", "INPUT")
    why_not.add_argument("rule", metavar="RULE", help="its name")
    why_not.add_argument("--rules", action="append", default=[], metavar="FILE.py", help="yours")
    return parser


def _add_input_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=_shape,
        metavar="NAME=1x128",
        help="fix the shape of a dynamic input; may be repeated",
    )
    parser.add_argument("--module", metavar="NAME", help="which module, if a script has several")


_NAMES: dict[str, Any] = {"action": "extend", "metavar": "A,B"}


def _add_rule_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--disable-pass", **_NAMES, type=_names, default=[], help="leave out these passes")
    add("--disable-rule", **_NAMES, type=_names, default=[], help="leave out these rules")
    add("--rules", action="append", default=[], metavar="FILE.py", help="apply its rules too")
    add("--rewrite-limit", type=_whole_number, metavar="N", help="stop after so many rewrites")
    add("--fast-math", action="store_true", help="allow float results to change")
    add("--fuse", action="store_true", help="fuse elementwise ops into kernels")


def _add_pass_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--passes", **_NAMES, type=_names, help="run just these, once and in order")
    _add_rule_options(parser)
    parser.add_argument("--dump-dir", metavar="DIR", help="write the program after each change")
    parser.add_argument("--html", metavar="FILE", help="write a report to open in a browser")


def _add_check_options(parser: argparse.ArgumentParser) -> None:
    for name, kind in ("rtol", "relative"), ("atol", "absolute"):
        parser.add_argument(f"--{name}", type=_tolerance, help=f"the {kind} tolerance for floats")
    parser.add_argument("--inputs", metavar="FILE.npz", help="real inputs to check on, by name")
    parser.add_argument(
        "--seed", type=_whole_number, default=0, help="for the inputs that are generated"
    )


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    found = re.fullmatch(r"(.+)[=:]\s*[(\[]?\s*((?:\d+\s*[x,]\s*)*\d*)\s*[)\]]?", text.strip())
    if not found:
        raise argparse.ArgumentTypeError(f"`{text}` is not of the form NAME=1x128")
    return found[1].strip(), tuple(map(int, re.findall(r"\d+", found[2])))


def _names(text: str) -> list[str]:
    if not (names := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError(
            "nothing is named; see `relax-cse passes` and `relax-cse rules`"
        )
    return names


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"`{text}` is not a number from 0 up")


def _whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"`{text}` is not a whole number from 0 up")
    return int(text)
