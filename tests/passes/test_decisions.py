import pytest

import relax_cse
from relax_cse import Decision, Reason
from relax_cse.rewrite import decisions
from tests.support.script import apply, module


def explanations(between):
    mod = module(f"""
        @R.function(pure=False)
        def main(x: V):
            t = R.negative(x)
            a = R.exp(t)
            {between}
            b = R.exp(t)
            return b
    """)
    return [str(decision) for decision in apply(mod)[1]]


@pytest.mark.parametrize(
    ("between", "ending"),
    [
        ("", "and now reuses it"),
        ("c = bump(a)", "but `a` may be overwritten in place by `c`"),
        ("Module.inc(t)", "but `t` may be overwritten in between by a call of `inc`"),
        ('R.call_packed("f", t)', "but `t` may be overwritten in between by a call of `f`"),
        ("R.vm.kill_object(a)", "but `a` may be freed by a call of `relax.vm.kill_object`"),
    ],
)
def test_explanations(between, ending):
    assert explanations(between) == [f"`b` repeats `a`, {ending}"]


def test_every_refusal_has_words():
    assert set(decisions._WHY) == set(Reason) - {Reason.EQUAL, Reason.NO_MATCH}


def test_records_nest_and_end_with_their_block():
    mod = module("""
        def main(x: V):
            a = R.exp(x)
            b = R.exp(x)
            return b
    """)
    transform = relax_cse.EliminateCommonSubexpr()
    with relax_cse.record_decisions() as outer:
        transform(mod)
        with relax_cse.record_decisions() as inner:
            transform(mod)
    transform(mod)
    merge = Decision("main", "b", "a", Reason.EQUAL, "`b` repeats `a`, and now reuses it")
    assert (outer, inner) == ([merge, merge], [merge])


def test_merged_if_takes_its_inner_decisions_with_it():
    branches = """
            if c:
                p = R.exp(x)
                q = R.exp(x)
                {0} = R.add(p, q)
            else:
                {0} = x"""
    head = "\n        def main(x: V, c: FLAG):"
    mod = module(head + branches.format("a") + branches.format("b") + "\n            return b")
    assert [(each.variable, each.twin) for each in apply(mod)[1]] == [("q", "p"), ("b", "a")]
