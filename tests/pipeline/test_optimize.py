import json
import re

import pytest
import tvm
from tvm import relax

import relax_cse
from relax_cse import Optimize, PassError, ReportCollector, optimize
from tests.support.execute import bits, execute, sample_inputs
from tests.support.rewrites import expect, expect_kept
from tests.support.script import module

MODEL = """
    def main(x: R.Tensor((8, 4), "float32"), w: R.Tensor((4, 4), "float32"), b: V,
             tied: R.Tensor((1000, 4), "float32")):
        with R.dataflow():
            first = R.add(R.matmul(x, w), b)
            same = R.permute_dims(R.permute_dims(R.multiply(x, R.ones_like(x))))
            second = R.add(b, R.matmul(same, w))
            r = R.concat((first, second))
            R.output(r)
        return r
"""
WRITTEN = """
    def main(x: V):
        a = R.exp(x)
        c = bump(a)
        b = R.exp(x)
        return R.add(R.flatten(b), c)
"""


def test_each_pass_exposes_work_for_the_next():
    expect(
        Optimize(),
        """
        def main(x: M, y: M):
            with R.dataflow():
                unused = R.sin(x)  #-
                one = R.exp(R.const(0.0))  #-
                a = R.add(x, y)
                t = R.permute_dims(R.multiply(R.permute_dims(y), one))  #-
                b = R.add(t, x)  #-
                lv = R.multiply(R.tanh(a), R.tanh(b))  #> lv = R.tanh(a); r = R.multiply(lv, lv)
                r = lv  #-
                R.output(r)
            return r
        """,
        runs=True,
    )


def test_fast_math_admits_what_may_change_bits():
    listing = """
        def main(x: V, y: V):
            a = R.maximum(x, y)
            b = R.maximum(y, x)  #-
            return R.add(a, b)  #> return R.add(a, a)
    """
    expect_kept(Optimize(), listing)
    expect(Optimize(fast_math=True), listing)
    norm = module("""
        def main(x: M):
            c = x - R.mean(x, 1, True)
            return c / R.sqrt(R.mean(R.square(x - R.mean(x, 1, True)), 1, True) + R.const(0.5))
    """)
    assert "relax.nn.layer_norm" not in optimize(norm)[1].calls_after
    assert optimize(norm, fast_math=True)[1].calls_after == {"relax.nn.layer_norm": 1}


def test_the_report():
    _, report = optimize(module(MODEL))
    assert report.calls_before["relax.matmul"] == 2
    assert report.calls_after == {"relax.add": 1, "relax.concat": 1, "relax.matmul": 1}
    assert report.flops_saved == 2 * 8 * 4 * 4 + 32 + 32
    assert report.bytes_saved == 6 * 128
    assert [(each.name, each.bytes) for each in report.unused_parameters] == [("tied", 16_000)]
    assert (report.stages[0].bindings_before, report.stages[-1].bindings_after) == (9, 3)
    assert ("second", "first") in [(each.variable, each.twin) for each in report.merges]
    assert report.converged
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert {"matmul 2 1", "all calls 9 3", "main: `tied` (16 kB)"} <= set(lines)


def test_a_refusal_is_reported_once_in_plain_words_and_as_data():
    _, report = optimize(module(WRITTEN))
    words = "`b` repeats `a`, but `a` may be overwritten in place by `c`"
    assert [*map(str, report.refusals)] == [words]
    assert words in str(report)
    data = json.loads(json.dumps(report.to_dict()))
    assert data == report.to_dict()
    assert data["refusals"][0]["reason"] == "result_written"


def test_savings_count_a_callee_for_each_call_and_the_costlier_branch():
    _, report = optimize(
        module("""
        @R.function(private=True)
        def f(p: V):
            return R.add(R.exp(p), R.exp(p))

        def main(x: V, c: FLAG):
            if c:
                r = Module.f(Module.f(x))
            else:
                r = R.add(R.sin(x), R.sin(x))
            return r
        """)
    )
    assert (report.flops_saved, report.bytes_saved) == (8, 32)


