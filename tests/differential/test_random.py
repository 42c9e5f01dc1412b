"""The seeded part of the differential tests. `python -m tests.differential` runs many more.

Shrinking a build takes minutes, so that is left to the long mode.
"""

import pytest
import tvm_ffi
from tvm import relax

from tests.differential import census, properties
from tests.differential.programs import plans
from tests.differential.suites import SUITES, search, total

SEED = 0


def test_interpreted():
    counts = total(search("interpreted", 300, SEED))
    assert not [name for name in census.FEATURES if not counts[f"feature: {name}"]]
    common = [name for name, (_, rarity) in properties.PASSES.items() if rarity <= 4]
    assert not [name for name in common if not counts[f"fired: {name}"]]


@pytest.mark.parametrize("suite", ["built", "awkward"])
def test_built(suite):
    counts = total(search(suite, 5, SEED, shrink=False))
    assert counts["the oracle agrees with TVM"] >= 4
    assert counts["`build` agrees"] >= 4


@pytest.mark.parametrize(
    ("suite", "count", "stages"),
    [
        ("default", 4, "LegalizeOps CallTIRRewrite KillAfterLastUse VMShapeLower"),
        ("fusing", 6, "AnnotateTIROpPattern FuseOps FuseTIR"),
        ("inplace", 8, "DataflowUseInplaceCalls"),
        ("gradient", 3, "Gradient DataflowUseInplaceCalls"),
    ],
)
def test_after_each_stage(suite, count, stages):
    counts = total(search(suite, count, SEED, shrink=False))
    assert not [stage for stage in stages.split() if not counts[f"after {stage}"]]


def test_the_search_catches_tvms_pass_out(monkeypatch):
    once = relax.transform.EliminateCommonSubexpr()

    def theirs(mod):  # run until it settles, since a second run of it may change the module
        after = once(mod)
        return mod if tvm_ffi.structural_equal(after, mod) else theirs(after)

    monkeypatch.setattr(properties, "PASSES", {"TVM's": (theirs, 1)})
    monkeypatch.setattr(properties, "_MAY_SHARE_OUTPUTS", {"TVM's"})
    monkeypatch.setitem(SUITES, "effects", SUITES["interpreted"]._replace(plans=plans(["effects"])))
    with pytest.raises(AssertionError, match=r"TVM's: .*(event|killed)"):
        search("effects", 300, SEED, shrink=False)
