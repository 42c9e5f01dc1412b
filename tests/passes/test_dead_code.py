import pytest

from relax_cse import EliminateDeadCode
from tests.support.rewrites import expect, expect_kept, run
from tests.support.script import module

PASS = EliminateDeadCode()


def test_unused_values_go_at_any_depth():
    expect(
        PASS,
        """
        def main(x: V, unused: V, c: FLAG):
            with R.dataflow():  #-
                a = R.exp(x)  #-
                b = R.sin(a)  #-
                R.output(b)  #-
            def never(p: V) -> V:  #-
                return never(R.add(p, b))  #-
            def f(p: V):
                d = R.cos(p)  #-
                return R.tanh(p)
            if c:  #-
                e = R.exp(x)  #-
            else:  #-
                e = x  #-
            if c:
                g = R.abs(x)  #-
                r = f(x)
            else:
                r = x
            return r
        """,
    )


@pytest.mark.parametrize(
    "statement",
    [
        "R.print(x)",
        "bump(R.exp(x))",
        "R.nn.dropout(x)",
        'R.ccl.allreduce(x, "sum")',
        'R.call_pure_packed("unknown", x, ty_args=V)',
        "R.match_cast(v, V)",
        "R.reshape(v, (5,))",
        "R.memory.view(v, R.shape([5]))",
        'R.match_cast(R.exp(s), R.Tensor((m,), "float32"))',
        'R.match_cast(w, R.Tensor((k, k), "float32"))',
    ],
)
def test_effects_and_checks_stay(statement):
    source = f"""
        @R.function(pure=False)
        def main(x: V, v: VAGUE, s: R.Tensor((n,), "float32"), t: R.Tensor((m,), "float32"),
                 w: R.Tensor(ndim=2, dtype="float32"), c: FLAG):
            k = T.int64()
            a = {statement}
            if c:
                b = {statement.replace("k, k", "n, n")}
                r = x
            else:
                r = x
            return x
    """
    mod = module(source)
    assert run(PASS, mod)[0]["main"].same_as(mod["main"])


def test_a_cast_that_cannot_fail_goes_unless_its_symbol_is_needed():
    expect(
        PASS,
        """
        def main(x: V, v: VAGUE, u: VAGUE):
            k, j = T.int64(), T.int64()
            a = R.match_cast(x, V)  #-
            b = R.match_cast(v, R.Tensor((k,), "float32"))  #-
            c = R.match_cast(u, R.Tensor((j,), "float32"))
            return R.sum(R.ones((j,), "float32"))
        """,
    )


def test_a_shape_that_only_a_type_names_stays():
    source = """
        def main(v: VAGUE):
            s = R.shape_of(v)
            a = R.match_cast(R.exp(v), R.Tensor(s, "float32"))
            return R.sum(a)
    """
    expect_kept(PASS, source)


CALL = """
    @R.function(private=True)
    def inner(p: VAGUE):
        {}
        return R.sum(p)

    @R.function(private=True)
    def outer(p: {}):
        return Module.inner(p)

    def main(x: {}):
        a = Module.outer(x)
        return x
"""


def test_a_call_goes_with_the_private_functions_that_only_it_needed():
    result, _ = run(PASS, module(CALL.format("", 'R.Tensor((n,), "float32")', "VAGUE")))
    assert [var.name_hint for var in result.get_global_vars()] == ["main"]
    assert not result["main"].body.blocks


def test_a_call_stays_if_a_check_in_it_could_fail():
    expect_kept(PASS, CALL.format("q = R.match_cast(p, V)", "VAGUE", "VAGUE"))
    expect_kept(PASS, CALL.format("", "V", "VAGUE"))


def test_kernels_go_unless_something_names_them():
    source = "def main(x: V): return R.call_tir(Module.twice, (x,), V)"
    result, _ = run(PASS, module(source))
    assert {var.name_hint for var in result.get_global_vars()} == {"main", "twice"}
    by_string = """
        @R.function(pure=False)
        def main(x: V):
            R.call_packed("inc", x, ty_args=R.Tuple())
            return R.call_tir(Module.twice, (x,), V)
    """
    expect_kept(PASS, by_string)


def test_a_kernel_that_asserts_is_still_called():
    source = """
        @T.prim_func(private=True, s_tir=True)
        def checked(A: T.Buffer((4,), "float32"), B: T.Buffer((4,), "float32")):
            assert A[0] > T.float32(0), "not positive"
            B[0] = A[0]

        def main(x: V):
            a = R.call_tir(Module.checked, (x,), V)
            return x
    """
    expect_kept(PASS, source)
