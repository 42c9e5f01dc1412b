"""What counts as the same value. Each pair that merges sits beside a near miss."""

import ml_dtypes
import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax

import relax_cse
from relax_cse import Reason
from tests.support.script import apply, check_kept, check_lines, module

PAIR = """
    def main(x: V, y: V, w: M, i: INTS, j: INTS, c: FLAG, d: FLAG, t: R.Tuple(V, V),
             s: R.Tensor((n, m), "float32")):
        {prelude}
        a = {first}
        b = {second}  #> b = a
        both = (a, b)  #> both = (a, a)
        return x
"""


def rule(first, twin, near_miss, prelude=""):
    return pytest.param(prelude, first, twin, near_miss, id=f"{prelude} {first} = {twin}".strip())


def commuted(op, a, b, other):
    return rule(f"R.{op}({a}, {b})", f"R.{op}({b}, {a})", f"R.{op}({other}, {a})")


RULES = [
    rule("R.exp(x)", "R.exp(x)", "R.sin(x)"),
    rule("R.subtract(x, y)", "R.subtract(x, y)", "R.subtract(y, x)"),
    rule('R.astype(x, "int32")', 'R.astype(x, "int32")', 'R.astype(x, "uint32")'),
    rule(*(f"R.nn.pad(x, [1, 1], pad_value={v})" for v in ("0.0", "0.0", "-0.0"))),
    rule(*(f'R.nn.pad(x, [1, 1], pad_value={s}float("nan"))' for s in ("", "", "-"))),
    rule(*(f'R.prim_value(T.float64({s}float("nan")))' for s in ("", "", "-"))),
    rule("R.prim_value(1)", "R.prim_value(1)", "R.prim_value(T.int32(1))"),
    rule("R.prim_value(1)", "R.prim_value(1)", "R.prim_value(1.0)"),
    rule(*(f'R.add(x, R.const({v}, "float32"))' for v in ("0.0", "0.0", "-0.0"))),
    rule(*(f'R.full((4,), R.const(0, "{v}"))' for v in ("int32", "int32", "float32"))),
    rule(*(f"R.call_tir(Module.twice, ({v},), out_ty=V)" for v in "xxy")),
    rule(
        *(f'R.call_pure_packed("vm.builtin.copy", x, ty_args={ty})' for ty in ("V", "V", "VAGUE"))
    ),
    rule(
        *(
            f"R.layout_transform(w, index_map=lambda p, q: {m})"
            for m in ("(q, p)", "(q, p)", "(p, q)")
        )
    ),
    # Seen through
    rule("R.exp(x)", "R.exp(u)", "R.exp(y)", "u = x"),
    rule("R.exp(x)", "R.exp(u)", "R.exp(v)", "p = (x, y); u = p[0]; v = p[1]"),
    rule("R.exp(y)", "R.exp(v)", "R.exp(x)", "p = (x, (x, y)); u = p[1]; v = u[1]"),
    rule("R.concat((x, y))", "R.concat(p)", "R.concat(q)", "p = (x, y); q = (y, x)"),
    rule(
        'R.add(x, R.const(2, "float32"))',
        "R.add(x, k)",
        "R.add(x, h)",
        'k = R.const(2, "float32"); h = R.const(3, "float32")',
    ),
    rule("R.reshape(x, (2, 2))", "R.reshape(x, k)", "R.reshape(x, (4, 1))", "k = R.shape([2, 2])"),
    rule(
        "R.sum(x)",
        "R.sum(u)",
        "R.sum(v)",
        'u = R.match_cast(x, V); v = R.match_cast(x, R.Tensor((n,), "float32"))',
    ),
    # Commuted and mirrored
    *(commuted(op, "x", "y", "x") for op in ("add", "multiply", "equal", "not_equal")),
    *(commuted(f"bitwise_{op}", "i", "j", "i") for op in ("and", "or", "xor")),
    *(commuted(f"logical_{op}", "c", "d", "c") for op in ("and", "or", "xor")),
    *(commuted(op, "i", "j", "i") for op in ("minimum", "maximum")),
    *(rule(f"R.{op}(x, y)", f"R.{op}(x, y)", f"R.{op}(y, x)") for op in ("minimum", "maximum")),
    rule("R.less(x, y)", "R.greater(y, x)", "R.greater(x, y)"),
    rule("R.less(x, y)", "R.greater(y, x)", "R.less(y, x)"),
    rule("R.greater_equal(x, y)", "R.less_equal(y, x)", "R.less(y, x)"),
    rule(*(f"R.add({p})".replace("K", 'R.const(1, "float32")') for p in ("x, K", "K, x", "K, y"))),
    # Axes; tests/analysis/test_axes.py has every op
    rule(*(f"R.nn.softmax(w, axis={axis})" for axis in (-1, 1, 0))),
    rule("R.sum(w)", "R.sum(w, axis=[1, 0])", "R.sum(w, axis=[1, 0], keepdims=True)"),
    rule("R.permute_dims(w)", "R.permute_dims(w, [-1, 0])", "R.permute_dims(w, [0, 1])"),
    rule(*(f"R.expand_dims(w, axis={axis})" for axis in (-1, 2, 1))),
    rule("R.cumsum(w, axis=1)", "R.cumsum(w, axis=-1)", "R.cumsum(w)"),
]


@pytest.mark.parametrize(("prelude", "first", "twin", "near_miss"), RULES)
def test_twin_merges_and_near_miss_stays(prelude, first, twin, near_miss):
    check_lines(PAIR.format(prelude=prelude, first=first, second=twin))
    check_kept(PAIR.format(prelude=prelude, first=first, second=near_miss))


