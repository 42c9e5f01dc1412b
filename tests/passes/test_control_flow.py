import pytest

from relax_cse import Optimize, Reason, ShareWork, Simplify
from tests.passes.snippets import branches, count_after, dataflow, program
from tests.support.rewrites import assert_same_bits, expect, expect_kept, run
from tests.support.script import module

PASS = Simplify()


def test_a_constant_condition_leaves_one_branch_with_its_effects():
    listing = """
        @R.function(pure=False)
        def main(x: V):
            if R.const(True):  #-
                R.print(x)  #-
                r = R.exp(x)  #-
            else:  #-
                r = R.cos(x)  #-
            #+ R.print(x)
            #+ t = R.exp(x)
            #+ r = t
            return R.sin(r)
    """
    expect(PASS, listing)


def nested(outer, inner, between="e = x"):
    return f"""
        def main(x: V, c: FLAG, d: FLAG, flags: R.Tensor((4,), "bool")):
            if {outer}:
                {between}
                if {inner}:
                    t = R.exp(x)
                else:
                    t = R.sin(x)
                r = t
            else:
                r = R.cos(x)
            return R.abs(r)
    """


@pytest.mark.parametrize(
    ("outer", "inner", "gone"),
    [
        ("c", "c", "sin"),
        ("c", "R.logical_not(c)", "exp"),
        ("R.logical_not(c)", "c", "exp"),
        ("R.logical_and(c, d)", "d", "sin"),
    ],
)
def test_a_branch_knows_its_condition(outer, inner, gone):
    mod = module(nested(outer, inner))
    result, _ = run(PASS, mod)
    assert f"R.{gone}" not in result.script() and result.script().count(" if ") == 1
    assert_same_bits(mod, result)


@pytest.mark.parametrize(("outer", "inner"), [("c", "d"), ("R.logical_or(c, d)", "d")])
def test_and_no_more_than_that(outer, inner):
    expect_kept(PASS, nested(outer, inner))


def test_a_flag_that_is_written_is_not_known():
    source = nested("c", "c", 'R.call_packed("flip", c, ty_args=R.Tuple())')
    expect_kept(PASS, "\n        @R.function(pure=False)" + source)


def test_a_negated_condition_swaps_the_branches():
    listing = """
        def main(x: V, c: FLAG):
            if R.logical_not(c):  #> if c:
                r = R.exp(x)  #> r = R.cos(x)
            else:
                r = R.cos(x)  #> r = R.exp(x)
            return r
    """
    expect(PASS, listing, runs=True)


def test_a_branch_stays_if_its_copy_would_become_a_view_of_what_is_written():
    source = """
        def main(x: V):
            if R.const(True):
                with R.dataflow():
                    v = R.reshape(x, (4,))
                    t = v
                    R.output(t)
                r = t
            else:
                r = R.cos(x)
            w = bump(x)
            return R.exp(r)
    """
    expect_kept(PASS, source, Reason.RESULT_WRITTEN)


def test_a_branch_stays_if_a_later_cast_would_check_its_symbol():
    source = """
        def main(u: VAGUE, v: VAGUE):
            k = T.int64()
            if R.const(True):
                a = R.match_cast(u, R.Tensor((k,), "float32"))
                r = R.sum(a)
            else:
                r = R.sum(v)
            b = R.match_cast(v, R.Tensor((k,), "float32"))
            return r + b
    """
    expect_kept(PASS, source, Reason.CHECKS)


def two_ifs(between="", second="c"):
    return f"""
        @R.function(pure=False)
        def main(x: V, c: FLAG, d: FLAG):
            if c:
                a = R.exp(x)
            else:
                R.print(x)
                a = R.cos(x)
            {between}
            if {second}:
                b = R.exp(x) + a
            else:
                b = R.abs(a)
            return (R.sin(a), b)
    """


@pytest.mark.parametrize(
    ("between", "second"),
    [("", "c"), ("a = R.tanh(a)", "c"), ("w = bump(a)", "c"), ("", "R.logical_not(c)")],
)
def test_ifs_on_one_condition_are_joined(between, second):
    mod = module(two_ifs(between, second))
    result, _ = run(Optimize(), mod)
    assert result.script().count(" if ") == 1
    assert_same_bits(mod, result)


def test_a_join_keeps_the_order_and_returns_only_what_is_needed():
    listing = """
        def main(x: V, c: FLAG):
            if c:
                a = R.exp(x)  #> b = R.sin(R.exp(x))
            else:
                a = R.cos(x)  #> b = R.abs(R.cos(x))
            if c:  #-
                b = R.sin(a)  #-
            else:  #-
                b = R.abs(a)  #-
            return b
    """
    expect(Optimize(), listing, runs=True)


@pytest.mark.parametrize(
    ("between", "second"), [("", "d"), ('R.call_packed("flip", c, ty_args=R.Tuple())', "c")]
)
def test_ifs_that_may_go_different_ways_are_not(between, second):
    expect_kept(PASS, two_ifs(between, second))


def partial(inside="", after="", work="R.exp(x)"):
    return f"""
        @R.function(pure=False)
        def main(x: V, i: INTS, c: FLAG, d: FLAG):
            #+ e = {work}
            if c:
                a = R.sin({work})  #> a = R.sin(e)
            else:
                {inside}
                a = R.cos(x)
            {after}
            return a + {work}  #> return a + e
    """


def test_work_after_an_if_that_a_branch_does_too_is_done_once():
    expect(ShareWork(), partial(), runs=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"inside": "w = bump(x)"},
        {"after": "w = bump(x)"},
        {"inside": "R.assert_op(d)", "work": "R.take(x, i)"},
        {"after": "R.assert_op(d)", "work": "R.take(x, i)"},
    ],
)
def test_unless_a_write_or_a_check_comes_first(changes):
    expect_kept(ShareWork(), partial(**changes), Reason.OUT_OF_SCOPE)


def test_no_path_gains_work():
    source = """
        def main(x: V, c: FLAG, d: FLAG):
            if c:
                a = R.exp(x)
            else:
                a = x
            if d:
                b = R.exp(x)
            else:
                b = x
            return a + b
    """
    expect_kept(ShareWork(), source, Reason.OUT_OF_SCOPE)


def test_work_from_a_dataflow_block_splits_the_block_that_it_moves_into():
    lines = "a = R.cos(x)", branches("r = R.exp(a)", "r = a"), dataflow("b = R.exp(a)", "b")
    assert count_after(ShareWork(), program(*lines, "return r + b"), "R.exp") == 1
