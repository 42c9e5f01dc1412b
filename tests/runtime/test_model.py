import json
import os
import pathlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tvm

import relax_cse
from relax_cse import Model
from relax_cse.artifact import description
from relax_cse.runtime import host
from tests.backend.programs import expression
from tests.frontend.test_onnx import floats, model
from tests.support.script import module

TEXT = """g (float[n,512] x, float[n,1] scale) => (float[n,512] y, float[n,512] same)
    { e = Tanh(x)  y = Mul(e, scale)  same = Identity(y) }"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    onnx.save(model(TEXT), folder / "m.onnx")
    relax_cse.build(relax_cse.load(folder / "m.onnx")).export_library(str(folder / "m.so"))
    return folder / "m.so"


def is_right(runner, rows):
    x, scale = floats(rows, 512), floats(rows, 1)
    return np.allclose(runner.run({"x": x, "scale": scale})["y"], np.tanh(x) * scale, atol=1e-5)


def test_ports_and_results(library):
    runner = Model(library)
    assert runner.inputs == (("x", "float32", ("n", 512)), ("scale", "float32", ("n", 1)))
    assert [(port.name, port.shape) for port in runner.outputs] == [
        ("y", ("n", 512)),
        ("same", ("n", 512)),
    ]
    assert is_right(runner, 3)


def test_anything_with_dlpack(library):
    torch = pytest.importorskip("torch")
    x, scale = floats(512, 4), floats(4, 1)
    found = Model(library).run({"x": torch.from_numpy(x).T, "scale": tvm.runtime.tensor(scale)})
    np.testing.assert_allclose(found["y"], np.tanh(x.T) * scale, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"z": 1}, ValueError, r"unknown input `z`. The inputs are x: float32\[n, 512\], scale"),
        ({"x": None}, ValueError, "missing input `x`"),
        ({"x": np.zeros((2, 512))}, ValueError, "`x` must be float32, not float64"),
        ({"x": floats(512)}, ValueError, r"must be float32\[n, 512\], but its shape is \[512\]"),
        ({"x": floats(3, 512)}, ValueError, "`scale` must be .* `x` makes n 3"),
        ({"x": "text"}, TypeError, "must be an array, not str"),
    ],
)
def test_wrong_inputs(library, change, error, message):
    inputs = {"x": floats(2, 512), "scale": floats(2, 1)} | change
    with pytest.raises(error, match=message):
        Model(library).run({name: x for name, x in inputs.items() if x is not None})


def test_threads_may_share_it(library):
    runner = Model(library)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda rows: is_right(runner, rows), range(100, 140)))


FORKS = """
import os, sys, numpy as np, relax_cse
sys.modules["torch"] = None  # which is slow to import
cores = {max(os.sched_getaffinity(0))} if sys.argv[2] == "one" else os.sched_getaffinity(0)
os.sched_setaffinity(0, cores)
model = relax_cse.Model(sys.argv[1])
before = set(os.listdir("/proc/self/task"))
inputs = {"x": np.ones((999, 512), "float32"), "scale": np.ones((999, 1), "float32")}
first = model.run(inputs)["y"]
tasks = set(os.listdir("/proc/self/task"))
assert len(tasks - before) == (len(cores) if len(cores) > 1 else 0), tasks
assert all(os.sched_getaffinity(int(task)) == cores for task in tasks - before | {os.getpid()})
assert "tvm" not in sys.modules
if os.fork() == 0:
    sys.exit(not np.array_equal(model.run(inputs)["y"], first))
