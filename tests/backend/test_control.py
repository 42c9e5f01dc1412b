"""Branches, closures, casts and effects survive the build."""

import numpy as np
import pytest
import tvm
from tvm import relax

from relax_cse import build
from tests.backend.programs import CONTROL, arguments, assert_close, expression, run
from tests.conformance.test_conformance import CASES, load
from tests.support.execute import execute, sample_inputs
from tests.support.script import module


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


# What each of `CONTROL` returns.
EXPECTED = {
    "storage in both branches": lambda x, y, flag: [
        np.exp(np.sin(y)).sum() if flag else (softmax(x) * x).sum() + np.cos(y).max()
    ],
    "a size defined in branches and after them": lambda x, y, flag: [
        x + (y.sum() if flag else x.max())
    ],
    "a size that each branch names again": lambda x, flag: [
        np.exp(x).sum() if flag else np.exp(x).max()
    ],
    "an op on a closure's result": lambda x, flag: [(np.exp(-x) if flag else -x) + x],
    "a closure that captures only a size": lambda x, flag: [x * 2 if flag else x],
    "a closure that calls another": lambda x, _: [np.exp(np.sin(x)) * x + np.sin(x)],
    "a closure chosen by a branch": lambda x, flag: [(x + np.sin(x) if flag else np.exp(x)) * x],
    "a recursive closure": lambda x, count, _: [np.sin(x ** int(7 - count))],
    "a read on each side of a write": lambda x, _: [
        np.cos(x) + np.sin(x) + 1,
        np.exp(np.sin(x)) * (np.sin(x) + 1),
    ],
    "a write whose result is unused": lambda x, _: [np.exp(np.sin(x) + 1), x + 1],
    "a write between a transpose and its matmul": lambda x, y, _: [
        y @ np.sin(x).reshape(2, 2).T,
        np.sin(x) + 1,
    ],
    "a row written into a cache": lambda cache, row, _: [
        np.concatenate([cache[:2], cache[2:3] + row, cache[3:]])
    ],
}


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("name", CONTROL)
def test_both_sides(name, optimize):
    mod = module(CONTROL[name])
    built = build(mod, optimize=optimize)
    for flag in False, True:  # or the second could read a size that the first has left behind
        arrays = arguments(mod, flag)
        wanted = EXPECTED[name](*arrays)
        assert_close(run(built, arrays)[: len(wanted)], wanted)


def test_kernels_fuse_inside_branches():
    report = build(module(CONTROL["storage in both branches"])).report
    assert "fused_tir_sin_tir_exp_sum" in [kernel.name for kernel in report.kernels]


def test_a_module_that_tvm_cannot_fuse_builds_unfused(monkeypatch):
    def refuse(**_):
        raise RuntimeError("no")

    monkeypatch.setattr(relax.transform, "FuseOps", refuse)
    mod = expression("R.exp(a) + a", "4")
    with pytest.warns(RuntimeWarning, match="Fusing failed"):
        built, (a,) = build(mod), arguments(mod)
    assert "Fusing failed: no" in str(built.report)
    assert_close(run(built, [a]), [np.exp(a) + a, a])


def test_only_functions_that_branch_go_unplanned():
    chain = "R.sin(R.cos(R.sin(R.cos(R.sin(x)))))"
    mod = module(f"""
        def straight(x: V): return {chain}
        def main(x: V, flag: FLAG):
            if flag:
                r = Module.straight(x)
            else:
                r = x
            return r
    """)
    assert build(mod, schedule=False).report.planned_bytes == 3 * 16


def test_an_unused_call_that_is_marked_pure_still_runs():
    seen = []
    tvm.register_global_func("test.note", lambda x: seen.append(x.numpy()), override=True)
    mod = module("""
        def main(x: V):
            with R.dataflow():
                unused = R.call_pure_packed("test.note", R.sin(R.exp(x)), ty_args=R.Tuple())
                y = R.cos(R.abs(x))
                R.output(y)
            return y
    """)
    run(build(mod), arrays := arguments(mod))
    assert_close(seen, [np.sin(np.exp(arrays[0]))])


def test_batch_norm_on_the_last_axis():
    mod = expression(
        "R.nn.batch_norm(a, b, b, b, R.abs(b), axis=-1, training=False)[0]", "5 3", "3"
    )
    a, b = arguments(mod)
    assert_close(run(build(mod), [a, b])[:1], [(a - b) / np.sqrt(abs(b) + 1e-5) * b + b])


def test_batch_norm_on_the_last_axis_in_training():
    mod = expression("R.nn.batch_norm(a, b, b, b, b, axis=-1)[0]", "5 3", "3")
    a, b = arguments(mod)
    assert_close(run(build(mod), [a, b])[:1], [(a - a.mean(0)) / np.sqrt(a.var(0) + 1e-5) * b + b])


def test_a_module_that_is_fused_already():
    mod = expression("R.exp(a) + a", "4")
    for name in "LegalizeOps", "AnnotateTIROpPattern", "FuseOps":
        mod = getattr(relax.transform, name)()(mod)
    (a,) = arguments(mod)
    assert_close(run(build(mod), [a]), [np.exp(a) + a, a])


def check_against_tvm(make):
    """`make` gives a new module each time, since a program may write to its constants."""
    inputs = sample_inputs(make()["main"])
    built = build(make(), optimize=False)
    for arrays, wanted in zip(inputs, execute(make(), inputs), strict=True):
        if wanted is None:
            with pytest.raises((ValueError, RuntimeError)):
                run(built, arrays)
        else:
            assert_close(run(built, arrays)[: len(wanted)], wanted)


_TOPICS = ("call_tir", "closure", "ifs_", "impure_write", "inplace_", "kv_cache", "match_cast")
_SPECIAL = {"compare", "lowering", "before_build"}


@pytest.mark.parametrize(
    "name", [name for name in CASES if name.startswith(_TOPICS) and not _SPECIAL & {*CASES[name]}]
)
def test_conformance(name):
    check_against_tvm(lambda: load(name))
