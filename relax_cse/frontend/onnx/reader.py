"""From an ONNX file to a module: its opset, its data files and its signature."""

import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import tvm

from relax_cse.frontend import limits, signature
from relax_cse.frontend.onnx import graphs, structure
from relax_cse.frontend.onnx.labels import Declared, Labels
from relax_cse.frontend.onnx.registry import dtype_name
from relax_cse.frontend.shapes import Shape, by_input, check_fit
from relax_cse.frontend.tensors.builder import Builder
from relax_cse.frontend.tensors.tensor import Tensor, numpy_dtype
from relax_cse.support.errors import InputError, explained

_OLDEST_OPSET = 7  # before it, ops broadcast by rules of their own
_NO_NAMES = ("any", "dyn", "dynamic", "none", "null", "unk", "unknown")


def read(
    file: IO[bytes], source: str, shapes: Mapping[str, Shape], is_strict: bool
) -> tvm.IRModule:
    model = _parsed(file.read(), source)
    structure.check_limits(model, source)
    importer = graphs.Importer(model, source, lambda tensor: _array(tensor, source))
    importer.check_ops()
    declared, dtypes = _inputs(model.graph, source, shapes, is_strict)
    labels = Labels(declared)

    def run() -> tuple[dict[str, Tensor], list[Any]]:
        given = labels.shapes().items()
        inputs = {name: signature.parameter(name, shape, dtypes[name]) for name, shape in given}
        # The numbers in a file are those of the sizes that it was exported with.
        return inputs, importer.run(inputs, holds_numbers=not shapes)

    if labels.say_anything:
        _tie(labels, run, structure.has_attention(model))
    with Builder(broadcasts_symbols=True).active():
        inputs, values = run()
        names = [each.name for each in model.graph.output]
        if None in values:
            raise InputError(f"cannot import {source}: `{names[values.index(None)]}` has no value")
        outputs = [*zip(names, values, strict=True)]
        return signature.module(inputs, outputs, usual_sizes=labels.usual_sizes())


def _tie(labels: Labels, run: Callable[[], object], has_attention: bool) -> None:
    """Reads the model once, to learn which labels its ops rely on.

    Attention is one kernel only if its scores are not broadcast. So in a model that has it, axes of
    one label that meet in any op, or in any branch, are tied.
    """
    with Builder(broadcasts_symbols=not has_attention).active() as builder:
        try:
            run()
        except InputError:  # perhaps for want of a label. If not, the next reading says why.
            labels.tie_all()
        else:
            found = builder.conditions.items()
            labels.tie_for(x for x, is_always in found if is_always or has_attention)


def whole(file: IO[bytes], source: str) -> tuple[Any, dict[str, Any]]:
    """The model, for a runtime that does not follow a cache's links, and its data files, mapped.

    Large weights stay in those, since a message cannot pass 2 GB. Other data is put inside.
    """
    model = _parsed(file.read(), source)
    is_external = onnx.external_data_helper.uses_external_data
    large = [x for x in model.graph.initializer if is_external(x) and math.prod(x.dims) > 1 << 16]
    locations = {onnx.external_data_helper.ExternalDataInfo(each).location for each in large}
    with explained(f"cannot read the external data of {source}"):
        mapped = {each: np.memmap(_data_file(each, source), mode="c") for each in locations}
    left_outside = {each.name for each in large}
    for tensor in onnx.external_data_helper._get_all_tensors(model):
        if is_external(tensor) and tensor.name not in left_outside:
            tensor.CopyFrom(onnx.numpy_helper.from_array(_array(tensor, source), tensor.name))
    return model, mapped


