"""Writes and effects that reach a pair of twins by a long road. In each, `b` repeats `a`."""

import pytest
import tvm
from tvm import relax

from relax_cse import Reason, declare
from tests.passes.snippets import branches, dataflow, function, kernel, private, program
from tests.support.script import apply

ONES = "R.const([1.0] * 4)"
SPOIL = private("spoil(p: V, q: V) -> V", "write(q)", "return p")
OPAQUE = kernel("opaque", 'T.call_extern("int32", "f", A.data)')
VIEW = 't = R.call_pure_packed("view", ty_args=V)'
POKE = 'R.call_packed("poke")'
CACHE = "vm.builtin.attention_kv_cache"


def reason(mod, **options):
    (found,) = (each.reason for each in apply(mod, **options)[1] if each.variable == "b")
    return found


def road(between, before="t = R.negative(x)", beside="", **params):
    return before, between, beside, params


ROADS = {
    "unknown code, to a parameter": road(POKE, "t = x"),
    "unknown code, to its second argument": road('R.call_packed("mystery", R.sin(y), t)'),
    "pure code that takes an object": road('r = R.call_pure_packed("f", anything, t, ty_args=V)'),
    "a function that is a parameter": road("r = f(t)", f="R.Callable((V,), V, True)"),
    "a closure that a branch chose": road(
        "r = g()",
        "t = R.negative(x)\n"
        + function("f() -> V", "write(t)", "return y", pure=False)
        + branches("g = f", "g = f"),
    ),
    "a capture of a made closure": road(
        "f = R.make_closure(Module.spoil, (t,)); r = R.invoke_closure(f, (y,), ty_args=V)",
        beside=SPOIL,
    ),
    "a kernel that calls out, to hidden state": road(
        "r = R.call_tir(Module.opaque, (R.sin(y),), V)", VIEW, OPAQUE
    ),
    "a kernel that calls out, to a parameter": road(
        "r = R.sin(y); Module.opaque(r, r)", "t = x", OPAQUE
    ),
    "a kernel that has kept its argument": road(POKE, "t = R.sin(x); Module.opaque(t, t)", OPAQUE),
    "a callee that has kept its argument": road(
        POKE,
        "t = R.sin(x); r = Module.lend(t)",
        private("lend(p: V)", 'R.call_packed("keep", p)', "return R.shape([1])"),
    ),
    "a callee that has kept its result": road(
        POKE,
        "t = Module.make(x)",
        private("make(p: V)", 'r = R.sin(p); R.call_packed("keep", r)', "return r"),
    ),
    "a callee, to an equal constant": road(
        "r = Module.spoil()", f"t = {ONES}", private("spoil()", f"write({ONES})", "return ()")
    ),
    "an append to a cache that is made here": road(
        f'r = R.call_pure_packed("{CACHE}_append", cache, x, ty_args=R.Any)',
        f'cache = R.call_pure_packed("{CACHE}_create", x, ty_args=R.Any)\n'
        f't = R.call_pure_packed("{CACHE}_view", cache, ty_args=V)',
    ),
    "a view of unknown size": road("write(e)", "e = R.sin(v); t = R.reshape(e, (4,))"),
    "a view of unknown dtype": road(
        "write(e)", 'e = R.negative(q); t = R.astype(e, "float32")', q="R.Tensor((4,))"
    ),
    "a view by a neutral scalar": road("write(e)", "e = R.sin(x); t = R.add(e, T.float32(0))"),
}


@pytest.mark.parametrize("name", ROADS)
def test_operand_is_written(name):
    before, between, beside, params = ROADS[name]
    lines = before, "a = R.exp(t)", between, "b = R.exp(t)", "return (a, b)"
    assert reason(program(*lines, beside=beside, **params)) is Reason.OPERAND_WRITTEN


def test_if_reads_what_an_if_within_it_names():
    inner = branches("q = R.exp(t)", "q = R.sin(y)", "d")
    a, b = (branches(f"{inner}{name} = R.abs(q)", f"{name} = R.cos(y)") for name in "ab")
    mod = program("t = R.negative(x)", a, "write(t)", b, "return (a, b)")
    assert apply(mod)[0].same_as(mod)


def test_declared_state_shows_in_earlier_results():
    declare("view", deterministic=False)
    mod = program(VIEW, "a = R.exp(t)", VIEW.replace("t =", "r ="), "b = R.exp(t)", "return (a, b)")
    assert reason(mod) is Reason.OPERAND_WRITTEN


def test_result_of_an_in_place_call_is_its_target():
    declare("f", deterministic=True)
    mod = program(
        'e = R.sin(x); t = R.call_inplace_packed("f", e, inplace_indices=[0], ty_args=V)',
        "a = R.exp(t); write(e); b = R.exp(t)",
        "return (a, b)",
    )
    assert reason(mod) is Reason.OPERAND_WRITTEN


def test_custom_op_that_is_marked_impure_may_write():
    tvm.ir.register_op_attr(name := "test.impure", "FPurity", False)
    tvm.ir.register_op_attr(name, "FInferType", lambda call, _: call.args[0].ty)
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([4], "float32"))
    with builder.function("main", [x], pure=False):
        a = builder.emit(relax.op.exp(x))
        builder.emit(relax.Call(name, [x]))
        builder.emit_func_output([a, builder.emit(relax.op.exp(x), "b")])
    assert reason(builder.get()) is Reason.OPERAND_WRITTEN


