"""Built programs give NumPy's results in every dtype, with values at the edges of each.

CHAINS=2000 pytest tests/backend/test_numbers.py is the long mode.
"""

import os
import random

import ml_dtypes
import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

from relax_cse import build
from tests.backend.programs import expression, run

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64"]
COUNT = 64


def edges(dtype, rng):
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        pool = [info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1, 0, 1, 2, 31, 100]
        pool += [-1, -7] if info.min else []
    else:
        info = ml_dtypes.finfo(dtype)
        pool = [info.max, info.smallest_normal, info.smallest_subnormal, 1 + float(info.eps)]
        pool = [
            sign * float(each) for each in (*pool, 0, 0.3, 1, 3.3, 17.5, np.inf) for sign in (1, -1)
        ]
        pool.append(np.nan)
    return np.array(rng.choices(pool, k=COUNT), dtype)


def step(rng, x, y):
    """One more op on two pairs of an expression and its value, of one dtype.

    Products of floats are left out, since a build may fuse them into a sum that follows.
    """
    dtype = x[1].dtype.name
    ops = [
        (op.add, np.add),
        (op.subtract, np.subtract),
        (op.negative, np.negative),
        "select",
        "cast",
    ]
    if dtype.startswith("u"):
        ops.remove((op.negative, np.negative))  # which TVM refuses
    if dtype in INTEGERS:
        ops += [(op.multiply, np.multiply), (op.maximum, np.maximum), (op.abs, np.abs)]
    match rng.choice(ops):
        case "select":
            return op.where(op.less(x[0], y[0]), y[0], x[0]), np.where(x[1] < y[1], y[1], x[1])
        case "cast":  # there and back. A float that an integer cannot hold has no defined result.
            other = rng.choice(INTEGERS if dtype in INTEGERS else FLOATS[:-1])
            middle = "float32" if dtype == "float64" else dtype  # as ml_dtypes rounds
            there = op.astype(op.astype(x[0], middle), other), x[1].astype(middle).astype(other)
            back = there[1] if dtype in INTEGERS else there[1].astype("float32")
            return op.astype(there[0], dtype), back.astype(dtype)
        case (ours, theirs):
            operands = (x, y)[: theirs.nin]
            return ours(*(each[0] for each in operands)), theirs(*(each[1] for each in operands))


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAINS", 28))))
def test_random_chains(seed):
    rng, dtype = random.Random(seed), (INTEGERS + FLOATS)[seed % 14]
    arrays = [edges(dtype, rng) for _ in range(3)]
    params = [relax.Var(name, relax.TensorType([COUNT], dtype)) for name in "abc"]
    builder, results = relax.BlockBuilder(), []
    with builder.function("main", params), np.errstate(all="ignore"):
        with builder.dataflow():
            for _ in range(4):
                pool = [*zip(params, arrays, strict=True)]
                for _ in range(rng.randint(2, 5)):
                    expr, value = step(rng, pool[-1], rng.choice(pool))
                    pool.append((builder.emit(expr), value))
                (x, value), (y, other) = pool[-1], rng.choice(pool[:3])
                widest = "int64" if dtype in INTEGERS else "float64"
                ends = (op.less(x, y), value < other), (op.astype(x, widest), value.astype(widest))
                results.append(rng.choice(ends))
            output = builder.emit_output([expr for expr, _ in results])
        builder.emit_func_output(output)
    for got, (_, want) in zip(run(build(builder.get()), arrays), results, strict=False):
        np.testing.assert_array_equal(got, want, builder.get().script(), strict=True)


@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "bfloat16"]
)
def test_a_cast_through_a_narrow_float_rounds(dtype):
    with np.errstate(all="ignore"):
        x = np.arange(1 << 16, dtype="uint16").view("float16").astype("float32")
        want = x.astype(dtype).astype("float32")
    mod = expression(f'R.astype(R.flip(R.astype(a, "{dtype}"), 0), "float32")', "65536")
    np.testing.assert_array_equal(run(build(mod), [x])[0], want[::-1])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_functions_of_a_widened_narrow_float(dtype):
    a = np.linspace(-2, 2, 64).astype(dtype).reshape(8, 8)
    x, wide = a.astype("float32"), 'R.astype(a, "float32")'
    wanted = {
        f"R.exp({wide})": np.exp(x),
        f"R.round({wide})": np.round(x),
        f"R.power({wide}, R.const(3.0))": x**3,
        f"R.tanh(R.matmul(b, b) + {wide})": np.tanh(x @ x + x),
        "R.argmax(a, 1)": x.argmax(1),
        "R.isnan(a)": np.isnan(x),
        f"R.sum(R.sigmoid({wide}), 1)": (1 / (1 + np.exp(-x))).sum(1),
    }
    built = build(expression(f"({', '.join(wanted)})", f"8 8 {dtype}", "8 8"))
    for got, want in zip(run(built, [a, x]), wanted.values(), strict=False):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float16", "int8", "uint32"])
