"""The smallest program for each kind of fault that random programs have found."""

import numpy as np
import pytest
import tvm
from tvm import relax

from relax_cse import (
    ApplyRules,
    ElideLayouts,
    EliminateIdentities,
    FuseEpilogues,
    Optimize,
    Reason,
    ShareWork,
    Simplify,
    build,
    rule,
)
from tests.differential import machine
from tests.differential.oracle import Oracle
from tests.differential.outcome import difference
from tests.differential.properties import Subject
from tests.support.execute import lowering_for, run_passes
from tests.support.rewrites import assert_same_bits, expect, expect_kept, run
from tests.support.script import apply, check_kept, module


def holds(source, *names):
    subject = Subject(module(source))
    return [subject.check(name)[0] for name in (*names, "Optimize")]


REFERENCES = [
    'R.match_cast({0}, R.Tensor((size,), "float32"))',
    "({0}, x)",
    "(({0},), x)",
    "R.split({0}, 2)",
]


@pytest.mark.parametrize("reference", REFERENCES)
def test_outputs_that_only_refer_to_twins_stay_apart(reference):
    field = "[0]" * reference.startswith("R.split")
    holds(
        f"""
        def main(x: V):
            size = T.int64()
            a = R.sqrt(x)
            s = {reference.format("a")}
            p = s{field}
            b = R.sqrt(x)
            t = {reference.format("b")}
            q = t{field}
            return (a, p, q)
        """,
        "ShareWork",
    )


def test_closures_that_return_twins_stay_apart():
    holds(
        """
        def main(x: V, y: V):
            a = R.sqrt(x)
            def f(p: V) -> V:
                return a
            b = R.sqrt(x)
            def g(q: V) -> V:
                return b
            return (f(x), g(R.abs(y)))
        """,
        "ShareWork",
    )


def test_references_to_twins_merge_if_they_are_no_outputs():
    expect(
        ShareWork(),
        """
        def main(x: V):
            a = R.sqrt(x)
            s = (a, x)
            b = R.sqrt(x)  #-
            t = (b, x)  #-
            return R.add(s[0], t[1])  #> return R.add(s[0], s[1])
        """,
    )


def test_twins_that_a_callee_returns_in_one_tuple_stay_apart():
    holds(
        """
        @R.function(private=True)
        def swap(p: V, q: V):
            return (q, p)
        def main(x: V):
            a = R.sqrt(x)
            b = R.sqrt(x)
            return Module.swap(a, b)
        """,
        "ShareWork",
    )


def test_a_value_that_has_become_a_view_does_not_then_become_an_output():
    holds(
        """
        def main(x: M):
            with R.dataflow():
                view = R.flatten(x)
                copy = R.flatten(view)
                R.output(copy)
            output = R.flatten(copy)
            return output
        """,
        "EliminateIdentities",
    )


def test_a_reshape_in_a_branch_is_a_copy_and_stays_one():
    side = """
                with R.dataflow():
                    flat{0} = R.flatten(x)
                    back{0} = R.reshape(flat{0}, (2, 3))
                    pair{0} = (back{0}, x)
                    r{0} = pair{0}[0]
                    total{0} = R.sum(r{0})
                    R.output(r{0}, total{0})
                R.print(total{0})
                r = r{0}"""
    source = f"""
        @R.function(pure=False)
        def main(c: FLAG, x: M):
            if c:{side.format(1)}
            else:{side.format(2)}
            return r
    """
    holds(source, "ElideLayouts", "ShareWork")


def test_an_if_is_compared_without_the_bodies_of_those_that_merge_inside_it():
    source = """
        def main(c: FLAG, x: V):
            if c:
                a = x
            else:
                a = x
            if c:
                if c:
                    inner = x
                else:
                    inner = x
                b = x
            else:
                b = x
            return b
    """
    _, decisions = apply(module(source))
    assert [(each.variable, each.twin) for each in decisions] == [("b", "a")]


