"""Each pattern fires on its cases, keeps their results, and leaves their near misses."""

import ast
import re

import numpy as np
import pytest
import tvm
from tvm import relax

import relax_cse
from tests.rules.cases import EXACT, FAST
from tests.support.rewrites import assert_same_bits, run
from tests.support.script import module

RULES = {rule.name: rule for rule in relax_cse.list_rules()["relax_cse.Simplify"]}
ELSEWHERE = {"known_condition", "negated_condition", "inline_function"}  # in tests/passes
TYPES = {
    "x y": "(4, 8), 'float32'",
    "w": "(8, 8), 'float32'",
    "b": "(8,), 'float32'",
    "q": "(2, 4, 8), 'float32'",
    "h k": "(1, 2, 4, 8), 'float32'",
    "s": "(n, 8), 'float32'",
    "t": "(m, 8), 'float32'",
    "i j": "(4, 8), 'int32'",
    "c d": "(4, 8), 'bool'",
}
PARAMS = ", ".join(
    f"{name}: R.Tensor({ty})" for names, ty in TYPES.items() for name in names.split()
)


class _Spelling(ast.NodeTransformer):
    """Writes out the abbreviations of the cases."""

    def __init__(self):
        self.lines = []

    def visit_NamedExpr(self, node):
        self.lines.append(f"{node.target.id} = {ast.unparse(self.visit(node.value))}")
        return node.target

    def visit_Call(self, node):
        node, name = self.generic_visit(node), getattr(node.func, "id", None)
        x, *rest = map(ast.unparse, node.args or [node])
        if name == "cut":
            return (
                ast.parse(f"R.strided_slice({x}, {', '.join(f'[{each}]' for each in rest)})")
                .body[0]
                .value
            )
        return ast.parse(f"R.permute_dims({x})").body[0].value if name == "turn" else node


def _constant(found):
    shape = [*map(int, found[1].split("x"))]
    return f"R.const({np.random.default_rng(0).uniform(0.5, 2, shape).round(2).tolist()})"


def program(*expressions):
    """Each result is repeated, which no rule sees through, so that none is an output."""
    spelling, results = _Spelling(), []
    for index, text in enumerate(expressions):
        tree = spelling.visit(ast.parse(re.sub(r"const\[([\dx]+)\]", _constant, text)))
        spelling.lines.append(f"r{index} = R.tile({ast.unparse(tree)}, [2])")
        results.append(f"r{index}")
    return module(
        f"def main({PARAMS}): {'; '.join(spelling.lines)}; return ({', '.join(results)},)"
    )


def listed(table, fires):
    return [
        (name, case) for name, cases in table.items() for case in cases if (" => " in case) == fires
    ]


def test_every_pattern_has_a_case_and_a_near_miss():
    patterns = {name for name, rule in RULES.items() if rule.ops} - ELSEWHERE
    for fires in True, False:
        assert {name for name, _ in listed(EXACT | FAST, fires)} == patterns
    assert {name for name in patterns if RULES[name].fast_math} == FAST.keys()


def _calls(mod):
    """As text, without the types that are inferred, which may be spelled in several ways."""
    bindings = {}
    for binding in mod["main"].body.blocks[0].bindings:
        bindings[binding.var] = binding.value

    def nested(expr):
        expr = bindings.get(expr, expr) if isinstance(expr, relax.Var) else expr
        if isinstance(expr, relax.Call):
            return expr.op.name, str(expr.attrs), [*map(nested, expr.args)]
        if isinstance(expr, relax.Tuple):
            return [*map(nested, expr.fields)]
        if isinstance(expr, relax.TupleGetItem):
            return nested(expr.tuple_value), expr.index
        return (
            (str(expr.ty), expr.value.numpy().tolist())
            if isinstance(expr, tvm.ir.GenericConst)
            else str(expr)
        )

    return nested(mod["main"].body.body)


@pytest.mark.parametrize(("name", "case"), listed(EXACT | FAST, True))
def test_it_fires(name, case):
    before, after = case.split(" => ")
    result, decisions = run(relax_cse.ApplyRules([RULES[name]], fast_math=True), program(before))
    assert {(each.rule, each.merged) for each in decisions} == {(name, True)}
    if after != "...":  # its constants are checked by value, below
        assert _calls(result) == _calls(program(after))


@pytest.mark.parametrize(("name", "case"), listed(EXACT | FAST, False))
def test_near_miss(name, case):
    mod = program(case)
    result, decisions = run(relax_cse.ApplyRules([RULES[name]], fast_math=True), mod)
    assert result.same_as(mod) and not decisions


def together(table):
    """A module for each few cases. Within one, no work is shared, which would hold a rule back."""
    cases = [case.partition(" => ")[0] for _, case in listed(table, True)]
    return [cases[start : start + 16] for start in range(0, len(cases), 16)]


@pytest.mark.parametrize("cases", together(EXACT), ids=lambda cases: cases[0])
def test_exact_rules_keep_the_bits(cases):
    mod = program(*cases)
    assert_same_bits(mod, run(relax_cse.Simplify(), mod)[0])


@pytest.mark.parametrize("cases", together(FAST), ids=lambda cases: cases[0])
def test_fast_rules_keep_the_values_and_wait_to_be_asked(cases):
    mod = program(*cases)
    assert not FAST.keys() & {each.rule for each in run(relax_cse.Simplify(), mod)[1]}
    found = relax_cse.check_equivalent(
        mod, run(relax_cse.Simplify(fast_math=True), mod)[0], _finite(mod), rtol=1e-4, atol=1e-5
    )
    assert found, found


def _finite(mod):
    rng = np.random.default_rng(0)
    shapes = ([getattr(size, "value", 3) for size in each.ty.shape] for each in mod["main"].params)
    return [
        rng.standard_normal(shape).astype(str(param.ty.dtype.dtype))
        for shape, param in zip(shapes, mod["main"].params, strict=True)
    ]


@pytest.mark.parametrize(
    "guard",
    ["R.isnan(p)", "R.astype(R.min(R.astype(R.equal(a, low), 'int8'), [-1], True), 'bool')"],
)
def test_attention_keeps_zeros_for_a_row_that_sees_nothing(guard):
    mod = module(f"""
        def main(h: R.Tensor((1, 2, 4, 8), "float32"), c: R.Tensor((4, 4), "bool")):
            low = R.const(float("-inf"))
            a = R.matmul(h, R.permute_dims(h, [0, 1, 3, 2])) + R.where(c, R.const(0.0), low)
            p = R.nn.softmax(a)
            return R.matmul(R.where({guard}, R.const(0.0), p), h)
    """)
    result, report = relax_cse.optimize(mod, fast_math=True)
    assert report.rules["attention"] == 1 and "softmax" not in result.script()
    found = relax_cse.check_equivalent(
        mod, result, [_finite(mod)[0], np.tri(4, k=-1, dtype=bool)], atol=1e-5
    )
    assert found, found


@pytest.mark.parametrize(("dtype", "merges"), [("float32", True), ("float64", False)])
def test_matmuls_merge_only_if_their_weights_have_one_dtype(dtype, merges):
    mod = program(
        "R.matmul(x, const[8x2], 'float64')",
        f"R.matmul(x, R.const([[0.1]] * 8, '{dtype}'), 'float64')",
    )
    decisions = run(relax_cse.Simplify(fast_math=True), mod)[1]
    assert any(each.rule == "merge_matmuls" for each in decisions) == merges
