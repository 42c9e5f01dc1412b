"""Weights that are stored inside a program, or in a file beside it."""

import os
import pathlib
import shutil

import numpy as np
import onnx
import pytest
import safetensors.numpy
import tvm
import tvm_ffi
from onnx import numpy_helper
from tvm import relax

import relax_cse
from relax_cse import Model
from relax_cse.backend import executable
from relax_cse.frontend import saving, weight_store
from tests.cli.conftest import refused, run  # noqa: F401
from tests.frontend.test_onnx import model

TEXT = """g (float[n,37] x) => (float[n,41] y)
    { h = MatMul(x, a)  w = Cast<to=1>(b)  y = MatMul(h, w) }"""
X = np.linspace(-1, 1, 74, dtype="float32").reshape(2, 37)
KEPT = pathlib.Path(__file__).parent / "kept"


def arrays(seed):
    rng = np.random.RandomState(seed)
    return rng.randn(37, 67).astype("float32"), rng.randn(67, 41).astype("float16")


def write_model(name="m.onnx", seed=0):
    proto = model(TEXT)
    proto.graph.initializer.extend(map(numpy_helper.from_array, arrays(seed), "ab"))
    onnx.save(proto, name)
    return relax_cse.load(name)


def assert_right(library):
    a, b = arrays(0)
    found = Model(library).run({"x": X})["y"]
    np.testing.assert_allclose(found, X @ a @ b.astype("float32"), rtol=1e-4, atol=1e-3)


