"""The catalogue fits the source, and the tool tells a kill from what is none."""

import multiprocessing
import pathlib
import re
import sys

from tests.mutation import catalogue, mutants
from tests.mutation.__main__ import main

TESTS = pathlib.Path(__file__).parents[1]


def test_every_entry_applies_to_the_source():
    checks, stale = catalogue.read(), []
    for check in checks:
        try:
            mutants.validate(check)
        except mutants.Stale as error:
            stale.append(f"{check}: {error}")
        path, _, name = (check.tests or "").partition("::")
        if path and f"def {name.partition('[')[0]}" not in (TESTS / path).read_text():
            stale.append(f"{check}: there is no test {check.tests}")
    assert not stale, "\n".join(stale)
    assert len({*map(str, checks)}) == len(checks) > 0


SAMPLE = """
[ir.scoped_table] @ ir/test_scoped_table.py
ScopedTable.leave
    self._shadowed.pop() -> {}
    self._shadowed.pop() -> self._shadowed.pop(-1)
    self._shadowed.pop() -> misspelt
    self._shadowed.clear() -> None
"""


def test_only_a_harmful_mutant_counts_as_killed(tmp_path, capfd):
    (sample := tmp_path / "sample.txt").write_text(SAMPLE)
    # A fork spares importing TVM again.
    command = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(main(["-v", "--catalogue", str(sample)]))
    )
    command.start()
    command.join()
    lines = re.findall(r"(?m)^(\w+) .* -> (.*)", capfd.readouterr().out)
    verdicts = {new: status for status, new in lines}
    assert verdicts == {
        "{}": "killed",
        "self._shadowed.pop(-1)": "survived",
        "misspelt": "error",
        "None": "error",
    }
    assert command.exitcode == 1
