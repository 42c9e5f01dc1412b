"""
Shipping a model without the compiler
=====================================

A bundle is a folder that runs a library where only NumPy and apache-tvm-ffi are installed.
"""

# %%
# A model file
# ------------

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

temporary = tempfile.TemporaryDirectory()
folder = Path(temporary.name)

weight = np.random.default_rng(0).standard_normal((64, 8), "float32")
model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    layer (float[batch, 64] x) => (float[batch, 8] y) { h = MatMul(x, w)  y = Tanh(h) }
""")
model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
onnx.save(model, folder / "model.onnx")

# %%
# Build it, and bundle it
# -----------------------

for command in "build model.onnx -o model.so", "bundle model.so -o bundle":
    subprocess.run([sys.executable, "-m", "relax_cse", *command.split()], cwd=folder, check=True)

# %%
# Serve it from somewhere else
# ----------------------------
# The server imports neither TVM nor this package. Its threads share one model.

SERVER = """
import sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from relax_cse_runtime import Model

model = Model("model.so", threads=1)
with ThreadPoolExecutor(2) as pool:
    answers = pool.map(lambda x: model.run({"x": x})["y"], np.load("requests.npy"))
np.save("answers.npy", [*answers])
assert not {"tvm", "relax_cse"} & sys.modules.keys()
"""

moved = (folder / "bundle").rename(folder / "elsewhere")
requests = np.random.default_rng(1).standard_normal((6, 3, 64), "float32")
np.save(moved / "requests.npy", requests)
subprocess.run([sys.executable, "-c", SERVER], cwd=moved, check=True)

np.testing.assert_allclose(np.load(moved / "answers.npy"), np.tanh(requests @ weight), atol=1e-4)
print("The bundle gives NumPy's answers, from", *sorted(each.name for each in moved.iterdir()))
temporary.cleanup()