@pytest.fixture
def mod(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_model()


@pytest.mark.parametrize("exec_mode", ["bytecode", "compiled"])
def test_a_library_with_its_weights_outside(mod, exec_mode):
    relax_cse.build(mod, exec_mode=exec_mode).export_library("m.so", external_weights=True)
    assert_right("m.so")
    assert relax_cse.check_library("m.onnx", "m.so")
    stored = safetensors.numpy.load_file("m.so.safetensors").values()
    assert sum(each.nbytes for each in stored) >= sum(each.nbytes for each in arrays(0))
    assert not any(x.tobytes()[:64] in pathlib.Path("m.so").read_bytes() for x in stored if x.any())


@pytest.mark.parametrize("name", ["m.so", "m.tar"])
def test_weights_that_are_mapped_from_the_library_need_only_tvm(mod, monkeypatch, name):
    monkeypatch.setattr(executable, "_WORTH_MAPPING", 1)
    relax_cse.build(mod).export_library(name)
    assert_right(name)
    library = tvm.runtime.load_module(name)
    found = relax.VirtualMachine(library, tvm.cpu())["main"](tvm.runtime.tensor(X)).numpy()
    np.testing.assert_array_equal(found, Model(name).run({"x": X})["y"])
    address = library.get_function("relax_cse_weight", query_imports=True)(0).data_ptr()
    for line in pathlib.Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        assert not start <= address < end or line.split()[1] == "r--p"


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("name", ["m.json", "m.py"])
def test_a_module_reads_back_equal(mod, name, external, monkeypatch):
    monkeypatch.setattr(saving, "_CHUNK", 300)
    assert saving.save(mod, name, external)
    assert os.path.exists(f"{name}.safetensors") == external
    assert tvm_ffi.structural_equal(relax_cse.load(name), mod)
    if name == "m.json":  # and TVM needs nothing of ours
        plain = tvm.ir.load_json(pathlib.Path(name).read_text())
        assert len(plain["main"].params) == 1 + 2 * external


def test_outside_is_the_default_only_for_what_cannot_be_inside(mod, monkeypatch):
    built = relax_cse.build(mod)
    built.export_library("small.so")
    monkeypatch.setattr(weight_store, "MOST_EMBEDDED", 1000)
    built.export_library("large.so")
    with pytest.raises(ValueError, match="cannot hold"):
        built.export_library("no.so", external_weights=False)
    assert sorted(os.listdir()) == ["large.so", "large.so.safetensors", "m.onnx", "small.so"]


@pytest.mark.parametrize(("command", "name"), [("build", "m.so"), ("optimize", "m.json")])
def test_a_bad_weights_file_is_named(run, refused, command, name):  # noqa: F811
    write_model(), write_model("other.onnx", seed=1)
    assert run(command, "m.onnx", "-o", name, "--external-weights", "--check").status == 0
    assert run(command, "other.onnx", "-o", f"other.{name}", "--external-weights").status == 0
    path = pathlib.Path(f"{name}.safetensors")
    good, other = path.read_bytes(), pathlib.Path(f"other.{path}").read_bytes()
    for data, message in [
        (good[:-1], "cut short"),
        (good[:20], "cut short"),
        (b"", "cut short"),
        (b"version https://git-lfs", "no safetensors file"),
        (other, "another program"),
        (good[:-200] + bytes([good[-200] ^ 1]) + good[-199:], "damaged"),
        (None, "is missing"),
    ]:
        path.unlink() if data is None else path.write_bytes(data)
        said = refused("inspect", name)
        assert message in said and path.name in said


def test_weights_that_another_tool_has_saved_again(mod):
    relax_cse.build(mod).export_library("m.so", external_weights=True)
    tensors = safetensors.numpy.load_file("m.so.safetensors")
    safetensors.numpy.save_file(tensors, "again", metadata={"by": "a user"})
    os.replace("again", "m.so.safetensors")
    assert_right("m.so")


@pytest.mark.parametrize("stage", ["linking", "moving"])
def test_a_failure_leaves_the_old_pair(mod, monkeypatch, stage):
    relax_cse.build(mod).export_library("m.so", external_weights=True)
    other, replace = relax_cse.build(write_model(seed=1)), pathlib.Path.replace

    def fail(*_):
        raise OSError("no space")

    if stage == "moving":
        failing = lambda a, b: (fail if str(b).endswith("m.so") else replace)(a, b)  # noqa: E731
        monkeypatch.setattr(pathlib.Path, "replace", failing)
    options = {"fcompile": fail} if stage == "linking" else {}
    with pytest.raises(OSError, match="no space"):
        other.export_library("m.so", external_weights=True, **options)
    assert sorted(os.listdir()) == ["m.onnx", "m.so", "m.so.safetensors"]
    assert_right("m.so")


def test_a_module_that_was_stored_in_format_1():
    assert_right(relax_cse.build(relax_cse.load(KEPT / "format_1.json")))


@pytest.mark.skipif(os.uname()[::4] != ("Linux", "x86_64"), reason="it is compiled")
def test_a_library_that_was_stored_in_format_2():
    assert_right(KEPT / "format_2.tar")


def test_a_later_format_is_refused(tmp_path):
    text = (KEPT / "format_1.json").read_text()
    (tmp_path / "m.json").write_text(text.replace(r"\"format\": 1", r"\"format\": 2"))
    shutil.copy(KEPT / "format_1.json.safetensors", tmp_path / "m.json.safetensors")
    with pytest.raises(ValueError, match="later release"):
        relax_cse.load(tmp_path / "m.json")


def test_a_large_tar_needs_no_compiler(mod, monkeypatch):
    monkeypatch.setattr(executable, "_WORTH_MAPPING", 1)
    with monkeypatch.context() as patch:
        patch.setattr(executable.cc, "get_cc", lambda: None)
        relax_cse.build(mod).export_library("m.tar")
    assert_right("m.tar")


def test_a_failure_leaves_the_old_library(mod):
    def half(output, _):
        pathlib.Path(output).write_text("half")
        raise RuntimeError("no space")

    (built := relax_cse.build(mod)).export_library("m.so")
    with pytest.raises(RuntimeError, match="no space"):
        built.export_library("m.so", fcompile=half)
    assert sorted(os.listdir()) == ["m.onnx", "m.so"]
    assert_right("m.so")


def test_the_options_of_tvm_work(mod):
    def link(output, objects, text):
        assert objects
        for suffix in ".wasm", ".js", ".wasm.map":
            pathlib.Path(output).with_suffix(suffix).write_text(text)
        return output

    built = relax_cse.build(mod)
    os.mkdir("work")
    assert built.export_library("m.wasm", fcompile=link, workspace_dir="work", text="a") == "m.wasm"
    assert built.export_library("none.so", fcompile=lambda *_: 7) == 7
    assert sorted(os.listdir()) == ["m.js", "m.onnx", "m.wasm", "m.wasm.map", "work"]
    assert os.listdir("work")


def test_no_weights_go_beside_what_is_no_regular_file(mod):
    os.mkfifo("pipe.so")
    relax_cse.build(mod).export_library("pipe.so", external_weights=True, fcompile=lambda *_: None)
    assert sorted(os.listdir()) == ["m.onnx", "pipe.so"]


def test_too_many_weights_in_a_callee_are_refused(mod, monkeypatch):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([2, 37], "float32"))
    callee = builder.add_func(mod["main"].without_attr("global_symbol"), "callee")
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(callee(x)))
    built = relax_cse.build(builder.get(), optimize=False)
    monkeypatch.setattr(weight_store, "MOST_EMBEDDED", 1000)
    with pytest.raises(ValueError, match="calls itself"):
        built.export_library("m.so")
    assert os.listdir() == ["m.onnx"]


