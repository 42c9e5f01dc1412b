"""Files as tools and people write them, and files that are broken."""

import pathlib
import re
import runpy
import sys
import textwrap

import ml_dtypes
import numpy as np
import onnx
import pytest
import tvm
from onnx import TensorProto, helper, numpy_helper
from tvm import relax

import relax_cse
from relax_cse.cli import models
from relax_cse.frontend.loading import read
from relax_cse.ir import script
from tests.cli.conftest import TWINS
from tests.conformance.test_conformance import load as load_case

IMPORTS = "from typing import TypeVar\nfrom tvm.script import ir as I, relax as R\n"


def load(data, name, shapes=None, wanted=None):
    pathlib.Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return read(models.opened(name), shapes or {}, wanted)


def onnx_model(op="Relu", rows="batch"):
    weight = numpy_helper.from_array(np.arange(512, dtype="float32").reshape(4, 128), "w")
    nodes = [helper.make_node("MatMul", ["x.0", "w"], [name]) for name in "ab"]
    nodes += [helper.make_node("Add", ["a", "b"], ["c"]), helper.make_node(op, ["c"], ["y"])]
    x = helper.make_tensor_value_info("x.0", TensorProto.FLOAT, [rows, 4])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 128])
    return helper.make_model(helper.make_graph(nodes, "model", [x], [y], [weight]))


@pytest.mark.parametrize(
    "spell",
    [
        lambda text, _: IMPORTS + text,
        lambda _, mod: mod.script(show_meta=True),
        lambda text, _: textwrap.indent(text, "    "),
        lambda text, _: text.replace("    ", "\t"),
        lambda text, _: text.replace("@I.ir_module", "@tvm.script.ir_module").replace(
            "Module:", "Net:"
        ),
        lambda text, _: text + 'mod = Module\nprint(mod)\nif __name__ == "__main__":\n    1 / 0\n',
        lambda text, _: 'n = TypeVar("n")\n' + textwrap.dedent(text.partition("Module:\n")[2]),
    ],
    ids=["imports", "printed", "indented", "tabs", "other names", "a program", "bare function"],
)
def test_tvmscript_as_it_is_written(run, spell):
    expected = load(TWINS, "twins.py")
    tvm.ir.assert_structural_equal(load(spell(TWINS, expected), "other.py"), expected)
    assert run("optimize", "other.py", "--json").out.startswith("{")


@pytest.mark.parametrize("kind", ["py", "json"])
@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.{}", lambda text: text.replace("\n", "\r\n").encode()),
        ("a.{}", lambda text: text.replace("\n", "\r").encode()),
        ("a.{}", lambda text: text.encode("utf-8-sig")),
        ("a.{}", lambda text: text.encode("utf-16")),
        ("MODÈLE 模型.{}", str.encode),
        ("no extension", lambda text: text.encode("utf-8-sig")),
    ],
    ids=["crlf", "cr", "bom", "utf-16", "name", "no extension"],
)
def test_variants_of_a_text_file(run, kind, name, encode):
    name = "a.b.{}" if (kind, name) == ("py", "no extension") else name  # which would not be run
    expected = load(TWINS.replace(" a", " größe").replace("(a", "(größe"), "twins.py")
    text = script.write(expected)[0] if kind == "py" else tvm.ir.save_json(expected)
    tvm.ir.assert_structural_equal(load(encode(text), name.format(kind.upper())), expected)


def test_every_format_can_come_from_stdin(run):
    as_json = tvm.ir.save_json(load(TWINS, "twins.py")).encode()
    for data in TWINS.encode(), as_json, onnx_model().SerializeToString():
        assert "Merged: 1" in run("explain", "-", stdin=data).err


def test_one_of_several_modules_must_be_named(run, refused):
    pathlib.Path("two.py").write_text(TWINS + "Lowered = relax.transform.LegalizeOps()(Module)")
    assert "(Module, Lowered); pick one with --module" in refused("optimize", "two.py")
    assert "call_tir" in run("optimize", "two.py", "--module", "Lowered").out


