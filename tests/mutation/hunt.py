"""Looks for a test that passes with each check, and fails without it."""

import collections
import re
from typing import NamedTuple

from tests.mutation import forks, mutants
from tests.mutation.catalogue import TOP_LEVEL

KILLED, SURVIVED, TIMEOUT, ERROR = "killed", "survived", "timeout", "error"
_OWN_FAULT = re.compile(r"(?m)^(NameError|UnboundLocalError|SyntaxError): .*")


class Verdict(NamedTuple):
    status: str
    detail: str
    killer: str | None = None


def hunt(candidates, budget):
    """Yields each check with its verdict. `candidates` maps it to the tests that may be tried.

    No more are tried than take `budget` seconds when they pass.
    """
    checks = [*candidates]
    items = [*dict.fromkeys(item for each in candidates.values() for item in each)]
    baseline = _baseline(sorted(items, key=lambda item: item.nodeid), checks)
    for index, check in enumerate(checks):
        relevant = [
            item
            for item in candidates[check]
            if item in baseline and (check.function == TOP_LEVEL or index in baseline[item].seen)
        ]
        yield check, _trial(check, _in_order(relevant, baseline), baseline, budget)


def _baseline(items, checks):
    """The outcomes of the tests that pass with no check disabled."""
    passed = {}
    while items:
        outcomes = forks.run(items, lambda seen: mutants.watch(checks, seen), lambda _: 600)
        for item, outcome in zip(items, outcomes, strict=False):
            if outcome.failure:
                print(f"left out, as it fails with no mutant: {item.nodeid}")
                print(f"{'':13}{_last_error(outcome.failure)}")
            else:
                passed[item] = outcome._replace(seen={*outcome.seen})
        items = items[len(outcomes) :]
    return passed


def _in_order(items, baseline):
    """Cheapest first, but the cases of one test take turns with those of the others."""
    spent, keys = collections.Counter(), {}
    for item in sorted(items, key=lambda item: baseline[item].seconds):
        spent[item.function] += baseline[item].seconds
        keys[item] = spent[item.function]
    return sorted(items, key=keys.get)


def _trial(check, items, baseline, budget):
    chosen, spent = [], 0
    for item in items:
        if spent <= budget:
            chosen.append(item)
            spent += baseline[item].seconds
    if not chosen:
        return Verdict(SURVIVED, "it comes into play in no test")
    try:
        *_, last = outcomes = forks.run(
            chosen, lambda _: mutants.disable(check), lambda item: 10 + 10 * baseline[item].seconds
        )
    except ChildProcessError as error:
        return Verdict(ERROR, _last_error(str(error)))
    if not last.failure:
        return Verdict(SURVIVED, f"tried {len(chosen)} of the {len(items)} tests that reach it")
    if last.failure == forks.TIMEOUT:
        return Verdict(TIMEOUT, last.test)
    if fault := _OWN_FAULT.search(last.failure):
        return Verdict(ERROR, fault[0])
    detail = f"{last.test} (try {len(outcomes)}): {_last_error(last.failure)}"
    return Verdict(KILLED, detail, last.test)


def _last_error(failure):
    return (re.findall(r"(?m)^[\w.]+(?:Error|Failed)\b.*", failure) or [failure])[-1][:80]
