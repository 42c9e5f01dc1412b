import numpy as np
import pytest

from relax_cse import MergeDefinitions
from tests.support.execute import expressions
from tests.support.rewrites import expect, expect_kept, run
from tests.support.script import module

PASS = MergeDefinitions()
KERNEL = """
    @T.prim_func(private=True, s_tir=True){1}
    def {0}(A: T.Buffer((4,), "float32"), B: T.Buffer((4,), "float32")):{1}
        for i in range(4):{1}
            B[i] = T.max(A[i], T.float32({2})){1}
"""


def test_equal_kernels_merge_and_then_the_functions_that_call_them():
    expect(
        PASS,
        KERNEL.format("k1", "", 1)
        + KERNEL.format("k2", "  #-", 1)
        + """
    @R.function(private=True)
    def f1(p: V):
        return R.call_tir(Module.k1, (p,), V)

    @R.function(private=True)  #-
    def f2(q: V):  #-
        return R.call_tir(Module.k2, (q,), V)  #-

    def main(x: V):
        return (Module.f1(x), Module.f2(x))  #> return (Module.f1(x), Module.f1(x))
    """,
        runs=True,
    )


def test_kernels_that_differ_in_the_sign_of_a_zero_stay():
    main = """
    def main(x: V):
        return (R.call_tir(Module.k1, (x,), V), R.call_tir(Module.k2, (x,), V))
    """
    expect_kept(PASS, KERNEL.format("k1", "", "0.0") + KERNEL.format("k2", "", "-0.0") + main)


def test_equal_recursive_functions_merge():
    expect(
        PASS,
        """
        @R.function(private=True)
        def f1(p: V) -> V:
            return Module.f1(R.exp(p))

        @R.function(private=True)  #-
        def f2(p: V) -> V:  #-
            return Module.f2(R.exp(p))  #-

        def main(x: V):
            return Module.f2(x)  #> return Module.f1(x)
        """,
    )


@pytest.mark.parametrize(
    ("private", "first", "second"),
    [
        (False, "R.exp(p)", "R.exp(p)"),
        (True, "R.exp(p)", "R.exp(q)"),
        (True, *(f'R.match_cast(v, R.Tensor(({size},), "float32"))' for size in "nm")),
        (True, "bump(R.const([1.0] * 4))", "bump(R.const([1.0] * 4))"),
    ],
    ids=["public", "other operand", "other symbol", "written constant"],
)
def test_functions_that_stay_apart(private, first, second):
    function = """
    @R.function(private={})
    def {}(p: R.Tensor((n,), "float32"), q: R.Tensor((m,), "float32"), v: VAGUE):
        a = {}
        return R.sum(a)
    """
    main = """
    def main(x: V):
        return (Module.f1(x, x, x), Module.f2(x, x, x))
    """
    functions = function.format(private, "f1", first) + function.format(private, "f2", second)
    expect_kept(PASS, functions + main)


def test_equal_constants_become_one_tensor_across_functions():
    mod = module("""
        def first(x: V):
            return R.add(x, R.const([0.0, 1.0, 2.0, 3.0]))

        def second(x: V):
            k = R.const([0.0, 1.0, 2.0, 3.0])
            return R.multiply(k, R.const([-0.0, 1.0, 2.0, 3.0]))
    """)

    def addresses(mod):
        parts = [part for expr in expressions(mod) for part in getattr(expr, "args", [expr])]
        constants = [part.value for part in parts if type(part).__name__ == "GenericConst"]
        return {np.from_dlpack(tensor).ctypes.data for tensor in constants}

    assert len(addresses(mod)) == 3
    assert len(addresses(run(PASS, mod)[0])) == 2
