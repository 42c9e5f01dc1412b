"""
From ONNX to a library
======================

This tutorial takes an ONNX file through the ``relax-cse`` command, and loads the library that comes
out. It needs ``pip install onnx onnxruntime``.
"""

# %%
# A model
# -------
# It is a gated layer with any number of rows. Its exporter has computed the projection twice, and
# transposes the weight on every run.

import pathlib
import subprocess
import sys
import tempfile

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import relax_cse

model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    gate (float[rows, 32] x) => (float[rows, 64] y) {
        turned = Transpose(weight)
        value = MatMul(x, turned)
        again = MatMul(x, turned)
        gate = Sigmoid(again)
        y = Mul(value, gate)
    }
""")
rng = np.random.default_rng(0)
weight = rng.standard_normal((64, 32), dtype="float32")
model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))

scratch = tempfile.TemporaryDirectory()
folder = pathlib.Path(scratch.name)
onnx.save(model, folder / "model.onnx")

# %%
# Optimising, checking and compiling
# ----------------------------------
# ``python -m relax_cse`` is the same command as ``relax-cse``. Without ``--shape x=8x32``, the
# number of rows stays free.


def command(line):
    subprocess.run([sys.executable, "-m", "relax_cse", *line.split()], cwd=folder, check=True)


command("optimize model.onnx --check -o model.json")
command("build model.onnx -o model.so --check")

# %%
# Running the library
# -------------------

library = relax_cse.Model(folder / "model.so")
print(library.inputs)
for rows in 1, 50:
    x = rng.standard_normal((rows, 32), dtype="float32")
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    np.testing.assert_allclose(library.run({"x": x})["y"], expected, atol=1e-4)
print("The library agrees with ONNX's reference.")
scratch.cleanup()
