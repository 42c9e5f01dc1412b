import numpy as np
import pytest
import tvm
from tvm import relax

import relax_cse
from relax_cse import LiftTransformParams, Optimize, Simplify
from tests.support.rewrites import expect, expect_kept, run
from tests.support.script import module

PASS = Simplify()


def test_unused_parameters_and_results_go():
    listing = """
        @R.function(private=True)
        def f(x: V, u: V, idle: V):  #> def f(x: V):
            return (R.cos(u), R.sin(x))  #> return (R.sin(x),)
        def main(x: V):
            return Module.f(x, R.exp(x), R.abs(x))[1]  #> return Module.f(x)[0]
    """
    expect(PASS, listing, runs=True)


def test_an_effect_of_the_callee_stays():
    listing = """
        @R.function(private=True, pure=False)
        def f(x: V, idle: V):  #> def f(x: V):
            R.print(x)
            return (R.cos(x), R.sin(x))  #> return (R.sin(x),)
        @R.function(private=True)
        def g(x: V, idle: V):  #> def g(x: V):
            return R.abs(x)
        @R.function(pure=False)
        def main(x: V):
            t = Module.f(x, x)  #> t = Module.f(x)
            return Module.g(x, t[1])  #> return Module.g(x)
    """
    expect(PASS, listing)


@pytest.mark.parametrize(
    ("decorator", "callee", "call"),
    [
        ("", "f(x: V, u: V): return R.sin(x)", "Module.f(x, x)"),
        ("private=True", "f(x: V, u: V): return R.sin(x)", "(Module.f(x, x), Module.f)"),
        ("private=True", "f(x: V, u: V): return R.sin(x)", "Module.f(x, v)"),
        (
            "private=True",
            "f(u: R.Shape((n,))): return R.ones((n,), 'float32')",
            "Module.f(R.shape((4,)))",
        ),
        ("private=True", "f(x: V): return (R.sin(x), R.cos(x))", "Module.f(x)"),
    ],
    ids=["public", "used as a value", "a check may fail", "it defines a size", "the tuple is used"],
)
def test_a_signature_stays(decorator, callee, call):
    expect_kept(
        PASS, f"@R.function({decorator})\ndef {callee}\ndef main(x: V, v: VAGUE): return {call}"
    )


CALLEE = """
    @R.function(private=True)
    def f(p: R.Tensor((n,), "float32")):
        return R.sin(R.exp(p))
"""


def test_a_function_is_inlined_where_its_work_then_merges():
    listing = """
    def main(x: V):
        e = R.exp(x)
        return e + Module.f(x)  #> return e + R.sin(R.exp(x))
    """
    expect(PASS, CALLEE + listing, runs=True)
    assert Optimize()(module(CALLEE + listing)).script().count("R.exp") == 1


@pytest.mark.parametrize("own", ["R.cos(x)", "R.exp(y)"])
def test_and_nowhere_else(own):
    expect_kept(PASS, f"{CALLEE}    def main(x: V, y: V): return {own} + Module.f(x)")


def test_matmuls_of_one_input_become_one_under_fast_math():
    listing = """
        def main(x: R.Tensor((n, 1), "float32")):
            #+ t = R.matmul(x, R.const([[1.0, 2.0, 3.0]])) + R.const([4.0, 5.0, 6.0])
            a = R.matmul(x, R.const([[1.0, 2.0]])) + R.const([4.0, 5.0])  #> a = R.strided_slice(t, [1], [0], [2])
            b = R.matmul(x, R.const([[3.0]])) + R.const([6.0])  #> b = R.strided_slice(t, [1], [2], [3])
            return (a, b)
    """
    expect(Simplify(fast_math=True), listing, runs=True)
    expect_kept(PASS, listing)
    expect_kept(
        Simplify(fast_math=True), listing.replace("b = R.matmul(x", "b = R.matmul(R.exp(x)")
    )


def weighted(body, weight="V"):
    lines = body.replace("\n", "\n    ")
    return module(
        f'def main(x: V, w: {weight}, u: V):\n    R.func_attr({{"num_input": 1}})\n    {lines}'
    )


def calls(mod, function):
    """The results of two calls on the same weights, to the first of which the caller writes."""
    machine = relax.VirtualMachine(relax_cse.build(mod, optimize=False, schedule=False), tvm.cpu())
    x, *weights = (tvm.runtime.tensor(np.arange(4, dtype="float32") / k) for k in (1, 2, 3))
    weights, found = function(machine, weights), []
    for _ in range(2):
        result = machine["main"](x, *weights)
        found.append(result.numpy())
        result.copyfrom(np.zeros_like(found[-1]))
    return found


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("return x * R.exp(w + u) + u", ["multiply", "add"]),
        ("a = R.exp(w); b = bump(a); return b * R.sin(u)", ["exp", "call_tir_inplace", "multiply"]),
        (
            "b = bump(w); return R.exp(w) + x * R.sin(u)",
            ["call_tir_inplace", "exp", "multiply", "add"],
        ),
        ("b = bump(x); return b * R.exp(w)", ["call_tir_inplace", "multiply"]),
        ("return R.exp(R.sin(w))", ["exp"]),
        ("return x * R.exp(R.builtin.stop_lift_params(R.sin(w)))", ["exp", "multiply"]),
    ],
)
def test_work_on_weights_is_done_once(body, left):
    mod = weighted(body)
    result, _ = run(LiftTransformParams(), mod)
    values = (each.value for block in result["main"].body.blocks for each in block.bindings)
    assert [x.op.name.removeprefix("relax.") for x in values if isinstance(x, relax.Call)] == left
    lifted = calls(result, lambda machine, weights: machine["main_transform_params"](weights))
    plain = weighted(body.replace("R.builtin.stop_lift_params", ""))
    np.testing.assert_array_equal(lifted, calls(plain, lambda _, weights: weights))


def test_the_two_functions_have_the_signatures_that_tvms_pass_gives():
    body = "with R.dataflow():\n    r = x * R.sum(R.exp(w)) + u + R.sum(R.ones((n,), 'float32') * R.sum(x))\n    R.output(r)\nreturn r"
    mod = weighted(body, 'R.Tensor((n,), "float32")')
    ours, theirs = LiftTransformParams()(mod), relax.transform.LiftTransformParams()(mod)
    for name in "main", "main_transform_params":
        tvm.ir.assert_structural_equal(
            [ours[name].ty, ours[name].attrs], [theirs[name].ty, theirs[name].attrs]
        )


def test_a_shape_that_defines_a_size_is_not_reported_as_unused():
    mod = module("def main(s: R.Shape((n,)), t: R.Shape((m,))): return R.ones((n,), 'float32')")
    assert [each.name for each in relax_cse.optimize(mod)[1].unused_parameters] == ["t"]


@pytest.mark.parametrize(("op", "merges"), [("append", 1), ("update", 0)])
def test_an_append_to_a_cache_in_a_tuple_spares_tensor_parameters(op, merges):
    mod = module(f"""
        @R.function(pure=False)
        def main(x: V, caches: R.Tuple(R.Any, R.Any)):
            a = R.exp(x)
            c = R.call_packed("vm.builtin.attention_kv_cache_{op}", caches[0], a, ty_args=R.Any())
            return a + R.exp(x)
    """)
    assert len(relax_cse.optimize(mod)[1].merges) == merges
