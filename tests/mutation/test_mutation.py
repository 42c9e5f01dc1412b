"""The tool tells a kill from what is none, and no scope rule can go unnoticed."""

import ast
import multiprocessing
import re
import sys

from tests.mutation import mutants
from tests.mutation.__main__ import main


def test_a_condition_gets_the_value_at_which_it_holds_nothing_back():
    source = """def f(a, b):
        if a < 0 or not b:
            return None
        if is_odd(a):
            b = [x for x in b or () if x > a]
        return None if a == 1 else b and is_even(a)
    """
    found = mutants.conditions(ast.parse(source).body[0])
    assert [f"{ast.unparse(node)}: {value}" for node, value in found] == [
        *("a < 0: False", "not b: False", "is_odd(a): True", "b: False", "x > a: True"),
        *("a == 1: False", "b: True", "is_even(a): True"),
    ]


def verdicts(capfd, *arguments):
    # A fork spares importing TVM again.
    command = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(main(["-v", *arguments]))
    )
    command.start()
    command.join()
    return command.exitcode, {*re.findall(r"(?m)^(\w+) +\S+\.py:", capfd.readouterr().out)}


def test_only_a_test_that_goes_red_kills(capfd):
    place = "analysis/constants.py"
    assert verdicts(capfd, place, "--tests", "tests/ir") == (1, {"survived"})
    status, found = verdicts(capfd, place, "--tests", "tests/passes/test_cse_equality.py", "-v")
    assert "killed" in found and status == (found != {"killed"})
