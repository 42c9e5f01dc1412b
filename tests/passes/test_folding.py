import numpy as np
import pytest
import tvm
from tvm import relax

from relax_cse import FoldConstants, Reason
from relax_cse.passes.evaluation import evaluate_with_tvm
from tests.support.execute import expressions
from tests.support.rewrites import assert_same_bits, expect, expect_kept, run
from tests.support.script import module

PASS = FoldConstants()


def ops(mod):
    return [expr.op.name[6:] for expr in expressions(mod) if isinstance(expr, relax.Call)]


def counting(batches):
    return lambda mod: batches.append(mod) or evaluate_with_tvm(mod)


def never(mod):
    raise AssertionError("nothing was to be evaluated")


def test_expressions_of_constants_fold_in_one_build_at_any_depth():
    batches = []
    expect(
        FoldConstants(evaluator=counting(batches)),
        """
        def main(x: V, c: FLAG):
            k = R.const([1.0, 2.0, 3.0, 4.0])  #-
            parts = R.split(R.concat((k, R.negative(k))), 2)  #-
            a = parts[1]  #> a = R.const([-1.0, -2.0, -3.0, -4.0])
            def f(p: V):
                b = R.call_tir(Module.twice, (k,), V)  #> b = R.const([2.0, 4.0, 6.0, 8.0])
                return R.add(p, b)
            if c:
                d = R.full_like(x, R.const(7.0))  #> d = R.const([7.0] * 4)
                r = R.add(a, d)
            else:
                r = R.call_tir(Module.twice, (x,), V)
            return (r, f(x))
        """,
        runs=True,
    )
    assert len(batches) == 1


def test_folded_values_have_the_bits_of_a_build():
    mod = module("""
        def main(x: V):
            k = R.const([-0.0, 0.1, 88.7, -1e-42])
            zero = R.subtract(R.const(1.0), R.const(1.0))
            a = R.stack((R.exp(k), R.nn.softmax(k), k * R.const(0.0), k * zero, R.erf(k)))
            a = R.take(a, R.const([-1, 0, 6, 2, 3]), axis=0, mode="wrap")
            return (R.multiply(a, x), R.multiply(x, zero))
    """)
    result, _ = run(PASS, mod)
    assert ops(result) == ["multiply", "multiply"]
    assert_same_bits(mod, result, [[np.array([1, -1, 1, -1], "float32")]])


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("R.divide(R.const([1, 2]), R.const([1, 0]))", Reason.UNDEFINED),
        ("R.divide(R.const([1.0, 2.0]), R.const(-0.0))", Reason.UNDEFINED),
        ("R.floor_mod(R.const([-2147483648]), R.const([-1]))", Reason.UNDEFINED),
        ("R.take(R.const([1.0, 2.0]), R.const([2]))", Reason.UNDEFINED),
        ("R.gather_nd(R.const([1.0, 2.0]), R.const([[9]], 'int64'))", Reason.NOT_EVALUATED),
        ('R.zeros((4096, 4096), "float32")', Reason.TOO_LARGE),
        ("R.nn.dropout(R.const([1.0, 2.0]))[0]", None),
        ("R.builtin.stop_lift_params(R.const([1.0, 2.0]))", None),
        ("R.zeros_like(s)", None),
        ("R.arange(n)", None),
    ],
)
def test_what_has_no_value_to_store_stays(value, reason):
    source = f"""
        def main(s: R.Tensor((n,), "float32")):
            a = {value}
            return R.sum(a)
    """
    expect_kept(FoldConstants(evaluator=never), source, *filter(None, [reason]))


def test_a_computed_zero_or_index_does_not_fault_the_batch():
    mod = module("""
        def main(i: INTS):
            k = R.const([3, 2, 1, 0])
            bad = R.divide(k, R.subtract(k, k))
            far = R.take(k, R.multiply(k, R.const(100000000)))
            good = R.take(R.divide(k, R.subtract(R.const(-2), k)), R.abs(k))
            return R.stack((i, R.negative(bad), far, good))
    """)
    result, decisions = run(PASS, mod)
    assert ops(result) == ["divide", "take", "negative", "stack"]
    assert [(each.variable, each.reason) for each in decisions if not each.merged] == [
        ("bad", Reason.UNDEFINED),
        ("far", Reason.UNDEFINED),
    ]


