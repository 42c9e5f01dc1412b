"""Takes each condition out of the source in turn, and looks for a test that goes red."""

import argparse
import collections
import gc
import os
import pathlib
import random
import sys
import time

import pytest

from tests.mutation import mutants
from tests.mutation.hunt import KILLED, hunt

ROOT = pathlib.Path(__file__).parents[2]
LAYERS = ["ir", "analysis", "rewrite", "rules", "passes", "pipeline"]


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.mutation", description=__doc__)
    add = parser.add_argument
    add("paths", nargs="*", default=LAYERS, help="files or folders of the package")
    add("-v", "--verbose", action="store_true", help="also list the killed, with their killers")
    add("--tests", nargs="+", metavar="PATH", help="by default, those of the layers")
    add("--sample", type=int, metavar="N", help="try only so many, drawn with a fixed seed")
    add("--budget", type=float, default=10, metavar="SECONDS", help="of tests for each mutant")
    options = parser.parse_args(arguments)
    places = [mutants.PACKAGE / path for path in options.paths]
    files = [file for place in places for file in sorted(place.rglob("*.py")) or [place]]
    found = [mutant for file in files if file.is_file() for mutant in mutants.within(file)]
    if not found:
        parser.error("there is no condition there")
    count = min(options.sample or len(found), len(found))
    chosen = [found[index] for index in sorted(random.Random(0).sample(range(len(found)), count))]

    os.environ["TVM_NUM_THREADS"] = "1"  # TVM's thread pool does not survive a fork
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.chdir(ROOT)
    start, run = time.monotonic(), _Run(chosen, options)
    tests = options.tests or filter(os.path.isdir, (f"tests/{layer}" for layer in LAYERS))
    flags = ["--tb=native", "--capture=no", "-qq", "-p", "no:faulthandler"]
    # A random test may kill by luck, and shows the reader no near miss.
    status = pytest.main([*tests, "--ignore-glob=*_random.py", *flags], plugins=[run])
    counts = ", ".join(f"{number} {name}" for name, number in run.counts.most_common())
    print(f"{count} of {len(found)} mutants in {time.monotonic() - start:.0f} s: {counts}")
    return int(status or run.counts[KILLED] != count)


class _Run:
    """A pytest plugin that takes over once the tests are collected."""

    def __init__(self, chosen, options):
        self._chosen = chosen
        self._options = options
        self.counts = collections.Counter()

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            raise session.Interrupted("errors during collection")
        _prepare_to_fork(self._chosen)
        for mutant, verdict in hunt(self._chosen, session.items, self._options.budget):
            self.counts[verdict.status] += 1
            if verdict.status != KILLED or self._options.verbose:
                print(f"{verdict.status:9}{mutant}\n{'':13}{verdict.detail}", flush=True)
        return True


def _prepare_to_fork(chosen):
    """Do once what each child would otherwise do again."""
    from tests.support.script import module  # only now, so that pytest rewrites its asserts

    module("def main(x: V): return R.call_tir(Module.twice, (x,), V)").script()
    for mutant in chosen:
        mutants.module_of(mutant.path)
    mutants.live_functions()
    gc.freeze()  # a collection in the child would copy every page


if __name__ == "__main__":
    sys.exit(main())
