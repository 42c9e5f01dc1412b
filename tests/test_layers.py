"""The shape of the package, as docs/architecture.md gives it."""

import ast
import graphlib
import importlib.util
import pathlib
import re

import pytest
import tvm

import relax_cse
from relax_cse.cli import catalogue

ROOT = pathlib.Path(__file__).parent.parent
LAYERS = [
    "support",
    "artifact",
    "runtime",
    "ir",
    "sizes",
    "ops",
    "analysis",
    "rewrite",
    "rules",
    "passes",
    "pipeline",
    "frontend",
    "backend",
    "check",
    "cli",
]
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "relax_cse").rglob("*.py")
}
NODES = {name: [*ast.walk(ast.parse(path.read_text()))] for name, path in PATHS.items()}


def layer(module):
    """The files at the top gather the public names, so only the command may import them."""
    name = [*module.split("."), ""][1]
    return name if name in LAYERS else "cli"


def imported(nodes, package):
    """The modules of ours that these statements name, at any depth and however spelled."""
    found = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            found |= {name if name in PATHS else base for name in names}
    return found & PATHS.keys()


IMPORTS = {
    name: imported(NODES[name], ".".join(path.parent.relative_to(ROOT).parts))
    for name, path in PATHS.items()
}


@pytest.mark.parametrize(
    "statement",
    [
        "import relax_cse.cli.main as m",
        "from relax_cse.cli import main",
        "from relax_cse import cli",
        "from relax_cse import build",
        "from .. import cli",
        "def late():\n    from ..cli.main import main",
    ],
)
def test_each_spelling_of_an_import_is_seen(statement):
    assert [*map(layer, imported(ast.walk(ast.parse(statement)), "relax_cse.ir"))] == ["cli"]


def test_imports_go_one_way():
    assert {path.parent.name for path in ROOT.glob("relax_cse/*/__init__.py")} == set(LAYERS)
    backwards = [
        (name, other)
        for name, others in IMPORTS.items()
        for other in others
        if LAYERS.index(layer(other)) > LAYERS.index(layer(name))
    ]
    assert backwards == []


def test_imports_form_no_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_lists_of_ops_are_in_the_table_of_facts():
    """A pattern of one rule has up to three ops. More than that share a property."""
    known = set(tvm.ir.Op.list_op_names())

    def ops(node):
        """Those in a string of nothing but ops, or in the strings that `node` lists."""
        if not isinstance(node, ast.Constant):
            parts = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.Constant))
            return set().union(*map(ops, parts))
        names = {"relax." + word.removeprefix("relax.") for word in str(node.value).split()}
        return names if names <= known else set()

    listing = {name for name, nodes in NODES.items() if any(len(ops(n)) > 3 for n in nodes)}
    # The ops of torch share their names, and a rule is about the ops that it names.
    listing -= {name for name in listing if layer(name) in ("frontend", "rules")}
    # A reference must share nothing with what it judges.
    listing -= {name for name in listing if name.startswith("relax_cse.check.rules")}
    assert listing == {"relax_cse.ops.table"}


def readers(pattern):
    """The modules that read an attribute whose path ends in `pattern`."""
    return {
        name
        for name, nodes in NODES.items()
        for node in nodes
        if isinstance(node, ast.Attribute)
        and re.search(rf"\b({pattern})$", f"{getattr(node.value, 'attr', '')}.{node.attr}")
    }


def test_only_ir_takes_nodes_apart():
    found = readers("true_branch|false_branch|tuple_value|__chandle__|__tvm_ffi_type_info__")
    assert {*map(layer, found)} == {"ir"}


def test_passes_leave_scopes_to_the_walk():
    found = readers(r"scope\.(function|parent|end)")
    assert "relax_cse.ir.walk" in found
    assert {name for name in found if layer(name) == "passes"} == set()


def test_public_names_are_those_that_the_docs_describe():
    text = (ROOT / "docs/api.md").read_text()
    index, _, rest = text.partition("\n## ")
    described = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|.*", index)))
    described += re.findall(r"(?m)^## `(\w+)`$", f"## {rest}")
    assert sorted(described) == sorted(relax_cse.__all__)
    assert {name for name in vars(relax_cse) if name[0] != "_"} - {*LAYERS} <= {*described}
    assert all(hasattr(relax_cse, name) for name in described)


def test_the_command_knows_every_public_pass():
    returns = {
        name: getattr(getattr(relax_cse, name), "__annotations__", {}).get("return")
        for name in relax_cse.__all__
    }
    assert {name for name in returns if returns[name] is tvm.transform.Pass} == {*catalogue.OURS}


def test_only_the_engine_changes_a_function():
    """Everything else goes through a rule's result, or the verbs of `Editor`."""
    outside = {name for name in PATHS if layer(name) not in ("ir", "rewrite")}
    assert not {name for name in outside if "relax_cse.ir.write" in IMPORTS[name]}
    assert not readers(r"_?context|draft\.(replace|rebind)") & outside - {
        "relax_cse.pipeline.recorder"
    }
    change = re.compile(
        r"\bEdits\(|edits\.\w+(\[[^]]*\] =| \|?= |\.(add|update|pop|clear|setdefault|remove)\()"
    )
    assert not {name for name in outside if change.search(PATHS[name].read_text())}


def test_what_a_bundle_holds_imports_only_itself():
    held = {name for name in PATHS if layer(name) in ("artifact", "runtime")}
    support = {"relax_cse.support.arguments", "relax_cse.support.errors"}
    assert set().union(*(IMPORTS[name] for name in held | support)) <= held | support
    assert not [name for name in held | support if "from relax_cse" in PATHS[name].read_text()]
