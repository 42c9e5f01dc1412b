"""Generated inputs reach far enough to show a difference, and no further than is safe."""

import numpy as np
import pytest

from relax_cse import check_equivalent
from relax_cse.check.inputs.generation import generate
from tests.support.script import module

PARAMS = """x: R.Tensor((64,), "float32"), i: R.Tensor((64,), "int32"),
            u: R.Tensor((64,), "uint8"), w: R.Tensor((1000,), "float32")"""


def drawn(body, position):
    mod = module(f"def main({PARAMS}): return {body}")
    return np.concatenate([case.arguments[position] for case in generate(mod, "main", 0, {})])


def test_values_cover_zero_and_many_magnitudes():
    x, i, u = (drawn("R.divide(i, R.const(2))", position) for position in range(3))
    assert x.min() < -10 < 0 < 10 < x.max() and 0 in x
    assert i.min() < -128 < 127 < i.max() and 0 in i
    assert u.max() > 127


def test_only_a_divisor_that_may_vary_keeps_integers_from_zero():
    assert 0 not in drawn("R.divide(R.const(2), i)", 1)


@pytest.mark.parametrize(
    ("index", "lowest", "highest"),
    [
        ("R.reshape(i, (8, 8))", 0, 999),
        ("i + R.const(2)", 0, 997),
        ("i * R.const(100) + R.const(1)", 0, 9),
        ("i - R.const(3)", 3, 99),
        ("R.where(i < R.const(0), i + R.const(1000), i)", 0, 99),
    ],
)
def test_indices_are_safe_after_arithmetic(index, lowest, highest):
    values = drawn(f"R.take(w, {index})", 1)
    assert (values.min(), values.max()) == (lowest, highest)


def test_a_computed_condition_is_tried_at_zero_and_the_verdict_admits_its_limit():
    source = """
        def main(x: V, k: R.Tensor((), "int32")):
            if R.equal(k, R.const(0)):
                r = R.{}(x)
            else:
                r = x
            return r
    """
    exp, sin = (module(source.format(op)) for op in ("exp", "sin"))
    assert check_equivalent(exp, sin).verdict == "different"
    same = check_equivalent(exp, exp)
    assert same and "may not have run" in same.explanation
