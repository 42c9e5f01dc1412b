"""How fast built models run: python -m benchmarks.runtime [--threads N] [model ...]"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import tvm
from tvm import relax

import relax_cse
from benchmarks import models, peers
from benchmarks.measure import best_seconds_in_bursts, header, row

SMALL = ["Llama", "Swin", "DeBERTa", "Training step"]
DEFAULT = [*SMALL, "Llama, any length", "ResNet-50", "MiniLM", "distilgpt2"]
MAX_ERROR = 1e-4

TVM_CSE = tvm.transform.Sequential(
    [
        relax.transform.EliminateCommonSubexpr(),
        relax.transform.CanonicalizeBindings(),
        relax.transform.DeadCodeElimination(),
    ]
)
VARIANTS = {"scheduling alone": False, "TVM's CSE": TVM_CSE, "Optimize": True}


@dataclass
class Built:
    run: peers.Job
    compile_seconds: float
    report: relax_cse.BuildReport | None


@dataclass
class Result:
    builds: dict[str, Built]
    seconds: dict[str, float]
    error: float


def prepare(model: models.Imported, compiler: Callable[[tvm.IRModule], object]) -> Built:
    start = time.perf_counter()
    executable = compiler(model.mod)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]  # LLVM makes machine code here
    seconds = time.perf_counter() - start
    return Built(partial(main, *model.arguments), seconds, getattr(executable, "report", None))


def arrays(value: object) -> list[np.ndarray]:
    if isinstance(value, tvm.runtime.Tensor):
        return [value.numpy()]
    return [array for item in value for array in arrays(item)]


def relative_error(actual: list[np.ndarray], wanted: list[np.ndarray]) -> float:
    """The largest difference in an output, over that output's largest magnitude."""
    pairs = zip(actual, wanted, strict=True)
    return float(np.max([np.abs(new - old).max() / np.abs(old).max() for new, old in pairs]))


def measure(name: str, threads: int, rounds: int) -> Result:
    model = models.MODELS[name]()
    stock = prepare(model, partial(tvm.compile, target="llvm"))
    builds = {
        label: prepare(model, partial(relax_cse.build, optimize=optimize))
        for label, optimize in VARIANTS.items()
    }
    wanted = arrays(stock.run())
    error = float(np.max([relative_error(arrays(each.run()), wanted) for each in builds.values()]))
    if not error < MAX_ERROR:
        raise SystemExit(f"{name}: a build is off by {error}")
    builds["stock"] = stock
    jobs = {label: each.run for label, each in builds.items()}
    others = {"eager": peers.eager(model, threads), "ORT": peers.onnx_runtime(model, threads)}
    jobs |= {label: job for label, job in others.items() if job}
    seconds = best_seconds_in_bursts(list(jobs.values()), rounds)
    return Result(builds, dict(zip(jobs, seconds, strict=True)), error)


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:.{2 if seconds < 0.1 else 0}f}"


def print_speeds(results: dict[str, Result]) -> None:
    times = "Stock TVM (ms)", "Ours (ms)", "Eager (ms)", "ONNX Runtime (ms)"
    header("Model", *times, "Stock / ours", "Ours / eager", "Ours / ONNX Runtime", "Error")
    for name, result in results.items():
        stock, ours, *others = map(result.seconds.get, ["stock", "Optimize", "eager", "ORT"])
        ratios = [f"{ours / other:.2f}" if other else "-" for other in others]
        cells = map(milliseconds, [stock, ours, *others])
        row(name, *cells, f"{stock / ours:.1f}", *ratios, f"{result.error:.0e}")
    if results.keys() >= set(SMALL):
        seconds = [results[name].seconds for name in SMALL]
        mean = statistics.geometric_mean(each["stock"] / each["Optimize"] for each in seconds)
        print(f"\nGeometric mean of stock / ours over {', '.join(SMALL)}: {mean:.1f}")


def print_credit(results: dict[str, Result]) -> None:
    header("Model", "Figure", *(label[0].upper() + label[1:] for label in VARIANTS))
    for name, result in results.items():
        builds = [result.builds[label] for label in VARIANTS]
        row(name, "Run (ms)", *(milliseconds(result.seconds[label]) for label in VARIANTS))
        row("", "Launches", *(each.report.launches for each in builds))
        row("", "Storage (kB)", *(f"{each.report.planned_bytes / 1e3:,.0f}" for each in builds))
        stock = f"Compile (s; stock {result.builds['stock'].compile_seconds:.1f})"
        row("", stock, *(f"{each.compile_seconds:.1f}" for each in builds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=DEFAULT, help=f"of {list(models.MODELS)}")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    if unknown := set(options.models) - models.MODELS.keys():
        parser.error(f"no model is named {sorted(unknown)}")
    os.environ["TVM_NUM_THREADS"] = str(options.threads)  # read when the first kernel runs
    results = {name: measure(name, options.threads, options.rounds) for name in options.models}
    print_speeds(results)
    print_credit(results)


if __name__ == "__main__":
    main()
