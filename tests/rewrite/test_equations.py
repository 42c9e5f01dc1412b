"""Rules that are two expressions, TVM's own patterns, and `why_not`."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import dpl, op
from tvm.script import relax as R

import relax_cse
from relax_cse import ApplyRules, Optimize, Reason, rule, why_not
from tests.support.rewrites import assert_same_bits, expect, expect_kept, run
from tests.support.script import module


@rule(lambda x: op.abs(op.negative(x)))
def abs_of_negative(x):
    return op.abs(x)


@rule(lambda x, a, b: (op.matmul(x, a), op.matmul(x, b)))
def one_matmul(x, a, b, graph):
    parts = op.split(op.matmul(x, op.concat((a, b), -1)), [graph.shape(a)[-1]], -1)
    return parts[0], parts[1]


def dropping(pattern, **options):
    return rule(pattern, **options)(lambda x: x)


def test_the_first_example():
    listing = "def main(x: V):\n    r = R.abs(R.negative(x))  #> r = R.abs(x)\n    return r"
    expect(ApplyRules([abs_of_negative]), listing, runs=True)
    expect_kept(ApplyRules([abs_of_negative]), "def main(x: V): return R.abs(R.exp(x))")
    assert abs_of_negative.equation == "abs(negative(x)) = abs(x)"


def _flipped(x, axis):
    return op.flip(x, axis)


@pytest.mark.parametrize(
    ("pattern", "fires", "near_miss"),
    [
        (lambda x, y: (x + y) - y, "y + x - y", "x + y - w"),
        (lambda x, y: R.subtract(R.add(x, y), y), "x + y - y", "x * y - y"),
        (lambda x, a: op.flip(op.flip(x, a), a), "R.flip(R.flip(x, 1), -1)", "R.flip(R.flip(x, 1), 0)"),
        (lambda x, a: _flipped(_flipped(x, a), a), "R.flip(R.flip(x, 0), 0)", "R.flip(x, 0)"),
        (lambda x: op.nn.softmax(x, 1), "R.nn.softmax(x, -1)", "R.nn.softmax(x, 0)"),
        (lambda x: op.permute_dims(x), "R.permute_dims(x, [1, 0])", "R.permute_dims(x, [0, 1])"),
        (lambda x, y: op.matmul(x, y), "R.matmul(x, y, 'float32')", "R.astype(R.matmul(x, y, 'float64'), 'float32')"),
        (lambda x, a: op.sum(x, [a], True) + x, "x + R.sum(x, 1, True)", "x + R.sum(x, None, True)"),
        (lambda x: x * relax.const(2.0), "R.const(2.0) * x", "x * R.const(3.0)"),
        (lambda x: op.multiply(x, 1), "x * R.ones_like(y)", "x * R.zeros_like(y)"),
        (lambda x: op.add(x, 0.0), "x + R.const(0.0)", "x + R.const(-0.0)"),
        (lambda x, low: op.clip(x, low, low), "R.clip(x, 1.0, 1.0)", "R.clip(x, 0.0, 1.0)"),
        (lambda x, k: op.reshape(x, (k, k)), "R.reshape(x, (4, 4))", "R.tile(R.sum(R.reshape(x, (2, 8))), (4, 4))"),
        (lambda x, e: op.strided_slice(x, [0], [0], [e]), "R.strided_slice(x, [0], [0], [9], [1])", "R.strided_slice(x, [1], [0], [9])"),
        (lambda x, y: op.split(op.concat((x, y)), 2)[0], "R.split(R.concat((x, y)), 2)[0]", "R.split(R.concat((x, y)), 2)[1]"),
        (lambda x, y: op.where(x < y, x, y), "R.where(R.greater(y, x), x, y)", "R.where(R.less(y, x), x, y)"),
        (lambda x: op.maximum(x, -x), "R.maximum(x, -x)", "R.maximum(-x, x)"),
    ],
)  # fmt: skip
def test_what_a_pattern_matches(pattern, fires, near_miss):
    square = "R.Tensor((4, 4), 'float32')"
    source = f"def main(x: {square}, y: {square}, w: {square}): return R.cumsum({{}}, 0)"
    transform = ApplyRules([dropping(pattern)])
    result = run(transform, module(source.format(fires)))[0]
    tvm.ir.assert_structural_equal(result, module(source.format("x")))
    expect_kept(transform, source.format(near_miss))


def test_attributes_and_conditions_come_by_name():
    @rule(
        lambda x, p, q: op.permute_dims(op.permute_dims(x, p), q),
        where=lambda q, x: q[0] == 1 and x.ty.dtype == "float32",
    )
    def join(q, p, x):
        return op.permute_dims(x, [p[axis] for axis in q])

    listing = """
        def main(x: R.Tensor((2, 3, 4), "float32")):
            r = R.permute_dims(R.permute_dims(x), [1, 0, -1])  #> r = R.permute_dims(x, [1, 2, 0])
            return r
    """
    expect(ApplyRules([join]), listing, runs=True)
    expect_kept(ApplyRules([join]), listing.replace("[1, 0, -1]", "[0, 2, 1]"))


SQUARES = ", ".join(f"{name}: R.Tensor((4, 4), 'float32')" for name in "xuv")


@pytest.mark.parametrize("second", ["v", "R.permute_dims(v)"])
def test_several_results_at_once(second):
    body = f"a = R.matmul(x, u); s = R.sin(a); b = R.matmul(x, {second}); return (s, R.exp(b))"
    mod = module(f"def main({SQUARES}): {body}")
    result = run(ApplyRules([one_matmul]), mod)[0]
    assert result.script().count("R.matmul") == 1
    assert_same_bits(mod, result)


def test_several_results_wait_for_a_write_between_them():
    source = f"""
        @R.function(pure=False)
        def main({SQUARES}):
            a = R.matmul(x, u)
            R.call_packed("update", v, ty_args=R.Tuple())
            return (a, R.matmul(x, v))
    """
    expect_kept(ApplyRules([one_matmul]), source, Reason.OPERAND_WRITTEN)


def test_a_later_result_cannot_need_the_first():
    expect_kept(
        ApplyRules([one_matmul]),
        f"def main({SQUARES}): a = R.matmul(x, u); return R.matmul(x, a)",
        Reason.OUT_OF_SCOPE,
    )


def test_a_pattern_of_tvms_gains_the_checks():
    x = dpl.wildcard()

    @rule(dpl.is_op("relax.abs")(dpl.is_op("relax.negative")(x)))
    def by_dpl(expr, matches):
        return op.abs(matches[x])

    listing = "def main(x: V):\n    e = R.exp(x)\n    r = R.abs(R.negative(e))  #> r = R.abs(e)\n    return r"
    expect(ApplyRules([by_dpl]), listing)
    source = "def main(x: V): a = R.negative(x); w = bump(x); return R.abs(a)"
    expect_kept(ApplyRules([by_dpl]), source, Reason.OPERAND_WRITTEN)
    assert relax_cse.check_rule(by_dpl).verdict == "equal"


def results(mod):
    machine = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())
    return machine["main"](tvm.runtime.tensor(np.float32([1, -2, 3, 0.5]))).numpy().tolist()


def test_a_replacement_may_emit_a_kernel():
    @rule(lambda x: op.abs(x) + op.abs(x))
    def doubled(x, graph):
        return graph.call_te(lambda t: tvm.te.compute(t.shape, lambda i: t[i] * 2), op.abs(x))

    result = Optimize(rules=[doubled])(module("def main(x: V): return R.abs(x) + R.abs(x)"))
    assert "call_tir" in result.script() and results(result) == [2, 4, 6, 1]
    assert relax_cse.check_rule(doubled, prove=False).verdict != "different"


def test_optimize_keeps_a_kernel_that_only_a_rule_calls():
    mod = module("def main(x: V): unused = R.call_tir(Module.twice, (x,), V); return x + x")

    @rule(lambda x: x + x)
    def by_kernel(x):
        return relax.call_tir(mod.get_global_var("twice"), (x,), x.ty)

    result = Optimize(rules=[by_kernel])(mod)
    assert sorted(var.name_hint for var in result.functions) == ["main", "twice"]
    assert results(result) == [2, -4, 6, 1]


def test_a_replacement_may_call_a_packed_function():
    tvm.register_global_func(
        "tests.negate", lambda x: tvm.runtime.tensor(-x.numpy()), override=True
    )
    packed = rule(lambda x: -x)(lambda x: op.call_pure_packed("tests.negate", x, ty_args=x.ty))
    result = Optimize(rules=[packed])(module("def main(x: V): return R.negative(x)"))
    assert "tests.negate" in result.script() and results(result) == [-1, 2, -3, -0.5]


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: rule(lambda x: x)(lambda x: x), ValueError, "must return a call"),
        (lambda: rule(lambda x, y: -x)(lambda x: x), ValueError, "does not use its variable `y`"),
        (lambda: rule(lambda x: -x)(lambda y: y), TypeError, "takes `y`, but the variables are x"),
        (lambda: rule(lambda x: op.nope(x))(lambda x: x), ValueError, "nope"),
        (lambda: rule("relax.abs", where=bool), TypeError, "where= goes with"),
    ],
)
def test_a_bad_rule_is_refused_at_once(make, error, words):
    with pytest.raises(error, match=words):
        make()


@rule("relax.abs")
def as_a_function(call, graph):
    inner = graph.producer(call.args[0], "relax.negative")
    if inner is None or graph.dtype(call) == "int32":
        return None
    return op.abs(inner.args[0])


@pytest.mark.parametrize(
    ("subject", "body", "reason", "words"),
    [
        (abs_of_negative, "a = R.exp(x); r = R.abs(a)", Reason.NO_MATCH, "`a` is made by `relax.exp`, and is not a call of `relax.negative`"),
        (abs_of_negative, "a = -x; w = bump(x); r = R.abs(a)", Reason.OPERAND_WRITTEN, "overwritten in between by `w`"),
        (dropping(lambda x, y: x + y - y), "a = x + y; r = a - a", Reason.NO_MATCH, "`y` would have to be both `y` and `a`"),
        (dropping(lambda x: -x, where=lambda: False), "r = -x", Reason.NO_MATCH, "condition"),
        (dropping(lambda x: op.cumsum(x, 0)), "r = R.cumsum(x, 0, exclusive=True)", Reason.NO_MATCH, "`exclusive`"),
        (as_a_function, "r = R.abs(x)", Reason.NO_MATCH, "`x` is a parameter"),
        (as_a_function, "r = R.abs(-i)", Reason.NO_MATCH, 'graph.dtype(call) == "int32"'),
    ],
)  # fmt: skip
def test_why_not(subject, body, reason, words):
    (found,) = why_not(subject, module(f"def main(x: V, y: V, i: INTS): {body}; return r"))
    assert (found.variable, found.reason) == ("r", reason) and words in str(found)


def test_why_not_is_silent_where_the_rule_applies():
    assert why_not(abs_of_negative, module("def main(x: V): return R.abs(-x)")) == []
