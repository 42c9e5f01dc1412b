"""Transformers exported by PyTorch and imported into Relax."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf
import tvm
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program

TOKENS = 16
VOCABULARY = 512
LAYERS = 4

Inputs = dict[str, torch.Tensor]


@dataclass
class Imported:
    """A module, and the arguments of its `main`."""

    mod: tvm.IRModule
    arguments: list[tvm.runtime.Tensor]


class _FirstOutput(torch.nn.Module):
    """The exporter needs positional tensors in, and a tensor out."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _tokens() -> torch.Tensor:
    return torch.randint(0, VOCABULARY, (1, TOKENS))


def _text(prefix: str = "") -> Inputs:
    # Without a mask, causal models export a cumsum of booleans, which TVM cannot compile.
    mask = torch.ones(1, TOKENS, dtype=torch.int64)
    return {f"{prefix}input_ids": _tokens(), f"{prefix}attention_mask": mask}


def _llama() -> tuple[torch.nn.Module, Inputs]:
    config = hf.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config), _text()


def _gpt2() -> tuple[torch.nn.Module, Inputs]:
    config = hf.GPT2Config(
        vocab_size=VOCABULARY,
        n_embd=128,
        n_layer=LAYERS,
        n_head=4,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    return hf.GPT2LMHeadModel(config), _text()


def _distilbert() -> tuple[torch.nn.Module, Inputs]:
    config = hf.DistilBertConfig(
        vocab_size=VOCABULARY, dim=128, hidden_dim=256, n_layers=LAYERS, n_heads=4
    )
    return hf.DistilBertModel(config), _text()


def _t5() -> tuple[torch.nn.Module, Inputs]:
    config = hf.T5Config(
        vocab_size=VOCABULARY,
        d_model=128,
        d_kv=32,
        d_ff=256,
        num_layers=LAYERS,
        num_heads=4,
        use_cache=False,
    )
    return hf.T5Model(config), {"input_ids": _tokens(), "decoder_input_ids": _tokens()}


def _whisper() -> tuple[torch.nn.Module, Inputs]:
    config = hf.WhisperConfig(
        d_model=96,
        encoder_layers=LAYERS,
        decoder_layers=LAYERS,
        encoder_ffn_dim=192,
        decoder_ffn_dim=192,
        max_source_positions=32,
        use_cache=False,
    )
    return hf.WhisperModel(config), {"input_features": torch.randn(1, 80, 64), **_text("decoder_")}


def _swin() -> tuple[torch.nn.Module, Inputs]:
    config = hf.SwinConfig(
        image_size=64, embed_dim=32, depths=[2, 2], num_heads=[2, 4], window_size=4
    )
    return hf.SwinModel(config), {"pixel_values": torch.randn(1, 3, 64, 64)}


TRANSFORMERS: dict[str, Callable[[], tuple[torch.nn.Module, Inputs]]] = {
    "Llama": _llama,
    "GPT-2": _gpt2,
    "DistilBERT": _distilbert,
    "T5": _t5,
    "Whisper": _whisper,
    "Swin": _swin,
}


def _import(model: torch.nn.Module, inputs: Inputs, embed_weights: bool) -> Imported:
    with torch.no_grad():
        wrapped = _FirstOutput(model, list(inputs)).eval()
        program = torch.export.export(wrapped, tuple(inputs.values()))
    mod = from_exported_program(
        program, keep_params_as_input=not embed_weights, unwrap_unit_return_tuple=True
    )
    mod, weights = relax.frontend.detach_params(mod)
    arguments = [tvm.runtime.tensor(tensor.numpy()) for tensor in inputs.values()]
    return Imported(mod, arguments + list(weights.get("main", [])))


def transformer(name: str) -> Imported:
    """A small, seeded model of the named architecture, with its weights as parameters."""
    torch.manual_seed(0)
    return _import(*TRANSFORMERS[name](), embed_weights=False)


def distilgpt2() -> Imported:
    """The pretrained model, downloaded from Hugging Face, with its weights as constants."""
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    return _import(model, _text(), embed_weights=True)