@pytest.mark.parametrize("suffix", [".so", ".json"])
def test_weights_lie_beside_the_target_of_a_link(mod, suffix):
    os.mkdir("v3")
    os.symlink(real := f"v3/m{suffix}", link := f"latest{suffix}")
    if suffix == ".so":
        relax_cse.build(mod).export_library(link, external_weights=True)
    else:
        saving.save(mod, link, True)
    assert sorted(os.listdir("v3")) == [f"m{suffix}", f"m{suffix}.safetensors"]
    read = assert_right if suffix == ".so" else relax_cse.load
    read(link), read(real)
    # A store of files by their hashes has a link for each of the two.
    os.rename(f"{real}.safetensors", "v3/blob")
    os.symlink("v3/blob", f"{link}.safetensors")
    read(link)


def test_weights_keep_their_mode(mod):
    saving.save(mod, "m.json", True)
    os.chmod("m.json.safetensors", 0o600)
    saving.save(mod, "m.json", True)
    assert os.stat("m.json.safetensors").st_mode & 0o777 == 0o600
    assert sorted(os.listdir()) == ["m.json", "m.json.safetensors", "m.onnx"]


def test_the_old_weights_are_never_only_in_the_scratch_folder(mod, monkeypatch):
    """On Ctrl-C, the supervisor kills the process wherever it is, and removes that folder."""
    saving.save(mod, "m.json", True)
    old, replace = pathlib.Path("m.json.safetensors").read_bytes(), pathlib.Path.replace

    def watched(source, place):
        moved = replace(source, place)
        assert old in [each.read_bytes() for each in pathlib.Path().iterdir() if each.is_file()]
        return moved

    monkeypatch.setattr(pathlib.Path, "replace", watched)
    saving.save(write_model(seed=1), "m.json", True)


@pytest.mark.parametrize("name", ["m.json", "m.py"])
def test_a_stand_in_that_is_not_found_is_an_error(mod, monkeypatch, name):
    original = weight_store.Weights.with_stand_ins

    def with_one_lost(self):
        small, tensors = original(self)
        record, tensor = tensors.popitem()
        return small, tensors | {record[:-16] + bytes(16): tensor}

    monkeypatch.setattr(weight_store.Weights, "with_stand_ins", with_one_lost)
    with pytest.raises((RuntimeError, ValueError), match="1 of 2 weights"):
        saving.save(mod, name)
    assert os.listdir() == ["m.onnx"]
