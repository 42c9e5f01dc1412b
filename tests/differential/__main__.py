"""The long mode: `python -m tests.differential`."""

import argparse
import concurrent.futures as futures
import gc
import itertools
import multiprocessing
import os
import sys
import time
import traceback

from tests.differential.suites import SUITES, search, total

COUNTS = {
    "interpreted": 50_000,
    "built": 500,
    "awkward sizes": 500,
    "default pipeline": 50,
    "fusing pipeline": 50,
    "in place": 200,
    "gradient": 100,
}


def _batch(name, seed):
    gc.freeze()  # or each collection would go through all that has been imported
    try:
        return search(name, SUITES[name].batch, seed)
    except Exception:
        return f"{name}, seed {seed}:\n{traceback.format_exc()}"


def _run(pool, jobs, name, wanted, first_seed):
    """The notes on at least `wanted` distinct programs, or on those before a failure."""
    passed, failures, running, seeds = {}, [], set(), itertools.count(first_seed)
    while True:
        while (
            not failures
            and len(running) < jobs
            and len(passed) + len(running) * SUITES[name].batch < wanted
        ):
            running.add(pool.submit(_batch, name, next(seeds)))
        if not running:
            return passed, failures
        done, running = futures.wait(running, return_when=futures.FIRST_COMPLETED)
        for result in (each.result() for each in done):
            failures.append(result) if isinstance(result, str) else passed.update(result)
        print(f"{name}: {len(passed):,} of {wanted:,}", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description="Check the passes on random programs.")
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(map(repr, COUNTS))}; default all")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the number of programs")
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    if unknown := set(args.suites) - COUNTS.keys():
        parser.error(f"no suite is called {unknown.pop()!r}")
    status = 0
    with futures.ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for name in args.suites or COUNTS:
            start, wanted = time.monotonic(), round(COUNTS[name] * args.scale)
            passed, failures = _run(pool, args.jobs, name, wanted, args.seed)
            print(f"\n{name}: {len(passed):,} programs passed in {time.monotonic() - start:.0f} s")
            for note, count in sorted(total(passed).items()):
                print(f"  {count:>7,}  {count / len(passed):>6.1%}  {note}")
            print(*failures, sep="\n", flush=True)
            status |= bool(failures)
    return status


if __name__ == "__main__":
    # A worker finds `_batch` by its module's name, and does not import `__main__`.
    from tests.differential.__main__ import main

    sys.exit(main())
