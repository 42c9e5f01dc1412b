"""Each call that changes nothing sits beside one that does."""

import numpy as np
import pytest

from relax_cse import EliminateIdentities, Reason
from tests.support.execute import execute
from tests.support.rewrites import assert_same_bits, expect, expect_kept, run
from tests.support.script import module

PASS = EliminateIdentities()
PARAMS = """x: V, y: V, w: M, i: INTS, b: R.Tensor((4,), "bool"),
             u: R.Tensor((1, 1, 4), "float32"), s: R.Tensor((n, 4), "float32")"""
ZEROS, MINUS_ZEROS = "R.const([0.0] * 4)", "R.const([-0.0] * 4)"
END = 2**63 - 1

# The value that it equals, the identity, and a near miss.
RULES = [
    ("x", 'R.astype(x, "float32")', 'R.astype(x, "float16")'),
    (
        "x",
        'R.astype(R.astype(x, "float64"), "float32")',
        'R.astype(R.astype(x, "float16"), "float32")',
    ),
    ("b", 'R.astype(R.astype(b, "int8"), "bool")', 'R.astype(R.astype(i, "float32"), "int32")'),
    ("w", "R.reshape(w, (2, 3))", "R.reshape(w, (3, 2))"),
    ("s", "R.reshape(s, (-1, 4))", "R.reshape(s, (4, n))"),
    ("x", "R.flatten(x)", "R.flatten(w)"),
    ("x", "R.squeeze(x)", "R.squeeze(u)"),
    ("s", "R.broadcast_to(s, (n, 4))", "R.broadcast_to(s, (1, n, 4))"),
    ("x", "R.tile(x, [1])", "R.tile(x, [2])"),
    ("x", "R.repeat(x, 1)", "R.repeat(w, 1)"),
    ("w", "R.permute_dims(w, [0, -1])", "R.permute_dims(R.matmul(R.permute_dims(w), w))"),
    ("u", "R.permute_dims(u, [1, 0, 2])", "R.permute_dims(u, [0, 2, 1])"),
    ("x", "R.strided_slice(x, [0], [0], [9])", "R.strided_slice(x, [0], [0], [3])"),
    ("x", "R.strided_slice(x, [0], [0], [4], [1])", "R.strided_slice(x, [0], [3], [-9], [-1])"),
    ("s", "R.strided_slice(s, [0], [0], [n])", "R.strided_slice(s, [0], [0], [1000])"),
    ("x", "R.nn.pad(x, [0, 0])", "R.nn.pad(x, [1, -1])"),
    ("x", "R.concat((x,))", "R.concat((x, x))"),
    ("x", "R.multiply(R.const(1.0), x)", "R.multiply(x, R.const([1.0, 1.0, 1.0, 2.0]))"),
    ("x", "R.multiply(x, R.ones_like(y))", 'R.multiply(x, R.ones((2, 4), "float32"))'),
    ("x", "R.divide(x, R.full((1,), R.const(1.0)))", "R.divide(R.const(1.0), x)"),
    ("x", "R.power(x, R.const(1.0))", "R.power(x, R.const(2.0))"),
    ("x", "R.add(x, R.const(0.0))", f"R.add(x, {ZEROS})"),
    ("x", f"R.add(x, {MINUS_ZEROS})", "R.add(x, R.const([-0.0, -0.0, 0.0, -0.0]))"),
    ("x", f"R.subtract(x, {ZEROS})", f"R.subtract(x, {MINUS_ZEROS})"),
    ("i", "R.add(R.zeros_like(i), i)", "R.subtract(R.zeros_like(i), i)"),
    ("i", "R.floor_divide(i, R.const(1))", "R.floor_divide(x, R.const(1.0))"),
    ("i", "R.left_shift(i, R.const(0))", "R.left_shift(R.const(0), i)"),
    ("i", "R.bitwise_xor(i, R.const(0))", "R.bitwise_and(i, R.const(0))"),
    ("b", "R.logical_and(b, R.const(True))", "R.logical_or(b, R.const(True))"),
    ("x", "R.negative(R.negative(x))", "R.negative(R.abs(x))"),
    ("b", "R.logical_not(R.logical_not(b))", "R.logical_not(b)"),
    ("i", "R.floor(i)", "R.floor(x)"),
    ("x", "R.maximum(x, x)", "R.maximum(x, y)"),
    ("x", "R.where(b, x, x)", "R.where(b, x, y)"),
    ("y", "R.where(R.const(False), x, y)", "R.where(R.const(False), u, y)"),
]


