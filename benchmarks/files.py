"""Takes a model file to a library, loads that, and measures how far its results are from others."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
import tvm
from tvm import relax

import relax_cse

Arrays = Mapping[str, np.ndarray]

TOLERANCE = 1e-3


class Library(NamedTuple):
    main: Any
    inputs: list[str]
    seconds: float  # from the file to the library

    def __call__(self, inputs: Arrays) -> list[np.ndarray]:
        result = self.main(*(tvm.runtime.tensor(inputs[name]) for name in self.inputs))
        return [each.numpy() for each in ([result] if hasattr(result, "numpy") else result)]


def library(path: Path, folder: Path) -> Library:
    start = time.perf_counter()
    mod = relax_cse.load(path)
    relax_cse.build(mod).export_library(output := str(folder / f"{path.name}.so"))
    seconds = time.perf_counter() - start
    machine = relax.VirtualMachine(tvm.runtime.load_module(output), tvm.cpu())
    return Library(machine["main"], [*map(str, mod["main"].attrs["input_names"])], seconds)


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
