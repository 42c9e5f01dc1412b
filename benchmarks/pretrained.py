"""Pretrained models, from file to library: python -m benchmarks.pretrained [PATTERN]

Each has dynamic axes, and is compared with its source on real input of a size that it never saw.
"""

import json
import logging
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import matplotlib.cbook
import numpy as np
import PIL.Image
import torch
import transformers

import relax_cse
from benchmarks import files, zoo
from benchmarks.measure import header, row
from relax_cse.support.isolation import isolated

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = "ðə wˈɛðɚ ɪz vˈɛɹi nˈaɪs tədˈeɪ."  # noqa: RUF001  (The weather is very nice today.)
SENTENCES = [
    "A gorgeous, witty and moving film.",
    "I want those two hours of my life back.",
    "Dull.",
]


class Case(NamedTuple):
    source: torch.nn.Module | Path  # a model to export, or a published file
    inputs: files.Arrays
    reading: Callable[[list[np.ndarray]], str]  # what the outputs say
    example: zoo.Inputs | None = None


def _tokens(name: str) -> dict[str, np.ndarray]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return dict(tokenizer(SENTENCES, padding=True, return_tensors="np"))


def _photograph(height: int, width: int) -> dict[str, np.ndarray]:
    """The portrait of Grace Hopper that comes with Matplotlib."""
    image = PIL.Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    pixels = (np.asarray(image.resize((width, height))) / 255 - [0.485, 0.456, 0.406]) / 0.226
    return {"pixel_values": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], "float32")}


def _speech() -> np.ndarray:
    """What the voice says in ONNX Runtime, at 16 kHz."""
    case = piper()
    wave = files.own_runtime(case.source, case.inputs)[0].ravel()
    return np.interp(np.arange(0, wave.size, 22050 / 16000), np.arange(wave.size), wave)


def _labels(model: Any) -> Callable[[list[np.ndarray]], str]:
    names = model.config.id2label
    return lambda outputs: ", ".join(names[i].split(",")[0] for i in outputs[0].argmax(-1))


def _shape(outputs: list[np.ndarray]) -> str:
    return " x ".join(map(str, outputs[0].shape))


def minilm() -> Case:
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    inputs = _tokens("sentence-transformers/all-MiniLM-L6-v2")
    return Case(Path(path), inputs, _shape)


def distilbert() -> Case:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    example = {key: torch.ones(2, 7, dtype=torch.int64) for key in ("input_ids", "attention_mask")}
    tokens = _tokens(name)
    return Case(model, {key: tokens[key] for key in example}, _labels(model), example)


def whisper() -> Case:
    """The decoder is given the text that torch generates, and must predict each next token."""
    name = "openai/whisper-tiny"
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    features = processor(_speech(), sampling_rate=16000, return_tensors="pt").input_features
    tokens = model.generate(features, language="en", return_dict_in_generate=True).sequences[:, :-1]
    model.config.use_cache = False
    inputs = {"input_features": features.numpy(), "decoder_input_ids": tokens.numpy().copy()}
    example = {
        "input_features": features.repeat(2, 1, 1),
        "decoder_input_ids": tokens[:, :5].repeat(2, 1),
    }

    def reading(outputs: list[np.ndarray]) -> str:
        return processor.tokenizer.decode(outputs[0][0, 3:].argmax(-1), skip_special_tokens=True)

    return Case(model, inputs, reading, example)


def wav2vec2() -> Case:
    name = "facebook/wav2vec2-base-960h"
    processor = transformers.AutoProcessor.from_pretrained(name)
    values = processor(audio=_speech(), sampling_rate=16000, return_tensors="np").input_values
    return Case(
        transformers.Wav2Vec2ForCTC.from_pretrained(name),
        {"input_values": values},
        lambda outputs: processor.batch_decode(outputs[0].argmax(-1))[0],
        {"input_values": torch.randn(2, 8000)},
    )


def dinov2() -> Case:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return Case(model, _photograph(266, 224), _shape, {"pixel_values": torch.randn(2, 3, 112, 140)})


def resnet() -> Case:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    example = {"pixel_values": torch.randn(2, 3, 128, 160)}
    return Case(model, _photograph(262, 224), _labels(model), example)


def piper() -> Case:
    settings = Path(huggingface_hub.hf_hub_download(VOICE[0], f"{VOICE[1]}.json"))
    numbers = json.loads(settings.read_text(encoding="utf-8"))["phoneme_id_map"]
    ids = [numbers[each][0] for each in f"^_{'_'.join(PHONEMES)}_$"]
    no_noise = np.array([0, 1, 0], "float32")
    inputs = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": no_noise}
    path = Path(huggingface_hub.hf_hub_download(*VOICE))
    return Case(path, inputs, lambda outputs: f"{outputs[0].size / 22050:.1f} s of speech")


MODELS = {
    "MiniLM": minilm,
    "distilbert SST-2": distilbert,
    "whisper-tiny": whisper,
    "wav2vec2-base": wav2vec2,
    "dinov2-small": dinov2,
    "ResNet-50": resnet,
    "piper ljspeech": piper,
}


def trials(name: str) -> Iterator[tuple[Any, ...]]:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    source, inputs, reading, example = MODELS[name]()
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(source, Path):
            paths, wanted = {"published ONNX": source}, files.own_runtime(source, inputs)
        else:
            tensors = {key: torch.from_numpy(value) for key, value in inputs.items()}
            wanted = [each.numpy() for each in zoo.results(source.eval(), tensors)]
            paths = {kind: Path(folder, f"model.{kind}") for kind in ("pt2", "onnx")}
        for kind, path in paths.items():
            if example is not None:
                zoo.export(source, example, tensors, kind, path)
            library = files.library(path, Path(folder))
            found = library(inputs)
            start = time.perf_counter()
            # The voice is random unless its noise is 0, which no generated input would make it.
            # Each row of a generated batch would be half a minute of audio for whisper.
            given = inputs if name.startswith(("piper", "whisper")) else None
            check = relax_cse.check_library(path, library.path, given)
            seconds = library.seconds, time.perf_counter() - start
            yield kind, seconds, check, files.error(found, wanted), reading(found).strip()


def main() -> None:
    header("Model", "File", "To a library (s)", "`check` (s)", "Error", "Output")
    failures = 0
    for name in filter(re.compile("".join(sys.argv[1:2])).search, MODELS):
        for kind, seconds, check, error, reading in isolated(lambda n=name: trials(n), 1800):
            times = (f"{each:.0f}" for each in seconds)
            row(name, kind, *times, f"{error:.0e}", reading if check else check)
            failures += not (check and error < files.TOLERANCE)
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
