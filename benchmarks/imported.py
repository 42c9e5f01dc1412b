"""Both passes on imported transformers: python -m benchmarks.imported"""

from dataclasses import replace
from functools import partial

import tvm
from tvm import relax

import relax_cse
from benchmarks import models
from benchmarks.measure import best_seconds, header, peak_bytes, row

OURS = relax_cse.EliminateCommonSubexpr()
THEIRS = relax.transform.EliminateCommonSubexpr()


def count_calls(mod: tvm.IRModule) -> int:
    blocks = mod["main"].body.blocks
    return sum(isinstance(each.value, relax.Call) for block in blocks for each in block.bindings)


def output_bits(mod: tvm.IRModule, arguments: list[tvm.runtime.Tensor]) -> bytes:
    machine = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())
    return machine["main"](*arguments).numpy().tobytes()


def report(name: str, model: models.Imported, rounds: int) -> None:
    mod = model.mod
    peer, own = best_seconds([partial(THEIRS, mod), partial(OURS, mod)], rounds)
    optimised = tvm.transform.Sequential([OURS, relax.transform.DeadCodeElimination()])(mod)
    if output_bits(optimised, model.arguments) != output_bits(mod, model.arguments):
        raise SystemExit(f"{name}: the pass changed the result")
    calls = count_calls(mod)
    row(
        name,
        calls,
        f"{calls - count_calls(THEIRS(mod))} / {calls - count_calls(OURS(mod))}",
        f"{peer * 1e3:.1f}",
        f"{own * 1e3:.1f}",
        f"{own / peer:.3f}",
        f"{peak_bytes(partial(OURS, mod)) / 1e6:.1f}",
    )


def main() -> None:
    titles = "Model", "Calls", "Merged, TVM / ours", "TVM (ms)", "Ours (ms)", "Ours / TVM"
    header(*titles, "Our peak (MB)")
    for name in ("Llama", "GPT-2", "DistilBERT", "T5", "Whisper", "Swin"):
        report(name, models.transformer(name), rounds=300)
    for name in ("Llama", "T5", "Swin"):
        model = models.transformer(name)
        legalised = relax.transform.LegalizeOps()(model.mod)
        report(f"{name}, legalised", replace(model, mod=legalised), rounds=100)
    report("distilgpt2, embedded weights", models.distilgpt2(), rounds=7)


if __name__ == "__main__":
    main()