def test_onnx_with_external_data_and_a_fixed_shape(run, refused):
    pathlib.Path("sub").mkdir()
    onnx.save(onnx_model(), "sub/m.onnx", save_as_external_data=True, location="m.data")
    assert (
        run("optimize", "sub/m.onnx", "--shape", "x.0=2x4", "-o", "out.py", "--check").status == 0
    )
    main = relax_cse.load("out.py")["main"]
    product = main.body.blocks[0].bindings[0].value
    assert [*map(int, main.params[0].ty.shape)] == [2, 4]
    np.testing.assert_array_equal(product.args[1].value.numpy().ravel(), np.arange(512))
    assert "it is 4" in refused("optimize", "sub/m.onnx", "--shape", "x.0=2x5")
    pathlib.Path("sub/m.data").write_bytes(b"short")
    assert "external data" in refused("optimize", "sub/m.onnx")
    pathlib.Path("sub/m.data").unlink()
    assert "m.data" in refused("optimize", "sub/m.onnx")


@pytest.mark.parametrize("rows", [-1, "batch-size", "past + 1"])
def test_an_odd_onnx_dimension_is_one_symbol(run, rows):
    mod = load(onnx_model(rows=rows).SerializeToString(), "m.onnx")
    assert isinstance(mod["main"].params[0].ty.shape[0], relax.Var)


def test_a_file_can_be_checked_against_what_was_made_of_it(run):
    onnx.save(onnx_model(), "m.onnx")
    assert run("optimize", "m.onnx", "-o", "out.py").status == 0
    assert run("check", "out.py", "m.onnx", "--shape=x.0=2x4", "--module=Net").status == 0


def test_a_script_is_not_repaired_needlessly_and_cannot_move_the_output(run):
    pathlib.Path("sub").mkdir()
    start = 'import os\nassert dict(mode="inf", _=R.exp)["mode"].upper()\nos.chdir("sub")\n'
    pathlib.Path("own.py").write_text(start + TWINS.replace('"-inf", "float32"', "1.0"))
    assert run("optimize", "own.py", "-o", "out.py").status == 0
    assert pathlib.Path("out.py").exists()


