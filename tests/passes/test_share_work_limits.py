"""Where the freedoms of `ShareWork` end: at captures, at types, and at what symbols mean."""

import pytest

from relax_cse import ShareWork
from tests.passes.snippets import (
    assert_unchanged,
    branches,
    count_after,
    function,
    program,
)

PASS = ShareWork()
ONES = 'R.sum(R.ones((k,), "float32"))'
CAST = "e = R.match_cast({}, sized(k))"

STAYS = {
    "a closure would capture": [
        "a = R.exp(x)",
        function("f()", "return R.sum(R.exp(x))"),
        "return (a, f())",
    ],
    "a symbol is in a sealed function": [
        'R.func_attr({"Composite": "demo"})',
        CAST.format("s"),
        f"return {ONES}",
    ],
    "a symbol has another size in each branch": [
        branches(*(f"{CAST.format(tensor)}; r = {ONES}" for tensor in "sz")),
        "return r",
    ],
    "a closure names the symbol": [
        CAST.format("s"),
        function("f()", f"return {ONES}"),
        "return f()",
    ],
    "a cast gives a closure's result the type that lowering forgets": [
        function("f(q: sized(j)) -> sized(j)", "return R.exp(q)"),
        f"h = f(s); {CAST.format('h')}",
        "return R.sum(e)",
    ],
    "a closure would capture the size": [
        'q = R.prim_value(p + 1); h = R.zeros((q,), "float32")',
        function("f()", CAST.format("h"), f"return {ONES}"),
        "return f()",
    ],
}


@pytest.mark.parametrize("name", STAYS)
def test_nothing_is_shared_where(name):
    assert_unchanged(PASS, program(*STAYS[name], p="T.int64"))


def test_symbol_for_a_symbol_that_has_gone_takes_the_first_name():
    lines = CAST.format("s"), "h = R.match_cast(e, sized(j))", 'return R.sum(R.ones((j,), "int8"))'
    assert count_after(PASS, program(*lines), "R.shape([n])") == 1


def test_types_follow_a_shape_whose_symbol_is_renamed():
    mod = program(CAST.format("s"), 'h = R.shape([k]); return R.sum(R.ones(h, "float32"))')
    assert count_after(PASS, mod, "R.shape([n])") == 1


def test_output_that_is_a_cast_of_a_call_does_not_become_a_copy():
    cast = "R.match_cast(R.sort(s), sized(m))"
    assert_unchanged(PASS, program(f"a = {cast}; b = {cast}; return (a, b, z)"))