@pytest.mark.parametrize(
    "line",
    ["{} = Module.read(e)", branches("{0} = Module.read(e)", "{0} = e", "go")],
    ids=["callee", "if"],
)
def test_body_may_hold_a_constant_that_is_written(line):
    mod = program(
        "e = R.sin(x); go = R.logical_not(c)",
        *(line.format("a"), f"write({ONES})", line.format("b"), "return (a, b)"),
        beside=private("read(p: V)", f"return R.add(p, {ONES})", pure=True),
    )
    assert reason(mod) is Reason.OPERAND_WRITTEN


@pytest.mark.parametrize("count", [2, 66])
def test_any_field_of_a_tuple_may_be_the_one_that_is_written(count):
    names = [f"e{each}" for each in range(count)]
    made = [f"{name} = R.sum(x); write({name})" for name in names]
    stack = f"R.stack(({', '.join(names)}))"
    mod = program(*made, f"a = {stack}; write(e1); b = {stack}", "return (a, b)")
    assert reason(mod) is Reason.OPERAND_WRITTEN


@pytest.mark.parametrize(
    "code",
    [
        "write(x)\n" + branches("r = y", "b = R.exp(x); r = R.sin(b)"),
        branches("write(x); r = y", "write(x); b = R.exp(x); r = R.sin(b)"),
    ],
    ids=["ahead of the if", "in both branches"],
)
def test_only_the_other_branch_is_passed_over(code):
    assert reason(program("a = R.exp(x)", code, "return (a, r)")) is Reason.OPERAND_WRITTEN


def test_output_of_a_block_is_as_old_as_the_local_that_it_names():
    declare("f", deterministic=True)
    lines = 'a = R.exp(x); r = R.call_inplace_packed("f", x, inplace_indices=[0], ty_args=V); e = a'
    mod = program(dataflow(lines, "e"), "b = R.exp(x)", "return (e, b)")
    assert reason(mod) is Reason.OPERAND_WRITTEN


CALLEES = {
    "it is given a view of hidden state": (
        'a = R.exp(p); r = R.call_pure_packed("update", ty_args=V); b = R.exp(p); return (a, b)',
        f"{VIEW}; r = Module.work(t)",
        Reason.OPERAND_WRITTEN,
    ),
    "both it and its caller write": (
        "t = R.sin(p); a = R.exp(t); write(t); b = R.exp(t); R.print(a, b); return t",
        "r = Module.work(x); write(r)",
        Reason.OPERAND_WRITTEN,
    ),
    "its result may be a view of what the caller writes": (
        "a = R.flatten(p); b = R.flatten(p); return (a, b)",
        "r = Module.work(x); write(x)",
        Reason.RESULT_WRITTEN,
    ),
    "unknown code is handed it": (
        "a = R.exp(p); b = R.exp(p); return (a, b)",
        'r = R.call_packed("mystery", Module.work, ty_args=V)',
        Reason.RESULT_WRITTEN,
    ),
}


@pytest.mark.parametrize("name", CALLEES)
def test_twins_in_a_callee(name):
    body, call, expected = CALLEES[name]
    assert reason(program(call, "return r", beside=private("work(p: V)", body))) is expected


MADE = "R.make_closure(Module.spoil, (b,))"


@pytest.mark.parametrize(
    "closure",
    [
        f"f = {MADE}",
        'f = R.make_closure(R.ExternFunc("mystery"), (b,))',
        function("f()", f"return {MADE}"),
        function("f()", function("g()", "write(b)", "return b", pure=False), "return g"),
    ],
    ids=["made", "made of unknown code", "that makes one", "that returns one"],
)
def test_closure_that_is_returned_may_write(closure):
    mod = program("a = R.exp(x); b = R.exp(x)", closure, "return (a, f)", beside=SPOIL)
    assert reason(mod) is Reason.RESULT_WRITTEN


def cycle(direct, body):
    """Two functions that call each other. Only the one named `direct` has `body` in it."""
    other = {"even": "odd", "odd": "even"}[direct]
    signature = "{}(p: V, go: FLAG) -> V"
    recursion = branches(f"r = Module.{other}(R.sin(p), go)", body, "go")
    return other, (
        private(signature.format(direct), recursion, "return r", pure=True)
        + private(signature.format(other), f"return Module.{direct}(p, go)", pure=True)
    )


@pytest.mark.parametrize("direct", ["even", "odd"])
def test_random_draw_is_found_through_mutual_recursion(direct):
    other, functions = cycle(direct, "r = R.exp(R.nn.dropout(p)[0])")
    twins = f"a = Module.{other}(x, c); b = Module.{other}(x, c); return (a, b)"
    assert reason(program(twins, beside=functions)) is Reason.RANDOM


@pytest.mark.parametrize("direct", ["even", "odd"])
def test_alias_is_found_through_mutual_recursion(direct):
    other, functions = cycle(direct, "r = p")
    lines = f"a = R.exp(x); b = R.exp(x); r = Module.{other}(b, c); write(r); return (a, r)"
    assert reason(program(lines, beside=functions)) is Reason.RESULT_WRITTEN


DRAW = kernel("draw", 'T.call_packed("tvm.contrib.random.normal", 0, 1, B.data)')


@pytest.mark.parametrize(
    ("call", "beside", "exempt", "expected"),
    [
        ("R.call_tir(Module.draw, (x,), V)", DRAW, [], Reason.RANDOM),
        ("Module.marked(x)", private("marked(p: V)", "return R.exp(p)"), [], Reason.IMPURE),
        (
            'R.call_pure_packed("vm.builtin.copy", x, ty_args=V)',
            "",
            ["relax.call_pure_packed"],
            Reason.EXEMPT,
        ),
    ],
    ids=["kernel that draws", "callee marked impure", "exempt convention"],
)
def test_call_runs_twice(call, beside, exempt, expected):
    mod = program(f"a = {call}; b = {call}; return (a, b)", beside=beside)
    assert reason(mod, exempt=exempt) is expected