def test_a_torch_export_keeps_its_weights(run, refused):
    torch = pytest.importorskip("torch")
    layer, x = torch.nn.Linear(4, 3), torch.ones(2, 4)
    rows = ({0: torch.export.Dim("rows")},)
    torch.export.save(torch.export.export(layer, (x,), dynamic_shapes=rows), "m.pt2")
    assert run("optimize", "m.pt2", "--shape", "input=2x4", "-o", "out.json").status == 0
    machine = relax.VirtualMachine(tvm.compile(relax_cse.load("out.json"), "llvm"), tvm.cpu())
    result = machine["main"](tvm.runtime.tensor(x.numpy())).numpy()
    np.testing.assert_allclose(result, layer(x).detach(), atol=1e-6)
    torch.export.save(torch.export.export(torch.nn.BatchNorm1d(4), (x,)), "training.pt2")
    assert "running_mean" in run("inspect", "training.pt2").err  # as state
    torch.save(layer.state_dict(), "weights.pt2")
    assert "not written by torch.export.save" in refused("optimize", "weights.pt2")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.py", " \n", "a.py is empty"),
        ("a.py", TWINS[:170], "a.py:8: syntax error"),
        ("a.py", TWINS.replace("R.exp(x)", "R.exp(y)", 1), "a.py:6: Undefined variable: y"),
        ("a.py", TWINS.replace("R.sin(d)", "R.matmul(d, R.const([1.0]))"), "a.py:10: Matmul"),
        ("a.py", TWINS.replace("e = R.sin(d)", "e = R.print(d)"), "not well-formed: .*impure"),
        ("a.py", "import nowhere", "a.py:1: No module named 'nowhere'"),
        ("a.py", "raise SystemExit(0)", "the script exits"),
        ("a.py", "x = 1", "defines no @I.ir_module"),
        ("a.py", "Module = tvm.IRModule()", "has no Relax function"),
        ("a.py", TWINS.replace("R.const([1", 'metadata["c"][0], ([1'), "without its constants"),
        ("a.py", b"# caf\xe9\n", "a.py:1: it is not text, or is not in UTF-8"),
        ("a.json", TWINS, "a.json:1: it is not JSON"),
        ("a.json", '{"root_index": 1, "nodes": [', "cut short"),
        ("a.json", '{"vocab_size": 3}', "not written by tvm.ir.save_json"),
        ("a.json", '{"root_index": 0, "nodes": [{"type": "relay.Var"}]}', "TVM cannot load"),
        ("a.json", tvm.ir.save_json(relax.const(1)), "holds a GenericConst"),
        ("a.onnx", TWINS, "not an ONNX file"),
        ("a.onnx", onnx_model().SerializeToString()[:-300], "cut short"),
        ("a.onnx", onnx_model("Frobnicate").SerializeToString(), "not supported.*Frobnicate"),
        ("a.pt2", b"PK\x03\x04 and no more", "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_bad_file_gives_one_message(refused, name, data, message):
    pathlib.Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    pathlib.Path("out.py").write_text("precious")
    assert re.search(message, refused("optimize", name, "-o", "out.py"))
    assert pathlib.Path("out.py").read_text() == "precious"


def test_a_missing_file_and_a_missing_extra(refused, monkeypatch):
    assert "cannot read gone.py: No such file" in refused("optimize", "gone.py")
    assert "Is a directory" in refused("optimize", ".")
    onnx.save(onnx_model(), "m.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "Run: pip install onnx" in refused("optimize", "m.onnx")


def test_a_module_past_the_limit_on_nesting(refused):
    x, flag = relax.Var("x", relax.AnyType()), relax.Var("c", relax.TensorType([], "bool"))
    value = x
    for _ in range(520):
        value = relax.If(flag, value, x)
    function = relax.Function([x, flag], value, x.ty)
    pathlib.Path("deep.json").write_text(tvm.ir.save_json(tvm.IRModule({"main": function})))
    assert "the limit is 512" in refused("optimize", "deep.json")


@pytest.mark.parametrize(
    "name", ["kv_cache_created_twice", "prim_one_true_float", "inplace_rewrite_then_merge"]
)
def test_what_tvm_prints_but_cannot_parse_is_read_and_written(name):
    mod = load_case(name)
    tvm.ir.assert_structural_equal(script.read(mod.script(show_meta=True), "printed.py"), mod)
    assert script.write(mod)[1]


def test_awkward_constants_are_written_exactly_and_in_plain_python(run):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([2], "float32"))
    scalars = [np.float32(each) for each in (np.inf, -np.inf, np.nan, -0.0, 1e-45, 0.1)]
    scalars += [np.float16(0.1), np.float64(0.1), np.int64(2**63 - 1), ml_dtypes.bfloat16(0.1)]
    with builder.function("main", [x]):
        padded = relax.op.nn.pad(x, [1, 1], pad_value=-np.inf)
        constants = [relax.const(each, each.dtype.name) for each in scalars]
        builder.emit_func_output([padded, *map(relax.op.negative, constants)])
    text, is_proper = script.write(builder.get())
    pathlib.Path("out.py").write_text(text)
    assert is_proper
    tvm.ir.assert_structural_equal(runpy.run_path("out.py")["Module"], builder.get())


def test_what_tvmscript_cannot_express_is_still_written_whole(run):
    mod = load(TWINS, "twins.py")
    mod = tvm.IRModule({"a-b": mod["main"].with_attr("global_symbol", "a-b")})
    pathlib.Path("in.json").write_text(tvm.ir.save_json(mod))
    status, _, err = run("optimize", "in.json", "--passes=Normalize", "-o", "out.py")
    assert status == 0 and "holds it as JSON" in err
    tvm.ir.assert_structural_equal(relax_cse.load("out.py"), mod)