def test_an_if_and_work_inside_it_are_hoisted_together():
    inner = """
                if d:
                    {0} = R.sqrt(x)
                else:
                    {1} = R.sqrt(x)
                    {0} = R.abs({1})"""
    source = f"""
        def main(c: FLAG, d: FLAG, x: V):
            if c:{inner.format("a", "p")}
                r = R.negative(a)
            else:{inner.format("b", "q")}
                r = R.square(b)
            return r
    """
    for result in holds(source, "ShareWork"):
        assert result.script().count("R.sqrt") == 1


def test_a_constant_is_weighed_for_hoisting_where_another_is_written():
    source = """
        def main(c: FLAG, x: V):
            k = R.const([1, 2, 3, 4], "float32")
            w = bump(k)
            if c:
                a = R.const(2.0)
                r = R.add(x, a)
            else:
                b = R.const(2.0)
                r = R.multiply(x, b)
            return (r, w)
    """
    expect_kept(ShareWork(), source, Reason.OUT_OF_SCOPE)


def test_a_written_constant_is_given_as_the_reason():
    source = """
        def main(x: V):
            k = R.const([1, 2, 3, 4], "float32")
            a = R.add(x, R.const([1, 2, 3, 4], "float32"))
            j = R.const([1, 2, 3, 4], "float32")
            b = R.add(x, R.const([1, 2, 3, 4], "float32"))
            w = bump(j)
            return (k, a, b, w)
    """
    decisions = check_kept(source, Reason.CONSTANT_WRITTEN, Reason.CONSTANT_WRITTEN)
    assert [(each.variable, each.twin) for each in decisions] == [("j", "k"), ("b", "a")]
    check_kept(source, Reason.CONSTANT_WRITTEN, call_only=True)


CLOSURE = """
    def main(x: V):
        a = R.sqrt(x)
        def f(p: V) -> V:
            return a
        b = f(x)
        {}
"""


@pytest.mark.parametrize("is_lifted", [False, True])
@pytest.mark.parametrize(
    "rest",
    [
        "c = f(x); return (b, c)",
        "c = R.match_cast(b, VAGUE); d = R.match_cast(c, V); return R.abs(d)",
        "e = R.match_cast(b, V); c = R.match_cast(b, VAGUE); d = R.match_cast(c, V); "
        "return (e, R.abs(d))",
    ],
)
def test_tvm_can_still_build_what_uses_the_result_of_a_closure(rest, is_lifted):
    mod = run_passes(module(CLOSURE.format(rest)), ["LambdaLift"] * is_lifted)
    assert_same_bits(mod, run(Optimize(), mod)[0])


def test_a_widening_cast_of_any_other_result_goes():
    expect(
        EliminateIdentities(),
        """
        def main(x: V):
            b = R.sqrt(x)
            c = R.match_cast(b, VAGUE)  #-
            d = R.match_cast(c, V)  #-
            return R.abs(d)  #> return R.abs(b)
        """,
    )


@pytest.mark.parametrize(
    "body",
    [
        "a = R.matmul(x, x); b = R.matmul(x, x)",
        "k = R.const([[1.0, 2.0]]); a = R.nn.softmax(k); b = R.abs(x)",
        "a = R.abs(x); v = R.reshape(a, (n * n,)); w = R.reshape(v, (n, n)); b = R.abs(w)",
        "a = R.abs(x); v = R.reshape(x, (n * n,)); w = R.reshape(v, (1, n, n)); b = R.abs(w)",
        "s = R.abs(x); t = R.abs(x); v = R.reshape(s, (n * n,)); w = R.flatten(t); a = v; b = w",
    ],
)
@pytest.mark.parametrize("stage", ["RewriteDataflowReshape", "ToNonDataflow"])
def test_a_legalised_module_gains_no_op_and_its_reshapes_are_views(body, stage):
    mod = module(f"""
        def main(x: R.Tensor((n, n), "float32")):
            with R.dataflow():
                {body}
                R.output(a, b)
            return (a, b)
    """)
    stages = lowering_for(mod)
    cut = stages.index(stage) + 1
    result, _ = run(Optimize(), run_passes(mod, stages[:cut]))
    arrays = [np.eye(2, dtype="float32")]
    old, new = (
        machine.run(machine.link(lowered), arrays, calls=2)
        for lowered in (run_passes(mod, stages), run_passes(result, stages[cut:]))
    )
    assert difference(old, new) is None
    assert new.shared <= old.shared


