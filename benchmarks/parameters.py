"""Weights that are parameters, beside ONNX Runtime: python -m benchmarks.parameters [model ...]"""

import argparse
import functools
import os

import numpy as np

import relax_cse
from benchmarks import files, models, peers
from benchmarks.measure import best_seconds_in_bursts, header, row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["ResNet-50"], help=f"of {[*models.MODELS]}")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    titles = "On each call (ms)", "Prepared once (ms)", "ONNX Runtime (ms)"
    header("Weights of", *titles, "Prepared / ONNX Runtime")
    for name in options.models:
        source = models.MODELS[name]()
        plain = relax_cse.Model(relax_cse.build(source.mod), threads=options.threads)
        given = [(port.name, x) for port, x in zip(plain.inputs, source.arguments, strict=True)]
        count = int(source.mod["main"].attrs["num_input"])
        built = relax_cse.build(source.mod, prepare_weights=True)
        prepared = relax_cse.Model(built, threads=options.threads, weights=dict(given[count:]))
        jobs = [
            functools.partial(plain.run, dict(given)),
            functools.partial(prepared.run, dict(given[:count])),
            peers.onnx_runtime(source, options.threads),
        ]
        assert files.error([*jobs[1]().values()], [*map(np.asarray, jobs[2]())]) < files.TOLERANCE
        seconds = best_seconds_in_bursts(jobs, 8)
        row(name, *(f"{1e3 * each:.1f}" for each in seconds), f"{seconds[1] / seconds[2]:.2f}")


if __name__ == "__main__":
    main()
