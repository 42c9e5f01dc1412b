"""Small seeded models of well-known architectures, and their export with dynamic sizes."""

import contextlib
import inspect
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.export import Dim, _patches

Inputs = dict[str, torch.Tensor]


class Architecture(NamedTuple):
    family: str
    model: Callable[[], torch.nn.Module]
    inputs: Callable[[bool], Inputs]  # those to export with, or if True, some of other sizes


def _text(unseen: bool) -> Inputs:
    shape = (3, 13) if unseen else (2, 9)
    mask = torch.ones(shape, dtype=torch.int64)
    mask[-1, -3:] = 0
    return {"input_ids": torch.randint(3, 90, shape), "attention_mask": mask}


def _answer(unseen: bool) -> Inputs:
    return {"decoder_input_ids": torch.randint(3, 90, (3, 7) if unseen else (2, 5))}


def _pair(unseen: bool) -> Inputs:
    return _text(unseen) | _answer(unseen)


def _image(unseen: bool, side: int = 32) -> Inputs:
    return {"pixel_values": torch.randn(3 if unseen else 2, 3, side, side)}


def _any_image(unseen: bool) -> Inputs:
    return {"pixel_values": torch.randn((3, 3, 96, 128) if unseen else (2, 3, 64, 160))}


def _wave(unseen: bool) -> Inputs:
    return {"input_values": torch.randn((3, 613) if unseen else (2, 400))}


def _speech(unseen: bool) -> Inputs:
    return {"input_features": torch.randn(3 if unseen else 2, 8, 40)} | _answer(unseen)


def _spectrogram(unseen: bool) -> Inputs:
    return {"input_values": torch.randn(3 if unseen else 2, 32, 32)}


def _series(unseen: bool) -> Inputs:
    return {"input": torch.randn((3, 11, 6) if unseen else (2, 5, 6))}


def _of(family: str, inputs: Any, names: str, **options: Any) -> dict[str, Architecture]:
    def model(name: str) -> torch.nn.Module:
        cls = getattr(transformers, name)
        config = cls.config_class(**options)
        config.use_cache = False
        return cls(config)

    return {
        name: Architecture(family, lambda name=name: model(name), inputs) for name in names.split()
    }


_BLOCKS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LAYERS = _BLOCKS | {"intermediate_size": 48}
_TOKENS = {"vocab_size": 99, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_WORDS = _LAYERS | _TOKENS
_BOTH = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
} | {"d_model": 32, "decoder_start_token_id": 2, **_TOKENS}
_PATCHES = _LAYERS | {"image_size": 32, "patch_size": 8}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_SOUND = _LAYERS | {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
_SOUND |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}

