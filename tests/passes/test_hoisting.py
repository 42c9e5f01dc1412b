"""What has to stay in the branches of an `if`, and what has to move along with hoisted work."""

import pytest

from relax_cse import ShareWork
from tests.passes.snippets import (
    assert_unchanged,
    branches,
    count_after,
    dataflow,
    function,
    private,
    program,
)
from tests.support.rewrites import expect

PASS = ShareWork()
EXP = "a = R.exp(x)"
INNER = branches("a = R.exp(e)", "a = R.sin(y)", "d")
DIVIDES = branches("a = R.divide(i, i)", "a = i", "d")


def both(true, false=None, beside=""):
    """Each branch defines `a`, and then uses it in its own way."""
    code = branches(f"{true}\nr = R.sum(a)", f"{false or true}\nr = R.max(a)")
    return program(code, "return r", beside=beside)


STAYS = {
    "an operand is written in the second branch": (EXP, f"write(x); {EXP}"),
    "the result is written": (f"{EXP}; write(a)", EXP),
    "one type says less": ("a: VAGUE = R.exp(x)", EXP),
    "it is recomputed on purpose": ("a_cp = R.exp(x); a = R.sin(a_cp)", EXP),
    "types may name it": tuple(f"e = R.shape_of(v); a = R.reshape({t}, e)" for t in "xy"),
    "its check would come before a print": (
        'R.print(x); a = R.memory.view(u, R.shape([2, 2]), "float32")',
    ),
    "it names an alias in the branch": ("e = x; a = R.exp(e)", EXP),
    "its branches do": (f"e = x\n{INNER}", INNER.replace("(e)", "(x)")),
    "it names a symbol of the branch": tuple(
        f'e = R.match_cast({t}, sized(k)); a = R.ones((k,), "float32")' for t in "uv"
    ),
    "it is an if behind a guard": (f"R.assert_op(d)\n{DIVIDES}",),
}


@pytest.mark.parametrize("name", STAYS)
def test_work_stays_in_its_branch(name):
    assert_unchanged(PASS, both(*STAYS[name]))


def test_call_of_a_function_stays_behind_a_guard():
    divide = private("divide(p: INTS)", "return R.divide(p, p)", pure=True)
    assert_unchanged(PASS, both("R.assert_op(d); a = Module.divide(i)", beside=divide))


def test_two_outputs_of_a_branch_do_not_become_one_hoisted_value():
    code = branches(f"{EXP}; r = (a, R.sin(x))", f"{EXP}; b = R.exp(x); r = (a, b)")
    assert count_after(PASS, program(code, "return r"), "R.exp") == 2


def test_local_functions_stay_in_their_branches():
    closure = function("f(p: V) -> V", "return R.exp(p)")
    assert_unchanged(PASS, both(f"{closure}a = f(x)"))


@pytest.mark.parametrize(
    "work", ["e = pair[0]; a = R.exp(e)", f"e = pair[0]\n{INNER}"], ids=["call", "if"]
)
def test_hoisted_work_takes_along_what_it_names(work):
    assert count_after(PASS, both(work), "R.exp") == 1


def block(lines):
    return dataflow(f"e = R.exp(x); {lines}", "a")


SORTED = "h = R.sort(e); a = R.{}(h)"


@pytest.mark.parametrize(
    ("true", "false"),
    [
        (block("h = R.sort(e); a = R.add(h, e)"), block(SORTED.format("sin"))),
        (block(SORTED.format("sin")), block("h = R.sort(e); a = R.add(h, e)")),
        (block("a = R.concat((e, x))"), block("a = R.concat((x, e))")),
    ],
    ids=["in the first branch", "in the second", "in an inline tuple"],
)
def test_hoisted_local_is_output_for_a_user_that_stays(true, false):
    assert count_after(PASS, both(true, false), "R.exp") == 1


def test_hoisted_local_is_output_if_its_block_is_split():
    first = dataflow("e = R.exp(x); g = R.sort(e)", "g")
    work = f"{first}h = R.sin(g)\n" + dataflow("a = R.cos(h)", "a")
    assert count_after(PASS, both(work), "R.exp") == 1


def test_hoisted_work_joins_the_block_around_the_if():
    expect(
        PASS,
        """
        def main(x: V, c: FLAG):
            t = R.abs(x)
            #+ a = R.exp(t)
            if c:
                a = R.exp(t)  #-
                r = R.sin(a)
            else:
                b = R.exp(t)  #-
                r = R.cos(b)  #> r = R.cos(a)
            return r
        """,
    )


def nested(work, before="", outer=None):
    """Both branches of an inner `if` do `work`, and so does the other branch of the outer one."""
    inner = branches(f"{work}\nq = R.sum(a)", f"{work}\nq = R.max(a)", "d")
    code = branches(f"{before}\n{inner}r = R.sin(q)", f"{outer or work}\nr = R.min(a)")
    return code, "return r"


def test_work_leaves_an_inner_if_but_not_the_branch_that_writes_its_operand():
    assert count_after(PASS, program(*nested(EXP, "write(x)")), "R.exp") == 2


def test_work_that_meets_its_twins_in_the_second_branch_becomes_the_first():
    inner = branches(f"{EXP}; q = R.sum(a)", f"{EXP}; q = R.max(a)", "d")
    code = branches(f"{EXP}; r = R.min(a)", f"{inner}r = R.sin(q)")
    assert count_after(PASS, program(code, "return r"), "R.exp") == 1


def test_hoisted_local_is_output_for_a_user_that_moves_less_far():
    code = nested(block("a = R.add(R.sort(e), R.nn.softmax(e))"), outer=block("a = R.sort(e)"))
    assert count_after(PASS, program(*code), "R.exp") == 1


def test_hoisted_closure_keeps_its_captures_in_reach():
    closure = function("f()", "return R.sin(e)")
    work = "e = R.exp(x)\n" + branches(f"{closure}a = f()", "a = y", "go")
    inner = branches(f"{work}q = R.sum(a)", f"{work}q = R.max(a)", "d")
    code = branches("e = R.exp(x); r = R.min(e)", f"{inner}r = R.cos(q)")
    assert count_after(PASS, program(code, "return r", go="FLAG"), "R.exp") == 1
