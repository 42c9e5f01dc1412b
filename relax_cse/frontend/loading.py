"""Tells the format of a file, and hands it to its reader."""

import contextlib
import importlib
import io
import json
import os
import re
import sys
import threading
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from relax_cse.frontend import script
from relax_cse.frontend.errors import InputError, explained
from relax_cse.frontend.shapes import Shape, as_shapes, specialise
from relax_cse.ir.program import functions_of
from relax_cse.pipeline.manager import PassManager

_READABLE = (".py", ".json", ".onnx", ".pt2")
_ONE_AT_A_TIME = threading.RLock()  # the streams, and torch's reader, belong to the whole process


def load(
    path: str | os.PathLike[str], shapes: Mapping[str, Sequence[int]] | None = None
) -> tvm.IRModule:
    """The module of a TVMScript, TVM JSON, ONNX or `torch.export` file. Nothing is printed.

    Args:
        path: The file. Reading TVMScript or `torch.export` can run code from it.
        shapes: Fixed shapes for some inputs, by name. Other dynamic sizes stay symbolic.

    Raises:
        ValueError: The file is damaged, or cannot be imported faithfully. The message says why.
    """
    fixed = as_shapes({} if shapes is None else shapes)
    data = Path(path).read_bytes()
    with _ONE_AT_A_TIME, _silence():
        return read(data, os.fspath(path), fixed)


def read(
    data: bytes,
    source: str,
    fixed: Mapping[str, Shape],
    wanted: str | None = None,
    is_strict: bool = True,
) -> tvm.IRModule:
    """A well-formed module that has a Relax function. If `is_strict`, each shape must be used."""
    if not data.strip():
        raise InputError(f"{source} is empty")
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{source} is only a pointer to a file in Git LFS. Run: git lfs pull")
    suffix = Path(source).suffix.lower()
    kind = suffix if suffix in _READABLE else _guess(data)
    if kind == ".pt2" and not zipfile.is_zipfile(io.BytesIO(data)):
        raise InputError(f"{source} is not a torch.export file, or is cut short")
    if kind in (".onnx", ".pt2"):
        reader = _reader("onnx" if kind == ".onnx" else "torch", source)
        with explained(f"cannot import {source}"):
            mod, fixed = reader.read(data, source, fixed, is_strict), {}
    elif kind == ".json":
        mod = _from_json(_text(data, source), source)
    else:
        mod = script.read(_text(data, source), source, wanted)
    if not any(isinstance(each, relax.Function) for each in functions_of(mod).values()):
        raise InputError(f"{source} has no Relax function")
    with explained(source):
        PassManager([])(mod)
    return specialise(mod, fixed, is_strict) if fixed else mod


def _reader(library: str, source: str) -> Any:
    try:
        importlib.import_module(library)
    except ImportError as error:
        message = f"reading {source} needs {library} ({error}). Run: pip install {library}"
        raise ImportError(message) from None
    return importlib.import_module(f"relax_cse.frontend.{library}.reader")


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """TVM writes to the descriptors, and torch's loggers hold on to the streams."""

    def flush() -> None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()

    flush()
    with contextlib.ExitStack() as stack:
        void = stack.enter_context(open(os.devnull, "w", encoding="utf-8", errors="ignore"))
        for number in 1, 2:
            stack.callback(os.close, saved := os.dup(number))
            stack.callback(os.dup2, saved, number)
            os.dup2(void.fileno(), number)
        stack.callback(flush)
        stack.enter_context(contextlib.redirect_stdout(void))
        stack.enter_context(contextlib.redirect_stderr(void))
        yield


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
