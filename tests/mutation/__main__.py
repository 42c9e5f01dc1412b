"""Disables each safety check in turn, and sees a test go red for each."""

import argparse
import collections
import gc
import math
import os
import pathlib
import sys
import time

import pytest

from tests.mutation import catalogue, mutants
from tests.mutation.hunt import ERROR, KILLED, SURVIVED, TIMEOUT, Verdict, hunt

ROOT = pathlib.Path(__file__).parents[2]
FOLDERS = ["tests/ir", "tests/analysis", "tests/passes", "tests/pipeline"]
_KILLERS = "mutation/killers"  # in pytest's cache


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.mutation", description=__doc__)
    add = parser.add_argument
    add("filter", nargs="*", help="only the checks whose module, function or source has this text")
    add("-v", "--verbose", action="store_true", help="also list the killed, with their killers")
    add("--tests", nargs="+", default=FOLDERS, metavar="PATH", help="for checks that name none")
    add("--budget", type=float, default=math.inf, metavar="SECONDS", help="of tests for each check")
    add("--fresh", action="store_true", help="ignore the killers that earlier runs found")
    add("--catalogue", nargs="+", type=pathlib.Path, default=catalogue.FILES, metavar="FILE")
    options = parser.parse_args(arguments)
    checks = [
        check
        for check in catalogue.read(options.catalogue)
        if any(text in str(check) for text in options.filter or [""])
    ]
    if not checks:
        parser.error("no check matches")

    os.environ["TVM_NUM_THREADS"] = "1"  # TVM's thread pool does not survive a fork
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.chdir(ROOT)
    start, run = time.monotonic(), _Run(checks, options)
    paths = {path.partition("::")[0] for check in checks for path in run.places(check)}
    flags = ["--tb=native", "--capture=no", "-qq", "-p", "no:faulthandler"]
    # A random test may kill by luck, and shows the reader no near miss.
    status = pytest.main([*sorted(paths), "--ignore-glob=*_random.py", *flags], plugins=[run])
    counts = ", ".join(f"{run.counts[each]} {each}" for each in (KILLED, SURVIVED, TIMEOUT, ERROR))
    print(f"{len(checks)} checks in {time.monotonic() - start:.0f} s: {counts}")
    return int(status or run.counts[KILLED] != len(checks))


class _Run:
    """A pytest plugin that takes over once the tests are collected."""

    def __init__(self, checks, options):
        self._checks = checks
        self._options = options
        self.counts = collections.Counter()

    def places(self, check):
        return [f"tests/{check.tests}"] if check.tests else self._options.tests

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            raise session.Interrupted("errors during collection")
        cache, budget = session.config.cache, self._options.budget
        killers = cache.get(_KILLERS, {})
        pending = self._candidates(session.items)
        _prepare_to_fork()
        # The last killer usually still is one, which spares running all the other tests.
        known = {
            check: [item for item in items if item.nodeid == killers.get(str(check))]
            for check, items in pending.items()
        }
        for check, verdict in () if self._options.fresh else hunt(known, budget):
            if verdict.status == KILLED:
                self._report(check, verdict)
                del pending[check]
        for check, verdict in hunt(pending, budget):
            self._report(check, verdict)
            if verdict.killer:
                cache.set(_KILLERS, killers := killers | {str(check): verdict.killer})
        return True

    def _candidates(self, items):
        found = {}
        for check in self._checks:
            try:
                mutants.validate(check)
            except mutants.Stale as error:
                self._report(check, Verdict(ERROR, str(error)))
            else:
                places = tuple(self.places(check))
                found[check] = [item for item in items if item.nodeid.startswith(places)]
        return found

    def _report(self, check, verdict):
        self.counts[verdict.status] += 1
        if verdict.status != KILLED or self._options.verbose:
            print(f"{verdict.status:9}{check}\n{'':13}{verdict.detail}", flush=True)


def _prepare_to_fork():
    """Do once what each child would otherwise do again."""
    from tests.support.script import module  # only now, so that pytest rewrites its asserts

    module("def main(x: V): return R.call_tir(Module.twice, (x,), V)").script()
    mutants.live_functions()
    gc.freeze()  # a collection in the child would copy every page


if __name__ == "__main__":
    sys.exit(main())