def test_a_chain_of_reshapes_may_end_in_a_size_of_zero():
    mod = module("""
        def main(x: R.Tensor((3, 0), "float32")):
            flat = R.flatten(x)
            return R.expand_dims(flat, 1)
    """)
    (binding,) = run(ElideLayouts(), mod)[0]["main"].body.blocks[0].bindings
    assert [*map(int, binding.value.args[1].values)] == [0, 1]


def test_build_takes_a_negative_axis_in_a_slice_of_symbolic_size():
    mod = module("""
        def main(x: R.Tensor((3, n), "float32")):
            return R.strided_slice(x, [-2], [1], [3])
    """)
    x = np.arange(6, dtype="float32").reshape(3, 2)
    result = relax.VirtualMachine(build(mod), tvm.cpu())["main"](tvm.runtime.tensor(x))
    np.testing.assert_array_equal(result.numpy(), x[1:])


def test_a_kernel_for_any_size_does_not_keep_the_others_from_fusing():
    mod = module("""
        @T.prim_func(private=True, s_tir=True)
        def double(A: T.Buffer((n,), "float32"), B: T.Buffer((n,), "float32")):
            for i in range(n):
                with T.sblock("b"):
                    v = T.axis.spatial(n, i)
                    B[v] = A[v] + A[v]
        def main(x: V):
            return R.call_tir(Module.double, (R.exp(R.negative(x)),), V)
    """)
    report = build(mod).report
    assert (report.notes, report.launches) == ((), 2)


SPECIAL = [np.array(each, "float32") for each in ([np.nan, np.inf, 1e8, -0.0], [1, 1, 1, -0.0])]


@pytest.mark.parametrize(
    "value",
    [
        "R.multiply(x, R.zeros_like(y))",
        "R.add(x, R.zeros_like(y))",
        "R.divide(x, R.zeros_like(y))",
        "R.multiply(x, R.astype(R.subtract(i, i), 'float32'))",
        "R.subtract(R.add(x, y), x)",
        "R.abs(R.subtract(x, x))",
        "R.subtract(R.abs(x), R.abs(x))",
        "R.where(R.equal(x, x), x, y)",
        "R.logical_not(R.less(x, y))",
        "R.logical_not(R.equal(x, y))",
        "R.logical_or(R.less(x, y), R.less_equal(y, x))",
    ],
)
def test_fused_ops_are_not_simplified_as_if_on_real_numbers(value):
    mod = module(f"""
        def main(x: V, y: V, i: INTS):
            with R.dataflow():
                r = {value}
                R.output(r)
            return r
    """)
    arrays = [*SPECIAL, np.arange(4, dtype="int32")]
    expected = Oracle(mod).run(arrays)
    for executable in build(mod), tvm.compile(FuseEpilogues()(mod), "llvm"):
        assert difference(expected, machine.run(executable, arrays)) is None


@pytest.mark.parametrize("layout", ["R.permute_dims({})", "R.reshape({}, (4,))", "R.flatten({})"])
@pytest.mark.parametrize("last", ["R.call_tir_inplace(Module.bump, (d,), [0], ONE)", "d"])
def test_a_new_view_of_a_new_value_hides_no_write_and_no_output(layout, last):
    """Two rewrites in a row could make a view of `x`, and the second sees only the new value."""
    holds(
        f"""
        @T.prim_func(private=True, s_tir=True)
        def bump(A: T.Buffer((1,), "float32")):
            A[0] = A[0] + T.float32(1)
        def main(x: ONE):
            with R.dataflow():
                a = R.concat((x, x, x, x))
                b = {layout.format("a")}
                c = R.strided_slice(b, [0], [3], [4])
                d = c
                R.output(a, d)
            e = {last}
            return {"e" if last == "d" else "x"}
        """.replace("ONE", 'R.Tensor((1,), "float32")'),
        "Simplify",
    )


