"""Reads TVMScript."""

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
from tvm import relax

from relax_cse.support.errors import InputError, cause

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
# What TVM prints but does not parse, and a spelling that it does: floats that are not finite,
# `R.Any` as a type argument, and the type of a scalar in a tuple.
_REPAIRS: list[tuple[str, Any]] = [
    (r'(R\.const\(|\w=)("-?(?:inf|nan)")(?=[,)])', r"\1float(\2)"),
    (r"ty_args=\(R\.Any,\)", "ty_args=R.Any()"),
    (r"R\.Tuple\(.*", lambda rest: re.sub(_SCALAR_TYPE, r'R.Prim("\1")', rest[0])),
]
_SCALAR_TYPE = r"\bT\.(bool|u?int\d+|b?float\d+)(?=[,)])"
_NAME = "relax_cse_input"


def read(text: str, source: str, wanted: str | None = None) -> tvm.IRModule:
    """Run the script, as Python would, and give the module that it defines."""
    text = textwrap.dedent(text) if text[:1].isspace() else text
    # The repairs could spoil a script that needs none, so it is first tried as it is.
    *others, last = dict.fromkeys([text, repaired(text)])
    for attempt in others:
        with contextlib.suppress(Exception, SystemExit):
            return _chosen(_run(attempt, source), source, wanted)
    try:
        names = _run(last, source)
    except (Exception, SystemExit) as error:
        raise InputError(_diagnosis(error, text, source)) from error
    return _chosen(names, source, wanted)


def _run(text: str, source: str) -> dict[str, Any]:
    namespace = types.ModuleType(_NAME)
    namespace.__file__ = source
    exec(f"{IMPORTS}from tvm import relax", vars(namespace))
    with _as_if_imported(namespace, text):
        exec(compile(text, source, "exec", dont_inherit=True), vars(namespace))
    return vars(namespace)


def repaired(text: str) -> str:
    lines = text.split("\n")
    for index, line in enumerate(lines):
        for pattern, replacement in _REPAIRS if "R." in line else ():  # so not through weights
            lines[index] = re.sub(pattern, replacement, lines[index])
    return "\n".join(lines)


@contextlib.contextmanager
def _as_if_imported(namespace: types.ModuleType, text: str) -> Iterator[None]:
    """TVM's parser looks up the source of a class. A script may import its neighbours."""
    source = str(namespace.__file__)
    folder = os.path.dirname(os.path.abspath(source))
    linecache.cache[source] = len(text), None, [f"{line}\n" for line in text.split("\n")], source
    sys.modules[_NAME] = namespace
    sys.path.append(folder)
    here, check = os.getcwd(), relax.analysis.check_well_formed
    # The parser would say that a module is ill-formed, but not why. Our own check comes later.
    relax.analysis.check_well_formed = lambda *_, **__: True
    try:
        yield
    finally:
        relax.analysis.check_well_formed = check
        os.chdir(here)
        sys.path.remove(folder)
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
