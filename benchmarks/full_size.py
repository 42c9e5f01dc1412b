"""Full-size models with seeded weights, as ONNX files."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers as hf

from benchmarks import other_kinds, zoo

Made = tuple[torch.nn.Module, zoo.Inputs]


def _text(length: int) -> zoo.Inputs:
    mask = torch.ones(1, length, dtype=torch.int64)
    return {"input_ids": torch.randint(3, 1000, (1, length)), "attention_mask": mask}


def _image() -> zoo.Inputs:
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


def _bert(width: int, layers: int, length: int) -> Made:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return hf.BertModel(hf.BertConfig(**sizes)), _text(length)


def _whisper() -> Made:
    return hf.WhisperModel(hf.WhisperConfig()).encoder, {"input_features": torch.randn(1, 80, 3000)}


def _gpt2() -> Made:
    return hf.GPT2Model(hf.GPT2Config(n_layer=6, use_cache=False)), _text(512)


def _vit() -> Made:
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    return hf.ViTModel(hf.ViTConfig(**sizes)), _image()


def _resnet18() -> Made:
    config = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    return hf.ResNetModel(config), _image()


COMMON: dict[str, Callable[[], Made]] = {
    "MiniLM": lambda: _bert(384, 6, 128),
    "distilgpt2": _gpt2,
    "Whisper-tiny encoder": _whisper,
    "ViT-small": _vit,
    "ResNet-18": _resnet18,
    "ResNet-50": lambda: (hf.ResNetModel(hf.ResNetConfig()), _image()),
    "MobileNetV2": lambda: (hf.MobileNetV2Model(hf.MobileNetV2Config(tf_padding=False)), _image()),
    "ConvNeXt-tiny": lambda: (
        hf.ConvNextModel(hf.ConvNextConfig(layer_scale_init_value=0.1)),
        _image(),
    ),
}
MODELS = COMMON | other_kinds.MODELS


def onnx_file(
    name: str, folder: Path, is_dynamic: bool = False
) -> tuple[Path, dict[str, np.ndarray]]:
    """The file and its inputs. One that is in `folder` already is not exported again."""
    path = folder / f"{name}{', dynamic' * is_dynamic}.onnx"
    if not path.with_suffix(".npz").exists():
        warnings.simplefilter("ignore")
        logging.disable(logging.ERROR)
        torch.manual_seed(0)
        inputs = MODELS[name]()[1]
        model = zoo.seeded(zoo.Architecture("", lambda: MODELS[name]()[0], lambda _: inputs))
        if is_dynamic:
            seen = {key: value.repeat(2, 1)[:, :9] for key, value in inputs.items()}
            zoo.export(model, seen, inputs, "onnx", path)
        else:
            with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
                torch.onnx.export(model, (), path, kwargs=inputs)
        np.savez(path.with_suffix(".npz"), **{key: x.numpy() for key, x in inputs.items()})
    return path, dict(np.load(path.with_suffix(".npz")))
