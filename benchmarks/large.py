"""Peak memory of the command, on ONNX files with many weights: python -m benchmarks.large"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx import helper, numpy_helper

from benchmarks.measure import header, row

WIDTH = 2048
COMMANDS = [
    "optimize model.onnx -o model.json",
    "build model.onnx -o model.so",
    "build model.onnx -o model.so --check",
    "run model.so --inputs in.npz -o out.npz",
]


def write_model(folder: Path, megabytes: int) -> tuple[int, np.ndarray]:
    """Dense layers with external data. Gives the bytes of the weights, and NumPy's result."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    np.savez(folder / "in.npz", x0=(x := rng.standard_normal((4, WIDTH), "float32")))
    count = round(megabytes * 1e6 / (4 * WIDTH**2))
    with (folder / "model.data").open("wb") as data:
        for at in range(count):
            weight = rng.standard_normal((WIDTH, WIDTH), "float32") / WIDTH**0.5
            x, tensor = np.tanh(x @ weight), numpy_helper.from_array(weight, f"w{at}")
            onnx.external_data_helper.set_external_data(
                tensor, "model.data", data.tell(), weight.nbytes
            )
            data.write(tensor.raw_data)
            tensor.ClearField("raw_data")
            weights.append(onnx.TensorProto.FromString(tensor.SerializeToString()))
            nodes.append(helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"y{at}"]))
            nodes.append(helper.make_node("Tanh", [f"y{at}"], [f"x{at + 1}"]))
    ends = [[helper.make_tensor_value_info(f"x{at}", 1, x.shape)] for at in (0, count)]
    graph = helper.make_graph(nodes, "layers", *ends, weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return count * 4 * WIDTH**2, x


def cost(command: str, folder: Path) -> tuple[float, int]:
    """Seconds, and the most bytes that its processes held at once. Shared pages count once."""
    start, peak = time.perf_counter(), 0
    arguments = [Path(sys.executable).with_name("relax-cse"), *command.split()]
    quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    with psutil.Popen(arguments, cwd=folder, **quiet) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = process, *process.children(recursive=True)
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.02)
    assert process.returncode == 0, command
    return time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", nargs="*", type=int, default=[400, 2500])
    header("Weights (MB)", "Command", "Time (s)", "Peak (MB)", "Peak / weights")
    for megabytes in parser.parse_args().megabytes:
        with tempfile.TemporaryDirectory() as temporary:
            size, wanted = write_model(folder := Path(temporary), megabytes)
            for command in COMMANDS:
                seconds, peak = cost(command, folder)
                cells = f"{seconds:.0f}", f"{peak / 1e6:.0f}", f"{peak / size:.1f}"
                row(f"{size / 1e6:.0f}", f"`{command}`", *cells)
            (found,) = np.load(folder / "out.npz").values()
            assert np.abs(found - wanted).max() < 1e-4 * np.abs(wanted).max()


if __name__ == "__main__":
    main()
