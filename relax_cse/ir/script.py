"""Reads TVMScript, and writes it so that it is known to read back."""

import ast
import contextlib
import linecache
import os
import re
import sys
import textwrap
import traceback
import types
from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relax_cse.support.errors import InputError, cause, explained
from relax_cse.support.tvm_lock import building

# TVM prints its imports as comments, and people often leave them out.
IMPORTS = """\
from typing import TypeVar

import tvm
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx
from tvm.tirx.layout import Axis
"""
_NAME = "relax_cse_input"
_SCALAR_TYPE = re.compile(r"T\.(bool|u?int\d+|b?float\d+)")
_NOT_FINITE = ("inf", "-inf", "nan")


def read(text: str, source: str, wanted: str | None = None) -> tvm.IRModule:
    """Run the script once, as Python would, and give the module that it defines."""
    text = textwrap.dedent(text) if text[:1].isspace() else text
    namespace = types.ModuleType(_NAME)
    namespace.__file__ = source
    try:
        text = _repaired(text, source)
        exec(f"{IMPORTS}from tvm import relax", vars(namespace))
        with building(), _as_if_imported(namespace, text):
            exec(compile(text, source, "exec", dont_inherit=True), vars(namespace))
    except (Exception, SystemExit) as error:
        raise InputError(_diagnosis(error, text, source)) from error
    mod = _chosen(vars(namespace), source, wanted)
    with explained(f"{source}: not well-formed"):
        tvm.s_tir.analysis.verify_well_formed(mod)
        for function in mod.functions.values():
            if isinstance(function, tvm.tirx.PrimFunc) and not function.attrs.get("s_tir"):
                tvm.tirx.analysis.verify_tirx_well_formed(function)
    return mod


def write(mod: tvm.IRModule) -> tuple[str, bool]:
    """A script that reads back equal to `mod`, and whether it does so as TVMScript proper.

    Where TVM cannot parse what it prints, the program is a comment, and the module follows as JSON.
    """
    with contextlib.suppress(Exception):
        lines = mod.script(show_meta=True).split("\n")
        text = IMPORTS + _repaired(
            "\n".join(e for e in lines if not e.startswith("# from ")), "", False
        )
        if tvm_ffi.structural_equal(read(text, "<output>"), mod):
            return text, True
    listing = "".join(f"# {line}\n" for line in mod.script().splitlines())
    return f"import tvm\n\n{listing}\nModule = tvm.ir.load_json({tvm.ir.save_json(mod)!r})", False


def _repaired(text: str, source: str, is_unchecked: bool = True) -> str:
    """Respells what TVM prints but does not parse. No line changes its number.

    TVM's parser says that a module is ill-formed, but not why. So a check of ours takes its place.
    """
    tree, lines = ast.parse(text, source), [line.encode() for line in text.split("\n")]
    repairs = [each for node in ast.walk(tree) for each in _repairs(node)]
    repairs += [each for node in tree.body if is_unchecked for each in _unchecked(node)]
    for node, new in sorted(repairs, key=lambda each: -each[0].col_offset):
        if node.lineno == node.end_lineno:
            old = lines[node.lineno - 1]
            lines[node.lineno - 1] = (
                old[: node.col_offset] + new.encode() + old[node.end_col_offset :]
            )
    return b"\n".join(lines).decode()


def _repairs(call: ast.AST) -> Iterator[tuple[ast.expr, str]]:
    """Floats that are not finite, `R.Any` as a type argument, and a scalar's type in a tuple."""
    if not isinstance(call, ast.Call) or not (name := ast.unparse(call.func)).startswith("R."):
        return
    options = {each.arg: each.value for each in call.keywords if each.arg not in ("format", "name")}
    for node in *options.values(), *call.args[: name == "R.const"]:
        if isinstance(node, ast.Constant) and node.value in _NOT_FINITE:
            yield node, f"float({node.value!r})"
    if "ty_args" in options and ast.unparse(options["ty_args"]) == "(R.Any,)":
        yield options["ty_args"], "R.Any()"
    for node in call.args if name == "R.Tuple" else ():
        if isinstance(node, ast.Attribute) and _SCALAR_TYPE.fullmatch(ast.unparse(node)):
            yield node, f'R.Prim("{node.attr}")'


def _unchecked(definition: ast.stmt) -> Iterator[tuple[ast.expr, str]]:
    for node in getattr(definition, "decorator_list", ()):
        if (name := ast.unparse(node)) in ("I.ir_module", "R.function", "tvm.script.ir_module"):
            yield node, f"{name}(check_well_formed=False)"


@contextlib.contextmanager
def _as_if_imported(namespace: types.ModuleType, text: str) -> Iterator[None]:
    """TVM's parser looks up the source of a class. A script may import its neighbours."""
    source = str(namespace.__file__)
    folder = os.path.dirname(os.path.abspath(source))
    linecache.cache[source] = len(text), None, [f"{line}\n" for line in text.split("\n")], source
    sys.modules[_NAME] = namespace
    added = [] if folder in sys.path else [folder]
    sys.path += added
    here = os.getcwd()
    try:
        yield
    finally:
        os.chdir(here)
        sys.path[:] = [entry for entry in sys.path if not (added and entry is folder)]
        sys.modules.pop(_NAME, None)
        linecache.cache.pop(source, None)


def _diagnosis(error: BaseException, text: str, source: str) -> str:
    if isinstance(error, SyntaxError) and error.filename == source:
        if "too many levels of indentation" in error.msg:
            return f"{source}:{error.lineno}: it nests deeper than Python allows; use JSON"
        return f"{source}:{error.lineno}: syntax error: {error.msg}"
    if "metadata[" in text and not re.search(r"(?m)^metadata\s*=", text):
        return f"{source} was printed without its constants; print it with script(show_meta=True)"
    message = cause(error)
    if isinstance(error, SystemExit):
        message = "the script exits"
    if found := re.match(r"(?s)error: (.*?)\n +--> .*?:(\d+):\d+\n", str(error)):
        what = re.sub(r"(?s)Program is not well-formed.*Traceback: ", "not well-formed: ", found[1])
        return f"{source}:{found[2]}: {cause(ValueError(what))}"
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == source]
    return f"{source}:{frames[-1].lineno}: {message}" if frames else f"{source}: {message}"


def _chosen(names: dict[str, Any], source: str, wanted: str | None) -> tvm.IRModule:
    modules = {name: each for name, each in names.items() if isinstance(each, tvm.IRModule)}
    listed = ", ".join(modules)
    if wanted is not None and len(modules) > 1:
        if wanted not in modules:
            raise InputError(f"{source} has no module `{wanted}`; it has {listed}")
        return modules[wanted]
    if modules:
        first, *others = modules.values()
        if not all(first.same_as(each) for each in others):
            raise InputError(f"{source} has several modules ({listed}); pick one with --module")
        return first
    kinds = relax.Function, tvm.tirx.PrimFunc
    if functions := {name: each for name, each in names.items() if isinstance(each, kinds)}:
        return tvm.IRModule(functions)
    raise InputError(f"{source} defines no @I.ir_module class and no @R.function")
