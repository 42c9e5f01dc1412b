"""Expressions that look constant, and must not be evaluated or stored."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax

from relax_cse import FoldConstants
from relax_cse.passes.evaluation import evaluate_with_tvm
from tests.passes.snippets import (
    DEVICES,
    assert_unchanged,
    private,
    program,
    with_constants,
)
from tests.passes.test_folding import never
from tests.support.execute import execute

PASS = FoldConstants(evaluator=never)
K = "R.const([1.0, 2.0])"
WIDE = "R.const([[1.0], [2.0], [3.0]])"
INDEX = 'R.const([2], "int64")'


def strided():
    return tvm_ffi.from_dlpack(np.ones(8, "float32")[::2], require_contiguous=False)


VALUES = {
    "a negative index": f"R.take({K}, R.const([-1]))",
    "an index that fits only another axis": f"R.take({WIDE}, R.const([2]), axis=1)",
    "one index for two axes": "R.index_tensor(R.const([[1.0, 2.0, 3.0]]), (e, e))",
    "an index that wraps around nothing": 'R.take(R.const([]), R.const([0]), mode="wrap")',
    "a shape that is not known": "R.shape_to_tensor(dims)",
    "a symbolic scalar": "R.tril(R.const([[1.0]]), p + 1)",
    "a size that depends on the data": f"R.unique({K})",
    "the size of a symbolic tensor": "R.size(s)",
}


@pytest.mark.parametrize("name", VALUES)
def test_value_is_not_evaluated(name):
    lines = f"e = {INDEX}; a = {VALUES[name]}", "R.print(a, e); return x"
    assert_unchanged(PASS, program(*lines, p="T.int64"))


def test_sealed_function_is_left_alone():
    assert_unchanged(PASS, program('R.func_attr({"Composite": "demo"})', f"return R.sum({K})"))


def test_cast_of_an_inline_call_keeps_its_check():
    mod = program(f"a = R.match_cast(R.unique({K}), sized(3)); R.print(a); return x")
    assert_unchanged(PASS, mod)


def test_constant_that_another_function_writes_is_no_constant():
    spoil = private("spoil()", f"write({K})", "return ()")
    assert_unchanged(PASS, program(f"return x + R.sum({K})", beside=spoil))


def test_value_for_a_named_device_stays():
    line = 'a: R.Tensor((4,), "float32", "llvm:1") = R.ones((4,), "float32"); return R.add(x, a)'
    assert_unchanged(PASS, program(line, beside=DEVICES))


def test_constant_that_cannot_be_read_here_stays():
    mod = program("return x + R.sum(R.const([1.0] * 4))")
    ty = relax.TensorType([4], "float32", relax.VDevice("llvm", 1))
    for constant in strided(), tvm.ir.GenericConst(tvm.runtime.tensor(np.ones(4, "float32")), ty):
        swapped = with_constants(mod, constant)
        assert PASS(swapped).same_as(swapped)


def test_tuple_is_not_stored():
    assert_unchanged(PASS, program(f"e = R.split({K}, 2); R.print(e); return x"))


def test_output_stays_if_tvm_could_not_build_a_copy():
    assert_unchanged(PASS, program('return R.sum(R.const([1.0], "float8_e4m3fn"))'))


def test_evaluator_must_give_dense_tensors():
    mod = program("return x + R.exp(R.const([1.0] * 4))")
    with pytest.raises(TypeError, match="arrays or CPU tensors"):
        FoldConstants(evaluator=lambda _: [strided()])(mod)


def batch(mod):
    """The module that the pass would evaluate."""

    def stop(batch):
        batches.append(batch)
        raise ValueError("enough")

    batches = []
    with pytest.raises(ValueError, match="enough"):
        FoldConstants(evaluator=stop)(mod)
    return batches[0]


def test_computed_index_is_clamped_within_its_dtype_while_the_batch_runs():
    data = "R.const([float(each) for each in range(300)])"
    index = 'R.add(R.const([100, -9], "int8"), R.const(1, "int8"))'
    [[taken, _]] = execute(batch(program(f"return x + R.sum(R.take({data}, {index}))")), [[]])
    assert taken == 101 + 0


def test_zero_is_evaluated_inline_or_bound_as_it_was():
    mod = program(
        "e = R.const(0.0); h = R.const([-1.0])",
        "R.print(R.multiply(h, e), R.multiply(h, R.const(0.0))); return x",
    )
    signs = {bool(np.signbit(each.numpy())) for each in evaluate_with_tvm(batch(mod))}
    assert signs == {True, False}
