"""Single ops at awkward sizes, beside eager torch: python -m benchmarks.cliffs [word ...]"""

import contextlib
import functools
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tvm
from torch import nn
from torch.nn import functional

import relax_cse
from benchmarks import files
from benchmarks.measure import best_seconds_in_bursts, header, row
from relax_cse.runtime import threads

# What to call, and the shape of each input. A size in a string is symbolic in the library.
CASES: dict[str, tuple[Any, ...]] = {
    "conv, 67 channels": (nn.Conv2d(67, 67, 3, padding=1), [1, 67, 53, 53]),
    "conv, any size": (nn.Conv2d(32, 48, 3, padding=1), [1, 32, "57", "41"]),
    "conv, 4 groups": (nn.Conv2d(128, 128, 3, padding=1, groups=4), [1, 128, 28, 28]),
    "conv, 32 groups of 4": (nn.Conv2d(128, 128, 3, padding=1, groups=32), [1, 128, 56, 56]),
    "conv, 3 channels": (nn.Conv2d(3, 32, 3, 2, 1), [1, 3, 224, 224]),
    "conv to 3 channels": (nn.Conv2d(64, 3, 3, padding=1), [1, 64, 96, 96]),
    "conv, dilated 1-D": (nn.Conv1d(96, 96, 7, dilation=3), [1, 96, "2001"]),
    "conv, 3-D": (nn.Conv3d(16, 24, 3), [1, 16, 13, 29, 29]),
    "depthwise, 5 x 5": (nn.Conv2d(67, 67, 5, 2, 2, groups=67), [1, 67, 53, 53]),
    "depthwise, 1-D": (nn.Conv1d(144, 144, 31, padding=15, groups=144), [1, 144, "499"]),
    "transposed conv, 4 x 4": (nn.ConvTranspose2d(64, 33, 4, 2, 1), [1, 64, 29, 29]),
    "transposed conv, 3 x 3": (nn.ConvTranspose2d(64, 64, 3, 2, 1, 1), [1, 64, 28, 28]),
    "transposed conv, 1-D": (nn.ConvTranspose1d(128, 64, 16, 8, 4), [1, 128, "301"]),
    "linear, one token of any": (nn.Linear(1024, 3001), [1, "1", 1024]),
    "linear, prime sizes": (nn.Linear(509, 1021), ["131", 509]),
    "linear to one": (nn.Linear(2048, 1), [1001, 2048]),
    "batched matmul": (torch.matmul, [96, "37", 19], [96, 19, 23]),
    "attention": (functional.scaled_dot_product_attention, *[[1, 5, "333", 40]] * 3),
    "concat of 64": (lambda *parts: torch.cat(parts, 1), *[[1, 8, 37, 37]] * 64),
    "concat, last axis": (
        lambda *parts: torch.cat(parts, 1),
        ["997", 67],
        ["997", 3],
        ["997", 131],
    ),
    "softmax, first axis": (lambda x: x.softmax(0), [1001, 257]),
    "softmax, short rows": (lambda x: x.softmax(1), ["20011", 5]),
    "layer norm": (nn.LayerNorm(1023), ["257", 1023]),
    "group norm": (nn.GroupNorm(8, 64), [1, 64, "53", "53"]),
    "sum, first axis": (lambda x: x.sum(0), ["1001", 1023]),
    "mean of all": (lambda x: x.abs().mean(), ["1001", 1023]),
    "argmax": (lambda x: x.argmax(-1), [7, 50257]),
    "cumsum": (lambda x: x.cumsum(1), [257, 1001]),
    "transpose": (lambda x: x.T.contiguous(), ["1001", 1023]),
    "max pool": (nn.MaxPool2d(3, 2, 1), [1, 67, 111, 111]),
    "average pool": (nn.AvgPool2d(3, 1, 1), [1, 67, "53", "53"]),
    "bilinear resize": (nn.Upsample(scale_factor=2, mode="bilinear"), [1, 35, 53, 53]),
    "reflecting pad": (nn.ReflectionPad2d(3), [1, 35, 111, 111]),
    "gelu": (nn.GELU(), ["331", 1023]),
    "sine": (torch.sin, ["331", 1023]),
}


class _Call(nn.Module):
    def __init__(self, inner: Callable[..., Any]) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, parts: list[torch.Tensor]) -> Any:
        return self.inner(*parts)


def seconds(inner: Any, shapes: list[Any], path: Path) -> list[float]:
    """Ours, which is first held to torch's result, and then torch's."""
    module, given = _Call(inner).eval(), [torch.randn(*map(int, each)) for each in shapes]
    seen = [torch.randn([max(int(n), 2) if type(n) is str else n for n in x]) for x in shapes]
    auto = torch.export.Dim.AUTO
    sizes = [{axis: auto for axis, n in enumerate(x) if type(n) is str} for x in shapes]
    torch.export.save(torch.export.export(module, (seen,), dynamic_shapes=(sizes,)), path)
    machine = tvm.relax.VirtualMachine(relax_cse.build(relax_cse.load(path)), tvm.cpu())
    ours = functools.partial(machine["main"], *(tvm.runtime.tensor(x.numpy()) for x in given))
    assert files.error([np.asarray(ours().numpy())], [module(given).numpy()]) < 1e-4
    return best_seconds_in_bursts([ours, functools.partial(module, given)], 2)


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    threads.configure(count := len(os.sched_getaffinity(0)))
    torch.set_num_threads(count)
    header("Op", "Ours (ms)", "torch (ms)", "Ours / torch")
    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "op.pt2")
        stack.enter_context(torch.no_grad())
        for name, (inner, *shapes) in CASES.items():
            if any(word in name for word in sys.argv[1:] or [""]):
                ours, theirs = seconds(inner, shapes, path)
                row(name, f"{1e3 * ours:.2f}", f"{1e3 * theirs:.2f}", f"{ours / theirs:.2f}")


if __name__ == "__main__":
    main()
