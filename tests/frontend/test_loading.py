"""`load` itself: any format, with no effect on the caller's process, and with clear errors."""

import json
import pathlib
import pickle
import sys
import threading
import time
import zipfile

import onnx
import pytest
import tvm

import relax_cse
from benchmarks import capped, extremes
from relax_cse.support.isolation import isolated
from tests.cli.conftest import TWINS
from tests.frontend.test_onnx import floats, model

TOUCH = "__import__('pathlib').Path('ran').touch()"


def test_shapes_are_fixed_and_the_path_keeps_its_order(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path.cwd())
    (path := pathlib.Path("m.py")).write_text(TWINS)
    before = [*sys.path]
    assert [*relax_cse.load(path, {"x": [3, 4]})["main"].params[0].ty.shape] == [3, 4]
    assert sys.path == before


def test_other_threads_keep_their_output_and_we_add_none(capfd):
    onnx.save(
        model("g (float[n,8] x) => (float[n,8] y) { y = MatMul(x, w) }", w=floats(8, 8)), "m.onnx"
    )

    def work():
        built = relax_cse.build(relax_cse.load("m.onnx"))
        verdicts.append(relax_cse.check_library("m.onnx", built).verdict)
        built.export_library("m.so")

    verdicts, lines = [], 0
    (thread := threading.Thread(target=work)).start()
    while thread.is_alive():
        print("tick", file=sys.stderr, flush=True)
        lines += 1
        time.sleep(0.002)
    assert (verdicts, *capfd.readouterr()) == (["equal"], "", "tick\n" * lines)


@pytest.mark.parametrize("name", ["model.bin", "model.txt", "model.onnx.bak", "model", "m.py.gz"])
def test_only_a_file_named_as_a_script_is_run(name):
    pathlib.Path(name).write_text(f"{TOUCH}\n{TWINS}")
    with pytest.raises(ValueError, match=r"a name that ends in \.py"):
        relax_cse.load(name)
    assert not pathlib.Path("ran").exists()
    onnx.save(model("g (float[2] x) => (float[2] y) { y = Neg(x) }"), name, format="protobuf")
    assert "negative" in relax_cse.load(name).script()


class Touch:
    def __reduce__(self):
        return eval, (TOUCH,)


def _pickled_weight(members):
    config = json.loads(members["m/data/weights/model_weights_config.json"])
    (payload,) = config["config"].values()
    payload["use_pickle"] = True
    members["m/data/weights/model_weights_config.json"] = json.dumps(config)
    members[f"m/data/weights/{payload['path_name']}"] = pickle.dumps(Touch())


def _replaced(old, new):
    def change(members):
        text = members["m/models/model.json"].decode()
        assert old in text
        members["m/models/model.json"] = text.replace(old, new)

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_pickled_weight, "pickled object"),
        (
            lambda members: members.update({"m/data/weights/model.pt": pickle.dumps(Touch())}),
            "pickled",
        ),
        (_replaced('"expr_str": "', f'"expr_str": "{TOUCH} or '), "run as code"),
        (_replaced('"arguments_0"', f'"x={TOUCH}"'), "run as code"),
        (_replaced("torch.ops.aten.linear.default", "torch.os.system"), "run as code"),
    ],
)
def test_an_exported_program_is_only_data(change, message):
    torch = pytest.importorskip("torch")
    from tests.frontend.test_torch import save

    save(torch.nn.Linear(2, 2, bias=False), [floats(3, 2)], [{0: torch.export.Dim.AUTO}])
    with zipfile.ZipFile("m.pt2") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile("m.pt2", "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    with pytest.raises(ValueError, match=message):
        relax_cse.load("m.pt2")
    assert not pathlib.Path("ran").exists()


def _calls(levels, each):
    """Each function calls the next so many times."""
    made = model("g (float[2] x) => (float[2] y) { y = own.f0(x) }", '"" : 20, "own" : 1')
    for level in range(levels):
        callee = f"own.f{level + 1}" if level + 1 < levels else "Neg"
        body = " ".join(f"v{i + 1} = {callee}(v{i})" for i in range(each))
        text = f'<opset_import: ["" : 20], domain: "own"> f{level} (v0) => (v{each}) {{ {body} }}'
        made.functions.append(onnx.parser.parse_function(text))
    onnx.save(made, "m.onnx")
    return "m.onnx"


def _huge_constant():
    text = """g (float[1] x) => (float[a,b] y) <int64[2] s = {1000000, 1000000}>
        { z = ConstantOfShape(s)  y = Add(x, z) }"""
    onnx.save(model(text), "m.onnx")
    return "m.onnx"


def _sparse_weight():
    made = model("g (float[1] x) => (float[a] y) { y = Add(x, w) }")
    parts = (
        onnx.numpy_helper.from_array(x, "w") for x in (floats(1), floats(1).astype("int64") * 0)
    )
    made.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [1 << 33]))
    onnx.save(made, "m.onnx")
    return "m.onnx"


def _text(name, text):
    pathlib.Path(name).write_text(text)
    return name


def _deep_json():
    arrays = [{"type": "ffi.Array", "data": [place]} for place in range(200_000)]
    return _text(
        "m.json", json.dumps({"root_index": 200_000, "nodes": [{"type": "None"}, *arrays]})
    )


def _long_program():
    with zipfile.ZipFile("m.pt2", "w", zipfile.ZIP_DEFLATED) as archive:
        program = {"graph_module": {"graph": {"nodes": [{}] * 1_000_001}}}
        archive.writestr("m/models/model.json", json.dumps(program))
    pytest.importorskip("relax_cse.frontend.torch.reader")
    return "m.pt2"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: _calls(200, 1), "nested deeper than the limit of 100"),
        (lambda: _calls(40, 2), "limit of 1,000,000 nodes"),
        (_huge_constant, r"node `z`.* limit of 64 GiB"),
        (_sparse_weight, "limit of 2 GiB"),
        (_deep_json, "nested deeper than the limit of 512"),
        (lambda: _text("m.json", '{"nodes": ' + "[" * 200_000), "not written by tvm"),
        (lambda: _text("m.py", "x = 1\n" * 1_000_001), "limit of 1,000,000 nodes"),
        (lambda: _text("m.py", TWINS.replace("(n, 4)", "(10**12, 4)")), "limit of 64 GiB"),
        (_long_program, "limit of 1,000,000 nodes"),
    ],
)
def test_past_a_limit_the_refusal_is_quick(make, message):
    name, used = make(), int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * 4096
    with pytest.raises(capped.Failure, match=message):
        capped.in_child(lambda: relax_cse.load(name), seconds=10, memory=used + (1 << 30))


def test_json_may_nest_as_deep_as_the_passes_read():
    mod = extremes.nested_ifs(relax_cse.MAX_NESTING - 2)[0]
    (text,) = isolated(lambda: [tvm.ir.save_json(mod)], 60)  # whose stack is larger
    assert "main" in relax_cse.load(_text("m.json", text))


@pytest.mark.parametrize(
    ("name", "shapes", "error", "message"),
    [
        ("gone.py", None, FileNotFoundError, "gone.py"),
        ("m.py", {"x": "3x4"}, TypeError, "lists of sizes"),
        ("m.py", {"x": [-1, 4]}, ValueError, "negative"),
        ("m.py", {"y": [3, 4]}, ValueError, "the inputs are x"),
        ("m.onnx", None, ValueError, "git lfs pull"),
    ],
)
def test_errors(name, shapes, error, message):
    pathlib.Path("m.py").write_text(TWINS)
    pathlib.Path("m.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(error, match=message):
        relax_cse.load(name, shapes)
