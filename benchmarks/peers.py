"""Runs a benchmark model in PyTorch and in ONNX Runtime."""

import contextlib
import io
from collections.abc import Callable

import onnxruntime
import torch

from benchmarks.models import Imported

Job = Callable[[], object]


def eager(model: Imported, threads: int) -> Job | None:
    if model.eager is None:
        return None
    torch.set_num_threads(threads)

    def run() -> object:
        with torch.no_grad():
            return model.eager(*model.inputs)

    return run


def onnx_runtime(model: Imported, threads: int) -> Job | None:
    """With all its graph optimisations. A model from PyTorch is exported at its inputs' sizes."""
    source = model.onnx_file
    if source is None:
        if not isinstance(model.eager, torch.nn.Module):
            return None
        with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
            source = torch.onnx.export(model.eager, model.inputs).model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(source, options)
    names = [each.name for each in session.get_inputs()]
    feed = {name: tensor.numpy() for name, tensor in zip(names, model.inputs, strict=True)}
    return lambda: session.run(None, feed)
