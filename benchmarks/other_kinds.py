"""Full-size models of kinds that the kernels were not designed for."""

import torch
import transformers as hf
from torch import nn

from benchmarks import zoo

Made = tuple[nn.Module, zoo.Inputs]


class Tagger(nn.Module):
    """Two recurrent layers in both directions, between an embedding and a classifier."""

    def __init__(self, layer: type[nn.RNNBase]) -> None:
        super().__init__()
        self.embedding, self.classifier = nn.Embedding(1000, 256), nn.Linear(512, 32)
        self.layers = layer(256, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.layers(self.embedding(input_ids))[0])


class UNet(nn.Module):
    """With group norms, SiLU and nearest upsampling, as in diffusion models."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self._block, (3, *widths), widths))
        joined = [a + b for a, b in zip(widths[1:], widths, strict=False)]
        self.up = nn.ModuleList(map(self._block, joined[::-1], widths[-2::-1]))
        self.head = nn.Conv2d(widths[0], 3, 1)

    @staticmethod
    def _block(inputs: int, width: int) -> nn.Module:
        layers: list[nn.Module] = []
        for channels in inputs, width:
            layers += nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU()
        return nn.Sequential(*layers)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        skips = [x := self.down[0](image)]
        for block in self.down[1:]:
            skips.append(x := block(nn.functional.max_pool2d(x, 2)))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2.0), skip], 1))
        return self.head(x)


class Vocoder(nn.Module):
    """Transposed and dilated 1-D convolutions, as in HiFi-GAN."""

    def __init__(self) -> None:
        super().__init__()
        widths = 256, 128, 64, 32
        self.first, self.last = nn.Conv1d(80, 256, 7, padding=3), nn.Conv1d(32, 1, 7, padding=3)
        self.up = nn.ModuleList(nn.ConvTranspose1d(2 * n, n, 8, 4, 2) for n in widths[1:])
        self.blocks = nn.ModuleList(
            nn.ModuleList(nn.Conv1d(n, n, 7, dilation=d, padding=3 * d) for d in (1, 3, 5))
            for n in widths[1:]
        )

    def forward(self, mel: torch.Tensor) -> torch.Tensor:
        x = self.first(mel)
        for up, block in zip(self.up, self.blocks, strict=True):
            x = up(nn.functional.leaky_relu(x, 0.1))
            for layer in block:
                x = x + layer(nn.functional.leaky_relu(x, 0.1))
        return torch.tanh(self.last(x))


def _tokens(length: int) -> zoo.Inputs:
    return {"input_ids": torch.randint(3, 1000, (1, length))}


def _image(side: int = 224) -> zoo.Inputs:
    return {"pixel_values": torch.randn(1, 3, side, side)}


def _wav2vec2() -> Made:
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config()), {"input_values": torch.randn(1, 48000)}


def _regnet() -> Made:
    sizes = {"hidden_sizes": [48, 104, 208, 440], "depths": [1, 3, 6, 6], "groups_width": 8}
    return hf.RegNetModel(hf.RegNetConfig(**sizes)), _image()


def _segformer() -> Made:
    return hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=19)), _image(256)


MODELS = {
    "LSTM": lambda: (Tagger(nn.LSTM), _tokens(128)),
    "wav2vec2": _wav2vec2,
    "UNet": lambda: (UNet(), {"image": torch.randn(1, 3, 128, 128)}),
    "Swin-tiny": lambda: (hf.SwinModel(hf.SwinConfig()), _image()),
    "T5-small encoder": lambda: (hf.T5EncoderModel(hf.T5Config()), _tokens(128)),
    "RegNetY-400MF": _regnet,
    "SegFormer-B0": _segformer,
    "Vocoder": lambda: (Vocoder(), {"mel": torch.randn(1, 80, 200)}),
}
