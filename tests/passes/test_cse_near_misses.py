"""Values that differ in one small way, where no type and no rough key tells them apart."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax

from relax_cse import EliminateCommonSubexpr, declare
from relax_cse.analysis import constants
from relax_cse.analysis.numbering.terms import Incomparable, Interner, Terms
from relax_cse.ir import ffi
from tests.passes.snippets import (
    assert_unchanged,
    branches,
    count_after,
    function,
    program,
)
from tests.passes.test_cse_equality import constants_merge, merged
from tests.support.script import apply

PASS = EliminateCommonSubexpr()
DRAWN = 'R.ones((T.call_extern("int64", "rand"),), "float32")'


def ours(arguments, name="ours"):
    return f'R.call_pure_packed("{name}", {arguments}, ty_args=V)'


def pair(first, second, prelude="", **params):
    return first, second, prelude, params


PAIRS = {
    "inline zero": pair("R.multiply(x, R.const(0.0))", "R.multiply(x, e)", "e = R.const(0.0)"),
    "inline power": pair("R.power(x, R.const(3.0))", "R.power(x, e)", "e = R.const(3.0)"),
    "drawn size": pair(DRAWN, DRAWN),
    "sum of unknown rank": pair("R.sum(q)", "R.sum(q, axis=[])", q='R.Tensor(dtype="float32")'),
    "slice of unknown rank": pair(
        *(f"R.strided_slice(q, [{axis}], [0], [1])" for axis in "01"), q='R.Tensor(dtype="float32")'
    ),
    "string": pair(*(f'R.nn.pad(x, [1, 1], "{mode}")' for mode in ("reflect", "circular"))),
    "commutative callee": pair(ours("x, y"), ours("x, y", "theirs")),
    "scalar operator": pair(ours("q // 2"), ours("q % 2"), q="T.int64"),
    "scalar that wraps": pair(ours("q * 4 // 2 + 1"), ours("q * 2 + 1"), q="T.int64"),
    "width of a zero": pair(ours("q + q - q - q"), ours("0"), q="T.int32"),
    "dtype of equal bytes": pair(ours("R.const([0])"), ours("R.const([0.0])")),
    "shape of equal bytes": pair(ours("R.const([1, 2])"), ours("R.const([[1, 2]])")),
}


@pytest.mark.parametrize("name", PAIRS)
def test_pair_stays_apart(name):
    declare("ours", deterministic=True, commutative=True)
    declare("theirs", deterministic=True, commutative=True)
    first, second, prelude, params = PAIRS[name]
    mod = program(prelude, f"a = {first}; b = {second}; return (R.sum(a), R.max(b))", **params)
    assert merged(mod) == []


def calls_merge(*calls, params=()):
    """Whether two calls of a declared function merge. Each is its arguments and its attributes."""
    declare("ours", deterministic=True)
    builder, result = relax.BlockBuilder(), [relax.TensorType([4], "float32")]
    with builder.function("main", list(params)):
        for args, attrs in calls:
            attrs = attrs and tvm.ir.make_node("ir.DictAttrs", **attrs)
            args = [relax.ExternFunc("ours"), *args]
            last = builder.emit(relax.Call("relax.call_pure_packed", args, attrs, result))
        builder.emit_func_output(last)
    mod = builder.get()
    return not PASS(mod).same_as(mod)


@pytest.mark.parametrize(("other", "is_equal"), [(1, True), (2, False), (True, False)])
def test_attributes_in_a_dictionary(other, is_equal):
    assert calls_merge(([], {"key": 1}), ([], {"key": other})) == is_equal


def test_objects_with_hidden_state_equal_only_themselves():
    terms = Terms(Interner(), id, id)
    assert terms.number(tvm_ffi.convert(len)) != terms.number(tvm_ffi.convert(abs))
    with pytest.raises(Incomparable):
        terms.number(object())


def test_symbols_that_share_a_name():
    sizes = [relax.Var("n", "int64") for _ in range(2)]
    params = [relax.Var("dims", relax.ShapeType(sizes))]
    assert calls_merge(([sizes[0] + 1], None), ([sizes[0] + 1], None), params=params)
    assert not calls_merge(([sizes[0] + 1], None), ([sizes[1] + 1], None), params=params)


def test_equal_constants_on_other_devices():
    def placed(index):
        ty = relax.TensorType([4], "float32", relax.VDevice("llvm", index))
        return [tvm.ir.GenericConst(tvm.runtime.tensor(np.ones(4, "float32")), ty)], None

    assert calls_merge(placed(0), placed(0))
    assert not calls_merge(placed(0), placed(1))


def test_constants_whose_digests_collide(monkeypatch):
    monkeypatch.setattr(constants, "digest", lambda *_: 0)
    data = np.ones(1000, "float32")
    assert constants_merge(data, data.copy())
    assert not constants_merge(data, np.append(data[1:], np.float32(2)))


CASTS = "e = R.match_cast(u, sized(k)); h = R.match_cast(v, sized(j))"
SPLITS = "e = R.split(x, 2); h = R.split(y, 2)"


@pytest.mark.parametrize(
    ("prelude", "value", "first", "second"),
    [
        ("", "R.subtract({})", "x, y", "y, x"),
        (CASTS, 'R.sum(R.ones(({},), "float32"))', "k", "j"),
        (SPLITS, "R.exp({}[0])", "e", "h"),
    ],
    ids=["order of operands", "inner symbol", "inner tuple"],
)
def test_ifs_that_differ_in_one_name(prelude, value, first, second):
    ifs = (
        branches(f"{prelude}\n{name} = R.sum({value.format(blank)})", f"{name} = R.const(0.0)")
        for name, blank in (("a", first), ("b", second))
    )
    assert merged(program(*ifs, "return (a, b)")) == []


def test_casts_of_ifs_define_symbols_that_live_on():
    lines = (
        branches("r = R.exp(u)", "r = v") + f"{name} = R.match_cast(r, sized({symbol}))"
        for name, symbol in ("ak", "bj")
    )
    old = program(*lines, 'return R.sum(R.ones((k, j), "float32"))')["main"]
    first, a, second, b, *rest = old.body.blocks[0].bindings
    # TVMScript cannot write an `if` inside a cast.
    casts = [relax.MatchCast(v.var, each.value, v.ty) for each, v in ((first, a), (second, b))]
    body = relax.SeqExpr([relax.BindingBlock([*casts, *rest])], old.body.body)
    function = ffi.function_like(old, old.params, body, old.body.ty, old.ret_ty)
    decisions = apply(tvm.IRModule({"main": function}))[1]
    assert "b" not in [each.variable for each in decisions]


@pytest.mark.parametrize(
    "other",
    [
        function("g(p: VAGUE) -> V", "return p", pure=False),
        function("g(p: VAGUE) -> V", 'R.func_attr({"Composite": "demo"})', "return p"),
        function("g(p: VAGUE) -> VAGUE", "return p"),
    ],
    ids=["purity", "attributes", "check of the result"],
)
def test_local_functions_that_differ_in_their_heads(other):
    assert_unchanged(
        PASS, program(function("f(p: VAGUE) -> V", "return p"), other, "return (f, g)")
    )


def test_widening_cast_of_a_closures_result_is_not_seen_through():
    casts = "e = R.match_cast(h, V); a = R.match_cast(h, VAGUE); b = R.match_cast(a, V)"
    closure = function("f()", "return R.exp(x)")
    assert_unchanged(PASS, program(closure, "h = f()", casts, "return (e, R.abs(b))"))


def test_sealed_closure_keeps_the_names_that_it_has():
    closure = function("f()", 'R.func_attr({"Composite": "demo"})', "return R.subtract(a, b)")
    mod = program("a = R.exp(x); b = R.exp(x)", closure, "return f()")
    assert count_after(PASS, mod, "R.subtract(a, b)") == 1


def test_shape_that_only_the_result_type_of_a_closure_names():
    closure = function('f(p: VAGUE) -> R.Tensor(b, "float32")', "return p")
    assert_unchanged(
        PASS, program("a = R.shape_of(v); b = R.shape_of(v)", closure, "return R.sum(f(u))")
    )
