"""A bundle runs with nothing of the compiler: from Python, from C++, and on Arm."""

import importlib.metadata
import os
import pathlib
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import tvm_ffi

import relax_cse
from tests.cli.conftest import refused, run  # noqa: F401
from tests.runtime.test_weights import X, arrays, write_model
from tests.support.modes import LONG
from tests.support.script import module

ROOT = pathlib.Path(__file__).parents[2]
WANTED = X @ arrays(0)[0] @ arrays(0)[1].astype("float32")
SERVE = """
import numpy as np
from relax_cse_runtime import Model
np.save("y.npy", Model("m.so").run({"x": np.load("x.npy")})["y"])
"""


@pytest.fixture
def command(run, tmp_path):  # noqa: F811
    def succeed(*arguments):
        done = run(*arguments)
        assert done.status == 0, done

    write_model()
    return succeed


def alone(folder, code):
    """Runs `code` in the folder, where only NumPy and tvm_ffi can be imported."""
    site = pathlib.Path("site").resolve()
    if not site.exists():
        site.mkdir()
        for name in "numpy", "apache-tvm-ffi", "typing_extensions":
            package = importlib.metadata.distribution(name)
            for part in {each.parts[0] for each in package.files} - {"..", "__pycache__"}:
                (site / part).symlink_to(package.locate_file(part))
    env = {"PYTHONPATH": str(site)}
    return subprocess.run(
        [sys.executable, "-S", "-c", code], cwd=folder, env=env, capture_output=True, text=True
    )


@pytest.mark.parametrize("options", [[], ["--external-weights"]])
def test_a_moved_bundle_runs_alone(command, options):
    command("build", "m.onnx", "-o", "m.so", *options)
    command("bundle", "m.so", "-o", "out")
    command("bundle", "m.so", "-o", "out")
    moved = pathlib.Path("out").rename("moved")
    np.save(moved / "x.npy", X)
    assert not (done := alone(moved, SERVE)).returncode, done.stderr
    np.testing.assert_allclose(np.load(moved / "y.npy"), WANTED, 1e-4, 1e-3)
    assert (
        "must be float32, not float64"
        in alone(moved, SERVE.replace('npy")}', 'npy") / np.float64(1)}')).stderr
    )
    assert "Apache License" in (moved / "relax_cse_runtime/lib/LICENSE").read_text()
    own = (ROOT / "relax_cse/runtime/model.py").read_bytes()
    assert (moved / "relax_cse_runtime/runtime/model.py").read_bytes() == own

    (moved / "relax_cse_runtime/lib/TVM_VERSION").write_text("0.28.0")
    assert "TVM 0.27 is needed, but that of 0.28.0" in alone(moved, SERVE).stderr


def test_nothing_else_is_overwritten_and_nothing_is_left(command, refused):  # noqa: F811
    command("build", "m.onnx", "-o", "m.so")
    relax_cse.build(module("def main(x: V): return R.unique(x)")).export_library("python.so")
    os.mkdir("mine")
    pathlib.Path("mine/notes").write_text("keep")
    before = sorted(os.listdir())
    assert "holds more than a bundle" in refused("bundle", "m.so", "-o", "mine")
    assert "no shared library" in refused("bundle", "m.onnx", "-o", "out")
    assert "relax.run.unique" in refused("bundle", "python.so", "-o", "out")
    assert "no wheel" in refused("bundle", "m.so", "-o", "out", "--wheel", "m.onnx")
    assert sorted(os.listdir()) == before and os.listdir("mine") == ["notes"]


def from_cpp(compiler, ffi, launcher=()):
    """`ffi` is the folder of the package `tvm_ffi` for that CPU."""
    folders = pathlib.Path("out/relax_cse_runtime/lib").resolve(), ffi / "lib"
    paths = (flag for each in folders for flag in (f"-L{each}", f"-Wl,-rpath,{each}"))
    libraries = "-Wl,--no-as-needed", "-ltvm_runtime", "-ltvm_ffi"
    source = ROOT / "examples/run_bundle.cc"
    subprocess.run(
        [compiler, "-std=c++17", f"-I{ffi}/include", source, *paths, *libraries, "-o", "run"],
        check=True,
    )
    line = [*launcher, "./run", "out/m.so", *map(str, X.shape)]
    output = subprocess.run(line, input=X.tobytes(), capture_output=True, check=True).stdout
    return np.frombuffer(output, "float32").reshape(WANTED.shape)


@pytest.mark.skipif(not shutil.which("g++"), reason="it needs g++")
def test_from_cpp(command):
    command("build", "m.onnx", "-o", "m.so")
    command("bundle", "m.so", "-o", "out")
    found = from_cpp("g++", pathlib.Path(tvm_ffi.__file__).parent)
    np.testing.assert_allclose(found, WANTED, 1e-4, 1e-3)


def test_a_missing_cross_compiler_is_named(command, refused, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PATH", "")
    line = "build", "m.onnx", "-o", "m.so", "--target", "aarch64"
    assert "g++-aarch64-linux-gnu" in refused(*line)
    assert "cannot be run here" in refused(*line, "--check")
    assert "nowhere-g++ was not found" in refused(*line, "--cc", "nowhere-g++")


@LONG
@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="it needs qemu-user")
def test_on_arm(command, refused, monkeypatch):  # noqa: F811
    monkeypatch.setattr("relax_cse.backend.executable._WORTH_MAPPING", 1)
    command("build", "m.onnx", "-o", "m.so", "--target", "aarch64")
    assert "built for aarch64" in refused("run", "m.so")
    command("bundle", "m.so", "-o", "out")
    pip = sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"
    wanted = f"apache-tvm-ffi=={tvm_ffi.__version__}"
    subprocess.run([*pip, "--platform=manylinux_2_28_aarch64", wanted], check=True)
    zipfile.ZipFile(next(pathlib.Path().glob("*.whl"))).extractall("ffi")
    emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"
    found = from_cpp("aarch64-linux-gnu-g++", pathlib.Path("ffi/tvm_ffi").resolve(), emulator)
    np.testing.assert_allclose(found, WANTED, 1e-4, 1e-3)
