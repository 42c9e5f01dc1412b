"""CUDA builds give the CPU's results. Without a device, test_gpu.py runs these on the emulator."""

import numpy as np
import onnx
import pytest
import tvm

import relax_cse
from relax_cse import build
from tests.backend.programs import CONTROL, KERNELS, arguments, assert_close, expression, run
from tests.backend.test_gpu import program
from tests.frontend.test_onnx import MASK, floats, model

pytestmark = pytest.mark.skipif(not tvm.cuda().exist, reason="no CUDA device")


@pytest.mark.parametrize("schedule", [True, False])
@pytest.mark.parametrize("name", [*KERNELS, *CONTROL, "training step", "sort along columns"])
def test_against_the_cpu(name, schedule):
    mod = program(name)
    on_gpu = build(mod, "cuda", schedule=schedule)
    on_cpu = build(mod, optimize=False, schedule=False)
    for flag, n, m in (True, 37, 70), (False, 1, 3):
        arrays = arguments(mod, flag, n=n, m=m)
        assert_close(run(on_gpu, arrays, tvm.cuda()), run(on_cpu, arrays))


def agrees(mod, want, **sizes):
    arrays = arguments(mod, **sizes)
    assert_close(run(build(mod, "cuda"), arrays, tvm.cuda()), [want(*arrays), *arrays])


@pytest.mark.parametrize("shape", ["70000 4 4", "n 12 8 8"])
def test_a_batch_beyond_the_limit_of_a_grid(shape):
    agrees(expression("R.matmul(a, b)", shape, shape), np.matmul, n=5462)


@pytest.mark.parametrize(
    ("code", "shapes", "want"),
    [
        ("R.nn.softmax(a)", ["n 8"], lambda a: a),
        ("R.nn.softmax(a)", ["8 n"], lambda a: a),
        ("R.sum(a, axis=0)", ["n 8"], lambda a: a.sum(0)),
        ("R.sum(a, axis=1)", ["8 n"], lambda a: a.sum(1)),
        ("R.sum(a)", ["n 8"], np.sum),
        ("R.matmul(a, b)", ["n 8", "8 4"], np.matmul),
        ("R.matmul(a, b)", ["8 n", "n 4"], np.matmul),
        ("R.cumsum(a, 1)", ["n 8"], lambda a: a),
        ("R.cumsum(a, 1)", ["8 n"], lambda a: a),
        ("R.sort(a)", ["n 8"], lambda a: a),
    ],
)
def test_a_size_of_zero(code, shapes, want):
    agrees(expression(code, *shapes), want, n=0)


@pytest.mark.parametrize("shape", ["3 700 int32", "n 5 int32"])
def test_a_scan_along_the_last_axis(shape):
    agrees(expression("R.cumsum(a, 1)", shape), lambda a: a.cumsum(1, "int32"), n=2)


def test_a_build_for_the_cpu_leaves_the_kernels_to_the_gpu():
    mod = tvm.relax.transform.LegalizeOps()(expression("R.exp(a)", "1024 1024"))
    build(mod)
    assert [kernel.rules for kernel in build(mod, "cuda").report.kernels] == [("fallback",)]


def test_a_model_file(tmp_path):
    onnx.save(model(MASK), path := tmp_path / "m.onnx")
    build(relax_cse.load(path), "cuda").export_library(library := str(tmp_path / "m.so"))
    x = floats(3, 5)
    np.testing.assert_allclose(relax_cse.Model(library, "cuda").run({"m": x})["y"], 2 * x)
    assert relax_cse.check_library(path, library)
    with pytest.raises(ValueError, match="built for the device cuda"):
        relax_cse.Model(library)
