"""Libraries beside ONNX Runtime and OpenVINO: python -m benchmarks.deployment [model ...]"""

import argparse
import functools
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import relax_cse
from benchmarks import files, full_size, other_kinds
from benchmarks.measure import best_seconds_in_bursts, header, row
from relax_cse.check import peers

LENGTHS = 1, 8, 37, 128, 512


def against_peers(names: list[str], folder: Path, threads: int, rounds: int) -> None:
    times = (f"{name} (ms)" for name in ("Ours", *peers.RUNTIMES))
    header("Model", *times, "Ours / faster", "Error", "Launches", "Build (s)")
    ratios = {}
    for name in names:
        path, inputs = full_size.onnx_file(name, folder)
        mod, start = relax_cse.load(path), time.perf_counter()
        built = relax_cse.build(mod)
        model, building = relax_cse.Model(built, threads=threads), time.perf_counter() - start
        others = [each(path, inputs, threads) for each in peers.RUNTIMES.values()]
        ours, *rest = best_seconds_in_bursts(
            [functools.partial(model.run, inputs), *others], rounds
        )
        error = files.error([*model.run(inputs).values()], files.own_runtime(path, inputs))
        ratios[name] = ours / min(rest)
        cells = (f"{1e3 * each:.1f}" for each in (ours, *rest))
        row(
            name,
            *cells,
            f"{ratios[name]:.2f}",
            f"{error:.0e}",
            built.report.launches,
            f"{building:.1f}",
        )
    for label, kind in ("common models", full_size.COMMON), ("other kinds", other_kinds.MODELS):
        if own := [ratio for name, ratio in ratios.items() if name in kind]:
            print(f"\nGeometric mean over {label}: {statistics.geometric_mean(own):.2f}")


def against_static(folder: Path, threads: int, rounds: int) -> None:
    """One library for any batch and length, beside one for each."""
    path, _ = full_size.onnx_file("MiniLM", folder, is_dynamic=True)
    dynamic = relax_cse.Model(relax_cse.build(relax_cse.load(path)), threads=threads)
    header("MiniLM, tokens", "Static (ms)", "Dynamic (ms)", "Dynamic / static")
    for length in LENGTHS:
        inputs = {port.name: np.ones((1, length), "int64") for port in dynamic.inputs}
        mod = relax_cse.load(path, shapes={name: x.shape for name, x in inputs.items()})
        models = relax_cse.Model(relax_cse.build(mod), threads=threads), dynamic
        first, second = best_seconds_in_bursts(
            [functools.partial(x.run, inputs) for x in models], rounds
        )
        row(length, f"{1e3 * first:.2f}", f"{1e3 * second:.2f}", f"{second / first:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*full_size.MODELS, "dynamic"]
    parser.add_argument("models", nargs="*", default=known, help=f"of {known}")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--keep", type=Path, help="a folder for the exported files, to use again")
    options = parser.parse_args()
    if unknown := {*options.models} - {*known}:
        parser.error(f"no model is named {sorted(unknown)}")
    with tempfile.TemporaryDirectory() as temporary:
        rest = options.keep or Path(temporary), options.threads, options.rounds
        if names := [each for each in options.models if each != "dynamic"]:
            against_peers(names, *rest)
        if "dynamic" in options.models:
            against_static(*rest)


if __name__ == "__main__":
    main()
