"""A library is held to its source, and a difference is traced to a node."""

import re
import sys

import numpy as np
import onnx
import pytest

import relax_cse
from relax_cse import check_library
from relax_cse.check.compare import Tolerance, differing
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
    assert differing(old, new, Tolerance.given(None, None)).any() == differs
    assert differing(old, new, Tolerance()).any()


def test_ties_are_no_difference_but_a_narrower_range_is():
    torch = pytest.importorskip("torch")
    from tests.frontend.test_torch import save

    def top(most):
        sizes = [{0: torch.export.Dim("n", max=most)}]
        return save(lambda x: tuple(x.topk(3)), [floats(4, 30)], sizes)

    narrow = relax_cse.build(relax_cse.load(top(6)))
    assert check_library("m.pt2", narrow)
    assert "at most 6" in str(found := check_library(top(99), narrow)) and not found


def verdict(source, other, inputs=None, **weights):
    """Of the library of `other`, held to `source`. They are the bodies of one graph."""
    library = built(source.partition("{")[0] + other, **weights)
    onnx.save(model(source, **weights), "m.onnx")
    return check_library("m.onnx", library, inputs).verdict


@pytest.mark.parametrize(("shift", "wanted"), [(2e-3, "equal"), (1.0, "different")])
def test_zeros_are_nudged_only_to_explain_a_small_difference(shift, wanted):
    source = "g (float[8] x) => (float[8] y) { s = Sign(x)  y = Add(s, one) }"
    weights = {"one": np.float32(1), "more": np.float32(1 + shift)}
    other, zeros = "{ s = Sign(x)  y = Add(s, more) }", {"x": np.zeros(8, "float32")}
    assert (verdict(source, other, zeros, **weights) == "different") == (wanted == "different")


def test_an_element_is_judged_by_its_own_scale_wherever_it_lies():
    """Every fifth element is a score, and no row or column tells which."""
    source = "g (float[250] x) => (float[250] y) { s = Sigmoid(x)  y = Mul(s, right) }"
    right = np.tile(np.float32([1e5, 1e5, 1e5, 1e5, 1]), 50)
    weights = {"right": right, "wrong": np.where(right == 1, np.float32(1.02), right)}
    assert verdict(source, "{ s = Sigmoid(x)  y = Mul(s, wrong) }", **weights) == "different"


@pytest.mark.parametrize(
    ("source", "other", "wanted"),
    [
        (
            "y = Softmax(x)",
            "s = Softmax(x) t = ReduceSum(x) z = Sub(t, t) y = Add(s, z)",
            "different",
        ),
        ("y = MaxPool<kernel_shape=[2]>(x)", "y = MaxPool<kernel_shape=[2]>(x)", "equal"),
        ("m = IsNaN(x) w = Where(m, c, x) y = Relu(w)", "y = Relu(x)", "different"),
        ("g = Greater(x, c) y = Where(g, x, d)", "g = Less(x, c) y = Where(g, d, x)", "different"),
        ("y = Round(x)", "h = Add(x, d) y = Floor(h)", "different"),
    ],
)
def test_nans_and_ties(source, other, wanted):
    text = f"g (float[1,6,8] x) => (float[1,6,?] y) {{ {source} }}"
    assert verdict(text, f"{{ {other} }}", c=np.float32(0.3), d=np.float32(0.5)) == wanted


@pytest.mark.parametrize(("factor", "wanted"), [(1, "equal"), (1.03, "different")])
def test_flipped_roundings_are_told_from_a_fault(factor, wanted):
    """The inputs are integers, so only the weights have last bits to change."""
    from onnxruntime.quantization import quantize_dynamic

    layers = " ".join(
        f"m{i} = MatMul(h{i}, w{i}) t{i} = Erf(m{i}) h{i + 1} = LayerNormalization(t{i}, one)"
        for i in range(8)
    )
    text = f"""g (int64[4,64] i) => (float[4,64,128] y)
        {{ h0 = Gather(table, i) {layers} y = Mul(h8, factor) }}"""
    weights = {f"w{i}": floats(128, 128) / 11 for i in range(8)}
    weights |= {"one": np.ones(128, "float32"), "table": floats(1000, 128)}
    for name, own in ("other.onnx", factor), ("m.onnx", 1):
        quantize_dynamic(model(text, factor=np.float32(own), **weights), name)
    library = relax_cse.build(relax_cse.load("other.onnx"))
    assert check_library("m.onnx", library).verdict == wanted
