"""A library is held to its source, and a difference is traced to a node."""

import re
import sys

import numpy as np
import onnx
import pytest
import tvm

import relax_cse
from relax_cse import check_library
from relax_cse.check import outcomes
from relax_cse.check.sources import leeway
from relax_cse.frontend.onnx import reader  # noqa: F401  (registers the converters)
from relax_cse.frontend.onnx.registry import CONVERTERS
from relax_cse.frontend.tensors import arithmetic
from tests.frontend.test_onnx import floats, model

NET = """g (float[n,8] x) => (float[n,8] y)
    { a = MatMul(x, u)  b = Relu(a)  c = MatMul(b, v)  d = Sin(c)  y = MatMul(d, u) }"""
U, V = floats(8, 8) / 3, floats(8, 8) / 3


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def built(text, name="m.onnx", **weights):
    onnx.save(model(text, **weights), name)
    return relax_cse.build(relax_cse.load(name))


def test_a_right_library_is_equal_on_made_and_on_given_inputs():
    built(NET, u=U, v=V).export_library("m.so")
    assert str(check_library("m.onnx", "m.so")).startswith("equal: as in ONNX Runtime")
    assert "1 call" in str(check_library("m.onnx", "m.so", {"x": floats(3, 8)}))
    with pytest.raises(ValueError, match="unknown input `z`"):
        check_library("m.onnx", "m.so", {"z": floats(3, 8)})


def test_a_misread_node_is_named(monkeypatch):
    monkeypatch.setitem(CONVERTERS, ("", "Sin"), arithmetic.tanh)
    found = check_library("m.onnx", built(NET, u=U, v=V))
    assert found.verdict == "different"
    assert re.search(r"the output `y` .* in ONNX Runtime .* node `d` \(Sin\)$", str(found))


def test_a_draw_that_does_not_reach_the_output_is_not_named(monkeypatch):
    monkeypatch.setitem(CONVERTERS, ("", "Sin"), arithmetic.tanh)
    text = """g (float[n] x) => (float[n] y) <float zero = {0}>
        { r = RandomNormalLike(x)  e = Mul(r, zero)  s = Sin(x)  y = Add(s, e) }"""
    assert str(check_library("m.onnx", built(text))).endswith("node `s` (Sin)")


@pytest.mark.parametrize(("factor", "verdict"), [(1, "equal"), (1.009, "different")])
def test_rounding_that_the_reference_itself_does_without(factor, verdict):
    """ONNX Runtime's optimiser cancels the two biases. No input has last bits to change."""
    text = "g (int64[1,1,8,8] i) => (float[1,1,8,8] y) { x = Cast<to=1>(i)  %s }"
    w, bias = np.full((1, 1, 1, 1), 1e-3, "f"), np.full(1, 1e3, "f")
    exact = built(text % "y = Conv(x, w)", w=w * np.float32(factor))
    rounded = text % "c = Conv(x, w, up)  y = Add(c, down)"
    onnx.save(model(rounded, w=w, up=bias, down=-bias.reshape(1, 1, 1)), "m.onnx")
    inputs = {"i": np.arange(64).reshape(1, 1, 8, 8)}
    assert check_library("m.onnx", exact, inputs).verdict == verdict


def test_a_library_of_other_weights_is_traced_through_its_own_kernels():
    stale = built(NET, u=U, v=V * 1.01)
    onnx.save(model(NET, u=U, v=V), "m.onnx")
    assert re.search(
        r"^different.*another file.* node `c` \(MatMul\)$", str(check_library("m.onnx", stale))
    )


@pytest.mark.parametrize(
    ("source", "other", "finding"),
    [
        ("s = Sin(x)  y = Mul(s, tiny)", "s = Cos(x)  y = Mul(s, tiny)", "^different"),
        (
            "m = IsNaN(x)  y = Where(m, tiny, x)",
            "y = Identity(x)",
            "^different.* nan in the library",
        ),
        ("s = Sin(x)  y = Max(s, big)", "s = Cos(x)  y = Max(s, big)", "^inconclusive.*constant"),
        (
            "y = RandomNormalLike(x)",
            "y = RandomNormalLike(x)",
            "^inconclusive.*one run to the next",
        ),
    ],
)
def test_verdicts(source, other, finding):
    text = "g (float[n] x) => (float[n] y) <float tiny = {1e-12}, float big = {9}> { %s }"
    library = built(text % other)
    onnx.save(model(text % source), "m.onnx")
    assert re.search(finding, str(check_library("m.onnx", library)))


def test_larger_sizes_are_tried_where_small_ones_do_not_fit():
    text = "g (float[b,1,n] x) => (float[b,1,m] y) { c = Conv(x, w)  y = Conv(c, w) }"
    assert check_library("m.onnx", built(text, w=floats(1, 1, 20)))


