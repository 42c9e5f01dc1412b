"""Each property can fail: a pass that breaks just that one is caught."""

import pytest
import tvm
import tvm_ffi
from tvm import relax

from tests.differential import properties
from tests.differential.properties import CSE, Subject
from tests.support.script import module

SOURCE = """
    @R.function(pure=False)
    def main(x: V, y: V):
        a = R.abs(x)
        b = R.abs(x)
        vague = R.match_cast(y, VAGUE)
        def f(p: V) -> V:
            return R.add(p, a)
        R.print(a)
        R.print(y)
        checked = R.match_cast(vague, R.Tensor((4,), "float32"))
        return (a, b, f(x))
"""


def edited(mod, *changes):
    """The source with some changes, and the parameters of `mod`."""
    text = SOURCE
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    main = module(text)["main"]
    same = dict(zip(main.params, mod["main"].params, strict=True))
    main = tvm_ffi.structural_map(main, (relax.Var, lambda var: same.get(var, var)))
    return tvm.IRModule({"main": main})


def check(monkeypatch, name, transform, source=SOURCE):
    monkeypatch.setitem(properties.PASSES, name, (transform, 1))
    Subject(module(source)).check(name)


def once(change):
    """A pass that changes its first input, and no later one."""
    changes = iter([change])
    return lambda mod: next(changes, lambda same: same)(mod)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("b = R.abs(x)", "b = R.negative(x)", "was result"),
        ("b = R.abs(x)", "b = a", "now share storage"),
        ("R.add(p, a)", "R.add(p, b)", "now captures"),
        ("R.print(a)\n        R.print(y)", "R.print(y)\n        R.print(a)", "was print"),
        ("R.print(y)", "w = R.abs(y)", "was print"),
        ("Tensor((4,)", "Tensor((5,)", "is failure"),
        ("(a, b, f(x))", "(a, b, f(x), a)", "the result type"),
    ],
)
def test_a_wrong_rewrite(monkeypatch, old, new, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check(monkeypatch, "wrong", once(lambda mod: edited(mod, (old, new))))


def test_no_rewrite_is_no_fault(monkeypatch):
    check(monkeypatch, "right", once(edited))


def test_a_check_that_no_longer_fails(monkeypatch):
    with pytest.raises(AssertionError, match="was failure"):
        check(monkeypatch, "wrong", once(edited), SOURCE.replace("Tensor((4,)", "Tensor((5,)"))


@pytest.mark.parametrize(
    ("name", "transform", "complaint"),
    [
        ("wrong", edited, "a second run"),
        ("wrong", lambda _: module(SOURCE), "the parameters changed"),
        (
            "wrong",
            lambda mod: mod.update_func(mod.get_global_var("main"), edited(mod)["main"]) or mod,
            "the input changed",
        ),
        (CSE, lambda mod: mod, "`b` stays, with no reason"),
    ],
)
def test_a_wrong_pass(monkeypatch, name, transform, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check(monkeypatch, name, transform)