@pytest.mark.parametrize(
    ("constant", "cast", "use"),
    [
        ("R.const([1.0, 2.0, 3.0])", '(2,), "float32"', "R.add(b, b)"),
        ("R.const([1.0, 2.0, 3.0])", '(2, 2), "float32"', "R.matmul(b, b)"),
        ("R.const([1.0, 2.0, 3.0])", '(3,), "int32"', "R.negative(b)"),
        ('R.const([0, 1], "int64")', '(2, 2), "int64"', "R.take(x, b, axis=0)"),
    ],
)
def test_a_constant_is_not_read_through_a_cast_that_it_fails(constant, cast, use):
    mod = module(f"""
        def main(x: V):
            made = R.abs({constant})
            a = R.match_cast(made, R.Tensor())
            b = R.match_cast(a, R.Tensor({cast}))
            return R.negative({use})
    """)
    main = relax.VirtualMachine(tvm.compile(Optimize()(mod), "llvm"), tvm.cpu())["main"]
    with pytest.raises((RuntimeError, ValueError), match="match_cast"):
        main(tvm.runtime.tensor(np.ones(4, "float32")))


def test_a_value_that_is_cast_twice_can_still_be_built():
    mod = module("""
        def main(x: R.Tensor((n,), "float32"), y: R.Tensor((m,), "float32")):
            made = R.negative(R.const([1.0, 2.0]))
            a = R.match_cast(made, R.Tensor((n,), "float32"))
            b = R.match_cast(a, R.Tensor((m,), "float32"))
            return x * R.sum(y * b)
    """)
    ones = tvm.runtime.tensor(np.ones(2, "float32"))
    for executable in build(mod), tvm.compile(Optimize()(mod), "llvm"):
        result = relax.VirtualMachine(executable, tvm.cpu())["main"](ones, ones)
        assert result.numpy().tolist() == [-3, -3]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("R.multiply(i, mask)", lambda i, mask: i * mask),
        ("R.add(R.negative(i), mask)", lambda i, mask: mask - i),
        ("R.add(R.add(i, R.const(True)), R.const(3))", lambda i, mask: i + 4),
        ("R.subtract(R.add(i, mask), i)", lambda i, mask: 1 * mask),
    ],
)
def test_a_boolean_may_meet_a_number(value, expected):
    mod = module(f'def main(mask: R.Tensor((4,), "bool"), i: INTS): return {value}')
    mask, i = np.array([1, 0, 0, 1], "bool"), np.array([5, -2, 0, 7], "int32")
    for executable in build(mod), tvm.compile(Optimize()(mod), "llvm"):
        main = relax.VirtualMachine(executable, tvm.cpu())["main"]
        result = main(tvm.runtime.tensor(mask), tvm.runtime.tensor(i)).numpy()
        np.testing.assert_array_equal(result, expected(i, mask).astype("int32"), strict=True)


def twice_called(executable):
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    zeros = tvm.runtime.tensor(np.zeros(4, "float32"))
    return [[each.numpy().tolist() for each in main(zeros)] for _ in range(2)]


RANGE = 'R.arange(0, 4, 1, dtype="float32")'


