"""How cost grows with the input: python -m benchmarks.scaling"""

import time
from functools import partial

import tvm
from tvm import relax

import relax_cse
from benchmarks import synthetic
from benchmarks.measure import best_seconds, header, peak_bytes, row


def growth(
    title: str, transform: tvm.transform.Pass, families: dict, size: int, rounds: int
) -> None:
    header(title, f"At {size:,} (ms)", "Time, x10 input", "Memory, x10 input")
    for name, family in families.items():
        jobs = [partial(transform, family(each)) for each in (size // 10, size)]
        small, large = best_seconds(jobs, rounds, time.process_time)
        little, much = map(peak_bytes, jobs)
        row(name, f"{large * 1e3:.0f}", f"{large / small:.1f}", f"{much / little:.1f}")


def main() -> None:
    ours = relax_cse.EliminateCommonSubexpr()
    theirs = relax.transform.EliminateCommonSubexpr()

    header("Input", "TVM (ms)", "Ours (ms)", "Ours / TVM")
    for name, mod in [
        ("2,000 sequential ifs", synthetic.ifs(2000)),
        ("3,000 fields of a tuple parameter", synthetic.tuple_fields(3000)),
    ]:
        peer, own = best_seconds([partial(theirs, mod), partial(ours, mod)], rounds=3)
        row(name, f"{peer * 1e3:.0f}", f"{own * 1e3:.0f}", f"{own / peer:.3f}")

    growth("CSE", ours, synthetic.FAMILIES, 5000, rounds=9)
    growth(
        "Optimize",
        relax_cse.Optimize(),
        synthetic.FAMILIES | synthetic.MORE_FAMILIES,
        2000,
        rounds=2,
    )


if __name__ == "__main__":
    main()
