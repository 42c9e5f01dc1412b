import numpy as np
import pytest

from relax_cse import RecognizeLayerNorm
from tests.support.execute import execute, sample_inputs
from tests.support.rewrites import expect, expect_kept
from tests.support.script import module

PASS = RecognizeLayerNorm()
SPELLED = """
    def main(x: R.Tensor((n, 4), "float32"), y: R.Tensor((n, 4), "float32"), g: V, b: V):
        mean = R.mean(x, axis=-1, keepdims=True)  #-
        c = R.subtract(x, mean)  #-
        v = R.mean(R.power(c, R.const(2.0)), axis=-1, keepdims=True)  #-
        z = R.divide(c, R.sqrt(R.add(v, R.const(0.25))))  #-
        r = R.add(R.multiply(z, g), b)  #> r = R.nn.layer_norm(x, g, b, [1], 0.25)
        return r
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("R.power(c, R.const(2.0))", "R.multiply(c, c)"),
        ("R.mean(R.power(c, R.const(2.0)),", "R.variance(x,"),
        ("R.divide(c, R.sqrt(", "R.multiply(c, R.rsqrt("),
        (
            "R.add(R.multiply(z, g), b)  #> r = R.nn.layer_norm(x, g, b,",
            "R.multiply(g, z)  #> r = R.nn.layer_norm(x, g, R.const([0.0] * 4),",
        ),
    ],
)
def test_spellings(old, new):
    expect(PASS, SPELLED.replace(old, new))


def test_the_result_is_close():
    mod = module(SPELLED)
    inputs = sample_inputs(mod["main"])
    np.testing.assert_allclose(execute(PASS(mod), inputs), execute(mod, inputs), atol=1e-5)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("R.const(2.0)", "R.const(4.0)"),
        ("R.subtract(x,", "R.subtract(y,"),
        ("R.mean(x, axis=-1", "R.mean(x, axis=0"),
        ("axis=-1", "axis=0"),
        ("R.const(0.25)", "b"),
        ("R.divide(c,", "R.multiply(c,"),
    ],
)
def test_near_miss(old, new):
    expect_kept(PASS, SPELLED.replace(old, new))
