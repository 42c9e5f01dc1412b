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
        assert well_formed.diagnostic(Program(mod)) is None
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
    assert (well_formed.diagnostic(Program(mod)) is None) == (fault == "none")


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
    found = well_formed.diagnostic(*(Program(tvm.IRModule({"main": each})) for each in (new, old)))
    assert (found is None) == (change == "adds a call")
    if found is None:
        shown = "".join(each.script() for each in checked)
        assert "R.cos" in shown and "R.sin" not in shown


X, PAIR = relax.Var("x", V), relax.Var("pair", relax.TupleType([V, V]))
K = tvm.tirx.Var("k", "int64")
SIZED = relax.TensorType([K], "float32")


def bound(value, ty=None):
    return relax.VarBinding(relax.Var("a", ty or value.ty), value)


def function(*bindings, like=None, result=X, body_ty=V, block=relax.BindingBlock, **head):
    """Unless `head` says otherwise, it has the very parameters and attributes of `like`."""
    like = like or relax.Function([X, PAIR], X)
    head = {"params": like.params, "attrs": like.attrs, "is_pure": like.is_pure} | head
    body = relax.SeqExpr([block(bindings)] if bindings else [], result)
    made = relax.Function(body=body, ret_ty=V, **head)
    if body_ty is not None:
        ffi.set_type(body, body_ty)
    return made


def is_refused(functions, passed=None):
    mod = tvm.IRModule(functions)
    assert not relax.analysis.check_well_formed(mod)
    return well_formed.diagnostic(Program(mod), passed) is not None


EXP = bound(call("relax.exp", V, X))
DEFINES = relax.MatchCast(relax.Var("defines", SIZED), X, SIZED)
NAMES = bound(call("relax.broadcast_to", SIZED, relax.const(1.0), SIZED.shape))
FIELD = relax.TupleGetItem(PAIR, 0)
FAULTS = {
    "a body with no type": lambda: function(EXP, body_ty=None),
    "a result that is a nested call": lambda: function(result=call("relax.exp", V, EXP.value)),
    "a symbol before its cast": lambda: function(NAMES, DEFINES),
    "a field of another type": lambda: function(bound(FIELD, SIZED)),
    "a field cast to an undefined size": lambda: function(
        relax.MatchCast(relax.Var("a", V), FIELD, relax.TensorType([K * 2], "float32"))
    ),
    "a field of an inline tuple": lambda: function(
        bound(relax.TupleGetItem(relax.Tuple([EXP.value]), 0))
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_slices_miss_no_fault_of_a_whole_function(name):
    assert is_refused({"main": FAULTS[name]()})


def test_slices_miss_no_fault_of_a_whole_module():
    param = relax.Var("other", V)
    defines_too = relax.MatchCast(relax.Var("defines", SIZED), param, SIZED)
    other = function(defines_too, params=[param], result=param)
    assert is_refused({"main": function(DEFINES), "other": other})
    assert is_refused({"main": function(EXP).with_attr("global_symbol", "another")})


PRINT = bound(call("relax.print", relax.TupleType([]), tvm.ir.StringImm("")))
SIZES = relax.Var("sizes", relax.ShapeType([K]))
FORCED = tvm.ir.make_node("ir.DictAttrs", **{"relax.force_pure": True})

# A function that passes, and what a pass makes of it that spoils a call which it leaves alone.
CHANGES = {
    "drops a cast": ([DEFINES, NAMES], {}, [NAMES], {}),
    "drops a parameter": ([NAMES], {"params": [X, SIZES]}, [NAMES], {"params": [X]}),
    "drops force_pure": ([PRINT], {"attrs": FORCED}, [PRINT], {"attrs": function().attrs}),
    "calls it pure": ([PRINT], {"is_pure": False}, [PRINT], {"is_pure": True}),
    "opens a block": ([PRINT], {"is_pure": False}, [PRINT], {"block": relax.DataflowBlock}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_call_that_has_passed_is_checked_again_if_a_pass(name):
    old_bindings, old_head, bindings, head = CHANGES[name]
    old = function(*old_bindings, **old_head)
    passed = Program(tvm.IRModule({"main": old}))
    assert well_formed.diagnostic(passed) is None
    assert is_refused({"main": function(*bindings, like=old, **head)}, passed)
