"""What `ShareWork` merges beyond the drop-in pass, and what it holds back from merging."""

import numpy as np
import pytest
import tvm
from tvm import relax

from benchmarks.footprint import footprint
from relax_cse import EliminateCommonSubexpr, Reason, ShareWork
from tests.support.rewrites import expect, expect_kept, run
from tests.support.script import module

PASS = ShareWork()


def test_only_the_local_that_a_later_block_needs_becomes_an_output():
    expect(
        PASS,
        """
        def main(x: V):
            with R.dataflow():
                a = R.exp(x)
                b = R.sin(a)
                s = R.negative(b)
                R.output(s)  #> R.output(b, s)
            t = R.abs(s)
            a2 = R.exp(x)  #-
            b2 = R.sin(a2)  #-
            return R.add(b2, t)  #> return R.add(b, t)
        """,
        runs=True,
    )


def test_a_view_is_made_again_rather_than_output():
    source = """
        def main(x: V):
            with R.dataflow():
                a = R.reshape(x, (2, 2))
                s = R.exp(a)
                R.output(s)
            b = R.reshape(x, (2, 2))
            return R.add(b, s)
    """
    expect_kept(PASS, source, Reason.CHEAP)


def test_work_on_one_tensor_cast_to_other_symbols_merges():
    expect(
        PASS,
        """
        def main(x: VAGUE):
            k, j = T.int64(), T.int64()
            a = R.match_cast(x, R.Tensor((k,), "float32"))
            b = R.match_cast(x, R.Tensor((j,), "float32"))  #-
            p = R.exp(a)
            q = R.exp(b)  #-
            z = R.zeros((j * 2,), "float32")  #> z = R.zeros((k * 2,), "float32")
            return R.sum(R.concat((p, q, z)))  #> return R.sum(R.concat((p, p, z)))
        """,
        runs=True,
    )


@pytest.mark.parametrize(
    ("tensor", "shape"),
    [("y", "(i, j)"), ("x", "(j, j)"), ("x", "(i, 3)")],
    ids=["other tensor", "square", "fixed size"],
)
def test_a_cast_that_checks_something_else_keeps_its_symbols(tensor, shape):
    source = f"""
        def main(x: R.Tensor(ndim=2, dtype="float32"), y: R.Tensor(ndim=2, dtype="float32")):
            k, h, i, j = T.int64(), T.int64(), T.int64(), T.int64()
            a = R.match_cast(x, R.Tensor((k, h), "float32"))
            b = R.match_cast({tensor}, R.Tensor({shape}, "float32"))
            return (R.sum(a), R.sum(b))
    """
    expect_kept(PASS, source)


def test_work_that_both_branches_do_is_hoisted():
    expect(
        PASS,
        """
        def main(x: V, c: FLAG):
            #+ a = R.exp(x)
            #+ b = R.concat((a, x))
            if c:
                a = R.exp(x)  #-
                b = R.concat((a, x))  #-
                r = R.sin(b)
            else:
                d = R.exp(x)  #-
                e = R.concat((d, x))  #-
                r = R.cos(e)  #> r = R.cos(b)
            return (r, R.sum(R.exp(x)))  #> return (r, R.sum(a))
        """,
        runs=True,
    )


def test_hoisting_keeps_dataflow_blocks_and_climbs_nested_ifs():
    expect(
        PASS,
        """
        def main(x: V, c: FLAG, d: FLAG):
            #+ with R.dataflow():
            #+     a = R.exp(x)
            #+     b = R.tanh(a)
            #+     R.output(b)
            if c:
                if d:
                    with R.dataflow():  #-
                        a = R.exp(x)  #-
                        b = R.tanh(a)  #-
                        R.output(b)  #-
                    s = R.sin(b)
                else:
                    s = R.cos(R.tanh(R.exp(x)))  #> s = R.cos(b)
                r = R.negative(s)
            else:
                r = R.abs(R.tanh(R.exp(x)))  #> r = R.abs(b)
            return r
        """,
        runs=True,
    )


BRANCHES = """
    @R.function(pure=False)
    def main(x: V, i: INTS, s: R.Tensor((n,), "float32"), t: R.Tensor((m,), "float32"),
             c: FLAG, d: FLAG):
        if c:
            {first}
            a = {value}
            r = R.sum(a)
        else:
            b = {value}
            r = R.max(b)
        return r
"""


