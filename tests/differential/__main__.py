"""The long mode: `python -m tests.differential`."""

import argparse
import concurrent.futures as futures
import itertools
import math
import multiprocessing
import os
import sys
import time

from tests.differential.suites import SUITES, batch, total

_MAX_FAILURES = 5


def _run(pool, name, wanted, first_seed):
    """The notes on at least `wanted` distinct programs, and the number of searches that failed."""
    passed, failures, seeds = {}, 0, itertools.count(first_seed)
    while len(passed) < wanted and failures < _MAX_FAILURES:
        count = math.ceil((wanted - len(passed)) / SUITES[name].batch)
        running = [pool.submit(batch, name, seed) for seed in itertools.islice(seeds, count)]
        for done in futures.as_completed(running):
            if isinstance(result := done.result(), str):
                print(result, flush=True)
                failures += 1
            else:
                passed.update(result)
                print(f"{name}: {len(passed):,} of {wanted:,}", file=sys.stderr)
            if failures == _MAX_FAILURES:
                for each in running:
                    each.cancel()
                break
    return passed, failures


def main():
    parser = argparse.ArgumentParser(description="Check the passes on random programs.")
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default all")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the number of programs")
    parser.add_argument("--seed", type=int, default=1000, help="of the first search in each suite")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    if unknown := set(args.suites) - SUITES.keys():
        parser.error(f"no suite is called {unknown.pop()!r}")
    failed = False
    with futures.ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for name in args.suites or SUITES:
            start = time.monotonic()
            passed, failures = _run(pool, name, round(SUITES[name].count * args.scale), args.seed)
            seconds = time.monotonic() - start
            print(f"{name}: {len(passed):,} programs passed, {failures} failed, in {seconds:.0f} s")
            for note, count in sorted(total(passed).items()):
                print(f"  {count:>7,}  {note}", flush=True)
            failed |= failures > 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