def _program(values):
    lines = "".join(f"        r{k} = R.stack(({v}, {v}))\n" for k, v in enumerate(values))
    results = "".join(f"r{k}, " for k in range(len(values)))
    return f"    def main({PARAMS}):\n{lines}        return ({results})\n"


@pytest.mark.parametrize(("value", "identity", "near_miss"), RULES, ids=[r[1] for r in RULES])
def test_rule(value, identity, near_miss):
    expect(
        PASS,
        f"""
        def main({PARAMS}):
            a = {identity}  #-
            c = {near_miss}
            r = (R.unique(a), R.unique(c))  #> r = (R.unique({value}), R.unique(c))
            return r
        """,
    )


def test_every_rule_keeps_the_bits_of_awkward_values():
    before = module(_program([identity for _, identity, _ in RULES]))
    after, _ = run(PASS, before)
    assert len(after["main"].body.blocks[0].bindings) == len(RULES)
    x = np.array([-0.0, 0.0, -np.inf, 1e-42], "float32")
    rows = [x[::-1].copy(), np.ones((2, 3), "float32"), np.array([-(2**31), 0, 7, -1], "int32")]
    rows += [np.array([1, 0, 0, 1], bool), x.reshape(1, 1, 4), np.stack([x, -x, x])]
    assert_same_bits(before, after, [[x, *rows]])


def test_a_whole_slice_of_a_symbolic_axis_goes_though_tvm_types_it_otherwise():
    before = module(f"""
        def main(s: R.Tensor((n, 4), "float32")):
            a = R.strided_slice(s, [0], [0], [{END}])
            return R.exp(a)
    """)
    after, _ = run(PASS, before)
    assert "strided_slice" not in after.script()
    assert_same_bits(before, after)


@pytest.mark.parametrize("ending", ["t = (a, s); return t", "return a", "b = a; return (b, s)"])
def test_such_a_slice_stays_where_its_type_would_show(ending):
    mod = module(f"""
        def main(s: R.Tensor((n, 4), "float32")):
            a = R.strided_slice(R.exp(s), [0], [0], [{END}])
            {ending}
    """)
    assert "strided_slice" in run(PASS, mod)[0].script()


def test_an_op_that_is_applied_twice_is_applied_once():
    expect(
        PASS,
        """
        def main(x: V):
            a = R.nn.relu(x)
            b = R.nn.relu(a)  #-
            c = R.abs(b)  #> c = R.abs(a)
            return c
        """,
    )


def test_a_bound_zero_is_added_unless_math_is_fast():
    listing = """
        def main(x: V):
            zero = R.const(0.0)  #-
            a = R.add(x, zero)  #-
            b = R.exp(a)  #> b = R.exp(x)
            return b
    """
    expect_kept(PASS, listing)
    expect(EliminateIdentities(fast_math=True), listing)


def test_names_for_an_existing_object_go():
    expect(
        PASS,
        """
        def main(x: V, t: R.Tuple(V, V), c: FLAG):
            a = x  #-
            pair = (a, t)  #-
            b = pair[0]  #-
            checked = R.match_cast(b, V)  #-
            first = t[0]  #-
            second = t[1]  #-
            same = (first, second)  #-
            if c:  #-
                r = x  #-
            else:  #-
                r = x  #-
            return (checked, same, r)  #> return (x, t, x)
        """,
    )


