"""
From PyTorch to a library
=========================

This tutorial exports a transformer layer, removes its redundancy, compiles it to a shared library,
and runs that. It needs ``pip install torch``.
"""

# %%
# Exporting
# ---------
# The weights become constants, so that the library will hold them.

import pathlib
import tempfile

import numpy as np
import torch

import relax_cse

torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=128, batch_first=True).eval()
x = torch.randn(1, 16, 64)
scratch = tempfile.TemporaryDirectory()
folder = pathlib.Path(scratch.name)
torch.export.save(torch.export.export(layer, (x,)), folder / "model.pt2")
mod = relax_cse.load(folder / "model.pt2")

# %%
# What the exporter left behind
# -----------------------------
# Mostly reshapes, permutes and broadcasts that change nothing, and transposes of the weights.

optimised, report = relax_cse.optimize(mod)
print(report)
assert sum(report.calls_after.values()) < sum(report.calls_before.values())

# %%
# Checking
# --------
# Both versions are built and run on seeded inputs, and must give the same bits.

comparison = relax_cse.check_equivalent(mod, optimised)
print(comparison)
assert comparison

# %%
# Compiling, saving and loading
# -----------------------------
# ``build`` fuses the kernels and schedules them for this machine's CPU. From a shell,
# ``relax-cse build model.pt2 -o model.so --check`` does all of this.

relax_cse.build(optimised).export_library(str(folder / "model.so"))
print(relax_cse.check_library(folder / "model.pt2", folder / "model.so"))

result = relax_cse.Model(folder / "model.so").run({"src": x})["output"]
scratch.cleanup()
np.testing.assert_allclose(result, layer(x).detach().numpy(), atol=1e-4)
print("The library agrees with PyTorch.")
