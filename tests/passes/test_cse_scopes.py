"""The scope rules: blocks, branches, local functions and symbols."""

import pytest
from tvm import relax

from relax_cse import Reason
from tests.support.script import apply, check_kept, check_lines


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