def test_fusion_comes_last_is_counted_and_suits_any_pipeline():
    mod = module(MODEL)
    assert optimize(mod)[1].fusions == 0
    fused, report = optimize(mod, fuse=True)
    assert (report.fusions, report.calls_after) == (1, {"relax.call_tir": 1, "relax.concat": 1})
    assert Optimize(fuse=True)(fused).same_as(fused)
    inputs = sample_inputs(mod["main"])
    expected = bits(execute(mod, inputs))
    target = tvm.target.Target("llvm")
    for pipeline in "default", relax.get_default_pipeline(target):
        machine = relax.VirtualMachine(
            tvm.compile(fused, target, relax_pipeline=pipeline), tvm.cpu()
        )
        assert bits([[machine["main"](*map(tvm.runtime.tensor, inputs[0])).numpy()]]) == expected


def test_an_instrument_collects_the_same_report_inside_a_sequential():
    mod, collector = module(MODEL), ReportCollector()
    with pytest.raises(ValueError, match="no pass has run"):
        _ = collector.report
    with tvm.transform.PassContext(instruments=[collector]):
        tvm.transform.Sequential([Optimize(), relax.transform.Normalize()])(mod)
    collected, direct = collector.report.to_dict(), optimize(mod)[1].to_dict()
    assert collected["stages"].pop()["name"] == "Normalize"
    for stage in (*collected["stages"], *direct["stages"]):
        del stage["seconds"]
    assert collected == direct


def test_the_instrument_survives_a_failing_pass_and_a_whole_build():
    collector = ReportCollector()
    failing = tvm.transform.module_pass(lambda mod, _: 1 / 0, opt_level=0, name="Failing")
    with tvm.transform.PassContext(instruments=[collector]):
        with pytest.raises(RuntimeError, match="by zero"):
            failing(module(WRITTEN))
        tvm.compile(Optimize()(module(WRITTEN)), "llvm")
    names = [stage.name for stage in collector.report.stages]
    assert "LegalizeOps" in names and "Failing" not in names
    assert len(collector.report.refusals) == 1


def test_passes_are_disabled_by_name():
    assert optimize(module(MODEL), disable=["ShareWork"])[1].calls_after["relax.matmul"] == 2
    with pytest.raises(ValueError, match=r"pass or rule `CSE`.*FuseEpilogues.*relax-cse rules"):
        Optimize(disable=["CSE"])


def test_errors_keep_their_class_through_tvm():
    with pytest.raises(PassError, match=r"relax_cse.FoldConstants` failed: .*0 results"):
        Optimize(evaluator=lambda mod: [])(module(MODEL))


def test_it_can_be_required_by_name():
    needy = tvm.transform.module_pass(
        lambda mod, _: mod, opt_level=0, name="Needy", required=["transform.relax_cse.Optimize"]
    )
    mod = module(MODEL)
    tvm.ir.assert_structural_equal(
        tvm.transform.Sequential([needy])(mod), relax_cse.Optimize()(mod)
    )


@pytest.mark.parametrize("name", ["fast_math", "fuse", "separate_outputs", "verify"])
def test_a_flag_may_be_a_number_but_no_string(name):
    for value in 0, 1, None:
        Optimize(**{name: value})
    with pytest.raises(TypeError, match=f"{name} must be True or False"):
        Optimize(**{name: "false"})


def test_collectives_keep_their_number_and_order():
    before = module("""
        def main(x: V, y: V):
            with R.dataflow():
                a = R.ccl.allreduce(y, "max")
                b = R.ccl.allreduce(x, "sum")
                c = R.ccl.allreduce(x, "sum")
                unused = R.ccl.allgather(x, 2)
                r = R.add(R.add(c, b), a)
                R.output(r)
            return r
    """)
    after = Optimize(fast_math=True, fuse=True)(before)
    old, new = (re.findall(r"R\.ccl\..*", each.script()) for each in (before, after))
    assert len(old) == 4 and new == old
