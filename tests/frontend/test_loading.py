"""`load` itself: any format, in silence, with clear errors."""

import pathlib

import pytest

import relax_cse
from tests.cli.conftest import TWINS


def test_nothing_is_printed_and_shapes_are_fixed(capfd):
    noise = 'import os, sys\nprint(1)\nprint(2, file=sys.stderr)\nos.write(2, b"3")\n'
    (path := pathlib.Path("m.py")).write_text(noise + TWINS)
    assert [*relax_cse.load(path, {"x": [3, 4]})["main"].params[0].ty.shape] == [3, 4]
    print("after")
    assert capfd.readouterr() == ("after\n", "")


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
