"""Calls and names that look like identities, or like chains of layouts, and have to stay."""

import pytest
from tvm import relax

from relax_cse import ElideLayouts, EliminateIdentities, OrderOperands, declare
from tests.passes.snippets import (
    DEVICES,
    assert_unchanged,
    branches,
    count_after,
    dataflow,
    function,
    private,
    program,
)

PASS = EliminateIdentities()
SEAL = 'R.func_attr({"Composite": "demo"})'
WHOLE = f"R.strided_slice(e, [0], [0], [{2**63 - 1}])"

CALLS = [
    "R.repeat(v, 2)",
    "R.concat((u, v))",
    "R.strided_slice(x, [0], [1], [9])",
    "R.strided_slice(x, [0], [0], [9], [2])",
    "R.strided_slice(x, [0], [0], [9], assume_inbound=True)",
    "R.logical_not(R.logical_not(i))",
    "R.logical_and(i, R.const(1))",
    "R.negative(R.negative(c))",
    'R.subtract(x, R.full((4,), R.const(0), "float32"))',
    "R.multiply(R.tile(x, [8]), R.const([1.0, 2.0] + [1.0] * 30))",
]


@pytest.mark.parametrize("call", CALLS)
def test_call_stays(call):
    assert_unchanged(PASS, program(f"return R.sum({call})"))


def test_ones_that_numpy_cannot_read_are_not_guessed_at():
    mod = program(
        'return R.sum(q * R.const([1.0] * 4, "bfloat16"))', q='R.Tensor((4,), "bfloat16")'
    )
    assert_unchanged(PASS, mod)


def test_operand_does_not_stand_in_for_a_result_on_a_named_device():
    placed = 'R.Tensor((4,), "bool", "llvm:1")'
    assert_unchanged(PASS, program("return R.sum(R.where(q, x, x))", beside=DEVICES, q=placed))


def test_exempt_op_is_not_seen_through():
    mod = program("return R.sum(R.multiply(x, R.ones_like(x)))")
    assert_unchanged(EliminateIdentities(exempt=["relax.ones_like"]), mod)


def test_constant_that_another_function_writes_is_not_ones():
    spoil = private("spoil()", "write(R.const([1.0] * 4))", "return ()")
    assert_unchanged(PASS, program("return R.sum(x * R.const([1.0] * 4))", beside=spoil))


def test_cast_of_an_inline_call_keeps_its_check():
    mod = program("a = R.match_cast(R.maximum(v, v), V); return R.sum(x)")
    assert_unchanged(PASS, mod)


def test_cast_of_an_inline_call_is_not_reordered_away():
    mod = program("e = R.exp(u); a = R.match_cast(R.add(e, v), V); return R.sum(a)")
    cast = OrderOperands()(mod)["main"].body.blocks[0].bindings[1]
    assert type(cast) is relax.MatchCast and [each.name for each in cast.value.args] == ["v", "e"]


def test_a_scalar_that_is_bound_does_not_become_inline():
    result = PASS(program("return R.multiply(x, R.reshape(R.const(0.0), ()))"))
    assert type(result["main"].body.blocks[0].bindings[-1].value.args[1]) is relax.Var


def closure(prelude, body):
    return [prelude, function("f()", body), "return f"]


STAYS = {
    "a field in a sealed function": [SEAL, "e = (x, y); return R.exp(e[0])"],
    "a field that is an inline scalar": ["e = (R.const(0.0),); return R.multiply(x, e[0])"],
    "a field that is a local of a block": [
        dataflow("h = R.exp(x); e = (h,)", "e"),
        "return R.sum(e[0])",
    ],
    "a field that is killed": ["h = R.exp(x); e = (h,); _ = R.vm.kill_object(h); return e[0]"],
    "fields of two tuples": ["e = R.split(R.concat((x, y)), 2); r = (pair[0], e[1]); return r"],
    "an if with two values": [branches("r = x", "r = y"), "return r"],
    "an if with an effect": [branches("R.print(x); r = x", "r = x"), "return r"],
    "an alias of the function around it": [
        function("f(p: V) -> V", "g = f", "h = f(p)", "return g(h)"),
        "return f(x)",
    ],
    "an alias of a shape that a closure's types name": [
        "e = dims",
        function('f(p: R.Tensor(e, "float32"))', "return R.sum(p)"),
        "return f(R.reshape(v, e))",
    ],
    "a block's output of a recomputation": [dataflow("a_cp = R.exp(x); e = a_cp", "e"), "return e"],
    "a block's output of a whole slice": [
        dataflow(f"e = R.exp(s); a = {WHOLE}", "a"),
        "return R.sum(a)",
    ],
    "a whole slice that a closure uses": closure(f"e = R.exp(s); a = {WHOLE}", "return R.sum(a)"),
    "a round trip into a closure": closure("e = R.negative(x)", "return R.sum(R.negative(e))"),
    "a field of a captured tuple": closure("e = (x, y)", "return R.sum(e[0])"),
    "a concat of a captured tuple": closure("e = (x,)", "return R.sum(R.concat(e))"),
    "a tuple of captured fields": closure("e = pair[0]; h = pair[1]", "r = (e, h); return r"),
}


@pytest.mark.parametrize("name", STAYS)
def test_binding_stays(name):
    assert_unchanged(PASS, program(*STAYS[name]))


@pytest.mark.parametrize(
    "lines",
    [
        "e = f()[0]",
        "h = f()\n" + branches("e = h[0]", "e = y"),
        "e = R.invoke_pure_closure(anything, (), ty_args=V)",
    ],
    ids=["field", "if", "invoked"],
)
def test_widening_cast_of_what_comes_from_a_closure_stays(lines):
    closure = function("f()", "return (R.exp(x),)")
    casts = "a = R.match_cast(e, VAGUE); b = R.match_cast(a, V); return R.abs(b)"
    assert count_after(PASS, program(closure, lines, casts), "R.match_cast") == 2


CHAINS = {
    "to an unknown shape": ["return R.sum(R.reshape(R.flatten(w), dims))"],
    "from an unknown shape": ["return R.sum(R.reshape(R.reshape(v, (2, 2)), (4,)))"],
    "through a cast": [
        "h = R.reshape(s, (1, n)); e = R.match_cast(h, R.Tensor((1, m), 'float32'))",
        "return (z, R.sum(R.reshape(e, (m, 1))))",
    ],
    "whose source is written": [
        "e = R.exp(x); h = R.broadcast_to(e, (2, 4)); write(e)",
        "return R.sum(R.broadcast_to(h, (3, 2, 4)))",
    ],
    "whose source is out of scope": [
        dataflow("e = R.exp(w); h = R.flatten(e)", "h"),
        "return R.sum(R.reshape(h, (3, 2)))",
    ],
}


@pytest.mark.parametrize("name", CHAINS)
def test_chain_stays(name):
    assert_unchanged(ElideLayouts(), program(*CHAINS[name]))


def test_only_axes_of_size_one_are_added_to_an_empty_tensor():
    line = "e = R.expand_dims(q, 2); return R.exp(R.reshape(e, R.shape([0, n, 3])))"
    mod = program(line, q='R.Tensor((0, n), "float32")')
    assert count_after(ElideLayouts(), mod, "R.expand_dims") == 0


def test_operands_keep_their_order_in_a_sealed_function():
    assert_unchanged(OrderOperands(), program(SEAL, "return R.add(y, x)"))


def test_op_that_is_declared_commutative_may_take_one_operand():
    declare("relax.exp", deterministic=True, commutative=True)
    assert_unchanged(OrderOperands(), program("return R.exp(x)"))
