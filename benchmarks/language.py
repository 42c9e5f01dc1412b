"""Decoders and an int8 encoder beside ONNX Runtime: python -m benchmarks.language [model ...]"""

import argparse
import contextlib
import functools
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import onnxruntime
import torch
import transformers

import relax_cse
from benchmarks import files
from benchmarks.measure import best_seconds, best_seconds_in_bursts, header, row

DECODERS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PROMPT, NEW_TOKENS = 32, 64


class Step(torch.nn.Module):
    """The cache is in the inputs and the outputs, as in published ONNX files."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, past: list[torch.Tensor]) -> Any:
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        logits = self.model(input_ids=input_ids, cache=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def exported(name: str, folder: Path) -> Path:
    if not (path := folder / f"{name}, with a cache.onnx").exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(DECODERS[name], dtype="float32")
        config, seen, new = model.config, torch.export.Dim("seen"), torch.export.Dim("new")
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        shape = 1, heads, 5, config.hidden_size // config.num_attention_heads
        past = [torch.zeros(shape) for _ in range(2 * config.num_hidden_layers)]
        given, sizes = (torch.tensor([[1, 2, 3]]), past), ({1: new}, [{2: seen}] * len(past))
        with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(Step(model).eval(), given, path, dynamic_shapes=sizes)
    return path


def session_of(path: Path, threads: int) -> Callable[[files.Arrays], list[np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return functools.partial(onnxruntime.InferenceSession(path, options).run, None)


def decoding(path: Path, threads: int) -> tuple[float, float]:
    """The seconds for each token, ours first. Both must choose the same tokens."""
    model = relax_cse.Model(relax_cse.build(relax_cse.load(path)), threads=threads)
    names = [port.name for port in model.inputs]
    empty = [np.zeros((*x.shape[:2], 0, x.shape[3]), "float32") for x in model.inputs[1:]]
    prompt = np.random.default_rng(0).integers(100, 1000, (1, PROMPT))

    def generate(run: Any, logits: np.ndarray, *past: np.ndarray) -> list[int]:
        tokens = []
        for _ in range(NEW_TOKENS):
            tokens.append(logits[0, -1].argmax())
            logits, *past = run(dict(zip(names, [np.array([tokens[-1:]]), *past], strict=True)))
        return tokens

    runs = lambda inputs: model.run(inputs).values(), session_of(path, threads)
    first = dict(zip(names, [prompt, *empty], strict=True))
    jobs = [functools.partial(generate, run, *run(first)) for run in runs]
    assert jobs[0]() == jobs[1]()
    ours, theirs = best_seconds(jobs, 4)
    return ours / NEW_TOKENS, theirs / NEW_TOKENS


def quantised_encoder(threads: int) -> None:
    name = "Xenova/all-MiniLM-L6-v2"
    path = Path(huggingface_hub.hf_hub_download(name, "onnx/model_quantized.onnx"))
    model = relax_cse.Model(relax_cse.build(relax_cse.load(path)), threads=threads)
    session, rng = session_of(path, threads), np.random.default_rng(0)
    for shape in (1, 16), (1, 128), (8, 64):
        inputs = {
            "input_ids": rng.integers(1000, 20000, shape),
            "attention_mask": np.ones(shape, "int64"),
            "token_type_ids": np.zeros(shape, "int64"),
        }
        jobs = [functools.partial(run, inputs) for run in (model.run, session)]
        _row(f"MiniLM in int8, {shape[0]} x {shape[1]} tokens", *best_seconds_in_bursts(jobs, 6))


def _row(label: str, ours: float, theirs: float) -> None:
    row(label, f"{1e3 * ours:.1f}", f"{1e3 * theirs:.1f}", f"{ours / theirs:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*DECODERS, "int8"]
    parser.add_argument("models", nargs="*", default=known, help=f"of {known}")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--keep", type=Path, help="a folder for the exported files, to use again")
    options = parser.parse_args()
    if unknown := {*options.models} - {*known}:
        parser.error(f"no model is named {sorted(unknown)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    header("Model", "Ours (ms)", "ONNX Runtime (ms)", "Ours / ONNX Runtime")
    with tempfile.TemporaryDirectory() as temporary:
        for name in filter(DECODERS.__contains__, options.models):
            path = exported(name, options.keep or Path(temporary))
            _row(f"{name}, each token", *decoding(path, options.threads))
    if "int8" in options.models:
        quantised_encoder(options.threads)


if __name__ == "__main__":
    main()