@pytest.mark.parametrize(
    "twin",
    [RANGE, "R.const([0.0, 1.0, 2.0, 3.0])", "R.negative(R.const([-0.0, -1.0, -2.0, -3.0]))"],
)
def test_a_write_to_a_range_reaches_no_twin_and_no_later_call(twin):
    mod = module(f"""
        def main(x: V):
            a = {RANGE}
            b = {twin}
            before = R.add(b, x)
            written = bump(a)
            after = R.add(b, x)
            return (R.add(written, x), R.add(before, x), R.add(after, x))
    """)
    for optimize in True, False:
        expected = [[1, 2, 3, 4], [0, 1, 2, 3], [0, 1, 2, 3]]
        assert twice_called(build(mod, optimize=optimize)) == [expected] * 2
    stock, optimised = (tvm.compile(each, "llvm") for each in (mod, Optimize()(mod)))
    assert twice_called(optimised) == twice_called(stock)


@pytest.mark.parametrize("operand", ["R.const(1)", "one", "R.negative(R.const(-1))"])
def test_a_write_to_a_converted_scalar_reaches_no_later_call(operand):
    mod = module(f"""
        @T.prim_func(private=True, s_tir=True)
        def step(A: T.Buffer((), "float32")):
            A[()] = A[()] + T.float32(1)

        def main(x: V):
            one = R.const(1)
            a = R.astype({operand}, "float32")
            written = R.call_tir_inplace(Module.step, (a,), [0], out_ty=R.Tensor((), "float32"))
            return (R.add(x, written),)
    """)
    assert twice_called(build(mod)) == [[[2] * 4]] * 2
    stock, optimised = (tvm.compile(each, "llvm") for each in (mod, Optimize()(mod)))
    assert twice_called(optimised) == twice_called(stock)


@pytest.mark.parametrize("result", ["a", "R.reshape(a, (2, 2))"])
def test_a_caller_may_write_to_a_range_that_is_returned(result):
    mod = module(f"""
        def main():
            with R.dataflow():
                a = {RANGE}
                b = {result}
                R.output(b)
            return b
    """)
    main = relax.VirtualMachine(build(mod), tvm.cpu())["main"]
    first = main()
    first.copyfrom(np.zeros(first.shape, "float32"))
    assert main().numpy().ravel().tolist() == [0, 1, 2, 3]


def test_a_range_that_is_only_read_is_not_copied():
    mod = module(f"def main(x: V): return R.add({RANGE}, x)")
    assert build(mod, optimize=False, schedule=False).report.launches == 1


def test_no_rule_trusts_a_range_that_an_earlier_call_has_written():
    mod = module("""
        @T.prim_func(private=True, s_tir=True)
        def step(A: T.Buffer((2,), "int64")):
            for i in range(2):
                A[i] = A[i] + T.int64(1)

        def main(x: V):
            a = R.arange(0, 2, 1, dtype="int64")
            taken = R.take(R.add(x, R.const([5.0, 6.0, 7.0, 8.0])), a, axis=0)
            written = R.call_tir_inplace(Module.step, (a,), [0], out_ty=R.Tensor((2,), "int64"))
            return (taken, R.negative(written))
    """)
    assert twice_called(build(mod)) == [[[5, 6], [-1, -2]]] * 2
    stock, optimised = (tvm.compile(each, "llvm") for each in (mod, Optimize()(mod)))
    assert twice_called(optimised) == twice_called(stock)


@rule("relax.strided_slice")
def _counts_again(call, graph):
    return relax.op.arange(0, 4, 1, dtype="float32")


@pytest.mark.parametrize("transform", [Simplify(), ApplyRules([_counts_again])])
def test_an_output_does_not_become_a_range_that_later_calls_share(transform):
    mod = module(f"""
        def main(x: V):
            a = {RANGE}
            return R.strided_slice(R.concat([a, a]), [0], [0], [4])
    """)
    main = relax.VirtualMachine(tvm.compile(transform(mod), "llvm"), tvm.cpu())["main"]
    zeros = np.zeros(4, "float32")
    main(tvm.runtime.tensor(zeros)).copyfrom(zeros)
    assert main(tvm.runtime.tensor(zeros)).numpy().tolist() == [0, 1, 2, 3]
