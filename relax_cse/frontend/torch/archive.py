"""Opens a `.pt2` archive without the classes of its inputs and outputs.

torch rebuilds the containers that a model took and gave. That fails on a class that has not been
imported, and imports the modules of some others. So it is handed a copy with flat tuples instead,
and only the paths to the leaves are kept. The copy has only what `screening` has passed.
"""

import json
import logging
import operator
import re
import shutil
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import torch

from relax_cse.frontend import limits, signature
from relax_cse.frontend.torch import screening
from relax_cse.support.errors import InputError, cause

Path = tuple[int | str, ...]

_PROGRAM = re.compile(r"(^|/)(models/model|serialized_exported_program)\.json$")
_EXAMPLES = re.compile(r"(^|/)(sample_inputs/[^/]*|serialized_example_inputs\.\w+)$")
_KEPT = re.compile(
    r"(^|/)(archive_format|archive_version|byteorder|version|serialization_id"
    r"|data/(weights|constants)/[^/]+|serialized_(state_dict|constants)\.pt)$"
)
_SCREENED = re.compile(r"\.(json|pt)$", re.IGNORECASE)
_LEAF: dict[str, Any] = {"type": None, "context": None, "children_spec": []}


class Archive(NamedTuple):
    program: Any
    inputs: list[Path]  # each starts with the name of an argument of `forward`
    outputs: list[Path]
    guards: list[str]  # conditions on the inputs' sizes, which the export took for granted


def read(file: IO[bytes], source: str) -> Archive:
    with zipfile.ZipFile(file) as archive, tempfile.TemporaryFile() as copy:
        name = next(filter(_PROGRAM.search, archive.namelist()), None)
        if name is None:
            raise InputError(
                f"{source} was not written by torch.export.save. Save the result of "
                "torch.export.export, not a module, its weights, TorchScript or a compiled package"
            )
        model = json.loads(archive.read(name))
        screening.check_program(model, source)
        missing = (
            node for node in _nodes(model["graph_module"]["graph"], source) if not _exists(node)
        )
        signature.unsupported(
            source,
            ((node["target"].removeprefix("torch.ops."), _name(node)) for node in missing),
            f"torch {torch.__version__} does not know them. Export the model without custom ops, "
            "or with this version of torch",
        )
        inputs, outputs = _flatten(model["graph_module"])
        guards, model["guards_code"] = model.get("guards_code") or [], []
        _copy(archive, name, json.dumps(model), copy, source)
        return Archive(_load(copy, source, model.get("torch_version")), inputs, outputs, guards)


def default_dtype(program: Any) -> Any:
    """That of the export, where a node shows it, as `arange(4) / 3` does. Otherwise today's."""
    graphs = (
        x.graph for x in program.graph_module.modules() if isinstance(x, torch.fx.GraphModule)
    )
    for node in (node for graph in graphs for node in graph.nodes):
        result = node.meta.get("val")
        if isinstance(node.target, torch._ops.OpOverload) and _is_float(result):
            given = [*node.args, *node.kwargs.values()]
            given += [each.meta.get("val") for each in node.all_input_nodes]
            leaves = torch.utils._pytree.tree_leaves(given)
            if not any(isinstance(each, torch.dtype) or _is_float(each) for each in leaves):
                return result.dtype
    return torch.get_default_dtype()


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _nodes(part: Any, source: str, depth: int = 0) -> Iterator[Any]:
    """Those of a graph, and of the graphs within it."""
    limits.check_nesting(depth, source, limits.MAX_IMPORTED_NESTING)
    for node in part["nodes"]:
        yield node
        for each in node["inputs"]:
            if inner := each["arg"].get("as_graph"):
                yield from _nodes(inner["graph"], source, depth + 1)


def _exists(node: Any) -> bool:
    if not node["target"].startswith("torch.ops."):
        return True
    try:
        return operator.attrgetter(node["target"].removeprefix("torch."))(torch) is not None
    except AttributeError:
        return False


def _name(node: Any) -> str:
    return str(node.get("name") or node["target"].split(".")[-2])


def _flatten(module: Any) -> tuple[list[Path], list[Path]]:
    """Gives the paths to the leaves, and rewrites `module` to take and give just those."""
    del module["module_call_graph"][1:]
    call = module["module_call_graph"][0]["signature"]
    fields = {
        name: each["field_names"]
        for name, each in module.get("treespec_namedtuple_fields", {}).items()
    }
    version, taken = json.loads(call["in_spec"])
    positional, named = taken["children_spec"]
    names = call.get("forward_arg_names") or []
    inputs = [
        (names[index] if index < len(names) else index, *rest)
        for index, *rest in _paths(positional, fields)
        if isinstance(index, int)
    ]
    inputs += _paths(named, fields)
    outputs = [*_paths(json.loads(call["out_spec"])[1], fields)]

    def flat(children: list[Any]) -> Any:
        return {"type": "builtins.tuple", "context": "null", "children_spec": children}

    no_keywords = {"type": "builtins.dict", "context": "[]", "children_spec": []}
    call["in_spec"] = json.dumps([version, flat([flat([_LEAF] * len(inputs)), no_keywords])])
    call["out_spec"] = json.dumps([version, flat([_LEAF] * len(outputs))])
    call["forward_arg_names"] = None
    return inputs, outputs


def _paths(spec: Any, fields: dict[str, list[str]]) -> Iterator[Path]:
    if spec["type"] is None:
        yield ()
    children = spec["children_spec"]
    for key, child in zip(_keys(spec["context"], len(children), fields), children, strict=True):
        yield from ((key, *rest) for rest in _paths(child, fields))


def _keys(context: Any, count: int, fields: dict[str, list[str]]) -> Any:
    """The names of a container's items, where its context lists them, and else their numbers."""
    if isinstance(context, str):
        context = fields.get(context) or (json.loads(context) if context[:1] == "[" else None)
    if isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]  # a dataclass lists the fields that are None too
    is_named = isinstance(context, list) and all(isinstance(key, str | int) for key in context)
    return context if is_named and len(context) == count else range(count)


def _copy(
    archive: zipfile.ZipFile, name: str, program: str, buffer: IO[bytes], source: str
) -> None:
    members = dict.fromkeys(archive.namelist())
    expanded = sum(each.file_size - each.compress_size for each in archive.infolist())
    limits.check_expanded_size(expanded, source)
    with zipfile.ZipFile(buffer, "w") as copy:
        for each in members:
            if each == name or _EXAMPLES.search(each):  # the examples are a pickle
                copy.writestr(each, program if each == name else "")
            elif _KEPT.search(each):
                if _SCREENED.search(each):
                    screening.check_member(each, archive.read(each), source)
                with archive.open(each) as old, copy.open(each, "w", force_zip64=True) as new:
                    shutil.copyfileobj(old, new)
    buffer.seek(0)


def _load(file: IO[bytes], source: str, written_by: str | None) -> Any:
    logged: list[BaseException] = []  # torch logs the cause, and raises an error that points there
    reader = threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        if record.thread != reader:
            return True
        logged.extend(each for each in (record.exc_info or ())[1:2] if isinstance(each, Exception))
        return False

    (logger := logging.getLogger("torch.export")).addFilter(keep)
    try:
        return torch.export.load(file)
    except Exception as error:
        raise InputError(
            f"torch {torch.__version__} cannot read {source}, which torch {written_by} wrote: "
            f"{cause([*logged, error][0])}"
        ) from error
    finally:
        logger.removeFilter(keep)
