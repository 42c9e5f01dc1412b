"""`check_rule` refutes false rules, passes true ones, and proves only what is so."""

import itertools

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

import relax_cse
from relax_cse import check_rule, rule
from relax_cse.check.rules import domains, elementwise, proof, theories
from relax_cse.check.rules.reference import Reference
from relax_cse.rules.proved import PROVED
from tests.support.modes import IS_LONG

C = relax.const


def is_integer(x):
    return "int" in str(x.ty.dtype)


FALSE = {
    "x - x": (lambda x: x - x, lambda x: op.zeros_like(x)),
    "x + y - y": (lambda x, y: x + y - y, lambda x: x),
    "dropped broadcast": (lambda x, y: x + y - y, lambda x: x, is_integer),
    "sqrt of square": (lambda x: op.sqrt(x * x), lambda x: x),
    "sqrt of square, abs": (lambda x: op.sqrt(x * x), lambda x: op.abs(x)),
    "square of sqrt": (lambda x: op.square(op.sqrt(x)), lambda x: x),
    "x + 0": (lambda x: x + C(0.0), lambda x: x),
    "x * 0": (lambda x: x * C(0.0), lambda x: op.zeros_like(x)),
    "x / x": (lambda x: x / x, lambda x: op.ones_like(x)),
    "0 - x": (lambda x: op.subtract(0.0, x), lambda x: -x),
    "negated difference": (lambda x, y: -(x - y), lambda x, y: y - x),
    "regrouped sum": (lambda x, y, z: (x + y) + z, lambda x, y, z: x + (y + z)),
    "distributed": (lambda x, y, z: x * y + x * z, lambda x, y, z: x * (y + z)),
    "x * y / y": (lambda x, y: x * y / y, lambda x, y: op.where(op.equal(y, y), x, x), is_integer),
    "reciprocal": (lambda x: x / C(3.0), lambda x: x * C(1 / 3)),
    "exp of log": (lambda x: op.exp(op.log(x)), lambda x: x),
    "log of exp": (lambda x: op.log(op.exp(x)), lambda x: x),
    "not less": (lambda x, y: op.logical_not(x < y), lambda x, y: x >= y),
    "x == x": (lambda x: op.equal(x, x), lambda x: op.ones_like(x, "bool")),
    "x != x": (lambda x: op.not_equal(x, x), lambda x: op.zeros_like(x, "bool")),
    "maximum commutes": (lambda x, y: op.maximum(x, y), lambda x, y: op.maximum(y, x)),
    "abs is not negative": (lambda x: op.nn.relu(op.abs(x)), lambda x: op.abs(x), is_integer),
    "successor": (lambda x: op.add(x, 1) > x, lambda x: op.ones_like(x, "bool"), is_integer),
    "halved": (lambda x: x / C(2), lambda x: op.right_shift(x, C(1))),
    "through float16": (lambda x: op.astype(op.astype(x, "float16"), "float32"), lambda x: op.astype(x, "float32")),
    "two casts": (lambda x, s, t: op.astype(op.astype(x, s), t), lambda x, t: op.astype(x, t)),
    "changed dtype": (lambda x: op.astype(x, "float64"), lambda x: x),
    "swapped transpose": (lambda x, y: op.permute_dims(op.matmul(x, y)), lambda x, y: op.matmul(op.permute_dims(x), op.permute_dims(y))),
    "permutes in the wrong order": (lambda x, p, q: op.permute_dims(op.permute_dims(x, p), q), lambda x, p, q: op.permute_dims(x, [q[a] for a in p])),
    "a permute is its inverse": (lambda x, p: op.permute_dims(op.permute_dims(x, p), p), lambda x: x),
    "two flips": (lambda x, a, b: op.flip(op.flip(x, a), b), lambda x: x),
    "transpose as reshape": (lambda x: op.permute_dims(x), lambda x: op.reshape(x, [*x.ty.shape][::-1])),
    "sum backwards": (lambda x, a: op.sum(op.flip(x, a)), lambda x: op.sum(x)),
    "two softmaxes": (lambda x, a: op.nn.softmax(op.nn.softmax(x, a), a), lambda x, a: op.nn.softmax(x, a)),
    "where of one": (lambda c, x: op.where(c, x, x), lambda x: x),
    "first half": (lambda x, y: op.split(op.concat((x, y)), 2)[0], lambda x: x),
    "floor of negative": (lambda x: op.floor(-x), lambda x: -op.floor(x)),
}  # fmt: skip
TRUE = {
    "abs of negative": (lambda x: op.abs(-x), lambda x: op.abs(x)),
    "two negations": (lambda x: -(-x), lambda x: x),  # noqa: B002
    "x + x": (lambda x: x + x, lambda x: x * C(2, x.ty.dtype.dtype)),
    "x * 1": (lambda x: x * C(1.0), lambda x: x),
    "product commutes": (lambda x, y: x * y, lambda x, y: y * x),
    "integers regroup": (lambda x, y, z: (x + y) + z, lambda x, y, z: x + (y + z), is_integer),
    "two transposes": (lambda x: op.permute_dims(op.permute_dims(x)), lambda x: x),
    "two reshapes": (lambda x, s, t: op.reshape(op.reshape(x, s), t), lambda x, t: op.reshape(x, t)),
    "two slices": (lambda x: op.strided_slice(op.strided_slice(x, [0], [1], [9]), [0], [1], [3]), lambda x: op.strided_slice(x, [0], [2], [4])),
    "exp through a flip": (lambda x, a: op.flip(op.exp(op.flip(x, a)), a), lambda x: op.exp(x)),
}  # fmt: skip


