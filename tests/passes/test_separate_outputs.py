"""An output never comes to share storage with an input, a constant or another output."""

import pytest

from relax_cse import EliminateIdentities, ShareWork
from tests.passes.snippets import (
    assert_unchanged,
    branches,
    count_after,
    dataflow,
    function,
    program,
)

PASS = EliminateIdentities()
COPY = "R.multiply(e, R.const(1.0))"


@pytest.mark.parametrize(
    "source",
    [
        "R.const([1.0, 2.0])",
        "pair[0]",
        "R.builtin.stop_lift_params(x)",
        'R.call_pure_packed("view", ty_args=V)',
        "R.reshape(v, dims)",
    ],
)
def test_copy_of_what_the_caller_can_reach_stays(source):
    assert_unchanged(PASS, program(f"e = {source}", f"return {COPY}"))


def test_copy_of_a_capture_stays():
    assert_unchanged(PASS, program("e = R.exp(x)", function("f()", f"return {COPY}"), "return f"))


def test_copy_stays_in_a_tuple_that_a_branch_returns():
    code = branches(f"e = R.exp(x); r = (e, {COPY})", "r = (R.sin(x), R.cos(x))")
    assert_unchanged(PASS, program(code, "return r"))


def test_only_one_of_two_copies_takes_the_storage_of_their_source():
    mod = program(f"e = R.exp(x); return ({COPY}, {COPY})")
    assert count_after(PASS, mod, "R.multiply") == 1


def test_merged_view_makes_an_output_of_what_it_views():
    lines = (
        "e = R.exp(x); g = R.exp(x); a = R.reshape(g, (2, 2)); h = R.exp(x);"
        "b = R.reshape(h, (2, 2)); r = (e, R.sum(a), b)"
    )
    assert count_after(ShareWork(), program(dataflow(lines, "r"), "return r"), "R.exp") == 2


@pytest.mark.parametrize("ty", ["VAGUE", 'R.Tensor((4,), "float8_e4m3fn")'])
def test_round_trip_stays_if_tvm_could_not_build_a_copy(ty):
    assert_unchanged(PASS, program("return R.negative(R.negative(q))", q=ty))


def test_closures_stay_apart_if_they_hand_out_different_duplicates():
    closures = function("f()", "return (a, b)"), function("g()", "return (b, b)")
    mod = program("a = R.exp(x); b = R.exp(x)", *closures, "return (f(), g())")
    assert count_after(ShareWork(), mod, "def g") == 1
