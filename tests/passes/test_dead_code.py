import pytest
from tvm import relax

from relax_cse import EliminateDeadCode
from tests.passes.snippets import (
    assert_unchanged,
    branches,
    dataflow,
    function,
    kernel,
    private,
    program,
)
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


RAND = 'T.call_extern("int64", "rand")'
NEEDED = {
    "an opaque scalar": [f"a = R.shape([{RAND} + 1])"],
    "a binding in a sealed function": ['R.func_attr({"Composite": "demo"})', "a = R.exp(x)"],
    "a reshape to an unknown shape": ["a = R.reshape(x, dims)"],
    "a cast that checks the kind of object": ["a = R.match_cast(anything, sized(k))"],
    "a cast to a bound size": ["e = R.prim_value(p + 1); a = R.match_cast(v, sized(e))"],
    "a cast to a size from a block": [
        dataflow("e = R.match_cast(u, sized(k))", "e"),
        "a = R.match_cast(v, sized(k))",
    ],
    "a scalar that another one names": ['e = R.prim_value(p + 1); R.call_packed("f", e + 1)'],
    "an effect in a nested if": [branches(branches("R.print(x); r = x", "r = x", "d"), "r = x")],
    "a check in a nested if": [branches(branches("r = R.match_cast(v, V)", "r = x", "d"), "r = x")],
    "a call that checks its result": [function("f(q: VAGUE) -> V", "return q"), "a = f(v)"],
}


@pytest.mark.parametrize("name", NEEDED)
def test_what_no_operand_names_may_be_needed(name):
    assert_unchanged(PASS, program(*NEEDED[name], "return x", p="T.int64"))


def test_a_cast_of_an_inline_call_keeps_the_effect_of_that():
    mod = program('a = R.match_cast(R.call_packed("f", ty_args=V), V); return x')
    assert_unchanged(PASS, mod)


def test_a_call_of_a_closure_with_too_few_arguments_still_fails():
    line = "a = R.invoke_pure_closure(R.make_closure(Module.f, ()), (), ty_args=V); return x"
    assert_unchanged(PASS, program(line, beside=private("f(p: V)", "return p", pure=True)))


HELPER = private("helper(p: V)", "return R.exp(p)")


def test_functions_that_are_public_or_exempt_stay():
    assert_unchanged(PASS, module(HELPER))
    assert_unchanged(PASS, module(private("main(p: V)", "return p") + "def other(p: V): return p"))
    assert_unchanged(EliminateDeadCode(exempt=["helper"]), program("return x", beside=HELPER))


def test_external_names_stay_with_the_functions_that_they_stand_for():
    mod = program('return R.call_packed("alias", x, ty_args=V)', beside=HELPER)
    mod["alias"], mod["unused"] = relax.ExternFunc("helper"), relax.ExternFunc("elsewhere")
    assert PASS(mod).same_as(mod)


def test_a_kernel_that_only_a_kernel_calls_stays():
    kernels = kernel("inner", "B[0] = A[0]") + kernel("outer", "Module.inner(A, B)")
    assert_unchanged(PASS, program("return R.call_tir(Module.outer, (x,), V)", beside=kernels))
