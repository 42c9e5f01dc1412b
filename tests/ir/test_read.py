"""Input that is deep, widely shared or malformed."""

import sys

import pytest
import tvm
from tvm import relax

import relax_cse
from relax_cse import MAX_NESTING

TENSOR = relax.TensorType([4], "float32")
X = relax.Var("x", TENSOR)
FLAG = relax.Var("c", relax.TensorType([], "bool"))


def exp(value=X):
    return relax.Call("relax.exp", [value], ret_ty=TENSOR)


def seq(*values):
    bindings = [relax.VarBinding(relax.Var("v", value.ty), value) for value in values]
    return typed(relax.SeqExpr([relax.BindingBlock(bindings)], bindings[-1].var), values[-1].ty)


def typed(expr, ty):
    relax.expr._update_type(expr, ty)
    return expr


def in_if(body):
    return seq(typed(relax.If(FLAG, body, X), TENSOR))


def in_closure(body):
    return seq(relax.Function([], body), X)


def nest(wrap, depth):
    body = seq(exp(), exp())
    for _ in range(depth):
        body = wrap(body)
    return body.blocks[0].bindings[0].value


def inline_tuple(depth, width=1):
    value = X
    for _ in range(depth):
        value = relax.Tuple([value] * width)
    return value


def merges(body, *params):
    function = relax.Function([X, FLAG, *params], body, relax.AnyType())
    mod = tvm.IRModule({"main": function})
    with relax_cse.record_decisions() as decisions:
        relax_cse.EliminateCommonSubexpr()(mod)
    return sum(decision.merged for decision in decisions)


@pytest.fixture
def little_stack():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(200)
    yield
    sys.setrecursionlimit(limit)


@pytest.mark.usefixtures("little_stack")
def test_ifs_nest_up_to_the_limit():
    assert merges(seq(nest(in_if, MAX_NESTING), nest(in_if, MAX_NESTING), X)) == 2


@pytest.mark.usefixtures("little_stack")
def test_local_functions_nest_up_to_the_limit():
    assert merges(seq(nest(in_closure, MAX_NESTING), X)) == 1


@pytest.mark.usefixtures("little_stack")
def test_tuples_nest_up_to_the_limit():
    assert merges(seq(inline_tuple(MAX_NESTING), inline_tuple(MAX_NESTING), X)) == 1


@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 3000])
@pytest.mark.parametrize("make", [lambda depth: nest(in_if, depth), inline_tuple])
def test_deeper_input_is_refused(make, depth):
    with pytest.raises(ValueError, match=rf"`main`.*nested too deeply.*{MAX_NESTING}"):
        merges(seq(make(depth), X))


def test_shared_tuples_are_read_once():
    assert merges(seq(inline_tuple(100, width=2), inline_tuple(100, width=2), exp())) == 1


@pytest.mark.usefixtures("little_stack")
def test_long_scalar_expression():
    n = relax.Var("n", "int64")

    def total():
        return relax.ShapeExpr([sum([n] * 2000, n)])

    assert merges(seq(total(), total(), X), n) == 1


def test_nested_calls_are_left_inline():
    assert merges(seq(exp(exp()), exp(exp()), exp(), exp())) == 1


def test_undefined_variable():
    with pytest.raises(ValueError, match="variable `ghost` is used before it is defined"):
        merges(seq(exp(relax.Var("ghost", TENSOR))))


def test_variable_defined_twice():
    body = seq(exp())
    with pytest.raises(ValueError, match="variable `v` is defined twice"):
        merges(typed(relax.SeqExpr([*body.blocks, *body.blocks], body.body), TENSOR))


def test_sequence_as_a_value():
    with pytest.raises(ValueError, match=r"run relax\.transform\.Normalize first"):
        merges(seq(seq(exp())))


def test_parameter_listed_twice():
    with pytest.raises(ValueError, match="variable `x` is defined twice"):
        merges(seq(exp()), X)


def test_field_that_the_tuple_lacks():
    whole = relax.Var("whole", relax.TupleType([TENSOR, TENSOR]))
    field = relax.Var("field", TENSOR)
    pairs = (whole, relax.Tuple([X])), (field, relax.TupleGetItem(whole, 1))
    block = relax.BindingBlock([relax.VarBinding(*pair) for pair in pairs])
    with pytest.raises(ValueError, match="reads field 1 of a tuple of 1"):
        merges(typed(relax.SeqExpr([block], field), TENSOR))


def call(op, *args):
    return relax.Call(f"relax.{op}", args, ret_ty=TENSOR)


ONE = relax.const([1.0] * 4)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("ShareWork", [call("sin", exp()), exp()]),
        ("EliminateIdentities", [exp(call("maximum", X, X))]),
        ("FoldConstants", [call("add", X, exp(ONE))]),
    ],
)
def test_other_passes_leave_nested_calls_inline_too(name, values):
    mod = tvm.IRModule({"main": relax.Function([X], seq(*values))})
    assert getattr(relax_cse, name)()(mod).same_as(mod)
