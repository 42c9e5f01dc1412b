"""Random programs keep their results and their separate outputs, under a NumPy interpreter."""

import pytest

import relax_cse
from tests.support.interpreter import evaluate, outcomes, shared_outputs
from tests.support.random_programs import random_module

OPTIMIZE = relax_cse.Optimize(evaluator=evaluate)


def check(seed, effects):
    before = random_module(seed, effects)
    after = OPTIMIZE(before)
    for always_view in True, False:
        assert outcomes(after, always_view) == outcomes(before, always_view), seed
    assert shared_outputs(after) <= shared_outputs(before), seed
    assert OPTIMIZE(after).same_as(after), seed
    return not after.same_as(before)


@pytest.mark.parametrize("effects", [False, True])
def test_random_programs(effects):
    assert sum(check(seed, effects) for seed in range(60)) > 50
