"""A seeded slice of each sweep. `python -m tests.sweeps` runs the whole."""

import collections
import importlib
import random

import numpy as np
import pytest

from tests.sweeps.verdicts import REFUSED, RIGHT, SKIPPED, difference


@pytest.mark.parametrize(
    ("suite", "variant", "count", "share"),
    [
        ("onnx_nodes", "plain", 16, 0.85),
        ("onnx_nodes", "dynamic", 12, 0.75),
        ("onnx_nodes", "constant", 15, 0.85),
        ("torch_ops", "plain", 20, 0.6),
    ],
)
def test_none_is_wrong_and_most_are_right(suite, variant, count, share):
    if suite == "torch_ops":
        pytest.importorskip("torch")
    sweep = importlib.import_module(f"tests.sweeps.{suite}")
    names = random.Random(variant).sample(sorted(sweep.cases()), count)
    verdicts = {name: sweep.judge(name, variant) for name in names}
    assert {n: v for n, v in verdicts.items() if v.kind not in (RIGHT, REFUSED, SKIPPED)} == {}
    kinds = collections.Counter(each.kind for each in verdicts.values())
    assert kinds[RIGHT] >= share * (count - kinds[SKIPPED]), verdicts


@pytest.mark.parametrize(
    "found",
    [
        [],
        [np.float32([1, 2.1])],
        [np.float64([1, 2])],
        [np.float32([[1, 2]])],
        [np.float32([1, np.nan])],
    ],
)
def test_each_kind_of_difference_is_seen(found):
    assert difference(found, [np.float32([1, 2])], 1e-3, 1e-3)
