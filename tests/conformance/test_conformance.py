import collections
import json
import pathlib

import numpy as np
import pytest
import tvm
from tvm import relax

from tests.support.execute import bits, execute, expressions, run_passes, sample_inputs
from tests.support.script import apply

FOLDER = pathlib.Path(__file__).parent
CASES = json.loads((FOLDER / "cases.json").read_text())


def load(name):
    mod = tvm.script.from_source((FOLDER / "cases" / f"{name}.py").read_text())
    return run_passes(mod, CASES[name].get("before_pass", []))


def census(mod):
    counts = collections.Counter()
    for expr in expressions(mod):
        counts[type(expr).__name__] += 1
        if isinstance(expr, relax.Call):
            if isinstance(expr.op, tvm.ir.Op):
                counts[expr.op.name] += 1
            elif isinstance(expr.op, tvm.ir.GlobalVar):
                counts[f"@{expr.op.name_hint}"] += 1
            for callee in (expr.op, *expr.args[:1]):
                if isinstance(callee, relax.ExternFunc):
                    counts[f"extern:{callee.global_symbol}"] += 1
    return counts


def results(mod, case):
    mod = run_passes(mod, case.get("before_build", []))
    return execute(mod, sample_inputs(mod["main"]), case.get("lowering"))


def test_every_file_is_listed():
    assert {path.stem for path in (FOLDER / "cases").glob("*.py")} == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case, before = CASES[name], load(name)
    after, _ = apply(before)

    if "calls_apply_to" not in case:
        counts = census(after)
        for callee, wanted in case["calls"].items():
            low, high = wanted if isinstance(wanted, list) else (wanted, wanted)
            assert low <= counts[callee] <= high, callee

    compare = case.get("compare", "bits")
    if compare == "none":
        return
    actual = results(after, case)
    assert any(run is None for run in actual) == case.get("raises", False)
    if compare == "nonzero":
        assert actual[0][0].any()
    elif compare == "outputs_differ":
        assert actual[0][0] != actual[0][1]
    elif compare == "close":
        for new, old in zip(actual[0], results(before, case)[0], strict=True):
            np.testing.assert_allclose(new, old, rtol=1e-5)
    elif not after.same_as(before):
        assert bits(actual) == bits(results(before, case))
