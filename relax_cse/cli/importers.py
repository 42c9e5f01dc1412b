"""Imports ONNX and `torch.export` files, with their weights as constants."""

import importlib
import io
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import tvm

from relax_cse.cli.errors import InputError, explained
from relax_cse.cli.shapes import Shape, by_input, check_fit


def _library(name: str, source: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"reading {source} needs {name} ({error}). Run: pip install {name}"
        ) from None


def from_onnx(
    data: bytes, source: str, shapes: Mapping[str, Shape], is_strict: bool
) -> tvm.IRModule:
    onnx = _library("onnx", source)
    with explained(f"{source} is not an ONNX file, or is cut short"):
        model = onnx.load_model_from_string(data)
        if not model.graph.output or not model.opset_import:
            raise ValueError("it has no outputs" if not model.graph.output else "it has no opset")
    with explained(f"cannot read the external data of {source}"):
        onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(source)))
    weights = {each.name for each in model.graph.initializer}
    inputs = {
        each.name: each.type.tensor_type for each in model.graph.input if each.name not in weights
    }
    given = by_input(shapes, inputs, is_strict)
    sizes: dict[Any, int] = {}
    for name, shape in given.items():
        if inputs[name].HasField("shape"):
            declared = [
                dim.dim_param or max(0, dim.dim_value) or None for dim in inputs[name].shape.dim
            ]
            check_fit(name, shape, declared, sizes)
    _tidy([dim for tensor in inputs.values() for dim in tensor.shape.dim], sizes)
    with explained(f"TVM cannot import {source}"):
        frontend = importlib.import_module("tvm.relax.frontend.onnx")
        return frontend.from_onnx(model, {name: [*shape] for name, shape in given.items()})


def _tidy(dims: list[Any], sizes: Mapping[str, int]) -> None:
    """Leave each dimension a size, or a name that TVM will take for one symbol.

    TVM takes -1 at its word, and reads a name such as `batch-size` as an expression.
    """
    names: dict[str, str] = {}
    for index, dim in enumerate(dims):
        if dim.dim_param in sizes:
            dim.dim_value = sizes[dim.dim_param]
        elif dim.dim_value < 0:
            dim.dim_param = f"size_{index}_"
        elif dim.dim_param and not dim.dim_param.isidentifier():
            dim.dim_param = names.setdefault(dim.dim_param, f"size_{index}_")


def from_pt2(data: bytes, source: str) -> tvm.IRModule:
    if not zipfile.is_zipfile(io.BytesIO(data)):
        raise InputError(f"{source} is not a torch.export file, or is cut short")
    torch = _library("torch", source)
    try:
        program = torch.export.load(io.BytesIO(data))
    except Exception:  # its message only points to a log
        raise InputError(
            f"{source} was not written by torch.export.save, is damaged, or comes from a version "
            f"of torch that {torch.__version__} cannot read"
        ) from None
    with explained(f"torch cannot decompose {source}"):
        program = program.run_decompositions()
    signature = program.graph_signature
    if changed := [
        *signature.buffers_to_mutate.values(),
        *signature.user_inputs_to_mutate.values(),
    ]:
        raise InputError(
            f"{source} updates {', '.join(changed[:5])} in place, which TVM would silently drop. "
            "Export it in eval mode, or with its state as inputs and outputs"
        )
    with explained(f"TVM cannot import {source}"):
        frontend = importlib.import_module("tvm.relax.frontend.torch")
        return frontend.from_exported_program(
            program, unwrap_unit_return_tuple=True, run_ep_decomposition=False
        )
