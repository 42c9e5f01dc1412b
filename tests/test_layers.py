import pathlib
import re

import relax_cse

LAYERS = ["ir", "analysis", "passes", "pipeline", "backend", "cli"]


def test_imports_go_one_way():
    root = pathlib.Path(relax_cse.__file__).parent
    assert {path.parent.name for path in root.glob("*/__init__.py")} == set(LAYERS)
    for index, layer in enumerate(LAYERS):
        for path in (root / layer).glob("*.py"):
            imported = re.findall(r"(?m)^ *(?:from|import) relax_cse\.?(\w*)", path.read_text())
            # Only the last layer may import the package itself, which imports all the others.
            allowed = LAYERS[: index + 1] + [""] * (layer == LAYERS[-1])
            assert set(imported) <= set(allowed), path
