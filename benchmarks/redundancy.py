"""`Optimize` beside TVM's clean-up passes: python -m benchmarks.redundancy [MODEL ...]"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import tvm
import tvm_ffi
from tvm import relax

import relax_cse
from benchmarks import models
from benchmarks.footprint import footprint
from benchmarks.imported import count_calls
from benchmarks.measure import best_seconds_in_bursts, header, row
from relax_cse.passes.evaluation import evaluate_with_tvm

PEER = tvm.transform.Sequential(
    [
        relax.transform.EliminateCommonSubexpr(),
        relax.transform.CanonicalizeBindings(),
        relax.transform.DeadCodeElimination(),
    ]
)


def timed_optimize(mod: tvm.IRModule) -> tuple[float, float, int]:
    """Seconds apart from evaluating constants, seconds for that, and the number of builds."""
    builds = []

    def evaluator(batch: tvm.IRModule) -> object:
        start = time.perf_counter()
        try:
            return evaluate_with_tvm(batch)
        finally:
            builds.append(time.perf_counter() - start)

    start = time.perf_counter()
    relax_cse.Optimize(evaluator=evaluator)(mod)
    return time.perf_counter() - start - sum(builds), sum(builds), len(builds)


def compiled(mod: tvm.IRModule, model: models.Imported) -> tuple[float, Callable[[], object]]:
    """The seconds that TVM's default build takes, and a call of what it gives."""
    start = time.perf_counter()
    executable = tvm.compile(mod, "llvm")
    seconds = time.perf_counter() - start
    return seconds, partial(relax.VirtualMachine(executable, tvm.cpu())["main"], *model.arguments)


def _bits(value: object) -> list[bytes]:
    if isinstance(value, tvm_ffi.Array):
        return [bits for each in value for bits in _bits(each)]
    return [value.numpy().tobytes()]


def report(name: str, model: models.Imported) -> float:
    """Prints a row, and returns our calls as a share of the peer's."""
    mod = model.mod
    versions = mod, PEER(mod), relax_cse.Optimize()(mod)
    (compiling, plain), (_, optimised) = compiled(mod, model), compiled(versions[2], model)
    if _bits(optimised()) != _bits(plain()):
        raise SystemExit(f"{name}: Optimize changed the result")
    before, after = best_seconds_in_bursts([plain, optimised], 5)
    seconds, evaluating, builds = min(timed_optimize(mod) for _ in range(3))
    calls, footprints = [*map(count_calls, versions)], [*map(footprint, versions)]
    row(
        name,
        " / ".join(map(str, calls)),
        " / ".join(str(each.launches) for each in footprints),
        " / ".join(f"{each.storage / 1e3:,.0f}" for each in footprints),
        f"{after / before:.2f}",
        f"{seconds * 1e3:.0f}",
        f"{seconds / compiling:.2f}",
        f"{evaluating:.1f} ({builds})",
    )
    return calls[2] / calls[1]


def main() -> None:
    header(
        *("Model", "Calls", "Launches", "Planned storage (kB)", "Run, with / without"),
        *("Optimize (ms)", "Over tvm.compile", "Evaluation, s (builds)"),
    )
    shares = {name: report(name, models.MODELS[name]()) for name in sys.argv[1:] or models.MODELS}
    if chosen := [shares[name] for name in models.TRANSFORMERS if name in shares]:
        fewer = 1 - statistics.geometric_mean(chosen)
        print(
            f"\nOver {len(chosen)} transformers, {fewer:.1%} fewer calls than TVM's passes leave."
        )


if __name__ == "__main__":
    main()
