"""`rules --check` and `why-not`."""

import json
import pathlib

RULES = """\
import relax_cse
from tvm.relax import op

@relax_cse.rule(lambda x: op.exp(op.negative(op.negative(x))))
def twice_negated(x):
    return op.exp(x)
"""
FALSE = """
@relax_cse.rule(lambda x: op.sqrt(op.square(x)))
def root_of_square(x):
    return x
"""


def test_a_false_rule_fails_with_its_counterexample(run):
    pathlib.Path("true.py").write_text(RULES)
    pathlib.Path("both.py").write_text(RULES + FALSE)
    assert run("rules", "--check", "true.py").status == 0
    done = run("rules", "--check", "both.py", "--json")
    rows = {row["name"]: row for row in json.loads(done.out)}
    assert done.status == 1 and rows["twice_negated"]["verdict"] == "equal"
    assert "R.sqrt" in rows["root_of_square"]["counterexample"]


def test_why_not_names_each_place(run):
    pathlib.Path("true.py").write_text(RULES)
    done = run("why-not", "twins.py", "twice_negated", "--rules", "true.py")
    assert done.status == 0 and "twins.py:6" in done.err and "twins.py:7" in done.err
    assert "negative" in done.err
    done = run("why-not", "twins.py", "join_permute")
    assert done.status == 2 and "`join_permutes`" in done.err
