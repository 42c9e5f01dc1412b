import json
import os
import pathlib

import numpy as np
import pytest
import tvm
from tvm import relax

import relax_cse
from relax_cse.cli import catalogue
from relax_cse.frontend import saving
from tests.cli.conftest import SAMPLE, TWINS


def load(name):
    return relax_cse.load(name)


def test_optimize_prints_the_program_to_stdout_and_ends_in_a_plain_table(run):
    status, out, err = run("optimize", SAMPLE)
    assert status == 0
    assert err.splitlines()[-1].split() == ["all", "calls", "27", "17", "-37%"]
    assert "\x1b" not in err + out
    pathlib.Path("out.py").write_text(out)
    tvm.ir.assert_structural_equal(load("out.py"), relax_cse.Optimize()(load(SAMPLE)))


@pytest.mark.parametrize("name", ["out.py", "OUT.JSON", "twins.py"])
def test_what_it_writes_reads_back_equal(run, name):
    expected = relax_cse.Optimize()(load("twins.py"))
    assert run("optimize", "twins.py", "-o", name)[:2] == (0, "")
    tvm.ir.assert_structural_equal(load(name), expected)
    assert set(os.listdir()) == {"twins.py", name}


def test_json_goes_to_stdout_with_the_check(run):
    status, out, err = run("optimize", "twins.py", "--json", "--check", "--shape", "x=3x4")
    findings = json.loads(out)
    assert (status, findings["check"]["verdict"]) == (0, "equal")
    assert findings["calls_after"]["relax.exp"] == 1
    assert findings["merges"][0]["line"] == 7
    assert "bit for bit" in err


def test_a_result_that_differs_is_not_written(run, monkeypatch):
    pathlib.Path("other.py").write_text(TWINS.replace("R.sin", "R.cos"))
    other = load("other.py")
    wrong = tvm.transform.module_pass(lambda *_: other, opt_level=0, name="Wrong")
    monkeypatch.setattr(relax.transform, "Wrong", lambda: wrong, raising=False)
    status, _, err = run("optimize", "twins.py", "--passes=Wrong", "--check", "-o", "twins.py")
    assert status == 1 and "different in `main`" in err
    assert pathlib.Path("twins.py").read_text() == TWINS


def test_passes_can_be_chosen_and_left_out(run):
    def stages(*options):
        return [
            each["name"]
            for each in json.loads(run("optimize", "twins.py", "--json", *options).out)["stages"]
        ]

    assert stages(
        "--passes", "EliminateCommonSubexpr,tvm.EliminateCommonSubexpr", "--passes=LegalizeOps"
    ) == [
        "relax_cse.EliminateCommonSubexpr",
        "EliminateCommonSubexpr",
        "LegalizeOps",
    ]
    assert "relax_cse.ShareWork" not in stages("--disable-pass", "ShareWork")
    assert "relax_cse.RecognizeLayerNorm" in stages("--fast-math")
    assert "relax_cse.FuseEpilogues" in stages("--fuse")
    stages("--dump-dir", "stages")
    assert sorted(os.listdir("stages"))[0] == "000-input.py"


def test_the_list_of_passes_says_what_optimize_runs(run):
    listed = json.loads(run("passes", "--json").out)
    ran = relax_cse.optimize(load("twins.py"))[1].stages
    always = [f"relax_cse.{each['name']}" for each in listed if each["runs"] == "always"]
    assert always == list(dict.fromkeys(each.name for each in ran))
    for name in catalogue.OURS.keys() - {"ApplyRules"}:
        assert catalogue.make(name, fast_math=True).info.name == f"relax_cse.{name}"
        assert name in run("passes").err


def test_explain_gives_source_lines(run):
    assert run("explain", "twins.py").err.splitlines() == [
        "Merged: 1",
        "  twins.py:7: main: `b` repeats `a`, and now reuses it",
        "Kept: 1",
        "  twins.py:11: main: `f` repeats `e`, but `f` is an output, and keeps storage of its own",
    ]
    (kept,) = json.loads(run("explain", "twins.py", "--json").out)["refusals"]
    assert (kept["line"], kept["twin_line"], kept["reason"]) == (11, 10, "output")


def test_check(run):
    pathlib.Path("near.py").write_text(TWINS.replace("2.0", "2.0001"))
    status, out, _ = run("check", "twins.py", "near.py", "--json")
    assert (status, json.loads(out)["verdict"]) == (1, "different")
    assert run("check", "-", "near.py", "--atol=0.01", stdin=TWINS.encode()).status == 0