def test_seeing_through_simplifies_nothing():
    check_kept("""
        def main(x: V, y: V):
            t = x
            p = (t, y)
            u = p[0]
            v = R.match_cast(u, V)
            return R.exp(v)
    """)


def test_repeated_alias_merges():
    check_lines("""
        def main(x: V):
            t = x
            u = x  #> u = t
            return R.add(t, u)  #> return R.add(t, t)
    """)


def test_aliases_that_a_merge_could_have_left_stay():
    check_kept("""
        def main(x: V):
            with R.dataflow():
                a = R.exp(x)
                b = a
                c = a
                R.output(b, c)
            unused = b
            also_unused = b
            return (b, c)
    """)


def test_devices_must_agree():
    source = """
        I.module_global_infos({{"vdevice": [I.vdevice("llvm", 0), I.vdevice("llvm", 1)]}})
        def main(x: V):
            a = R.to_vdevice(x, "llvm:0")
            b = R.to_vdevice(x, "llvm:{}")  #> b = a
            return (a, b)  #> return (a, a)
    """
    check_lines(source.format(0))
    check_kept(source.format(1))


def test_placed_tensor_does_not_stand_in_for_an_unplaced_one():
    source = """
        I.module_global_infos({"vdevice": [I.vdevice("llvm", 0), I.vdevice("llvm", 1)]})
        def main():
            a: R.Tensor((4,), "float32", "llvm:1") = R.ones((4,), "float32")
            b = R.ones((4,), "float32")
            return (a, b)
    """
    check_kept(source, Reason.TYPE)


def merged(mod):
    return [(each.variable, each.twin) for each in apply(mod)[1] if each.merged]


@pytest.mark.parametrize(
    ("first", "twin", "near_miss"),
    [
        ("n * 2", "n + n", "n * n"),
        ("n + m", "m + n", "n + n"),
        ("(n + 1) * m", "m * n + m", "m * n + 1"),
        ("n * 2", "n * 4 // 2", "n // 2 * 4"),
        ("n", "n + m - m", "m"),
        ("(n + m) // 2", "(m + n) // 2", "n // 2 + m // 2"),
        ("n + 1", "n + 1 + n * 4 % 2", "n + 1 + n % 2"),
    ],
)
def test_equal_symbolic_sizes(first, twin, near_miss):
    source = """
        def main(s: R.Tensor((n, m), "float32")):
            a = R.ones(({0},), "float32")
            b = R.ones(({1},), "float32")  #> b = a
            return R.sum(b)  #> return R.sum(a)
    """
    check_lines(source.format(first, twin))
    check_kept(source.format(first, near_miss))


def test_scalars_may_wrap_around():
    source = """
        def main(k: T.int64):
            p = R.prim_value(k * 4)
            a = R.prim_value({})
            b = R.prim_value(k * 2)  #> b = a
            return b  #> return a
    """
    check_lines(source.format("p - k * 2"))
    check_kept(source.format("p // 2"))


def test_repeated_squaring_stays_cheap():
    squares = "; ".join(f"p{i + 1} = R.prim_value(p{i} * p{i})" for i in range(40))
    check_kept(f"""
        def main():
            p0 = R.prim_value(3); {squares}
            return p40
    """)


def test_shape_variable_does_not_stand_in_for_a_spelled_shape():
    source = """
        def main():
            s = R.shape([4])
            a = R.ones({}, "float32")
            b = R.ones({}, "float32")
            return R.sum(b)
    """
    check_kept(source.format("s", "(4,)"), Reason.TYPE)
    assert merged(module(source.format("(4,)", "s"))) == [("b", "a")]


def test_axes_of_distributed_tensors():
    source = """
        I.module_global_infos({{"mesh": [R.device_mesh((2,), I.Range(0, 2))]}})
        def main(x: R.DTensor((4, 4), "float32", "mesh[0]", "R")):
            a = R.sum(x, axis=-1)
            b = R.sum(x, axis={})
            return (a, b)
    """
    assert merged(module(source.format(1))) == [("b", "a")]
    assert merged(module(source.format(0))) == []


def test_twins_whose_types_name_equal_shapes():
    check_lines("""
        def main(x: VAGUE, y: VAGUE):
            s = R.shape_of(x)
            t = R.shape_of(x)  #> t = s
            a = R.reshape(y, s)
            b = R.reshape(y, t)  #> b = a
            return R.sum(b)  #> return R.sum(a)
    """)


def constants_merge(first, second):
    builder = relax.BlockBuilder()
    with builder.function("main", []):
        builder.emit_func_output([builder.emit(relax.const(each)) for each in (first, second)])
    mod = builder.get()
    return not relax_cse.EliminateCommonSubexpr()(mod).same_as(mod)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, ml_dtypes.bfloat16])
@pytest.mark.parametrize("size", [1, 100, 10_000])
def test_constants_are_compared_in_full(dtype, size):
    data = np.ones(size, dtype)
    assert constants_merge(tvm.runtime.tensor(data), tvm.runtime.tensor(data))
    for index in {0, size // 3, size - 1}:
        other = data.copy()
        other[index] = 2
        assert not constants_merge(tvm.runtime.tensor(data), tvm.runtime.tensor(other))


def test_constants_differ_by_shape_and_device():
    data = np.zeros(4, "float32")
    assert constants_merge(data[:0], data[:0])
    assert not constants_merge(data, data.reshape(2, 2))
    assert not constants_merge(data, tvm.runtime.tensor(data, tvm.cpu(1)))


def test_strided_constant_equals_only_itself():
    data = np.arange(64, dtype="float32")
    strided, dense = (
        tvm_ffi.from_dlpack(view, require_contiguous=False) for view in (data[::2], data[:32])
    )
    assert constants_merge(strided, strided)
    assert not constants_merge(strided, dense)
