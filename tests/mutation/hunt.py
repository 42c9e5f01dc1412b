"""Looks for a test that passes on the source, and fails on a mutant."""

import collections
import re
from typing import NamedTuple

from tests.mutation import forks, mutants

KILLED, SURVIVED, TIMEOUT = "killed", "survived", "timeout"


class Verdict(NamedTuple):
    status: str
    detail: str


def hunt(chosen, items, budget):
    """Yields each mutant with its verdict. No more tests are tried than take `budget` seconds."""
    baseline = _baseline(sorted(items, key=lambda item: item.nodeid), chosen)
    for index, mutant in enumerate(chosen):
        relevant = [item for item, outcome in baseline.items() if index in outcome.seen]
        yield mutant, _trial(mutant, _in_order(relevant, baseline), baseline, budget)


def _baseline(items, chosen):
    """The outcomes of the tests that pass with no mutant."""
    passed = {}
    while items:
        outcomes = forks.run(items, lambda seen: mutants.watch(chosen, seen), lambda _: 600)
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


def _trial(mutant, items, baseline, budget):
    chosen, spent = [], 0
    for item in items:
        if spent <= budget:
            chosen.append(item)
            spent += baseline[item].seconds
    if not chosen:
        return Verdict(SURVIVED, "it comes into play in no test")
    *_, last = outcomes = forks.run(
        chosen, lambda _: mutants.apply(mutant), lambda item: 10 + 10 * baseline[item].seconds
    )
    if not last.failure:
        return Verdict(SURVIVED, f"tried {len(chosen)} of the {len(items)} tests that reach it")
    if last.failure == forks.TIMEOUT:
        return Verdict(TIMEOUT, last.test)
    return Verdict(KILLED, f"{last.test} (try {len(outcomes)}): {_last_error(last.failure)}")


def _last_error(failure):
    return (re.findall(r"(?m)^[\w.]+(?:Error|Failed)\b.*", failure) or [failure])[-1][:80]
