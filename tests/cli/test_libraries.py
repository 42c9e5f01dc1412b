"""The commands that check, run and describe a library."""

import json
import pathlib

import numpy as np
import onnx
import pytest

from relax_cse.frontend.onnx import reader  # noqa: F401  (registers the converters)
from relax_cse.frontend.onnx.registry import CONVERTERS
from relax_cse.frontend.tensors import arithmetic
from tests.frontend.test_onnx import floats, model

X = floats(3, 4)


@pytest.fixture(autouse=True)
def _files(run):
    onnx.save(model("g (float[n,4] x) => (float[n,4] file) { file = Sin(x) }"), "m.onnx")
    np.savez("in.npz", x=X)


def test_build_check_run_and_inspect(run):
    status, out, _ = run("build", "m.onnx", "-o", "m.so", "--check", "--json")
    assert status == 0 and "ONNX Runtime" in json.loads(out)["check"]["explanation"]
    assert "in 1 call" in run("check", "m.onnx", "m.so", "--inputs", "in.npz").err
    assert run("run", "m.so", "--inputs", "in.npz", "-o", "out.npz").status == 0
    np.testing.assert_allclose(np.load("out.npz")["file"], np.sin(X), 1e-6)
    port = {"name": "x", "dtype": "float32", "shape": ["n", 4]}
    for name in "m.so", "m.onnx":
        assert json.loads(run("inspect", name, "--json").out)["inputs"] == [port]
        assert "float32[n, 4]" in run("inspect", name).err


def test_a_script_and_a_fixed_shape_are_held_to_the_plain_build(run):
    assert run("build", "twins.py", "-o", "m.so", "--shape", "x=2x4").status == 0
    assert "equal: as in the plain build" in run("check", "twins.py", "m.so").err


@pytest.mark.parametrize("command", [("build", "-o", "out.so"), ("optimize", "-o", "out.json")])
def test_a_misread_model_is_not_written(run, monkeypatch, command):
    monkeypatch.setitem(CONVERTERS, ("", "Sin"), arithmetic.tanh)
    pathlib.Path(command[-1]).write_text("precious")
    status, _, err = run(*command, "m.onnx", "--check")
    assert status == 1 and "node `file` (Sin)" in err
    assert pathlib.Path(command[-1]).read_text() == "precious"


def test_bad_inputs(run, refused):
    assert run("build", "m.onnx", "-o", "m.so").status == 0
    np.savez("other.npz", X)
    np.save("bare.npy", X)
    assert "unknown input `arr_0`" in refused("run", "m.so", "--inputs", "other.npz")
    assert "not a .npz file" in refused("run", "m.so", "--inputs", "bare.npy")
    assert "missing input `x`" in refused("run", "m.so")
    assert "would overwrite" in refused("run", "m.so", "--inputs", "in.npz", "-o", "in.npz")
    assert "No such file" in refused("run", "gone.so")
    assert "the model first" in refused("check", "m.so", "m.onnx")
