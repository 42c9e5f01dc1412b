"""Checking a function in slices gives TVM's own verdict, without TVM seeing it whole."""

import pytest
import tvm
from tvm import relax

from relax_cse.ir import ffi
from relax_cse.ir.program import Program
from relax_cse.pipeline import well_formed
from tests.conformance.test_conformance import CASES, load
from tests.support.random_programs import random_module

V = relax.TensorType([4], "float32")


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    """Slices every function, one binding at a time, and lists what TVM is shown."""
    shown, real = [], relax.analysis.well_formed
    monkeypatch.setattr(well_formed, "FEW", -1)
    monkeypatch.setattr(well_formed, "SLICE", 1)
    monkeypatch.setattr(relax.analysis, "well_formed", lambda x: (shown.append(x), real(x)))
    return shown


def test_slices_acquit_what_is_well_formed(checked):
    modules = {name: load(name) for name in CASES} | {n: random_module(n, True) for n in range(20)}
    for name, mod in modules.items():
        assert well_formed.complaint(Program(mod)) is None
        assert not any(mod.same_as(each) for each in checked), name


def call(op, ty, *args):
    return ffi.call_of(op)(ty, *args)


def faulty(fault):
    x, pair = relax.Var("x", V), relax.Var("pair", relax.TupleType([V, V]))
    local, a = relax.DataflowVar("local", V), relax.Var("a", V)
    odd = relax.TensorType([tvm.tirx.Var("k", "int64")], "float32")
    ints = relax.TensorType([4], "int32")
    stranger = tvm.ir.GlobalVar("stranger")
    ffi.set_type(stranger, relax.FuncType([V], V))
    field = relax.TupleGetItem(pair, 0)
    var, value = {
        "none": (relax.Var("b", V), call("relax.exp", V, a)),
        "local out of scope": (relax.Var("b", V), call("relax.exp", V, local)),
        "local outside a block": (relax.DataflowVar("b", V), field),
        "undefined symbol": (relax.Var("b", odd), call("relax.ones", odd, odd.shape)),
        "wrong type": (relax.Var("b", ints), call("relax.exp", ints, a)),
        "nested call": (relax.Var("b", V), call("relax.exp", V, call("relax.exp", V, a))),
        "unknown global": (relax.Var("b", V), ffi.make_call(V, stranger, [a], None, [], None)),
        "impure call": (
            relax.Var("b", V),
            ffi.make_call(V, relax.ExternFunc("f"), [a], None, [V], None),
        ),
    }[fault]
    first = [relax.VarBinding(local, call("relax.exp", V, x)), relax.VarBinding(a, local)]
    blocks = [relax.DataflowBlock(first), relax.BindingBlock([relax.VarBinding(var, value)])]
    body = relax.SeqExpr(blocks, a)
    ffi.set_type(body, V)
    return tvm.IRModule({"main": relax.Function([x, pair], body)})


@pytest.mark.parametrize(
    "fault",
    """none, local out of scope, local outside a block, undefined symbol, wrong type, nested call,
    unknown global, impure call""".replace("\n    ", " ").split(", "),
)
def test_slices_miss_no_fault(fault):
    mod = faulty(fault)
    assert relax.analysis.check_well_formed(mod) == (fault == "none")
    assert (well_formed.complaint(Program(mod)) is None) == (fault == "none")


@pytest.mark.parametrize("change", ["adds a call", "ends the block early"])
def test_after_a_pass_only_what_changed_is_shown_but_scopes_still_count(checked, change):
    x = relax.Var("x", V)
    local, a, b = relax.DataflowVar("local", V), relax.Var("a", V), relax.Var("b", V)
    first, second, third = (
        relax.VarBinding(var, call(op, V, arg))
        for var, op, arg in [(local, "relax.exp", x), (a, "relax.sin", local), (b, "relax.cos", a)]
    )
    old = relax.Function([x], relax.SeqExpr([relax.DataflowBlock([first, second])], a), V)
    runs = [[first, second, third]] if change == "adds a call" else [[first], [second]]
    body = relax.SeqExpr([*map(relax.DataflowBlock, runs)], a)
    new = ffi.function_like(old, old.params, body, V, V)
    found = well_formed.complaint(*(Program(tvm.IRModule({"main": each})) for each in (new, old)))
    assert (found is None) == (change == "adds a call")
    if found is None:
        shown = "".join(each.script() for each in checked)
        assert "R.cos" in shown and "R.sin" not in shown
