"""What ONNX Runtime's quantisers and optimisers make of small networks gives its results."""

import logging
import platform
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import relax_cse
from benchmarks import onnx_tools
from tests.frontend.test_onnx import floats, model
from tests.support.modes import in_ci

NETWORKS = {
    "image": (
        """g (float[n,3,8,8] x) => (float[n,5] y) {
        a = Conv<pads=[1,1,1,1]>(x, w0)  r = Relu(a)  b = Conv(r, w1)  s = Add(b, r)
        m = MaxPool<kernel_shape=[2,2]>(s)  d = Conv<group=8, pads=[1,1,1,1]>(m, w2)
        g = Sigmoid(d)  t = Mul(d, g)  l = LeakyRelu(m)  c = Concat<axis=1>(t, l)
        p = GlobalAveragePool(c)  f = Flatten(p)  h = Gemm(f, w3, bias)  y = Softmax(h) }""",
        {"w0": (8, 3, 3, 3), "w1": (8, 8, 1, 1), "w2": (8, 1, 3, 3), "w3": (16, 5), "bias": (5,)},
        floats(2, 3, 8, 8),
    ),
    "text": (
        """g (int64[t,1] x) => (float[t,1,1,7] y) {
        e = Gather(table, x)  a = MatMul(e, w0)  b = Add(a, bias)  h = Tanh(b)
        s = LSTM<hidden_size=8>(h, w, r)  y = MatMul(s, w1) }""",
        {
            "table": (9, 64),
            "w0": (64, 32),
            "bias": (32,),
            "w": (1, 32, 32),
            "r": (1, 32, 8),
            "w1": (8, 7),
        },
        np.array([[1], [8], [0], [4], [4]]),
    ),
}


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def saved(network):
    text, shapes, x = NETWORKS[network]
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.3, shape).astype("float32") for name, shape in shapes.items()}
    made = model(text, '"" : 21')
    made.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    onnx.save(made, "m.onnx")
    return Path("m.onnx"), {"x": x}


CASES = [f"{network}: {tool}" for network in NETWORKS for tool in onnx_tools.TOOLS]


@pytest.mark.parametrize("case", in_ci(CASES, 13, "image: static int8", "text: q4"))
def test_a_tools_file(case):
    network, tool = case.split(": ")
    path, inputs = saved(network)
    onnx_tools.TOOLS[tool](path, made := Path("made.onnx"), inputs)
    built = relax_cse.build(relax_cse.load(made))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (wanted,) = onnxruntime.InferenceSession(made, options).run(None, inputs)
    tolerance = 2e-3 if tool == "float16" else 1e-5
    np.testing.assert_allclose(relax_cse.Model(built).run(inputs)["y"], wanted, atol=tolerance)
    if network == "image" and "int8" in tool and platform.machine() == "x86_64":
        assert "integer convolution" in str(built.report)


def test_a_layout_for_one_machine_is_refused_with_the_setting_that_avoids_it():
    text = "g (float[1,8,2,2] x) => (float[1,8,2,2] y) { y = com.microsoft.nchwc.ReorderInput(x) }"
    onnx.save(model(text, '"" : 21, "com.microsoft.nchwc" : 1'), "m.onnx")
    with pytest.raises(ValueError, match="ORT_ENABLE_EXTENDED"):
        relax_cse.load("m.onnx")