def made(pattern, replacement, where=None, **options):
    return rule(pattern, where=where, **options)(replacement)


@pytest.mark.parametrize("name", FALSE)
def test_a_false_rule_is_refuted(name):
    found = check_rule(made(*FALSE[name]))
    assert (found.verdict, found.proved, bool(found)) == ("different", False, False), found
    assert sum(each.size for each in found.inputs.values()) <= 16


# The elements of those two are right, and only a test sees their shapes.
@pytest.mark.parametrize("name", sorted(FALSE.keys() - {"dropped broadcast", "where of one"}))
def test_and_the_prover_alone_does_not_prove_it(name, monkeypatch):
    monkeypatch.setattr(proof, "_ONE_GOAL", 300)
    with pytest.raises(theories.NotProvable):
        proof.Prover(made(*FALSE[name])).prove()


@pytest.mark.parametrize("name", TRUE)
def test_a_true_rule_is_proved(name):
    found = check_rule(made(*TRUE[name]))
    assert found.verdict == "equal" and found.proved, found


def test_a_counterexample_runs_and_shows_the_fault(tmp_path):
    found = check_rule(made(*FALSE["sqrt of square"]))
    (path := tmp_path / "case.py").write_text(found.counterexample)
    machine = relax.VirtualMachine(tvm.compile(relax_cse.load(path), "llvm"), tvm.cpu())
    (x,) = map(tvm.runtime.tensor, found.inputs.values())
    assert x.shape == ()
    assert machine["main"](x).numpy().tobytes() != machine["rewritten"](x).numpy().tobytes()


def test_fast_math_is_proved_over_the_reals_and_can_still_be_false():
    found = check_rule(made(*FALSE["distributed"], fast_math=True))
    assert found.proved and found.over == "the reals" and "over the reals" in str(found)
    assert check_rule(made(*FALSE["sqrt of square"], fast_math=True)).verdict == "different"


def test_a_timeout_is_no_proof(monkeypatch):
    monkeypatch.setattr(proof, "_ONE_GOAL", 1)
    found = check_rule(made(*TRUE["x + x"]))
    assert found.verdict == "equal" and not found.proved and "out of time" in str(found)


def test_a_rule_that_is_a_function_gets_instances_too():
    @rule("relax.sqrt")
    def root_of_square(call, graph):
        inner = graph.producer(call.args[0], "relax.multiply")
        return inner.args[0] if inner is not None and graph.same(*inner.args) else None

    assert check_rule(root_of_square).verdict == "different"
    assert check_rule(rule("relax.abs")(lambda call, graph: None)).verdict == "inconclusive"
    assert check_rule(rule("relax.abs")(lambda call, graph: 1 / 0)).verdict == "failed"


@pytest.mark.parametrize(
    "subject", [x for own in relax_cse.list_rules().values() for x in own], ids=lambda x: x.name
)
def test_each_of_our_rules_holds(subject):
    proves = IS_LONG or subject.name not in ("absorption", "cast_of_cast")  # 20 seconds each
    found = check_rule(subject, prove=proves)
    assert found and found.proved == (proves and subject.name in PROVED), found


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_the_reference_and_the_theory_agree_with_tvms_kernels(dtype):
    """On every pair of edge values, for the ops that are rounded exactly."""
    import z3

    binary = "add subtract multiply maximum minimum less greater_equal equal not_equal".split()
    unary = "negative abs nn.relu square".split() + ["floor", "round", "sqrt"] * (dtype != "int8")
    x, y = map(np.array, zip(*itertools.product(domains.edges(dtype), repeat=2), strict=True))
    reference, theory = Reference(), theories.Theory(uses_reals=False)
    for name in binary + unary:
        args = [x, y][: 1 + (name in binary)]
        call = relax.Call(tvm.ir.Op.get(f"relax.{name}"), [*map(relax.const, args)])
        wanted = reference._by_tvm(call, args)
        with np.errstate(all="ignore"):
            found = (elementwise.AS_SPECIFIED | elementwise.AS_LOWERED)[name](*args)
        np.testing.assert_array_equal(found, wanted, name)
        for place in range(0, len(x), 13):
            term = theory.apply(name, dtype, *(theory.number(a[place], dtype) for a in args))
            claim = term == theory.number(wanted[place], wanted.dtype.name)
            lowered = z3.substitute(claim, (theories._IS_LOWERED, z3.BoolVal(True)))
            assert z3.is_true(z3.simplify(lowered)), (name, x[place], y[place])