@pytest.mark.parametrize(
    ("first", "value"),
    [
        ("w = bump(x)", "R.exp(x)"),
        ("R.assert_op(d)", "R.take(x, i)"),
        ("R.assert_op(d)", "R.divide(i, i)"),
        ('u = R.match_cast(s, R.Tensor((m,), "float32"))', "R.reshape(s, (m,))"),
        ("", "R.nn.dropout(x)[0]"),
    ],
)
def test_what_a_branch_guards_or_changes_is_not_hoisted(first, value):
    mod = module(BRANCHES.format(first=first, value=value))
    assert run(PASS, mod)[0].same_as(mod)


def test_harmless_work_is_hoisted_past_a_print():
    result, _ = run(PASS, module(BRANCHES.format(first="R.print(x)", value="R.exp(x)")))
    assert result["main"].body.blocks[0].bindings[0].value.op.name == "relax.exp"


def test_work_that_a_branch_may_skip_is_not_hoisted():
    source = """
        def main(x: V, c: FLAG, d: FLAG):
            if c:
                if d:
                    s = R.exp(x)
                else:
                    s = x
                r = R.sin(s)
            else:
                r = R.exp(x)
            return r
    """
    expect_kept(PASS, source, Reason.OUT_OF_SCOPE)


DEQUANTISED = """
    def main(x: R.Tensor({0}, "float32"), y: R.Tensor({0}, "float32"),
             w: R.Tensor((256, 256), "int8"), s: R.Tensor((256,), "float32")):
        with R.dataflow():
            a = R.multiply(R.astype(w, "float32"), s)
            p = R.matmul(x, a)
            b = R.multiply(R.astype(w, "float32"), s)  #-
            q = R.matmul({1}, b)  #> q = R.matmul({1}, a)
            r = R.add(p, q)
            R.output(r)
        return r
"""


def test_a_weight_that_is_dequantised_inside_its_users_stays_duplicated():
    source = DEQUANTISED.format("(256,)", "y")
    expect_kept(PASS, source, Reason.CHEAP, Reason.CHEAP)
    mod = module(source)
    assert footprint(EliminateCommonSubexpr()(mod)).storage > 50 * footprint(mod).storage


def test_one_that_would_be_stored_anyway_merges():
    expect(PASS, DEQUANTISED.format("(8, 256)", "y"))


def test_equal_users_of_such_duplicates_still_merge():
    result, _ = run(PASS, module(DEQUANTISED.format("(256,)", "x")))
    assert len(result["main"].body.blocks[0].bindings) == 4


def test_kernels_are_weighed_as_their_ops_are():
    mod = relax.transform.LegalizeOps()(module(DEQUANTISED.format("(256,)", "y")))
    result, decisions = run(PASS, mod)
    assert result.same_as(mod)
    assert {decision.reason for decision in decisions} == {Reason.CHEAP}


def test_deliberate_recomputation_stays():
    source = """
        def main(x: V):
            a = R.exp(x)
            a_cp = R.exp(x)
            return R.add(a, a_cp)
    """
    expect_kept(PASS, source, Reason.RECOMPUTED)


def test_cheap_outputs_stay_apart_unless_the_user_allows_otherwise():
    listing = """
        def main(x: V):
            a = R.exp(x)
            b = R.exp(x)  #-
            return (a, b)  #> return (a, a)
    """
    (decision,) = expect_kept(PASS, listing, Reason.OUTPUT)
    assert str(decision) == "`b` repeats `a`, but `b` is an output, and keeps storage of its own"
    expect(ShareWork(separate_outputs=False), listing)


def test_a_costly_output_is_computed_once_and_copied():
    listing = """
        def main(w: R.Tensor((4, 4), "float32")):
            with R.dataflow():
                a = R.matmul(w, w)
                b = R.matmul(w, w)  #> b = R.maximum(a, a)
                view = R.reshape(b, (16,))
                r = (a, view)
                R.output(r)
            return r
    """
    expect(PASS, listing, runs=True)
    machine = relax.VirtualMachine(tvm.compile(PASS(module(listing)), "llvm"), tvm.cpu())
    first, second = map(np.from_dlpack, machine["main"](tvm.runtime.tensor(np.eye(4, dtype="f"))))
    assert not np.shares_memory(first, second)


def test_the_results_of_two_branches_may_be_one_value():
    expect(
        PASS,
        """
        def main(x: V, c: FLAG):
            a = R.exp(x)
            if c:
                r = R.exp(x)  #> r = a
            else:
                r = x
            return (r, R.sin(a))
        """,
    )
