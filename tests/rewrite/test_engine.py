"""What the engine does for a rule that gives no thought to it."""

import gc

import pytest
import tvm
from tvm import relax

import relax_cse
from relax_cse import ApplyRules, Optimize, PassError, Reason, rule
from tests.differential.careless_rules import (
    abs_of_negative,
    add_the_negative,
    home_made_cse,
    twice,
)
from tests.support.rewrites import expect, expect_kept, run
from tests.support.script import module

ABS = ApplyRules([abs_of_negative])
CHAIN = "def main(x: V): return R.exp(R.abs(R.negative(x)))"


def only(function, op="relax.abs", **options):
    return ApplyRules([rule(op, **options)(function)])


def test_a_rule_fires_in_blocks_branches_and_closures():
    listing = """
        def main(x: V, c: FLAG):
            with R.dataflow():
                a = R.abs(R.negative(x))  #> a = R.abs(x)
                R.output(a)
            def f(p: V):
                return R.abs(R.negative(p))  #> return R.abs(p)
            n1 = R.negative(a)  #-
            if c:
                r = R.abs(n1)  #> r = R.abs(a)
            else:
                r = f(a)
            return r
    """
    decisions = expect(ABS, listing)
    assert {(each.pass_name, each.rule, each.merged) for each in decisions} == {
        ("relax_cse.ApplyRules", "abs_of_negative", True)
    }


def test_a_nested_expression_gets_bindings_that_other_rules_see():
    listing = """
        def main(x: V, y: V):
            with R.dataflow():
                r = R.subtract(x, R.negative(y))  #> r = R.add(x, y)
                s = R.subtract(r, y)  #> s = R.add(r, R.negative(y))
                R.output(s)
            return s
    """
    expect(ApplyRules([add_the_negative, twice]), listing, runs=True)


@pytest.mark.parametrize(
    ("between", "reason"),
    [("w = bump(x)", Reason.OPERAND_WRITTEN), ("w = bump(a)", Reason.OPERAND_WRITTEN)],
)
def test_a_write_in_between_holds_it_back(between, reason):
    (decision,) = expect_kept(
        ABS, f"def main(x: V): a = R.negative(x); {between}; return R.abs(a)", reason
    )
    assert "matches the rule `abs_of_negative`" in str(decision) and "`w`" in str(decision)


def test_a_later_write_holds_back_only_what_would_share_storage():
    source = "def main(x: V): r = R.{}(R.negative(x)); w = bump(x); return R.exp(r)"
    assert run(ABS, module(source.format("abs")))[1][0].merged
    expect_kept(ApplyRules([twice]), source.format("negative"), Reason.RESULT_WRITTEN)


def test_a_write_to_what_a_rule_has_only_compared_holds_it_back():
    @rule("relax.subtract")
    def undo(call, graph):
        inner = graph.producer(call.args[0], "relax.add")
        return (
            inner.args[0] if inner is not None and graph.same(inner.args[1], call.args[1]) else None
        )

    source = "def main(x: V): y = R.exp(x); a = x + y; w = bump(y); return R.exp(a - y)"
    expect_kept(ApplyRules([undo]), source, Reason.OPERAND_WRITTEN)


def test_a_local_of_a_block_stays_inside_it():
    source = """
        def main(x: V):
            with R.dataflow():
                e = R.exp(x)
                a = R.negative(e)
                R.output(a)
            return R.abs(a)
    """
    expect_kept(ABS, source, Reason.OUT_OF_SCOPE)


def test_a_closure_gains_no_capture():
    source = """
        def main(x: V):
            a = R.negative(x)
            def f():
                return R.abs(a)
            return f
    """
    expect_kept(ABS, source)


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        ("a = R.sqrt(x); r = R.abs(a); w = bump(x)", Reason.OPERAND_WRITTEN),
        ("if c:\n    a = R.sqrt(x); r = R.abs(a)\nelse:\n    r = x", Reason.OUT_OF_SCOPE),
    ],
)
def test_a_variable_that_a_rule_remembers_is_checked_too(middle, reason):
    body = f"{middle}\nreturn R.exp(R.sqrt(x))".replace("\n", "\n    ")
    expect_kept(ApplyRules([home_made_cse]), f"def main(x: V, c: FLAG):\n    {body}", reason)


def test_an_output_keeps_storage_of_its_own_unless_that_is_waived():
    source = "def main(x: V): return R.abs(x)"
    identity = [rule("relax.abs")(lambda call, _: call.args[0])]
    expect_kept(ApplyRules(identity), source, Reason.OUTPUT)
    assert "R.abs" not in ApplyRules(identity, separate_outputs=False)(module(source)).script()


