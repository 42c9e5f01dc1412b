"""ONNX files as people have them, through `build --check`: python -m benchmarks.published

A published file is taken as it downloads. Each model that is published for torch alone is exported,
and put through a third of ONNX Runtime's tools, or with --all through each.
"""

import argparse
import logging
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import torch
import transformers

import relax_cse
from benchmarks import files, pretrained, zoo
from benchmarks.measure import best_seconds_in_bursts, header, row
from benchmarks.onnx_tools import TOOLS
from benchmarks.pretrained import Case
from relax_cse.support.isolation import isolated

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
# Its numbers for the phonemes of "Hello world.", between two pads.
KOKORO_TOKENS = [0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]


def _published(repository: str, name: str, inputs: files.Arrays) -> Case:
    return Case(Path(huggingface_hub.hf_hub_download(repository, name)), inputs, str)


def _kokoro(name: str) -> Case:
    """Its voices are files of their own, which the style here stands in for."""
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype("float32")
    inputs = {
        "input_ids": np.array([KOKORO_TOKENS]),
        "style": style,
        "speed": np.ones(1, "float32"),
    }
    return _published(KOKORO, name, inputs)


def _kokoro_given_phases(name: str) -> Case:
    """It takes the phases of bins that hold only rounding, so no two runs of it need agree.

    Here they are an input, and their magnitudes an output, so that all the rest can be checked.
    """
    path, inputs, *_ = _kokoro(name)
    model = onnx.load(path)
    made = {
        node.output[0].removeprefix("/decoder/decoder/generator/"): node
        for node in model.graph.node
    }
    phases = onnx.helper.make_tensor_value_info(
        made["Where_1_output_0"].output[0], 1, [1, 11, "frames"]
    )
    model.graph.output.append(phases)
    inputs[phases.name] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[
        -1
    ]
    model.graph.output[-1].name = made["Sqrt_output_0"].output[0]
    model.graph.node.remove(made["Where_1_output_0"])
    model.graph.input.append(phases)
    onnx.save(model, cut := Path(tempfile.mkdtemp(), "kokoro.onnx"))
    return Case(cut, inputs, str)


def _text(kind: Any, name: str) -> Case:
    model = kind.from_pretrained(name)
    model.config.use_cache = False
    tokens = transformers.AutoTokenizer.from_pretrained(name)(pretrained.SENTENCES[1]).input_ids
    example = {"input_ids": torch.ones(2, 7, dtype=torch.int64)}
    return Case(model, {"input_ids": np.array([tokens])}, str, example)


MODELS: dict[str, Callable[[], Case]] = {
    "MiniLM": pretrained.minilm,
    "MiniLM, quantised": lambda: _published(
        "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", pretrained.minilm().inputs
    ),
    "Kokoro": lambda: _kokoro("onnx/model.onnx"),
    "Kokoro, quantised": lambda: _kokoro("onnx/model_quantized.onnx"),
    "Kokoro, given its phases": lambda: _kokoro_given_phases("onnx/model.onnx"),
    "piper ljspeech": pretrained.piper,
    "distilbert SST-2": pretrained.distilbert,
    "ResNet-50": pretrained.resnet,
    "whisper-tiny": pretrained.whisper,
    "distilgpt2": lambda: _text(transformers.AutoModelForCausalLM, "distilbert/distilgpt2"),
    "dinov2-small": pretrained.dinov2,
    "t5-small encoder": lambda: _text(transformers.T5EncoderModel, "google-t5/t5-small"),
    "wav2vec2-base": pretrained.wav2vec2,
}


def verdict(path: Path, inputs: files.Arrays, folder: Path, is_timed: bool) -> list[str]:
    """What the command says, its seconds, the library's size over the file's, and its speed."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    try:
        peer = onnxruntime.InferenceSession(path, options)
        fed = {each.name: inputs[each.name] for each in peer.get_inputs()}
        peer.run(None, fed)
    except Exception:
        return ["ONNX Runtime cannot run it"]
    np.savez(arrays := folder / "inputs.npz", **fed)
    library, start = folder / "model.so", time.perf_counter()
    command = [Path(sys.executable).with_name("relax-cse"), "build", path, "-o", library]
    done = subprocess.run([*command, "--check", "--inputs", arrays], capture_output=True, text=True)
    if "inconclusive" in done.stderr:
        return ["inconclusive"]
    if done.returncode:
        return [f"FAILED: {' '.join(done.stderr.split())[-500:]}"]
    size = library.stat().st_size / path.stat().st_size
    cells = ["equal", f"{time.perf_counter() - start:.0f}", f"{size:.2f}"]
    if is_timed:
        model = relax_cse.Model(library)
        ours, its = best_seconds_in_bursts([lambda: model.run(fed), lambda: peer.run(None, fed)], 8)
        cells.append(f"{ours / its:.2f}")
    return cells


def trials(name: str, options: argparse.Namespace) -> Iterator[list[str]]:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    source, inputs, _, example = MODELS[name]()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if isinstance(source, Path):
            yield ["as published", *verdict(source, inputs, folder, options.time)]
            return
        tensors = {key: torch.from_numpy(value) for key, value in inputs.items()}
        zoo.export(source.eval(), example, tensors, "onnx", exported := folder / "export.onnx")
        chosen = [*TOOLS] if options.all else [*TOOLS][[*MODELS].index(name) % 3 :: 3]
        for tool in options.tool or chosen:
            try:
                TOOLS[tool](exported, path := folder / "model.onnx", dict(inputs))
            except Exception:
                yield [tool, "the tool fails"]
            else:
                yield [tool, *verdict(path, inputs, folder, options.time)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the models' names")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--tool", action="append", choices=TOOLS)
    parser.add_argument("--time", action="store_true", help="beside ONNX Runtime, on two threads")
    options, failures = parser.parse_args(), 0
    header("Model", "File", "Verdict", "Seconds", "Library / file", "Time / ONNX Runtime's")
    for name in filter(re.compile(options.pattern).search, MODELS):
        for cells in isolated(lambda name=name: trials(name, options), 3600):
            row(name, *cells)
            failures += cells[1].startswith("FAILED")
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
