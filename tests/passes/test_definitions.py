import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax

from relax_cse import MergeDefinitions
from tests.passes.snippets import assert_unchanged, kernel, private, program, with_constants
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


def twins(*lines, second="f2"):
    return "".join(private(f"{name}(p: V)", *lines) for name in ("f1", second))


CALLS = "return (Module.f1(x), Module.f2(x))"


def test_functions_that_are_exempt_stay():
    assert_unchanged(MergeDefinitions(exempt=["f2"]), program(CALLS, beside=twins("return p")))
    marked = twins('R.func_attr({"relax_cse.exempt": 1})', "return p")
    assert_unchanged(PASS, program(CALLS, beside=marked))


def test_main_stays_though_it_has_no_symbol():
    assert_unchanged(PASS, module(twins("return p", second="main")))


def test_a_function_stays_if_a_use_of_it_cannot_be_renamed():
    functions = twins("return p")
    assert_unchanged(PASS, program('R.call_packed("f2", x)', CALLS, beside=functions))
    mod = program(CALLS, beside=functions)
    mod["alias"] = relax.ExternFunc("f2")
    assert PASS(mod).same_as(mod)
    kernels = "".join(kernel(name, "B[0] = A[0]") for name in ("k1", "k2"))
    assert_unchanged(PASS, module(kernels + kernel("outer", "Module.k2(A, B)")))


def test_functions_stay_if_their_constants_cannot_be_compared():
    def strided():
        return tvm_ffi.from_dlpack(np.ones(8, "float32")[::2], require_contiguous=False)

    functions = (private(f"f{k}(p: V)", f"return R.add(p, R.const([{k}.0] * 4))") for k in (1, 2))
    mod = with_constants(program(CALLS, beside="".join(functions)), strided(), strided())
    assert PASS(mod).same_as(mod)


def test_constants_stay_apart_in_a_sealed_function_or_on_two_devices():
    line = "return (R.const([1.0] * 4), R.const([1.0] * 4))"
    assert_unchanged(PASS, program('R.func_attr({"Composite": "demo"})', line))
    placed = [
        tvm.ir.GenericConst(
            tvm.runtime.tensor(np.ones(4, "float32")),
            relax.TensorType([4], "float32", relax.VDevice("llvm", index)),
        )
        for index in (0, 1)
    ]
    mod = with_constants(program("R.print(R.const([1.0]), R.const([2.0])); return x"), *placed)
    assert PASS(mod).same_as(mod)