def test_a_check_that_proves_nothing_is_no_success(run, refused):
    pathlib.Path("nan.py").write_text(TWINS.replace("R.sin(d)", 'd + R.const("nan", "float32")'))
    assert "all NaN" in refused("check", "nan.py", "nan.py")


def test_build_writes_a_library_that_runs_and_times_it(run):
    status, out, err = run("build", "twins.py", "-o", "Model.SO", "--bench", "--json")
    assert status == 0 and "tvm.compile" in err
    assert min(json.loads(out)["seconds"].values()) > 0
    os.rename("Model.SO", "model.so")
    machine = relax.VirtualMachine(tvm.runtime.load_module("model.so"), tvm.cpu())
    x = np.zeros((2, 4), "float32")
    result = machine["main"](tvm.runtime.tensor(x))[0].numpy()
    np.testing.assert_allclose(result, np.sin([[2, 2, 3, 2]] * 2), rtol=1e-5)


def test_build_profiles_and_draws_a_chart(run):
    status, out, err = run("build", "twins.py", "--profile", "--html", "profile.html", "--json")
    assert status == 0 and "GFLOP/s" in err and "Timing `main` with x [" in err
    names = [each["name"] for each in json.loads(out)["profile"]]
    with open("profile.html") as page:
        assert names and names[0] in page.read()


def test_build_for_a_gpu_that_is_not_here(run):
    status, _, err = run("build", "twins.py", "--target=cuda", "--arch=sm_90", "-o", "model.so")
    assert status == 0 and "sm_90" in err and os.path.getsize("model.so")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimize", "required: INPUT"),
        ("optimize twins.py --passes Nope", "unknown pass `Nope`; the passes are EliminateDead"),
        ("optimize twins.py --passes BindParams", "needs arguments"),
        ("optimize twins.py --disable-pass Nope", "unknown pass or rule `Nope`"),
        ("optimize twins.py -o out.onnx", "the formats are .py and .json"),
        ("optimize twins.py -o no/out.py", "there is no folder no"),
        ("optimize twins.py -o - --json", "cannot both go to stdout"),
        ("optimize twins.py --html twins.py", "would overwrite twins.py"),
        ("optimize twins.py --dump-dir twins.py", "twins.py"),
        ("optimize twins.py --shape x", "not of the form"),
        ("optimize twins.py --shape y=3", "the inputs are x"),
        ("optimize twins.py --shape x=3", "1 axes, but it has 2"),
        ("optimize twins.py --shape x=3,5", "axis 1 of `x` size 5, but it is 4"),
        ("check twins.py twins.py --rtol nan", "not a number"),
        ("optimize twins.py --html -", "name a file"),
        ("check - -", "only one"),
        ("build twins.py", "give -o"),
        ("build twins.py -o out.py", "a .so or a .tar"),
        ("build twins.py -o out.so --target z80", "unknown target 'z80'"),
        ("build twins.py -o out.so --arch sm_90", "--target cuda"),
    ],
)
def test_bad_usage(refused, arguments, message):
    assert message in refused(*arguments.split())
    assert os.listdir() == ["twins.py"]
    assert pathlib.Path("twins.py").read_text() == TWINS


def test_debug_shows_the_traceback_and_what_was_printed(run, refused):
    pathlib.Path("bad.py").write_text('import os\nos.write(1, b"noise")\n1 / 0\n')
    assert "noise" not in refused("optimize", "bad.py")
    status, out, err = run("optimize", "bad.py", "--debug")
    assert (status, out) == (2, "")
    assert "noise" in err and "Traceback" in err and "bad.py:3: division by zero" in err


def test_optimize_warns_when_its_output_cannot_be_built(run):
    pathlib.Path("vague.py").write_text(
        '@R.function\ndef main(x: R.Tensor(ndim=2, dtype="float32")):\n    return R.exp(x)\n'
    )
    status, _, err = run("optimize", "vague.py")
    assert status == 0 and "Warning: the output cannot be built" in err and "relax.exp" in err
    assert "Warning" not in run("optimize", "twins.py").err


def test_each_piece_of_a_program_is_written_before_the_next_is_made(run, monkeypatch):
    def pieces():
        for count in range(3):
            assert os.fstat(stdout).st_size == count << 20
            yield "x" * (1 << 20)

    stdout = os.dup(1)
    monkeypatch.setattr(saving, "text", lambda *_, **__: (pieces(), True))
    status, out, _ = run("optimize", "twins.py")
    os.close(stdout)
    assert (status, len(out)) == (0, (3 << 20) + 1)
