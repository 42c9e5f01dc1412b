"""The pass on programs that nobody wrote."""

import pytest
import tvm
from tvm import relax

from relax_cse import Reason
from relax_cse.analysis import constants
from relax_cse.analysis.numbering import classes, terms
from tests.conformance.test_conformance import CASES, load
from tests.differential.properties import CSE, Subject
from tests.support import reference
from tests.support.execute import expressions
from tests.support.random_programs import random_module
from tests.support.script import apply

SEEDS = range(300)


def test_merges_are_those_of_the_slow_reference():
    total = 0
    for seed in SEEDS:
        mod = random_module(seed, effects=False)
        expected = reference.merges(mod["main"])
        work = {
            binding.var.name
            for binding in expressions(tvm.IRModule({"main": mod["main"]}))
            if isinstance(getattr(binding, "value", None), relax.Call | relax.If | relax.Function)
        }
        _, decisions = apply(mod)
        found = {each.variable: each.twin for each in decisions if each.merged}
        assert {name: twin for name, twin in found.items() if name in work} == expected, seed
        total += len(expected)
    assert total > len(SEEDS)


@pytest.mark.parametrize("name", [CSE, "Optimize"])
def test_results_keep_their_bits_among_dense_writes(name):
    reasons = set()
    for seed in SEEDS[:80]:
        _, decisions = Subject(random_module(seed, effects=True)).check(name)
        reasons |= {each.reason for each in decisions}
    assert reasons >= {Reason.EQUAL, Reason.OPERAND_WRITTEN, Reason.RESULT_WRITTEN}


class _Colliding:
    def __init__(self, key):
        self.key = key

    def __hash__(self):
        return 0

    def __eq__(self, other):
        return self.key == other.key


def _collide_all_hashes(monkeypatch):
    monkeypatch.setattr(classes.Classes, "rough_key", lambda self, node: 0)
    monkeypatch.setattr(constants, "digest", lambda tensor, size: 0)
    monkeypatch.setattr(constants, "_SAMPLE_BYTES", 0)
    for owner, name in (classes, "exact_key"), (classes, "body_key"):
        exact = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, exact=exact: _Colliding(exact(*args)))
    intern = terms.Interner.__call__
    monkeypatch.setattr(terms.Interner, "__call__", lambda self, key: intern(self, _Colliding(key)))


def test_nothing_changes_when_all_hashes_collide(monkeypatch):
    modules = [*map(load, CASES), *(random_module(seed, seed % 2) for seed in range(100))]
    expected = [apply(mod) for mod in modules]
    _collide_all_hashes(monkeypatch)
    for mod, (result, decisions) in zip(modules, expected, strict=True):
        colliding_result, colliding_decisions = apply(mod)
        assert colliding_decisions == decisions
        tvm.ir.assert_structural_equal(colliding_result, result)
