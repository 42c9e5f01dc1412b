"""Calls that must run each time, and code that must be left as it is."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax.frontend import nn

import relax_cse
from relax_cse import Reason
from tests.support.execute import LOWERING, bits, execute, run_passes, sample_inputs
from tests.support.script import apply, check_kept, check_lines, module

MUST_RUN_TWICE = [
    ("R.nn.dropout(x, 0.5)", Reason.RANDOM),
    ('R.call_dps_packed("tvm.contrib.random.normal", (0.0, 1.0), out_ty=V)', Reason.RANDOM),
    ('R.ccl.allreduce(x, "sum")', Reason.COLLECTIVE),
    ("R.grad.start_checkpoint(x)", Reason.CHECKPOINT),
    ('R.builtin.alloc_tensor(R.shape([4]), "float32", 0)', Reason.ALLOCATES),
    ('R.call_pure_packed("mystery", x, ty_args=V)', Reason.UNKNOWN),
    ('R.call_py_func("f", (x,), out_ty=V)', Reason.UNKNOWN),
    ('R.call_packed("vm.builtin.copy", x, ty_args=V)', Reason.IMPURE),
    ('R.print(format="tick")', Reason.IMPURE),
    ("bump(x)", Reason.WRITES),
]


@pytest.mark.parametrize(("call", "reason"), MUST_RUN_TWICE)
def test_call_runs_twice(call, reason):
    source = f"""
        @R.function(pure=False)
        def main(x: V):
            a = {call}
            b = {call}
            return x
    """
    check_kept(source, reason)


@pytest.mark.parametrize(
    ("call", "reason"),
    [*MUST_RUN_TWICE, ('R.prim_value(T.call_extern("int32", "rand"))', Reason.IMPURE)],
)
def test_callee_with_such_a_call_runs_twice(call, reason):
    source = f"""
        @R.function(private=True)
        def hidden(x: V) -> V:
            R.func_attr({{"relax.force_pure": True}})
            v = {call}
            return x

        def main(x: V):
            a = Module.hidden(x)
            b = Module.hidden(x)
            return (a, b)
    """
    check_kept(source, reason)


def test_if_with_such_a_call_runs_twice():
    source = """
        @R.function(pure=False)
        def main(x: V, c: FLAG):
            if c:
                R.print(format="tick")
                a = x
            else:
                a = x
            if c:
                R.print(format="tick")
                b = x
            else:
                b = x
            return (a, b)
    """
    check_kept(source, Reason.IMPURE, Reason.IMPURE)


def test_if_reads_what_its_branches_use():
    source = """
        @R.function(pure=False)
        def main(x: V, c: FLAG):
            t = R.negative(x)
            if c:
                a = R.exp(t)
            else:
                a = R.sin(x)
            Module.inc(t)
            if c:
                b = R.exp(t)
            else:
                b = R.sin(x)
            return (a, b)
    """
    check_kept(source, Reason.OUT_OF_SCOPE, Reason.OUT_OF_SCOPE, Reason.OPERAND_WRITTEN)


def test_opaque_scalar_is_drawn_each_time_but_may_be_reused():
    check_lines("""
        @R.function(pure=False)
        def main():
            i = R.prim_value(T.call_extern("int64", "rand"))
            j = R.prim_value(T.call_extern("int64", "rand"))
            a = R.ones((i,), "float32")
            b = R.ones((j,), "float32")
            c = R.ones((i,), "float32")  #> c = a
            return (R.sum(b), R.sum(c))  #> return (R.sum(b), R.sum(a))
    """)


@pytest.mark.parametrize("attribute", ["Primitive", "Composite", "Codegen", "relax_cse.exempt"])
def test_sealed_body_is_left_alone(attribute):
    source = """
        def main(x: V):
            R.func_attr({{"{}": 1}})
            a = R.exp(x)
            b = R.exp(x)  #> b = a
            return (a, b)  #> return (a, a)
    """
    check_kept(source.format(attribute), Reason.SEALED)
    check_lines(source.format("num_input"))


def test_checkpoint_recomputation_by_gradient_stays():
    forward = module("""
        def main(x: V):
            with R.dataflow():
                s = R.grad.start_checkpoint(x)
                a = R.exp(s)
                b = R.tanh(a)
                c = R.sigmoid(b)
                e = R.grad.end_checkpoint(c)
                loss = R.sum(e)
                R.output(loss)
            return loss
    """)
    gradient = relax.transform.Gradient("main")(forward)
    for mod in gradient, relax.transform.LegalizeOps()(gradient):
        decisions = [each for each in apply(mod)[1] if each.variable.endswith("_cp")]
        assert [each.reason for each in decisions] == [Reason.RECOMPUTED]


def test_later_twin_reuses_the_recomputation():
    check_lines("""
        def main(x: V):
            a = R.exp(x)
            a_cp = R.exp(x)
            b = R.exp(x)  #> b = a_cp
            return (a, b)  #> return (a, a_cp)
    """)


class _Cached(nn.Module):
    def __init__(self):
        self.keys = nn.KVCache(8, [4], "float32")
        self.values = nn.KVCache(8, [4], "float32")

    def forward(self, x: nn.Tensor):
        self.keys.append(nn.exp(x))
        self.values.append(nn.exp(x) + x)
        return self.keys.view(1) - self.values.view(1)


def test_stock_kv_cache_model_keeps_its_caches_apart_and_still_merges():
    spec = {"forward": {"x": nn.spec.Tensor([1, 4], "float32")}}
    before, _ = _Cached().export_tvm(spec, debug=True)
    after, decisions = apply(before)
    assert any(each.merged and each.variable.startswith("exp") for each in decisions)

    machine = relax.VirtualMachine(tvm.compile(after, "llvm"), tvm.cpu())
    x = np.arange(4, dtype="float32").reshape(1, 4)
    result, _ = machine["forward"](tvm.runtime.tensor(x), *machine["_initialize_effect"]())
    np.testing.assert_allclose(result.numpy(), -x, atol=1e-5)


@pytest.mark.parametrize("change", ["append", "update"])
def test_view_of_a_cache_changes_with_it(change):
    source = f"""
        def main(x: V, cache: R.Any):
            v = R.call_pure_packed("vm.builtin.attention_kv_cache_view", cache, ty_args=V)
            a = R.exp(v)
            k = R.call_pure_packed("vm.builtin.attention_kv_cache_{change}", cache, x,
                                   ty_args=R.Any)
            b = R.exp(v)
            return (a, b, k)
    """
    check_kept(source, Reason.OPERAND_WRITTEN)


STAGED = """
    def main(x: V, y: V):
        with R.dataflow():
            a = R.exp(x)
            p = R.add(a, y)
            b = R.exp(x)
            q = R.multiply(b, y)
            r = R.reshape(p, (2, 2))
            u = R.sin(r)
            s = R.reshape(p, (2, 2))
            v = R.cos(s)
            z = R.zeros((4,), "float32")
            z1 = R.add(z, x)
            o = R.zeros((4,), "float32")
            out = (R.subtract(u, v), R.add(q, z1), R.sort(o), R.sort(o))
            R.output(out)
        return out
"""


@pytest.mark.parametrize(
    "start",
    [
        "DataflowUseInplaceCalls DispatchSortScan LegalizeOps",
        "DispatchSortScan LegalizeOps AnnotateTIROpPattern FuseOps FuseTIR",
    ],
)
def test_safe_after_every_stage_of_lowering(start):
    stages = start.split() + LOWERING[LOWERING.index("LegalizeOps") + 1 :]
    mod = module(STAGED)
    inputs = sample_inputs(mod["main"])
    expected = bits(execute(mod, inputs, stages))
    for done, stage in enumerate(stages, 1):
        mod = run_passes(mod, [stage])
        result = relax_cse.EliminateCommonSubexpr()(mod)
        if not result.same_as(mod):
            assert bits(execute(result, inputs, stages[done:])) == expected, stage
