"""The models that the benchmarks run, as Relax modules with their arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import huggingface_hub
import onnx
import torch
import transformers as hf
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx
from tvm.relax.frontend.torch import from_exported_program

from benchmarks import training

TOKENS = 16
VOCABULARY = 512
LAYERS = 4
MINILM_TOKENS = 128

Inputs = dict[str, torch.Tensor]


@dataclass
class Imported:
    """A module, and the arguments of its `main`."""

    mod: tvm.IRModule
    arguments: list[tvm.runtime.Tensor]
    eager: Callable[..., object] | None = None  # the same in PyTorch, as a function of `inputs`
    inputs: tuple[torch.Tensor, ...] = ()
    onnx_file: str | None = None  # the file that it came from, if any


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


def _deberta() -> tuple[torch.nn.Module, Inputs]:
    config = hf.DebertaV2Config(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        relative_attention=True,
        position_buckets=32,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        position_biased_input=False,
    )
    return hf.DebertaV2Model(config), _text()


def _resnet50() -> tuple[torch.nn.Module, Inputs]:
    return hf.ResNetModel(hf.ResNetConfig()), {"pixel_values": torch.randn(1, 3, 224, 224)}


TRANSFORMERS: dict[str, Callable[[], tuple[torch.nn.Module, Inputs]]] = {
    "Llama": _llama,
    "GPT-2": _gpt2,
    "DistilBERT": _distilbert,
    "T5": _t5,
    "Whisper": _whisper,
    "Swin": _swin,
    "DeBERTa": _deberta,
}


def _log(node: torch.fx.Node, importer: object) -> relax.Var:
    """PyTorch takes the log of integers as floats, and TVM's converter rejects them."""
    operand = importer.env[node.args[0]]
    return importer.block_builder.emit(relax.op.log(relax.op.astype(operand, "float32")))


def _import(
    model: torch.nn.Module, inputs: Inputs, embed_weights: bool = False, any_length: bool = False
) -> Imported:
    tensors = tuple(inputs.values())
    length = {1: torch.export.Dim("length", min=2, max=512)}
    with torch.no_grad():
        wrapped = _FirstOutput(model, list(inputs)).eval()
        shapes = ((length,) * len(tensors),) if any_length else None
        program = torch.export.export(wrapped, tensors, dynamic_shapes=shapes)
    mod = from_exported_program(
        program,
        keep_params_as_input=not embed_weights,
        unwrap_unit_return_tuple=True,
        custom_convert_map={"log.default": _log},
    )
    mod, weights = relax.frontend.detach_params(mod)
    arguments = [tvm.runtime.tensor(tensor.numpy()) for tensor in tensors]
    return Imported(mod, arguments + list(weights.get("main", [])), wrapped, tensors)


def transformer(name: str, any_length: bool = False) -> Imported:
    """A small, seeded model of the named architecture, with its weights as parameters."""
    torch.manual_seed(0)
    return _import(*TRANSFORMERS[name](), any_length=any_length)


def resnet50() -> Imported:
    """The full-sized architecture, with seeded weights as parameters."""
    torch.manual_seed(0)
    return _import(*_resnet50())


def distilgpt2() -> Imported:
    """The pretrained model, downloaded from Hugging Face, with its weights as constants."""
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    torch.manual_seed(0)
    return _import(model, _text(), embed_weights=True)


def minilm() -> Imported:
    """The pretrained model, downloaded as an ONNX file, with its weights as parameters."""
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = onnx.load(path)
    torch.manual_seed(0)
    tokens = torch.randint(0, VOCABULARY, (1, MINILM_TOKENS))
    inputs = tokens, torch.ones_like(tokens), torch.zeros_like(tokens)  # ids, mask, segments
    shapes = {each.name: list(tokens.shape) for each in model.graph.input}
    mod, weights = relax.frontend.detach_params(from_onnx(model, shapes, keep_params_in_input=True))
    arguments = [tvm.runtime.tensor(tensor.numpy()) for tensor in inputs]
    return Imported(mod, arguments + list(weights["main"]), inputs=inputs, onnx_file=path)


def training_step(checkpointed: bool = False) -> Imported:
    arrays = training.arrays()
    arguments = [*map(tvm.runtime.tensor, arrays)]
    inputs = tuple(map(torch.from_numpy, arrays))
    return Imported(training.step(checkpointed), arguments, training.eager_step, inputs)


MODELS: dict[str, Callable[[], Imported]] = {
    **{name: partial(transformer, name) for name in TRANSFORMERS},
    "Llama, any length": partial(transformer, "Llama", any_length=True),
    "GPT-2, any length": partial(transformer, "GPT-2", any_length=True),
    "Training step": training_step,
    "Training step, checkpointed": partial(training_step, checkpointed=True),
    "MiniLM": minilm,
    "ResNet-50": resnet50,
    "distilgpt2": distilgpt2,
}
