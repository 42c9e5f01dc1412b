"""The form of the output. A line `old  #> new` is expected to change."""

import pytest
import tvm
from tvm import relax

from relax_cse import Reason
from tests.support.execute import expressions
from tests.support.script import apply, check, check_kept, check_lines, module


def test_duplicates_bind_to_the_earliest_and_uses_follow():
    check_lines("""
        def main(x: V, y: V):
            a = R.add(x, y)
            b = R.add(x, y)  #> b = a
            c = R.add(x, y)  #> c = a
            p = R.exp(b)  #> p = R.exp(a)
            q = R.exp(c)  #> q = p
            return (b, (c, q))  #> return (a, (a, p))
    """)


def test_distinct_parameters_stay_apart():
    check_kept("""
        def main(x: V, y: V):
            a = R.exp(x)
            b = R.exp(y)
            return (a, b)
    """)


def test_inline_operands_stay_inline():
    check_kept("""
        def main(x: V, y: V):
            s = R.shape([2, 2])
            t = (x, y)
            k = R.const(2, "float32")
            a = R.reshape(x, (2, 2))
            b = R.concat((x, y))
            c = R.add(R.const(2, "float32"), R.const(2, "float32"))
            return (s, t, k, a, b, c, ((x, y), (x, y)))
    """)


OTHER_BINDINGS = """
    def main(x: V, t: R.Tuple(V, V), c: FLAG):
        a = {0}
        b = {0}  #> b = a
        return (a, b)  #> return (a, a)
"""
NOT_CALLS = [
    "(x, x)",
    "t[1]",
    "R.shape([4])",
    "R.prim_value(3)",
    'R.const([1, 2], "int32")',
    'R.str("text")',
    "R.match_cast(x, V)",
]


@pytest.mark.parametrize("value", NOT_CALLS)
def test_other_bindings_merge(value):
    check_lines(OTHER_BINDINGS.format(value))


@pytest.mark.parametrize("value", NOT_CALLS)
def test_call_only_keeps_other_bindings(value):
    check_kept(OTHER_BINDINGS.format(value), call_only=True)


def test_call_only_still_sees_through_them():
    check_lines(
        """
        def main(t: R.Tuple(V, V)):
            u = t[0]
            v = t[0]
            a = R.exp(u)
            b = R.exp(v)  #> b = a
            return b  #> return a
        """,
        call_only=True,
    )


TYPED = """
    def body(p: V) -> V:
        return R.exp(p)

    def main(x: V):
        a: {} = Module.body(x)
        b: {} = Module.body(x)
        return (a, b)
"""


def test_exact_type_stands_in_for_a_vague_one():
    before = module(TYPED.format("V", "VAGUE"))
    result, decisions = apply(before)
    assert [decision.merged for decision in decisions] == [True]
    tvm.ir.assert_structural_equal(result["main"].ty, before["main"].ty)


def test_vague_type_does_not_stand_in_for_an_exact_one():
    check_kept(TYPED.format("VAGUE", "V"), Reason.TYPE)


def test_names_spans_and_attributes_survive():
    def span(line):
        return tvm.ir.Span(tvm.ir.SourceName("model.py"), line, line, 0, 1)

    ty = relax.TensorType([4], "float32")
    x, a, b, c = (relax.Var(name, ty, span(index)) for index, name in enumerate("xabc"))
    bindings = [
        relax.VarBinding(var, relax.Call(op, [arg], span=span(line), ret_ty=ty), span(line + 1))
        for var, op, arg, line in [
            (a, "relax.exp", x, 10),
            (b, "relax.exp", x, 20),
            (c, "relax.sin", b, 30),
        ]
    ]
    body = relax.SeqExpr([relax.BindingBlock(bindings, span(40))], c, span(50))
    relax.expr._update_type(body, ty)
    attrs = tvm.ir.DictAttrs({"global_symbol": "main", "num_input": 1})
    other = module("def main(x: V): return bump(x)")["inc"]
    before = tvm.IRModule(
        {"main": relax.Function([x], body, ty, attrs=attrs, span=span(60)), "inc": other},
        attrs={"origin": "test"},
        global_infos={"vdevice": [relax.VDevice("llvm")]},
    )

    result, _ = apply(before)

    main = result["main"]
    first, second, third = main.body.blocks[0].bindings
    assert first.same_as(bindings[0]) and result["inc"].same_as(other)
    assert second.var.same_as(b) and third.var.same_as(c) and third.value.args[0].same_as(a)
    spanned = [second, third.value, third, main.body.blocks[0], main.body, main]
    assert [node.span.line for node in spanned] == [21, 30, 31, 40, 50, 60]
    assert main.attrs.same_as(attrs) and result.attrs["origin"] == "test"
    assert len(result.global_infos["vdevice"]) == 1


def test_untouched_branch_is_the_same_object():
    before = module("""
        def main(x: V, c: FLAG):
            a = R.exp(x)
            if c:
                r = R.exp(x)
            else:
                r = R.sin(a)
            return r
    """)
    old, new = (
        next(expr for expr in expressions(mod) if isinstance(expr, relax.If))
        for mod in (before, apply(before)[0])
    )
    assert new.false_branch.same_as(old.false_branch)
    assert not new.true_branch.same_as(old.true_branch)


def test_output_equals_that_of_tvms_pass_where_that_is_right():
    before = module("""
        def main(x: V, y: V, c: FLAG):
            with R.dataflow():
                a = R.add(x, y)
                b = R.add(x, y)
                s = R.split(b, 2)
                t = R.split(a, 2)
                u = s[0]
                v = t[0]
                w = R.match_cast(v, R.Tensor((2,), "float32"))
                R.output(b, w)
            d = R.add(x, y)
            if c:
                r = R.add(x, y)
            else:
                r = R.multiply(d, b)
            return (r, d, w)
    """)
    tvm.ir.assert_structural_equal(
        apply(before)[0], relax.transform.EliminateCommonSubexpr()(before)
    )


def test_equal_ifs_merge():
    branches = """
            if c:
                e = R.exp(x)
                {0} = R.add(e, x)
            else:
                {0} = x"""
    head = "\n        def main(x: V, c: FLAG):" + branches.format("a")
    check(
        head + branches.format("b") + "\n            return (a, b)",
        head + "\n            b = a\n            return (a, a)",
    )