def test_a_kernel_that_could_fault_is_not_run():
    mod = module("""
        def main(i: INTS):
            return R.add(i, R.divide(R.const([1, 2, 3, 4]), R.const([1, 0, 1, 1])))
    """)
    legal = relax.transform.LegalizeOps()(mod)
    assert FoldConstants(evaluator=never)(legal).same_as(legal)


def test_an_op_that_tvm_cannot_build_does_not_hold_up_the_rest():
    mod = module("""
        def main(b: R.Tensor((2,), "bool")):
            k = R.not_equal(R.const([1, 0]), R.const(0))
            bad = R.maximum(k, R.logical_not(k))
            return R.stack((b, bad, R.logical_and(k, k)))
    """)
    result, decisions = run(PASS, mod)
    assert ops(result) == ["maximum", "stack"]
    assert [str(each) for each in decisions if not each.merged] == [
        "`bad` matches the rule `fold_constants`, but `bad` could not be evaluated"
    ]


def test_a_buffer_that_is_written_later_stays():
    source = """
        def main(x: V):
            a = R.zeros((4,), "float32")
            b = bump(a)
            return R.add(R.exp(a), x)
    """
    expect_kept(FoldConstants(evaluator=never), source, Reason.RESULT_WRITTEN)


def test_nothing_folds_to_what_the_executable_may_pool_with_a_written_constant():
    source = """
        def main(x: V):
            state = bump(R.const([0.0] * 4))
            return R.add(R.zeros((4,), "float32"), state)
    """
    expect_kept(FoldConstants(evaluator=never), source, Reason.RESULT_WRITTEN)


def test_an_output_is_never_a_constant_that_the_caller_could_spoil():
    expect(
        PASS,
        """
        def main():
            a = R.zeros((2,), "float32")
            k = R.negative(R.const([1.0, 2.0]))  #-
            b = R.matmul(k, k)  #> b = R.maximum(R.const(5.0), R.const(5.0))
            return (a, b)
        """,
    )


def test_the_budget_is_for_the_whole_module():
    fills = ", ".join(f"R.full((256,), R.const({value}.0))" for value in range(4))
    mod = module(f"""
        def main(x: R.Tensor((256,), "float32")):
            return R.stack((x, {fills})) + R.exp(R.const(1.0))
    """)
    assert ops(run(FoldConstants(max_growth=4096), mod)[0]) == ["stack", "add"]
    assert ops(run(FoldConstants(max_growth=4000), mod)[0]) == ["full"] * 4 + ["stack", "add"]


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_weight_is_transposed_for_free_unless_it_is_needed_as_it_is(is_tied):
    builder, weight = relax.BlockBuilder(), relax.const(np.ones((64, 32), "float32"))
    x = relax.Var("x", relax.TensorType([32], "float32"))
    with builder.function("main", [x]):
        y = relax.op.matmul(x, relax.op.permute_dims(weight))
        builder.emit_func_output(relax.op.matmul(y, weight) if is_tied else y)
    result, _ = run(FoldConstants(max_growth=0), builder.get())
    assert ("permute_dims" in ops(result)) == is_tied


SUM = "def main(x: V): return R.add(x, R.add(R.const(1.0), R.const(2.0)))"


def test_the_evaluator_can_be_replaced():
    result = FoldConstants(evaluator=lambda mod: [np.float32(9)])(module(SUM))
    assert result["main"].body.blocks[0].bindings[0].value.value.numpy() == 9


@pytest.mark.parametrize(
    ("results", "message"),
    [([], "0 results for 1"), ([np.float64(3)], "float64"), ([3.0], "arrays or CPU tensors")],
)
def test_a_wrong_answer_from_the_evaluator_is_an_error(results, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FoldConstants(evaluator=lambda mod: results)(module(SUM))


def test_evaluation_is_hidden_from_the_callers_context():
    mod = module(SUM)
    with tvm.transform.PassContext(disabled_pass=["LegalizeOps"]):
        assert ops(PASS(mod)) == ["add"]