def test_sorting(dtype):
    a = np.int32([[3, -2, 7, -5, 0], [-1, 6, -4, 2, -7]]).astype(dtype)
    x = a.astype("float64")
    order, values = np.argsort(x), np.sort(x)
    wanted = {
        "R.sort(a)": values,
        "R.argsort(a)": order,
        "R.topk(a, 2)[0]": values[:, :2:-1],
        "R.topk(a, 2)[1]": order[:, :2:-1],
        "R.median(a, 1)[0]": values[:, 2],
    }
    built = build(expression(f"({', '.join(wanted)})", f"2 5 {dtype}"))
    for got, want in zip(run(built, [a]), wanted.values(), strict=False):
        np.testing.assert_array_equal(got.astype("float64"), want)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_integers_wrap_around(dtype):
    a, b = np.full(8, np.iinfo(dtype).max, dtype), np.full(8, 3, dtype)
    mod = expression('(a + b < a, R.astype(a * b, "float64"))', f"8 {dtype}", f"8 {dtype}")
    is_less, product = run(build(mod), [a, b])[:2]
    assert is_less.all() and np.array_equal(product, (a * b).astype("float64"))


def test_a_guarded_division_keeps_its_guard():
    zero, one = (f'R.const({each}, "int32")' for each in (0, 1))
    code = f"R.where(b > {zero}, R.divide(a, R.where(b > {zero}, b, {one})), {zero})"
    a, b = np.int32([7, 7, 7]), np.int32([2, 0, -1])
    assert run(build(expression(code, "3 int32", "3 int32")), [a, b])[0].tolist() == [3, 0, 0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("code", "want"),
    [
        ("R.mean(a, [-1])", 1),
        ("R.sum(R.strided_slice(a, [1], [0], [4096]))", 4096),
        ("R.matmul(a, R.permute_dims(a) * R.const(2**-10, DTYPE))", 128),
        ("R.take(R.cumsum(a, 1), R.const(4095), 1)", 4096),
        ("R.max(R.nn.softmax(R.strided_slice(a, [1], [0], [4096])))", 2**-12),
    ],
)
def test_narrow_floats_are_summed_in_float32(dtype, code, want):
    mod = expression(code.replace("DTYPE", repr(dtype)), f"1 131072 {dtype}")
    assert run(build(mod), [np.ones((1, 131072), dtype)])[0].item() == want


@pytest.mark.parametrize(
    ("code", "shape"),
    [
        ("R.mean(a)", "24000000"),
        ("R.mean(a)", "n"),
        ("R.matmul(a, R.abs(a)) / R.const(2.4e6)", "n"),
    ],
)
def test_long_sums_of_float32_stay_accurate(code, shape):
    x = np.full(24_000_000, 0.1, "float32")
    np.testing.assert_allclose(run(build(expression(code, shape)), [x])[0], 0.1, 1e-6)


@pytest.mark.parametrize("schedule", [True, False])
def test_a_reduction_of_nothing(schedule):
    mod = expression("(R.prod(a, 0), R.sum(a), R.matmul(R.permute_dims(a), a))", "n 2")
    found = run(build(mod, schedule=schedule), [np.zeros((0, 2), "float32")])
    assert [each.tolist() for each in found[:3]] == [[1, 1], 0, [[0, 0], [0, 0]]]


@pytest.mark.parametrize("optimize", [True, False])
def test_an_inline_zero_is_a_float_like_any_other(optimize):
    x, zero = np.float32([np.nan, np.inf, -1, 0, -0.0]), np.float32(0)
    with np.errstate(all="ignore"):
        wanted = {
            "a * R.const(0.0)": x * zero,
            "R.const(0.0) / a": zero / x,
            "a / R.const(0.0)": x / zero,
            "a + R.const(0.0)": x + zero,
            "a - R.const(-0.0)": x - -zero,
            "R.floor_divide(R.const(0.0), a)": np.floor(zero / x),
            'a + R.const(float("inf")) * R.const(0.0)': x + np.nan,
        }
    built = build(expression(f"({', '.join(wanted)})", "5"), optimize=optimize)
    for got, want in zip(run(built, [x]), wanted.values(), strict=False):
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))