def test_effects_and_checks_are_neither_dropped_nor_added():
    draw = only(lambda call, _: relax.op.nn.dropout(call.args[0])[0])
    expect_kept(draw, "def main(x: V): return R.abs(x)", Reason.RANDOM)
    expect_kept(
        only(lambda *_: 1 / 0, "relax.nn.dropout"), "def main(x: V): return R.nn.dropout(x)"
    )
    blind = only(lambda *_: relax.op.zeros((4,), "float32"), "relax.reshape")
    expect_kept(blind, "def main(v: VAGUE): return R.reshape(v, (4,))", Reason.CHECKS)


def test_a_type_that_says_less_is_a_refusal():
    source = "def main(x: V, v: VAGUE): a = R.abs(v); return R.exp(R.abs(x))"
    seen = []
    vague = only(lambda call, _: seen[0] if seen.append(call.args[0]) or len(seen) > 1 else None)
    with relax_cse.record_decisions() as decisions:
        vague(module(source))
    assert [each.reason for each in decisions] == [Reason.TYPE]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: 3, "must return a Relax expression or None, not 3"),
        (lambda call, _: relax.op.sum(call.args[0]), "changes a type"),
        (lambda call, _: relax.op.astype(call.args[0], "int32"), "changes a type"),
        (lambda call, _: relax.op.matmul(call.args[0], relax.const([1.0])), "Matmul"),
        (lambda call, _: relax.Var("stray", call.ty), "`stray`, which is no variable"),
        (lambda call, _: relax.op.abs(relax.op.abs(call.args[0])), "never settles"),
        (lambda call, _: relax.op.abs(relax.op.negative(call.args[0])), "never settles"),
    ],
)
@pytest.mark.parametrize("make", [ApplyRules, lambda rules: Optimize(rules=rules)])
def test_a_faulty_rule_is_named(function, message, make):
    function.__name__ = "faulty"
    with pytest.raises(PassError, match=message) as raised:
        make([rule("relax.abs")(function)])(module("def main(x: V): return R.abs(x)"))
    assert "`faulty`" in str(raised.value) and raised.value.pass_name == "relax_cse.ApplyRules"


def test_a_rule_that_returns_its_call_changes_nothing():
    expect_kept(only(lambda call, _: relax.op.abs(call.args[0])), CHAIN)


def test_a_long_chain_of_rewrites_is_no_loop():
    @rule("relax.abs")
    def skip(call, graph):
        inner = graph.producer(call.args[0], "relax.negative")
        return None if inner is None else relax.op.abs(inner.args[0])

    result = ApplyRules([skip])(
        module(f"def main(x: V): {'x = R.negative(x); ' * 300}return R.abs(x)")
    )
    assert len(result["main"].body.blocks[0].bindings) == 1


def test_a_rule_may_need_fast_math():
    rules = [rule("relax.abs", fast_math=True)(abs_of_negative.function)]
    expect_kept(ApplyRules(rules), CHAIN)
    assert "negative" not in ApplyRules(rules, fast_math=True)(module(CHAIN)).script()


def test_the_collector_is_on_while_a_users_rule_runs():
    seen = []
    Optimize(rules=[rule("relax.exp")(lambda *_: seen.append(gc.isenabled()))])(module(CHAIN))
    assert {*seen} == {True}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: rule(lambda call, graph: None), TypeError, "needs the names of ops"),
        (lambda: rule("abs"), ValueError, "did you mean `relax.abs`"),
        (lambda: ApplyRules([lambda call, graph: None]), TypeError, "@relax_cse.rule"),
        (lambda: Optimize(rules=abs_of_negative), TypeError, "a list"),
        (lambda: Optimize(rewrite_limit=-1), ValueError, "at least 0"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


WORK = """
    def main(x: V, c: FLAG):
        dead = R.cos(x)
        a = R.exp(R.abs(R.negative(x)) * R.exp(R.const(0.0)))
        b = R.exp(R.abs(x))
        if R.const(True):
            r = R.reshape(R.reshape(a + b, (2, 2)), (4,))
        else:
            r = x
        return R.sin(r)
"""


def test_a_limit_makes_just_the_first_rewrites():
    mod = module(WORK)
    whole, report = relax_cse.optimize(mod)
    assert len(report.rules) >= 6 and report.to_dict()["rules"] == report.rules
    assert sum(each.rewrites for each in report.stages) == len(report.rewrites)
    assert Optimize(rewrite_limit=0)(mod).same_as(mod)
    for limit in range(1, len(report.rewrites) + 1):
        part, cut = relax_cse.optimize(mod, rewrite_limit=limit)
        assert cut.rewrites == report.rewrites[:limit]
    tvm.ir.assert_structural_equal(part, whole)


def test_each_rule_can_be_disabled_by_name():
    mod = module(WORK)
    names = [each.name for rules in relax_cse.list_rules().values() for each in rules]
    assert len(names) == len({*names})
    for name in relax_cse.optimize(mod)[1].rules:
        assert name in names and name not in relax_cse.optimize(mod, disable=[name])[1].rules
