import collections
import functools
import json
import pathlib

import numpy as np
import pytest
import tvm
from tvm import relax

import relax_cse
from tests.support.execute import bits, execute, expressions, run_passes, sample_inputs
from tests.support.rewrites import run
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


# `Optimize` may fold or drop ordinary calls, so only these kinds give it a lower bound.
MUST_KEEP = {"effects", "markers", "random"}


@functools.cache
def original_results(name):
    return results(load(name), CASES[name])


@pytest.mark.parametrize("pass_name", ["EliminateCommonSubexpr", "Optimize"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, pass_name):
    case, before = CASES[name], load(name)
    is_optimize = pass_name == "Optimize"
    after, _ = run(relax_cse.Optimize(), before) if is_optimize else apply(before)

    if case.get("calls_apply_to", pass_name) == pass_name:
        counts = census(after)
        for callee, wanted in case["calls"].items():
            low, high = wanted if isinstance(wanted, list) else (wanted, wanted)
            low = 0 if is_optimize and case["kind"] not in MUST_KEEP else low
            assert low <= counts[callee] <= high, callee

    compare = case.get("compare", "bits")
    if compare == "none":
        return
    actual = original_results(name) if after.same_as(before) else results(after, case)
    assert any(each is None for each in actual) == case.get("raises", False)
    if compare == "nonzero":
        assert actual[0][0].any()
    elif compare == "outputs_differ":
        assert actual[0][0] != actual[0][1]
    elif compare == "close":
        for new, old in zip(actual[0], original_results(name)[0], strict=True):
            np.testing.assert_allclose(new, old, rtol=1e-5)
    elif not after.same_as(before):
        assert bits(actual) == bits(original_results(name))
