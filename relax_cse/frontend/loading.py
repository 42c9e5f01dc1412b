"""Tells the format of a file, and hands it to its reader."""

import importlib
import io
import json
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import tvm
from tvm import relax

from relax_cse.analysis import types
from relax_cse.frontend import limits, weight_store
from relax_cse.frontend.saving import MANIFEST
from relax_cse.frontend.shapes import Shape, as_shapes, specialise
from relax_cse.ir import script
from relax_cse.ir.ffi import handle
from relax_cse.ir.program import Program, functions_of
from relax_cse.pipeline.manager import PassManager
from relax_cse.runtime.library import weights_beside
from relax_cse.support.errors import InputError, explained
from relax_cse.support.tvm_lock import building

_READABLE = (".py", ".json", ".onnx", ".pt2")
# In TVM's JSON: the most objects that a binding and a nested `if` usually come to, and the types
# whose integers are not the places of other objects.
_OBJECTS_IN_NODE, _OBJECTS_IN_LEVEL = 20, 7
_SAFE_DEPTH = 200  # objects, on the stack of any thread
_HOLDS_NUMBERS = re.compile(r"(Imm|Span|Attrs|ffi\.Shape)$")


class File(NamedTuple):
    name: str
    kind: str  # the usual extension of its format, or empty if that is unknown
    held: bytes | None = None  # if it cannot be read twice, as a pipe cannot

    @classmethod
    def of(cls, name: str) -> "File":
        held = None if Path(name).is_file() else Path(name).read_bytes()
        start, suffix = cls(name, "", held).start(), Path(name).suffix.lower()
        return cls(name, suffix if suffix in _READABLE else _guess(start), held)

    @classmethod
    def piped(cls, name: str, held: bytes) -> "File":
        """What the user sends to the command's stdin, which may be a script."""
        return cls(name, _guess(held[: 1 << 16]) or ".py", held)

    def open(self) -> IO[bytes]:
        return open(self.name, "rb") if self.held is None else io.BytesIO(self.held)

    def start(self) -> bytes:
        with self.open() as stream:
            return stream.read(1 << 16)


def load(
    path: str | os.PathLike[str], shapes: Mapping[str, Sequence[int]] | None = None
) -> tvm.IRModule:
    """The module of a TVMScript, TVM JSON, ONNX or `torch.export` file.

    Args:
        path: The file. One that ends in `.py` is run. Any other is only data.
        shapes: Fixed shapes for some inputs, by name. Other dynamic sizes stay symbolic.

    Raises:
        ValueError: The file is damaged, or cannot be imported faithfully. The message says why.
    """
    fixed = as_shapes({} if shapes is None else shapes)
    file = File.of(os.fspath(path))
    return read(file, fixed)


def read(
    file: File,
    fixed: Mapping[str, Shape],
    wanted: str | None = None,
    is_strict: bool = True,
) -> tvm.IRModule:
    """A well-formed module that has a Relax function. If `is_strict`, each shape must be used."""
    source, kind, start = file.name, file.kind, file.start()
    if not start.strip():
        raise InputError(f"{source} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{source} is only a pointer to a file in Git LFS. Run: git lfs pull")
    if not kind:
        raise InputError(
            f"{source} is not ONNX, torch.export or TVM's JSON. If it is TVMScript that you trust, "
            "give it a name that ends in .py, and it will be run"
        )
    # torch's reader, like TVM's builder, keeps its state in globals.
    with file.open() as stream, building():
        if kind == ".pt2" and not zipfile.is_zipfile(stream):
            raise InputError(f"{source} is not a torch.export file, or is cut short")
        if kind in (".onnx", ".pt2"):
            reader = _reader("onnx" if kind == ".onnx" else "torch", source)
            with explained(f"cannot import {source}"):
                mod, fixed = reader.read(stream, source, fixed, is_strict), {}
        elif kind == ".json":
            mod = _from_json(_text(stream.read(), source), source)
        else:
            text = _text(stream.read(), source)
            limits.check_node_count(text.count("\n"), source)
            mod = script.read(text, source, wanted)
    if (manifest := mod.get_attr(MANIFEST)) is not None:
        outside = weights_beside(source, json.loads(str(manifest)))
        with explained(f"{source} does not suit its weights"):
            mod = weight_store.attached(mod, outside).without_attr(MANIFEST)
    if not any(isinstance(each, relax.Function) for each in functions_of(mod).values()):
        raise InputError(f"{source} has no Relax function")
    with explained(source):
        if kind in (".py", ".json"):
            _check_tensors(mod, source)
        PassManager([])(mod)
    return specialise(mod, fixed, is_strict) if fixed else mod


def _check_tensors(mod: tvm.IRModule, source: str) -> None:
    nodes = [node for graph in Program(mod).graphs.values() for node in graph.nodes]
    limits.check_node_count(len(nodes), source)
    for node in {handle(node.ty): node for node in nodes if node.var is not None}.values():
        if type(node.ty) is relax.TensorType:
            shape = [getattr(size, "value", None) for size in types.extents(node.ty) or ()]
            item_bytes = tvm.DataType(types.dtype_of(node.ty) or "int8").itemsize
            limits.check_tensor_size(shape, item_bytes, f"{source}: `{node.var.name}`")


def _reader(library: str, source: str) -> Any:
    try:
        importlib.import_module(library)
    except ImportError as error:
        message = f"reading {source} needs {library} ({error}). Run: pip install {library}"
        raise ImportError(message) from None
    return importlib.import_module(f"relax_cse.frontend.{library}.reader")


def _guess(data: bytes) -> str:
    """Never a script: to read one is to run it, so only its name can make a file one."""
    if data.startswith(b"PK\x03\x04"):
        return ".pt2"
    if data.startswith(b"\x08"):  # the tag of an ONNX model's first field
        return ".onnx"
    start = data[:4096].decode(json.detect_encoding(data), "ignore")
    return ".json" if start.lstrip().startswith("{") else ""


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
    except RecursionError:
        graph = None
    if not isinstance(graph, dict) or not {"root_index", "nodes"} <= graph.keys():
        raise InputError(f"{source} is JSON, but was not written by tvm.ir.save_json")
    with explained(f"TVM cannot load {source}"):
        objects, root = graph["nodes"], graph["root_index"]
        if _depth(objects, source) <= _SAFE_DEPTH:
            del graph, objects
            loaded = tvm.ir.load_json(text)
        else:  # a list of them all has TVM make each object after its parts, with no recursion
            objects.append({"type": "ffi.Array", "data": [*range(len(objects))]})
            loaded = tvm.ir.load_json(json.dumps(graph | {"root_index": len(objects) - 1}))[root]
    if isinstance(loaded, relax.Function):
        return tvm.IRModule({loaded.attrs.get("global_symbol", "main"): loaded})
    if not isinstance(loaded, tvm.IRModule):
        raise InputError(f"{source} holds a {type(loaded).__name__}, not an IRModule")
    return loaded


def _depth(objects: list[Any], source: str) -> int:
    """TVM recurses through them on the C stack. Each names its parts by their earlier places."""
    limits.check_node_count(len(objects) // _OBJECTS_IN_NODE, source)
    depths: list[int] = []
    for place, each in enumerate(objects):
        data = None if _HOLDS_NUMBERS.search(each["type"]) else each.get("data")
        fields = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
        parts = (depths[x] for x in fields if type(x) is int and 0 <= x < place)
        depths.append(1 + max(parts, default=0))
    limits.check_nesting(max(depths, default=0) // _OBJECTS_IN_LEVEL - 1, source)
    return max(depths, default=0)
