import io
import pathlib
import re
import sys
from typing import NamedTuple

import pytest

from relax_cse.cli.main import main

SAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "attention.py"
TWINS = """\
n = TypeVar("n")
@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((n, 4), "float32")):
        a = R.exp(x)
        b = R.exp(x)
        c = R.maximum(R.add(a, b), R.const([1.0, 2.0, 3.0, float("-inf")]))
        d = R.maximum(c, R.const("-inf", "float32"))
        e = R.sin(d)
        f = R.sin(d)
        return (e, f)
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs the command in this process, in an empty folder that holds `twins.py`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "twins.py").write_text(TWINS)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capfd.readouterr()
        try:
            status = main([*map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capfd.readouterr())

    return run


@pytest.fixture
def refused(run):
    """Runs a command that must give one error and no data, and returns the message."""

    def refused(*arguments, **options):
        status, out, err = run(*arguments, **options)
        assert (status, out) == (2, ""), err
        assert (
            len(re.findall(r"(?m)^relax-cse.*?: error: ", err)) == 1 and "Traceback" not in err
        ), err
        return err

    return refused