def _parsed(data: bytes, source: str) -> Any:
    with explained(f"{source} is not an ONNX file, or is cut short"):
        model = onnx.load_model_from_string(data)
        if not model.graph.output or not model.opset_import:
            raise ValueError("it has no outputs" if not model.graph.output else "it has no opset")
    opset, newest = structure.opsets(model).get("", _OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if opset > newest:
        raise InputError(
            f"{source} has opset {opset}, and onnx {onnx.__version__} knows those up to {newest}. "
            "Run: pip install --upgrade onnx"
        )
    if opset < _OLDEST_OPSET:
        with explained(f"{source} has opset {opset}, which onnx cannot bring to {_OLDEST_OPSET}"):
            return onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    return model


def _array(tensor: Any, source: str) -> Any:
    if not onnx.external_data_helper.uses_external_data(tensor):
        return onnx.numpy_helper.to_array(tensor)
    with explained(f"cannot read the external data of {source}"):
        own = onnx.TensorProto()
        own.CopyFrom(tensor)  # so that the model does not keep the bytes
        (location,) = (each for each in own.external_data if each.key == "location")
        path = _data_file(location.value, source)
        location.value = path.name
        return onnx.numpy_helper.to_array(own, str(path.parent))


def _data_file(location: str, source: str) -> Path:
    """A model must not be able to name any file of its user's.

    A download cache keeps a model and its data in one folder, and links to both from another.
    """
    folder, real = Path(os.path.abspath(source)).parent.resolve(), Path(source).resolve()
    path = (folder / location).resolve()
    is_below = not Path(location).is_absolute() and ".." not in Path(location).parts
    if not is_below or not (path.is_relative_to(folder) or path.parent == real.parent):
        raise ValueError(f"{location} leads outside the model's folder")
    if not path.is_file():
        raise ValueError(f"there is no file {location} beside it")
    return path


def _inputs(
    graph: Any, source: str, shapes: Mapping[str, Shape], is_strict: bool
) -> tuple[Declared, dict[str, str]]:
    """Their shapes and dtypes. A size that `shapes` gives goes to other axes of its label too."""
    weights = {each.name for each in graph.initializer}
    weights |= {each.values.name for each in graph.sparse_initializer}
    types = {
        each.name: each.type.optional_type.elem_type
        if each.type.HasField("optional_type")
        else each.type
        for each in graph.input
        if each.name not in weights
    }
    given = by_input(shapes, types, is_strict)
    declared: dict[str, list[Any]] = {}
    dtypes: dict[str, str] = {}
    fixed: dict[str, int] = {}
    for name, ty in types.items():
        if not ty.HasField("tensor_type"):
            raise InputError(f"cannot import {source}: its input `{name}` is not a tensor")
        if ty.tensor_type.HasField("shape"):
            declared[name] = [*map(_declared, ty.tensor_type.shape.dim)]
        elif name not in given:
            raise InputError(
                f"cannot import {source}: its input `{name}` has no rank. Give its shape with "
                "--shape, or `shapes=`"
            )
        if name in given:
            stated = declared.get(name, given[name])
            check_fit(name, given[name], [x if isinstance(x, int) else None for x in stated], {})
            fixed = {
                x: n for x, n in zip(stated, given[name], strict=True) if isinstance(x, str)
            } | fixed
            declared[name] = [*given[name]]
        with explained(f"cannot import {source}: its input `{name}`"):
            dtypes[name] = dtype_name(ty.tensor_type.elem_type)
            itemsize = numpy_dtype(dtypes[name]).itemsize
        limits.check_tensor_size(declared[name], itemsize, f"{source}: its input `{name}`")

    def settled(size: int | str | None) -> int | str | None:
        value = (
            fixed.get(size, signature.input_size(size, fixed)) if isinstance(size, str) else None
        )
        return value if isinstance(value, int) else size

    return {name: [*map(settled, shape)] for name, shape in declared.items()}, dtypes


def _declared(dim: Any) -> int | str | None:
    """Exporters write an unknown size as nothing, as -1, or as a name such as "?" or "None"."""
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    text = str(dim.dim_param).strip()
    return text if re.search(r"[^\W\d]", text) and text.lower() not in _NO_NAMES else None
