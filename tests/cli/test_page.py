import html
import pathlib
import re

from tvm import relax

import relax_cse
from relax_cse.cli.render import page
from tests.conformance.test_conformance import CASES, load


def rows(text):
    """By id, the class and the inside of each line."""
    found = re.findall(r'<div id="(\w+)" class="line (\w*)"[^>]*>(.*?)</div>', text)
    return {name: (kind, inside) for name, kind, inside in found}


def render(mod, **options):
    return page.render("model", mod, *relax_cse.optimize(mod, **options))


def test_merges_link_to_their_survivors_and_refusals_give_their_reasons(run):
    assert run("optimize", "twins.py", "--html", "r.html").status == 0
    text = pathlib.Path("r.html").read_text()
    lines = rows(text)
    (merged,) = [inside for kind, inside in lines.values() if kind == "merged"]
    assert merged.startswith("b = exp(x)")
    survivor = re.search(r'href="#(a\d+)"', merged)[1]
    assert lines[survivor][1].startswith("a = exp(x)")
    kept = [inside for kind, inside in lines.values() if kind == "kept"]
    assert len(kept) == 2 and all("is an output" in inside for inside in kept)
    assert "7 → 6" in text and "2 → 1" in text
    assert not re.search(r"https?:|src=|<script|<link|url\(", text)


def test_names_are_escaped_and_namesakes_are_told_apart():
    name = '<img src=x onerror="alert(1)">'
    builder, x = relax.BlockBuilder(), relax.Var(name, relax.TensorType([4], "float32"))
    with builder.function(name, [x]):
        values = []
        for op in relax.op.sin, relax.op.exp, relax.op.cos, relax.op.exp:
            values.append(relax.Var(name, x.ty))
            builder.emit_normalized(relax.VarBinding(values[-1], builder.normalize(op(x))))
        builder.emit_func_output(relax.op.concat(values))
    mod = builder.get()
    text = page.render(name, mod, *relax_cse.optimize(mod))
    assert "<img" not in text and html.escape(name) in text
    lines = rows(text)
    ((place, merged),) = [(key, line[1]) for key, line in lines.items() if line[0] == "merged"]
    assert "= cos(" in lines[f"b{int(place[1:]) - 1}"][1]
    assert "= exp(" in lines[re.search(r'href="#(a\d+)"', merged)[1]][1]


def test_every_kind_of_binding_is_listed():
    for name in list(CASES)[::2]:
        mod = load(name)
        _, report = relax_cse.PassManager([]).run(mod)
        shown = rows(render(mod, disable=["FoldConstants"]))
        listed = [line for key, (_, line) in shown.items() if key[0] == "b"]
        calls = sum(report.calls_before.values())
        assert sum(" = " in line for line in listed) >= calls, name