ARCHITECTURES = {
    **_of("text encoder", _text, "BertModel RobertaModel ElectraModel MPNetModel", **_WORDS),
    **_of("text encoder", _text, "AlbertModel RoFormerModel ModernBertModel", **_WORDS),
    **_of("text encoder", _text, "DistilBertModel", hidden_dim=48, **_BLOCKS, **_TOKENS),
    **_of("text encoder", _text, "DebertaV2Model", relative_attention=True, **_WORDS),
    **_of("text encoder", _text, "CLIPTextModel", **_WORDS),
    **_of("decoder", _text, "GPT2LMHeadModel BloomForCausalLM", **_BLOCKS, **_TOKENS),
    **_of("decoder", _text, "FalconForCausalLM", **_BLOCKS, **_TOKENS),
    **_of("decoder", _text, "OPTForCausalLM", ffn_dim=48, **_BLOCKS, **_TOKENS),
    **_of("decoder", _text, "GPTNeoXForCausalLM PhiForCausalLM", **_WORDS),
    **_of(
        "decoder",
        _text,
        "LlamaForCausalLM Qwen2ForCausalLM MistralForCausalLM Gemma2ForCausalLM",
        num_key_value_heads=2,
        head_dim=8,
        **_WORDS,
    ),
    **_of("encoder-decoder", _pair, "BartModel MarianModel PegasusModel M2M100Model", **_BOTH),
    **_of("encoder-decoder", _pair, "T5Model", d_kv=8, d_ff=48, **_BLOCKS, **_TOKENS),
    **_of("vision", _image, "ViTModel BeitModel CLIPVisionModel", **_PATCHES),
    **_of("vision", _any_image, "Dinov2Model", **_PATCHES),
    **_of("vision", _any_image, "ResNetModel RegNetModel", embedding_size=8, **_STAGES),
    **_of("vision", _any_image, "ConvNextModel", num_stages=2, **_STAGES),
    **_of("vision", lambda unseen: _image(unseen, 128), "MobileNetV2Model", depth_multiplier=0.25),
    **_of(
        "vision",
        _image,
        "SwinModel",
        image_size=32,
        embed_dim=8,
        depths=[2, 1],
        num_heads=[2, 2],
        window_size=4,
    ),
    **_of(
        "vision",
        _any_image,
        "SegformerForSemanticSegmentation",
        num_encoder_blocks=2,
        num_attention_heads=[1, 2],
        sr_ratios=[4, 2],
        patch_sizes=[7, 3],
        strides=[4, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=8,
        **_STAGES,
    ),
    **_of("audio", _wave, "Wav2Vec2ForCTC HubertModel WavLMModel", **_SOUND),
    **_of("audio", _speech, "WhisperModel", num_mel_bins=8, max_source_positions=20, **_BOTH),
    **_of("audio", _spectrogram, "ASTModel", max_length=32, num_mel_bins=32, **_LAYERS),
    "LSTM": Architecture(
        "recurrent", lambda: torch.nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True), _series
    ),
    "GRU": Architecture("recurrent", lambda: torch.nn.GRU(6, 8, 2, batch_first=True), _series),
    "RNN": Architecture("recurrent", lambda: torch.nn.RNN(6, 8, batch_first=True), _series),
}

FORMATS = {"pt2": ".pt2", "onnx": ".onnx", "traced": ".traced.onnx"}


def seeded(architecture: Architecture) -> torch.nn.Module:
    """In eval mode. Batch norms take the statistics of one batch, or a deep net's signal dies."""
    torch.manual_seed(0)
    model = architecture.model().eval()
    for each in model.modules():
        if isinstance(each, torch.nn.BatchNorm2d):
            each.momentum = 1.0
            each.train()
    results(model, architecture.inputs(False))
    return model.eval()


def export(model: torch.nn.Module, seen: Inputs, unseen: Inputs, kind: str, path: Path) -> None:
    """Each axis in which `seen` and `unseen` differ is dynamic.

    `kind` is a key of `FORMATS`. "traced" is torch's older ONNX exporter, which states few shapes.
    """
    axes = {
        name: [axis for axis, size in enumerate(value.shape) if size != unseen[name].shape[axis]]
        for name, value in seen.items()
    }
    sizes = {name: dict.fromkeys(each, Dim.AUTO) for name, each in axes.items()}
    with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
        if kind == "pt2":
            with _any_length(model):
                torch.export.save(torch.export.export(model, (), seen, dynamic_shapes=sizes), path)
        elif kind == "onnx":
            torch.onnx.export(model, (), path, kwargs=seen, dynamic_shapes=sizes)
        else:
            names = [name for name in inspect.signature(model.forward).parameters if name in seen]
            given = tuple(seen[name] for name in names)
            model = _Positional(model, names).eval()
            torch.onnx.export(
                model, given, path, input_names=names, dynamic_axes=axes, dynamo=False
            )


@contextlib.contextmanager
def _any_length(model: torch.nn.Module) -> Iterator[None]:
    """Without these, which its ONNX exporter applies, torch fixes a recurrent layer's length."""
    with contextlib.ExitStack() as stack:
        if isinstance(model, torch.nn.RNNBase):
            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
            stack.enter_context(torch.fx.experimental._config.patch(backed_size_oblivious=True))
        yield


class _Positional(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, *values: torch.Tensor) -> Any:
        return tuple(results(self.inner, dict(zip(self.names, values, strict=True))))


def results(model: torch.nn.Module, inputs: Inputs) -> list[torch.Tensor]:
    with torch.no_grad():
        leaves = torch.utils._pytree.tree_leaves(model(**inputs))
    return [each for each in leaves if each is not None]
