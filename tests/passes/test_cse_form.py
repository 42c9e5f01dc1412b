"""The form of the output, and the scope rules. A line `old  #> new` is expected to change."""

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


def test_block_output_takes_over_from_a_local():
    check_lines("""
        def main(x: V, y: V):
            with R.dataflow():
                a = R.add(x, y)
                b = R.add(x, y)  #> b = a
                inside = R.exp(b)  #> inside = R.exp(a)
                R.output(b, inside)
            c = R.add(x, y)  #> c = b
            return (b, c, inside)  #> return (b, b, inside)
    """)


def test_output_alias_takes_over_from_a_local():
    check_lines("""
        def main(x: V):
            with R.dataflow():
                a = R.exp(x)
                out = a
                R.output(out)
            b = R.exp(x)  #> b = out
            return R.add(b, out)  #> return R.add(out, out)
    """)


def test_output_cast_takes_over_from_a_local():
    check_lines("""
        def main(x: V):
            with R.dataflow():
                a = R.match_cast(x, V)
                b = R.match_cast(x, V)  #> b = a
                R.output(b)
            c = R.match_cast(x, V)  #> c = b
            return c  #> return b
    """)


def test_local_does_not_outlive_its_block():
    check_kept(
        """
        def main(x: V):
            with R.dataflow():
                a = R.exp(x)
                s = R.negative(a)
                R.output(s)
            b = R.exp(x)
            return (s, b)
        """,
        Reason.OUT_OF_SCOPE,
    )


def test_both_branches_reuse_an_earlier_value():
    check_lines("""
        def main(x: V, c: FLAG):
            a = R.exp(x)
            if c:
                b = R.exp(x)  #> b = a
                r = R.add(b, x)  #> r = R.add(a, x)
            else:
                d = R.exp(x)  #> d = a
                r = R.sin(d)  #> r = R.sin(a)
            return r
    """)


def test_nothing_leaves_a_branch():
    source = """
        def main(x: V, c: FLAG):
            if c:
                r = R.exp(x)
            else:
                b = R.exp(x)
                r = R.negative(b)
            d = R.exp(x)
            return (r, d)
    """
    check_kept(source, Reason.OUT_OF_SCOPE, Reason.OUT_OF_SCOPE)


def test_condition_is_replaced():
    check_lines("""
        def main(x: V, c: FLAG):
            p = R.logical_not(c)
            q = R.logical_not(c)  #> q = p
            if q:  #> if p:
                r = R.exp(x)
            else:
                r = x
            return r
    """)


def test_local_function_is_optimised_inside_only():
    check_lines("""
        def main(x: V):
            outer = R.exp(x)
            def f(p: V) -> V:
                a = R.exp(x)
                b = R.exp(x)  #> b = a
                s = R.sin(x)
                r = R.add(b, s)  #> r = R.add(a, s)
                return r
            after = R.sin(x)
            out = f(after)
            return (outer, out)
    """)


def test_closure_keeps_its_capture():
    check_lines("""
        def main(x: V):
            a = R.exp(x)
            b = R.exp(x)  #> b = a
            def f(p: V) -> V:
                r = R.add(b, p)
                return r
            out = f(b)  #> out = f(a)
            return out
    """)


def test_closure_that_captures_both_keeps_the_survivor():
    check_lines("""
        def main(x: V):
            a = R.exp(x)
            b = R.exp(x)  #> b = a
            def f(p: V) -> V:
                r = R.subtract(b, a)  #> r = R.subtract(a, a)
                return r
            out = f(x)
            return out
    """)


def test_casts_to_the_same_symbols_merge():
    check_lines("""
        def main(x: VAGUE):
            n, m = T.int64(), T.int64()
            a = R.match_cast(x, R.Tensor((n,), "float32"))
            b = R.match_cast(x, R.Tensor((n,), "float32"))  #> b = a
            return R.exp(b)  #> return R.exp(a)
    """)


@pytest.mark.parametrize("size", ["m", "n + 1", "4"])
def test_other_cast_stays_with_its_operand_replaced(size):
    check_lines(f"""
        def main(x: VAGUE):
            n, m = T.int64(), T.int64()
            u = R.exp(x)
            a = R.match_cast(u, R.Tensor((n,), "float32"))
            v = R.exp(x)  #> v = u
            b = R.match_cast(v, R.Tensor(({size},), "float32"))  #> \
b = R.match_cast(u, R.Tensor(({size},), "float32"))
            p = R.sum(a)
            q = R.sum(b)
            return (p, q)
    """)


CAST_OF_CALL = """
    @R.function(pure=False)
    def main(x: V):
        n, m = T.int64(), T.int64()
        a = R.match_cast(R.unique(x), R.Tensor((n,), "float32"))
        {}
        b = R.match_cast(R.unique(x), R.Tensor(({},), "float32"))  #> b = a
        return R.sum(b)  #> return R.sum(a)
"""


def test_casts_of_inline_calls_merge():
    check_lines(CAST_OF_CALL.format("", "n"))


def test_casts_of_inline_calls_obey_symbols_and_writes():
    check_kept(CAST_OF_CALL.format("", "m"))
    check_kept(CAST_OF_CALL.format("Module.inc(x)", "n"), Reason.OPERAND_WRITTEN)


def test_types_follow_a_merged_shape():
    check_lines("""
        def main(x: VAGUE, y: VAGUE, c: FLAG):
            s = R.shape_of(x)
            t = R.shape_of(x)  #> t = s
            a = R.reshape(y, t)  #> a = R.reshape(y, s)
            b = R.exp(a)
            if c:
                r = R.zeros(t, "float32")  #> r = R.zeros(s, "float32")
            else:
                r = b
            return R.sum(r)
    """)


def test_shapes_follow_a_merged_scalar():
    check_lines("""
        def main(x: R.Tensor((n,), "float32")):
            i = R.prim_value(n * 2)
            j = R.prim_value(n * 2)  #> j = i
            a = R.ones((j + 1,), "float32")  #> a = R.ones((i + 1,), "float32")
            return R.sum(a)
    """)


@pytest.mark.parametrize(
    ("in_type", "reason"), [(True, Reason.OUT_OF_SCOPE), (False, Reason.EQUAL)]
)
def test_shape_stays_if_types_use_it_beyond_the_survivors_block(in_type, reason):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(ndim=1))
    with builder.function("main", [x]):
        with builder.dataflow():
            builder.emit(relax.op.shape_of(x))
            shape = builder.emit_output(relax.op.shape_of(x))
            out = builder.emit_output(relax.op.reshape(x, shape) if in_type else x)
        builder.emit_func_output(relax.op.sum(out))
    assert [each.reason for each in apply(builder.get())[1]] == [reason]


def test_shape_stays_if_types_in_a_closure_use_it():
    source = """
        def main(x: VAGUE, y: VAGUE):
            s = R.shape_of(x)
            t = R.shape_of(x)  #> t = s
            a = R.reshape(y, t)
            def f():
                return R.sum(R.exp(a))
            return f()
    """
    check_kept(source, Reason.OUT_OF_SCOPE)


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
