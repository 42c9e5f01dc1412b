import pathlib
import re
import runpy

import pytest

from tests.support.modes import LONG

ROOT = pathlib.Path(__file__).parents[1]


def test_first_pass(capsys):
    runpy.run_path(str(ROOT / "tutorials" / "first_pass.py"))
    printed = capsys.readouterr().out
    assert re.findall(r"(?m)^  a.*: +(\d)$", printed) == ["4", "3", "1"]
    assert "same bits" in printed


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=[LONG] if path.stem == "generating_text" else [])
        for path in sorted((ROOT / "tutorials").glob("*.py"))
    ],
)
def test_each_tutorial_meets_its_own_assertions(name, capsys):
    if name == "from_pytorch":
        pytest.importorskip("torch")
    runpy.run_path(str(ROOT / "tutorials" / f"{name}.py"))
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/optimize.md", "docs/pipeline.md", "docs/rules.md"]
)
def test_examples_in_the_manual_run(page):
    names = runpy.run_path(str(ROOT / "tutorials" / "first_pass.py"))
    scope = {"mod": names["training"]}
    examples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())
    for example in examples:
        exec(example, scope)
    assert examples and not scope["mod"].same_as(names["training"])