sys.exit(os.wait()[1])
"""


@pytest.mark.parametrize("cores", ["one", "all"])
def test_it_uses_the_cores_that_it_may_and_works_after_a_fork(library, cores):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("TVM_")}
    subprocess.run(
        [sys.executable, "-c", FORKS, library, cores], env=clean, check=True, timeout=120
    )


def test_a_library_without_a_description_opens(tmp_path):
    """As those of the first release, and those that TVM builds."""
    mod = expression("(R.sin(a), R.cos(a))", "4")
    tvm.compile(mod, "llvm").export_library(path := str(tmp_path / "old.so"))
    runner, x = Model(path), floats(4)
    assert runner.inputs == (("a", None, None),)
    np.testing.assert_allclose(runner.run({"a": x})["output.1"], np.cos(x), 1e-6)
    with pytest.raises(ValueError, match="do not suit the model"):
        runner.run({"a": floats(5)})


FIRST_FORMAT = """{"format": 1, "function": "main", "inputs": [["a", "float32", ["n", 4]]],
    "outputs": [["output", "float32", ["n", 4]]], "device": "cpu", "target": "x86-64",
    "instructions": []}"""


def test_the_first_format_of_descriptions_is_read_and_a_later_one_refused(monkeypatch):
    mod, stored = expression("R.sin(a)", "n 4"), json.loads(FIRST_FORMAT)
    with monkeypatch.context() as patch:
        patch.setattr(description.json, "dumps", lambda _: FIRST_FORMAT)
        built = relax_cse.build(mod)
    assert Model(built).inputs == (("a", "float32", ("n", 4)),)
    monkeypatch.setattr(description, "FORMAT", stored["format"] - 1)
    with pytest.raises(ValueError, match="later release"):
        Model(built)


def test_a_library_for_a_newer_cpu_is_refused(monkeypatch):
    target = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"}
    built = relax_cse.build(expression("a + a", "64"), target)
    monkeypatch.setattr(host, "_x86_flags", lambda: {"avx", "avx2", "fma"})
    with pytest.raises(ValueError, match=r"another CPU \(skylake-avx512\), and needs .*avx512f"):
        Model(built)


def test_a_library_that_is_rebuilt_is_loaded_anew(tmp_path):
    for code, want in ("a + a", 2), ("a - R.const(4.0)", -3):
        relax_cse.build(expression(code, "1")).export_library(path := str(tmp_path / "m.so"))
        assert Model(path).run({"a": np.ones(1, "float32")})["output"] == want


def test_bad_files(library, tmp_path):
    path = pathlib.Path(tmp_path, "bad.so")
    with pytest.raises(FileNotFoundError):
        Model(path)
    for data, message in (library.read_bytes()[:9000], "cut short"), (b"text", "not a library"):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=f"bad.so is {message}"):
            Model(path)


def test_tensors_as_users_hold_them():
    torch = pytest.importorskip("torch")
    runner = Model(relax_cse.build(expression('a + b.astype("float32")', "3 4", "3 4 bfloat16")))
    whole = torch.arange(40.0, requires_grad=True)
    a, b = whole[1:13].view(3, 4), whole.bfloat16()[3:27:2].view(4, 3).T
    for second in b, whole.bfloat16()[3:15].view(3, 4):
        (found,) = runner.run({"a": a, "b": second}).values()
        np.testing.assert_array_equal(found, (a + second).detach().numpy())


def test_namesakes_stay_apart():
    sizes = [tvm.ir.Var("n", "int64") for _ in range(2)]
    params = [tvm.relax.Var("x", tvm.relax.TensorType([size], "float32")) for size in sizes]
    builder = tvm.relax.BlockBuilder()
    with builder.function("main", params):
        builder.emit_func_output(tvm.relax.op.concat(params))
    runner = Model(relax_cse.build(builder.get()))
    assert runner.inputs == (("x", "float32", ("n",)), ("x_1", "float32", ("n_1",)))
    x, y = floats(2), floats(3)
    np.testing.assert_array_equal(runner.run({"x": x, "x_1": y})["output"], [*x, *y])


def test_axes_of_one_label_may_differ_where_the_ops_allow(library):
    x, scale = floats(3, 512), floats(1, 1)
    found = Model(library).run({"x": x, "scale": scale})
    np.testing.assert_allclose(found["y"], np.tanh(x) * scale, atol=1e-5)


def test_any_public_function_runs_by_name(tmp_path):
    mod = module("""
        def main(x: V): return R.exp(x)
        def prefill(a: V, b: V): return (a + b, a)
    """)
    relax_cse.build(mod).export_library(tmp_path / "m.so")
    tvm.compile(mod, "llvm").export_library(str(tmp_path / "plain.so"))
    a, b = floats(4), floats(4)
    for name in "m.so", "plain.so":
        runner = Model(tmp_path / name)
        found = runner.run({"a": a, "b": b}, function="prefill")
        np.testing.assert_array_equal(found["output.0"], a + b)
        with pytest.raises(ValueError, match=r"no function `decode`\. It has `main`"):
            runner.run({}, function="decode")


def test_a_signature_that_has_passed_is_no_pass_for_another(library):
    runner, good = Model(library), {"x": floats(2, 512), "scale": floats(2, 1)}
    results = [
        runner.run({name: x * factor for name, x in good.items()})["y"] for factor in (1, 2, 1)
    ]
    np.testing.assert_array_equal(results[0], results[2])
    assert not np.array_equal(results[0], results[1])
    strided = {"x": np.asfortranarray(good["x"]), "scale": good["scale"].astype(">f4")}
    for _ in range(2):
        np.testing.assert_array_equal(runner.run(strided)["y"], results[0])
    for change, words in ({"z": 1}, "unknown input"), ({"x": np.zeros((2, 512), "int32")}, "int32"):
        with pytest.raises(ValueError, match=words):
            runner.run(good | change)


def test_calls_from_two_threads_overlap():
    meeting = threading.Barrier(2, timeout=60)

    @tvm.register_global_func("tests.meet", override=True)
    def meet(x, out):
        meeting.wait()
        out.copyfrom(x.numpy())

    runner = Model(relax_cse.build(expression('R.call_dps_packed("tests.meet", (a,), a.ty)', "4")))
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda k: runner.run({"a": np.full(4, k, "float32")})["output"][0], (1, 2))
        assert [*found] == [1, 2]


REGISTERS = """
import sys
sys.modules["torch"] = None
import relax_cse
assert "tvm" not in sys.modules
import tvm.relax
assert tvm.relax.get_pipeline("relax_cse", optimize=False).info.name == "relax_cse.Lower"
assert tvm.get_global_func("transform.relax_cse.Optimize")().info.name == "relax_cse.Optimize"
"""


def test_tvm_learns_our_names_though_it_is_imported_later():
    subprocess.run([sys.executable, "-c", REGISTERS], check=True, timeout=120)
