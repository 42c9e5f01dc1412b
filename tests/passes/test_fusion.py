import pytest
from tvm import relax

from relax_cse import FuseEpilogues, Optimize, Reason
from tests.passes.snippets import (
    DEVICES,
    assert_unchanged,
    count_after,
    dataflow,
    function,
    kernel,
    program,
)
from tests.support.execute import expressions
from tests.support.rewrites import assert_same_bits, expect_kept, run
from tests.support.script import module

PASS = FuseEpilogues()
PARAMS = 'x: R.Tensor((n, 4), "float32"), w: R.Tensor((4, 4), "float32"), b: V, c: FLAG'


def callees(mod):
    calls = (expr for expr in expressions(mod) if isinstance(expr, relax.Call))
    return [
        getattr(call.args[0], "name_hint", None) or getattr(call.op, "name", "f") for call in calls
    ]


@pytest.mark.parametrize(
    ("chain", "kernel"),
    [
        ("R.add(b, R.matmul(x, w))", "fused_matmul_add"),
        ("R.nn.relu(R.add(x, R.const([1.0, 2.0, 3.0, 4.0])))", "fused_add_relu"),
        ("R.nn.relu(R.subtract(x, R.const(0.5)))", "fused_subtract_relu"),
        ("R.tanh(R.add(R.matmul(x, w), R.exp(x)))", "fused_matmul_tir_exp_add_tir_tanh"),
        ("R.nn.relu(R.matmul(x, w))", "fused_matmul_relu"),
        ("R.nn.relu(R.add(R.matmul(x, w), b))", "fused_matmul_add_relu"),
    ],
)
def test_a_chain_becomes_one_kernel(chain, kernel):
    mod = module(f"def main({PARAMS}): return {chain}")
    result, _ = run(PASS, mod)
    assert callees(result) == [kernel]
    assert_same_bits(mod, result)


def test_equal_chains_share_a_kernel_inside_blocks_branches_and_closures():
    mod = module("""
        def main(x: V, y: V, c: FLAG):
            def f(p: V):
                return R.nn.relu(R.add(p, y))
            if c:
                with R.dataflow():
                    r = R.nn.relu(R.add(y, x))
                    R.output(r)
                s = r
            else:
                s = f(x)
            return s
    """)
    result, _ = run(PASS, mod)
    assert sorted(callees(result)) == ["f", "fused_add_relu", "fused_add_relu"]
    assert_same_bits(mod, result)


@pytest.mark.parametrize(
    "rest",
    [
        "return (a, R.nn.relu(a))",
        "return (R.sum(a), R.nn.relu(a))",
        "return R.add(a, R.reshape(R.concat((y, y)), (2, 4)))",
        "z = bump(y); return R.nn.relu(a)",
        "z = bump(a); return R.nn.relu(a)",
    ],
    ids=["output", "two users", "broadcast", "operand written", "inner value written"],
)
def test_near_miss(rest):
    source = f"""
        def main(x: V, y: V):
            a = R.add(x, y)
            {rest}
    """
    expect_kept(PASS, source, *[Reason.OPERAND_WRITTEN] * rest.startswith("z = bump(y"))


def test_bfloat16_is_not_fused_since_a_kernel_would_skip_a_rounding():
    expect_kept(PASS, 'def main(x: R.Tensor((4,), "bfloat16")): return x * x + x')


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
@pytest.mark.parametrize("chain", ["R.less(i + {0}, i)", "R.floor_divide(i * {0}, {0})"])
def test_an_integer_that_may_wrap_is_not_fused(chain, dtype):
    result = chain.format(f"R.const(4, '{dtype}')")
    expect_kept(PASS, f"def main(i: R.Tensor((4,), '{dtype}')): return {result}")


def test_a_chain_whose_type_tvm_would_infer_otherwise_stays():
    mod = module(f"""
        def main(s: R.Tensor((n, 4), "float32")):
            return R.nn.relu(R.exp(R.strided_slice(s, [0], [0], [{2**63 - 1}])))
    """)
    assert_same_bits(mod, run(Optimize(fuse=True), mod)[0])


STAYS = {
    "a closure would capture": ["a = R.add(x, y)", function("f()", "return R.exp(a)"), "return f"],
    "an operand is out of scope": [
        dataflow("e = R.sort(x); a = R.add(e, y)", "a"),
        "return R.exp(a)",
    ],
    "a size has no definition": ["e = R.concat((s, z)); return R.exp(R.sin(e))"],
}


@pytest.mark.parametrize("name", STAYS)
def test_a_chain_stays_if(name):
    assert_unchanged(PASS, program(*STAYS[name]))


def test_a_chain_on_a_named_device_stays():
    line = "return R.exp(R.sin(q))"
    assert_unchanged(PASS, program(line, beside=DEVICES, q='R.Tensor((4,), "float32", "llvm:1")'))


def test_a_chain_that_tvm_does_not_fuse_stays(monkeypatch):
    monkeypatch.setattr(relax.transform, "FuseOps", relax.transform.Normalize)
    assert_unchanged(PASS, program("return R.exp(R.sin(x))"))


def test_each_new_kernel_has_a_name_of_its_own():
    line = "return (R.nn.relu(R.add(x, x)), R.nn.relu(R.add(w, w)))"
    mod = program(line, beside=kernel("fused_add_relu", "B[0] = A[0]"))
    assert count_after(PASS, mod, "def fused_add_relu") == 3


def test_an_inline_scalar_is_compiled_in_as_it_was():
    mod = module("def main(x: V): return R.negative(R.multiply(x, R.const(0.0)))")
    assert_same_bits(mod, run(PASS, mod)[0])