def test_names_that_say_or_check_something_stay():
    expect_kept(
        PASS,
        """
        def main(x: VAGUE, y: V, t: R.Tuple(V, V), long: R.Tuple(V, V, V)):
            checked = R.match_cast(x, V)
            k = T.int64()
            named = R.match_cast(y, R.Tensor((k,), "float32"))
            swapped = (t[1], t[0])
            part = (long[0], long[1])
            return (checked, named, swapped, part)
        """,
    )


def test_a_block_outputs_a_value_in_place_of_its_alias_unless_it_is_a_view():
    expect(
        PASS,
        """
        def main(x: V):
            with R.dataflow():
                a = R.exp(x)  #> out = R.exp(x)
                view = R.reshape(x, (2, 2))
                out = a  #-
                viewed = view
                R.output(out, viewed)
            return (out, viewed)
        """,
    )


def test_inside_branches_and_closures_without_new_captures():
    expect(
        PASS,
        """
        def main(x: V, c: FLAG):
            one = R.multiply(x, R.const(1.0))  #> one = x
            def f(p: V):
                q = R.reshape(p, (4,))  #-
                return R.add(q, one)  #> return R.add(p, one)
            if c:
                a = R.flatten(x)  #-
                r = f(a)  #> r = f(x)
            else:
                r = R.sin(one)  #> r = R.sin(x)
            return r
        """,
    )


@pytest.mark.parametrize("written", ["x", "a"])
def test_a_copy_stays_if_either_side_is_written(written):
    source = f"""
        def main(x: V):
            a = R.negative(R.negative(x))
            b = bump({written})
            return R.add(a, x)
    """
    expect_kept(PASS, source, Reason.RESULT_WRITTEN)


def test_ones_that_are_written_are_not_ones():
    source = """
        def main(x: V):
            ones = R.ones((4,), "float32")
            twos = bump(ones)
            return R.exp(R.multiply(x, ones))
    """
    expect_kept(PASS, source)


def test_an_alias_of_a_killed_value_stays():
    source = """
        def main(x: V):
            a = R.exp(x)
            b = a
            _ = R.memory.kill_tensor(a)
            return R.sin(b)
    """
    expect_kept(PASS, "\n        @R.function(pure=False)" + source)


def test_an_output_does_not_become_an_input_unless_the_user_allows_it():
    listing = """
        def main(x: V):
            a = R.multiply(x, R.const(1.0))  #-
            return a  #> return x
    """
    expect_kept(PASS, listing, Reason.OUTPUT)
    expect(EliminateIdentities(separate_outputs=False), listing)


def test_a_callee_keeps_its_output_separate_whatever_the_user_allows():
    source = """
        @R.function(private=True)
        def copy(x: V):
            return R.multiply(x, R.const(1.0))

        def main(x: V):
            return Module.copy(x)
    """
    expect_kept(EliminateIdentities(separate_outputs=False), source, Reason.OUTPUT)


def test_a_round_trip_to_an_output_becomes_a_copy():
    expect(
        PASS,
        """
        def main(x: V, b: R.Tensor((4,), "bool")):
            p = R.negative(R.negative(x))  #> p = R.maximum(x, x)
            q = R.logical_not(R.logical_not(b))  #> q = R.logical_or(b, b)
            return (p, q)
        """,
    )


def test_such_a_copy_keeps_every_bit():
    x = np.array([-0.0, np.nan, -np.inf, 1e-42], "float32")
    [[copy]] = execute(module("def main(x: V): return R.maximum(x, x)"), [[x]])
    assert copy.tobytes() == x.tobytes()


def test_sealed_functions_and_exempt_ops_are_left_alone():
    source = """
        def main(x: V):
            {}
            return R.exp(R.flatten(x))
    """
    expect_kept(PASS, source.format('R.func_attr({"Composite": "demo"})'))
    expect_kept(EliminateIdentities(exempt=["relax.flatten"]), source.format(""))
