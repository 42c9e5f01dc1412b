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
import tvm
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program

import relax_cse

torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=128, batch_first=True).eval()
x = torch.randn(1, 16, 64)
mod = from_exported_program(torch.export.export(layer, (x,)), unwrap_unit_return_tuple=True)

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
# ``build`` fuses the kernels and schedules them for this machine's CPU. Running the library needs
# TVM alone. From a shell, ``relax-cse build model.pt2 -o model.so`` does the same with a file that
# ``torch.export.save`` has written.

with tempfile.TemporaryDirectory() as folder:
    path = str(pathlib.Path(folder, "model.so"))
    relax_cse.build(optimised).export_library(path)
    machine = relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu())

result = machine["main"](tvm.runtime.tensor(x.numpy())).numpy()
np.testing.assert_allclose(result, layer(x).detach().numpy(), atol=1e-4)
print("The library agrees with PyTorch.")