def test_outputs_that_are_one_value_or_an_input_get_storage_of_their_own():
    text = """g (float[n] x) => (float[n] a, float[n] b, float[n] c, float[1,n] d)
        <int64[1] o = {0}> { a = Sin(x)  b = Identity(a)  c = Identity(x)  d = Unsqueeze(a, o) }"""
    assert check_library("m.onnx", built(text))


def test_without_the_reference_it_says_what_is_unchecked(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    found = check_library("m.onnx", built(NET, u=U, v=V))
    assert "the plain build" in found.explanation
    assert re.search("import of m.onnx is unchecked.*pip install onnxruntime", found.unchecked)


def test_against_torch(monkeypatch):
    torch = pytest.importorskip("torch")
    from relax_cse.frontend.torch import ops, registry  # noqa: F401  (registers the converters)
    from tests.frontend.test_torch import save

    sizes = [{0: torch.export.Dim("n", min=3, max=9)}, None]
    path = save(lambda x, scale: (x * scale).sin().cumsum(0), [floats(4, 2), 3], sizes)
    assert "as in torch" in str(check_library(path, relax_cse.build(relax_cse.load(path))))
    monkeypatch.setitem(registry.CONVERTERS, "sin", arithmetic.tanh)
    found = check_library(
        path, relax_cse.build(relax_cse.load(path)), {"arguments_0": np.ones((3, 2), "f")}
    )
    assert "node `sin` (aten.sin.default)" in str(found)


def test_inputs_in_another_order_are_a_difference():
    other = built("g (float[2] b, float[2] a) => (float[2] y) { y = Sub(b, a) }")
    onnx.save(model("g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }"), "m.onnx")
    assert check_library("m.onnx", other).verdict == "different"


def test_large_columns_do_not_hide_small_ones():
    text = """g (float[50,4] box, float[50,1] score) => (float[50,5] y) <float side = {640},
        float k = {%s}> { b = Sigmoid(box)  c = Mul(b, side)  s = Mul(score, k)  p = Sigmoid(s)
        y = Concat<axis=1>(c, p) }"""
    other = built(text % 1.5)
    onnx.save(model(text % 1), "m.onnx")
    assert check_library("m.onnx", other).verdict == "different"


@pytest.mark.parametrize("factor", [1, 100])
def test_a_softmax_that_underflows_is_equal(factor):
    text = f"""g (float[2,16] x) => (float[2,16] y)
        {{ k = Constant<value = float {{{factor}}}>()  s = Softmax(x)  y = Mul(s, k) }}"""
    library = built(text)
    x = np.tile(np.float32([0, *np.linspace(-87.1, -100, 15)]), (2, 1))
    assert check_library("m.onnx", library, {"x": x}).verdict == "equal"


@pytest.mark.parametrize(
    ("largest", "rest", "differs"),
    [(1, 1e-40, False), (1, 1e-25, True), (1e-35, 1e-36, True), (-3e38, 1e-3, True)],
)
def test_only_values_near_underflow_may_be_flushed(largest, rest, differs):
    old = np.float32([largest, *[rest] * 15])
    new = np.float32([largest, *[0] * 15])
    assert bool(outcomes.between(old, new, outcomes.Tolerance.given(None, None))) == differs
    assert outcomes.between(old, new, outcomes.Tolerance())


def test_ties_are_no_difference_but_a_narrower_range_is():
    torch = pytest.importorskip("torch")
    from tests.frontend.test_torch import save

    def top(most):
        sizes = [{0: torch.export.Dim("n", max=most)}]
        return save(lambda x: tuple(x.topk(3)), [floats(4, 30)], sizes)

    narrow = relax_cse.build(relax_cse.load(top(6)))
    assert check_library("m.pt2", narrow)
    assert "at most 6" in str(found := check_library(top(99), narrow)) and not found


@pytest.mark.parametrize(("error", "is_near"), [(1e-3, True), (1.0, False)])
def test_zeros_are_nudged_only_to_explain_a_small_difference(error, is_near):
    def steep(arguments, error=0.0):
        function = lambda x: tvm.runtime.tensor(1 + np.sign(x.numpy()) + np.float32(error))  # noqa: E731
        return outcomes.call(function, arguments)

    zeros = [np.zeros(8, "float32")]
    tolerance = outcomes.Tolerance.given(None, None)
    pair = steep(zeros), steep(zeros, 2 * error)
    assert outcomes.difference(*pair, tolerance)
    assert leeway.is_rounding(steep, zeros, *pair, tolerance, is_near) == is_near
