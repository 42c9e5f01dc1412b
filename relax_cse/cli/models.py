"""Model files in, and modules out."""

import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import tvm
from tvm import relax

from relax_cse.cli import importers, script, shapes
from relax_cse.cli.errors import InputError, explained
from relax_cse.ir.program import functions_of
from relax_cse.pipeline.manager import PassManager

_READABLE = (".py", ".json", ".onnx", ".pt2")


def label(name: str) -> str:
    return "<stdin>" if name == "-" else name


def load(
    name: str, fixed: Mapping[str, shapes.Shape], wanted: str | None, is_strict: bool = True
) -> tvm.IRModule:
    """A well-formed module that has a Relax function. If `is_strict`, each shape must be used."""
    source = label(name)
    with explained(f"cannot read {source}"):
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    if not data.strip():
        raise InputError(f"{source} is empty")
    suffix = Path(name).suffix.lower()
    kind = suffix if suffix in _READABLE else _guess(data)
    if kind == ".onnx":
        mod, fixed = importers.from_onnx(data, source, fixed, is_strict), {}
    elif kind == ".pt2":
        mod = importers.from_pt2(data, source)
    elif kind == ".json":
        mod = _from_json(_text(data, source), source)
    else:
        mod = script.read(_text(data, source), source, wanted)
    if not any(isinstance(each, relax.Function) for each in functions_of(mod).values()):
        raise InputError(f"{source} has no Relax function")
    with explained(source):
        PassManager([])(mod)
    return shapes.specialise(mod, fixed, is_strict) if fixed else mod


def _guess(data: bytes) -> str:
    if data.startswith(b"PK\x03\x04"):
        return ".pt2"
    if data.startswith(b"\x08"):  # the tag of an ONNX model's first field
        return ".onnx"
    start = data[:4096].decode(json.detect_encoding(data), "ignore")
    return ".json" if start.lstrip().startswith("{") else ".py"


def _text(data: bytes, source: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}:{line}: it is not text, or is not in UTF-8") from None
    if "\0" in text:
        raise InputError(f"{source} is not text")
    return re.sub(r"\r\n?", "\n", text)


def _from_json(text: str, source: str) -> tvm.IRModule:
    try:
        graph = json.loads(text)
    except json.JSONDecodeError as error:
        message = f"{source}:{error.lineno}: it is not JSON, or is cut short: {error.msg}"
        raise InputError(message) from None
    if not isinstance(graph, dict) or not {"root_index", "nodes"} <= graph.keys():
        raise InputError(f"{source} is JSON, but was not written by tvm.ir.save_json")
    del graph
    with explained(f"TVM cannot load {source}"):
        loaded = tvm.ir.load_json(text)
    if isinstance(loaded, relax.Function):
        return tvm.IRModule({loaded.attrs.get("global_symbol", "main"): loaded})
    if not isinstance(loaded, tvm.IRModule):
        raise InputError(f"{source} holds a {type(loaded).__name__}, not an IRModule")
    return loaded
