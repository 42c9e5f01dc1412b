"""Takes a model file to a library, loads that, and measures how far its results are from others."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch

import relax_cse

Arrays = Mapping[str, np.ndarray]

TOLERANCE = 1e-3


class Library(NamedTuple):
    path: Path
    seconds: float  # from the file to the library

    def __call__(self, inputs: Arrays) -> list[np.ndarray]:
        model = relax_cse.Model(self.path)
        return [*model.run({port.name: inputs[port.name] for port in model.inputs}).values()]


def library(path: Path, folder: Path) -> Library:
    start = time.perf_counter()
    output = folder / f"{path.name}.so"
    relax_cse.build(relax_cse.load(path)).export_library(str(output))
    return Library(output, time.perf_counter() - start)


def own_runtime(path: Path, inputs: Arrays) -> list[np.ndarray]:
    """The results of the file in ONNX Runtime, or in torch."""
    if path.suffix == ".pt2":
        tensors = {name: torch.from_numpy(value) for name, value in inputs.items()}
        leaves = torch.utils._pytree.tree_leaves(torch.export.load(path).module()(**tensors))
        return [each.detach().numpy() for each in leaves if each is not None]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})


def error(found: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> float:
    """The largest difference in any output, over that output's largest magnitude."""
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in wanted]:
        return np.inf
    pairs = zip(found, wanted, strict=True)
    errors = [np.abs(got - want).max() / np.abs(want).max() for got, want in pairs]
    return float(np.max(errors))  # NaN for an output of zeros, which proves nothing
