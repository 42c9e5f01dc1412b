import json
import pathlib
import runpy

import pytest
import tvm
from tvm import relax

import relax_cse

MODEL = """
@R.function
def main(x: R.Tensor((4,), "float32")):
    a = R.exp(x) + R.exp(x)
    b = R.sin(R.negative(R.negative(R.negative(a))))
    return b * R.ones((4,), "float32") + x
"""
RULES = '''
import relax_cse
from tvm import relax

@relax_cse.rule("relax.sin")
def even_sine(call, graph):
    """Not so."""
    inner = graph.producer(call.args[0], "relax.negative")
    return None if inner is None else relax.op.sin(inner.args[0])
'''


@pytest.fixture(autouse=True)
def files(run):
    pathlib.Path("model.py").write_text(MODEL)
    pathlib.Path("rules.py").write_text(RULES)


def test_it_shows_the_first_wrong_rewrite(run):
    status, out, err = run("bisect", "model.py", "--rules", "rules.py", "--json")
    culprit = json.loads(out)["culprit"]
    assert (status, culprit["rule"], culprit["variable"]) == (1, "even_sine", "b")
    assert culprit["number"] > 1 and "R.sin" in culprit["diff"] and "Results are different" in err
    before = "--rules=rules.py", f"--rewrite-limit={culprit['number'] - 1}", "--check"
    assert run("optimize", "model.py", *before).status == 0


def test_it_finds_nothing_once_that_rule_is_disabled(run):
    status, _, err = run("bisect", "model.py", "--rules=rules.py", "--disable-rule=even_sine")
    assert (status, err.strip()) == (0, "No rewrite changes a result.")


def test_rules_are_listed_with_their_equations(run):
    listed = {each["name"]: each for each in json.loads(run("rules", "--json").out)}
    assert listed["gelu"]["fast_math"] and listed["involution"]["equation"] == "-(-x) = x"
    assert all(each["equation"] for each in listed.values()) and "involution" in run("rules").err


@pytest.mark.parametrize(
    ("file", "message"), [("none.py", "cannot read"), ("empty.py", "defines no")]
)
def test_a_bad_file_of_rules(run, file, message):
    pathlib.Path("empty.py").write_text("")
    status, _, err = run("bisect", "model.py", "--rules", file)
    assert status == 2 and message in err


def test_a_script_runs_once_though_it_needs_repairs(run):
    start = 'open("runs", "a").write("x")\n'
    pathlib.Path("own.py").write_text(start + MODEL.replace("+ x", '+ R.const("-inf", "float32")'))
    assert run("optimize", "own.py").status == 0 and pathlib.Path("runs").read_text() == "x"


def test_a_users_sequential_is_bisected_to_a_pass_and_then_to_a_rewrite():
    mod, rules = relax_cse.load("model.py"), [runpy.run_path("rules.py")["even_sine"]]

    @tvm.transform.module_pass(opt_level=0, name="Careless")
    def careless(given, _):
        return relax_cse.load(saved(given.script().replace("R.sin", "R.cos")))

    def saved(text):
        pathlib.Path("changed.py").write_text(text)
        return "changed.py"

    def pipeline(middle):
        first = tvm.transform.Sequential([relax.transform.CanonicalizeBindings(), middle])
        return tvm.transform.Sequential([first, relax.transform.LegalizeOps()])

    assert relax_cse.bisect(mod, pipeline(relax_cse.Optimize())) is None
    theirs = relax_cse.bisect(mod, pipeline=pipeline(careless))
    assert (theirs.position, theirs.pass_name, theirs.decision) == (1, "Careless", None)
    assert "R.cos" in str(theirs)
    ours = relax_cse.bisect(mod, pipeline(relax_cse.Optimize(rules=rules)))
    assert (ours.position, ours.decision.rule) == (1, "even_sine")
