"""A bundle beside ONNX Runtime: python -m benchmarks.serving MODEL.onnx INPUTS.npz --python PATH

PATH is the interpreter of an environment that has only numpy, apache-tvm-ffi and onnxruntime. Each
figure comes from a new process, and the two runtimes take turns.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from benchmarks.measure import header, row

_OPEN = {
    "ours": """from relax_cse_runtime import Model
model = Model("model.so", threads=THREADS)
def call(): return [*model.run(inputs).values()]""",
    "peer": """import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = THREADS
session = onnxruntime.InferenceSession(ONNX, options)
def call(): return session.run(None, inputs)""",
}
_START = """import json, re, time, timeit, threading, numpy as np
inputs = dict(np.load("inputs.npz"))
def resident():
    return int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1e3
"""
_FIRST = "result = call()[0]; print(json.dumps([time.time(), resident()])); np.save(NAME, result)"
_CALL = "print(min(timeit.repeat(call, number=2000, repeat=20)) / 2000)"
_GROWTH = """for _ in range(1000): call()
before = resident()
for _ in range(100_000): call()
print(resident() - before)"""
_THREADS = """wanted = call()[0]
def work():
    for _ in range(40): assert np.array_equal(call()[0], wanted)
def rate(count):
    threads, start = [threading.Thread(target=work) for _ in range(count)], time.perf_counter()
    [each.start() for each in threads], [each.join() for each in threads]
    return count / (time.perf_counter() - start)
print(max(rate(2) for _ in range(3)) / max(rate(1) for _ in range(3)))"""
_TINY = """<ir_version: 8, opset_import: ["" : 17]> tiny (float[n, 8] x) => (float[n, 8] y)
{ h = MatMul(x, w)  y = Relu(h) }"""


class Bundle:
    def __init__(self, python: str, model: Path, inputs: dict, folder: Path) -> None:
        self._python, self._model, self.folder = python, model.resolve(), folder
        command = sys.executable, "-m", "relax_cse"
        with tempfile.TemporaryDirectory() as scratch:
            library = f"{scratch}/model.so"
            for line in ("build", model, "-o", library), ("bundle", library, "-o", folder):
                subprocess.run([*command, *line], check=True, capture_output=True)
        np.savez(folder / "inputs.npz", **inputs)

    def measure(self, who: str, code: str, threads: int = 2) -> object:
        names = f"THREADS, ONNX, NAME = {threads}, {str(self._model)!r}, {who!r}\n"
        line = [self._python, "-c", f"{names}{_START}{_OPEN[who]}\n{code}"]
        return json.loads(subprocess.check_output(line, cwd=self.folder))

    def first_result(self, who: str) -> tuple[float, float]:
        start = time.time()
        end, megabytes = self.measure(who, _FIRST)
        return end - start, megabytes


def _tiny(folder: Path) -> Path:
    model = onnx.parser.parse_model(_TINY)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(8, dtype="float32"), "w"))
    onnx.save(model, folder / "tiny.onnx")
    return folder / "tiny.onnx"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", type=Path)
    parser.add_argument("inputs")
    parser.add_argument("--python", required=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        large = Bundle(options.python, options.model, dict(np.load(options.inputs)), folder / "a")
        tiny = Bundle(
            options.python, _tiny(folder), {"x": np.ones((1, 8), "float32")}, folder / "b"
        )
        starts = np.min([[large.first_result(who) for who in _OPEN] for _ in range(7)], axis=0)
        calls = np.min([[tiny.measure(who, _CALL) for who in _OPEN] for _ in range(3)], axis=0)
        header("What", "Ours", "ONNX Runtime", "Ratio")
        titles = (
            "From start to first result (s)",
            "Resident memory (MB)",
            "A tiny model's call (us)",
        )
        for title, (ours, peer) in zip(titles, (*starts.T, 1e6 * calls), strict=True):
            row(title, f"{ours:.3g}", f"{peer:.3g}", f"{ours / peer:.2f}")
        ours, peer = (np.load(large.folder / f"{who}.npy") for who in _OPEN)
        error = abs(ours - peer).max() / abs(peer).max()
        print(f"\nLargest difference, over the largest value: {error:.1e}")
        print(f"Two callers over one, with threads=1: {large.measure('ours', _THREADS, 1):.2f}")
        print(f"Growth in 100,000 calls: {tiny.measure('ours', _GROWTH):.1f} MB")


if __name__ == "__main__":
    main()
