import numpy as np
import pytest

from relax_cse import RecognizeLayerNorm
from tests.passes.snippets import assert_unchanged, count_after, dataflow, function, program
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


STEPS = {
    "first": "",
    "mean": "R.mean(q, axis=-1, keepdims=True)",
    "centred": "R.subtract(q, mean)",
    "square": "R.multiply(centred, centred)",
    "variance": "R.mean(square, axis=-1, keepdims=True)",
    "root": "R.sqrt(R.add(variance, R.const(0.25)))",
    "normal": "R.divide(centred, root)",
}
SQUARE = 'R.Tensor((4, 4), "float32")'
BY_OP = "R.variance(q, axis=-1, keepdims=True)"


def norm(*last, ty=SQUARE, **changes):
    steps = STEPS | changes
    lines = [steps.pop("first"), *(f"{name} = {value}" for name, value in steps.items())]
    return program(*lines, *last or ["return normal"], q=ty, other=ty)


NO_NORMS = {
    "the division is upside down": {"normal": "R.divide(root, centred)"},
    "the variance is another's": {"variance": BY_OP.replace("(q", "(other")},
    "it is over other axes": {"variance": "R.mean(square, keepdims=True)"},
    "the first factor is another": {"square": "R.multiply(other, centred)"},
    "the second factor is another": {"square": "R.multiply(centred, other)"},
    "the power broadcasts": {"square": "R.power(centred, R.const([[[2.0]]] * 3))"},
    "epsilon broadcasts": {"root": "R.sqrt(R.add(variance, R.const([[[0.25]]] * 3)))"},
    "epsilon is no constant": {"root": "R.sqrt(R.add(variance, R.sum(other)))"},
    "the mean drops its axis": {"mean": "R.mean(q, axis=-1)"},
    "the axis is the first": {
        name: STEPS[name].replace("-1", "0") for name in ("mean", "variance")
    },
    "the axis has no fixed size": {"ty": 'R.Tensor((4, n), "float32")'},
    "the dtype is another": {
        "ty": 'R.Tensor((4, 4), "float64")',
        "root": 'R.sqrt(R.add(variance, R.const(0.25, "float64")))',
    },
    "the data is written": {"square": STEPS["square"] + "; write(q)"},
    "it is written before the mean": {
        "first": f"early = {BY_OP}; write(q)",
        "variance": "early",
    },
    "a new weight could be pooled": {"first": "e = R.const([1.0] * 4); write(e)"},
}


@pytest.mark.parametrize("name", NO_NORMS)
def test_it_is_no_layer_norm_if(name):
    assert_unchanged(PASS, norm(**NO_NORMS[name]))


def test_exempt_ops_are_not_seen_through():
    assert_unchanged(RecognizeLayerNorm(exempt=["relax.mean"]), norm())


def test_data_that_is_out_of_scope_stays_hidden():
    inside = ["e = R.exp(q)", *(f"{name} = {STEPS[name]}" for name in [*STEPS][1:-1])]
    block = dataflow("\n".join(inside).replace("(q,", "(e,"), "centred, root")
    assert_unchanged(PASS, program(block, f"return {STEPS['normal']}", q=SQUARE))


@pytest.mark.parametrize(
    "last",
    [
        "return R.subtract(normal, x)",
        "return R.multiply(normal, other)",
        function("f()", "return R.multiply(normal, x)") + "return f",
    ],
    ids=["other op", "other shape", "in a closure"],
)
def test_what_follows_is_no_weight(last):
    assert count_after(PASS, norm(last), "R.nn.layer_norm(q, metadata") == 1


def test_weight_that_an_exempt_op_applies_stays_outside():
    mod = norm("return R.multiply(normal, x)", square="R.square(centred)")
    assert count_after(RecognizeLayerNorm(exempt=["relax.multiply"]), mod, "R.multiply") == 1
