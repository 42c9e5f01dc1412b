"""The CPU schedules give what TVM's plain loops give, and do use vectors and threads."""

import math

import numpy as np
import pytest
import tvm
from tvm import relax, tirx
from tvm.target import Target

from relax_cse import build
from relax_cse.backend import targets
from relax_cse.backend.cpu import schedule as cpu
from relax_cse.backend.lowering import lower
from relax_cse.ir.ffi import collect
from tests.backend.programs import KERNELS, arguments, assert_close, expression, run
from tests.support.script import module


def check(mod, target="llvm"):
    """Returns the report."""
    built, stock = build(mod, target, optimize=False), tvm.compile(mod, "llvm")
    is_symbolic = relax.analysis.defined_symbolic_vars(mod["main"])
    for n, m in [(37, 70), (1, 3), (16, 16)] if is_symbolic else [(0, 0)]:
        arrays = arguments(mod, n=n, m=m)
        assert_close(run(built, arrays), run(stock, arrays))
    return built.report


def with_kernel(body, inputs='A: T.Buffer((64,), "float32")'):
    return module(f"""
        @T.prim_func(private=True, s_tir=True)
        def kernel({inputs}, B: T.Buffer((64,), "float32")):
            {body.strip()}

        def main(x: R.Tensor((64,), "float32")):
            return R.call_tir(Module.kernel, (x,), out_ty=R.Tensor((64,), "float32"))
    """)


@pytest.mark.parametrize("name", KERNELS)
def test_rule(name):
    rule, *program = KERNELS[name]
    report = check(expression(*program))
    assert rule in {each for kernel in report.kernels for each in kernel.rules}
    assert not any(kernel.note for kernel in report.kernels)


@pytest.mark.parametrize("name", ["prime sizes", "symbolic rows", "convolution", "softmax"])
def test_narrow_vectors(name):
    report = check(expression(*KERNELS[name][1:]), Target("llvm"))
    assert not any(kernel.note for kernel in report.kernels)


@pytest.mark.parametrize(
    "program",
    [
        ("R.matmul(a, b)", "128 64", "64 64"),
        ("R.nn.conv2d(a, b)", "1 8 16 16", "32 8 3 3"),
        ("R.sum(a, axis=1)", "512 512"),
        ("a + a", "512 512"),
    ],
)
def test_vectors_and_threads(program):
    lowered, _ = lower(expression(*program), Target("llvm"), optimize=False, schedule=True)
    kernels = list(lowered.functions.values())
    kinds = {loop.kind for loop in collect(kernels, tirx.For)}
    assert tirx.ForKind.PARALLEL in kinds
    assert tirx.ForKind.VECTORIZED in kinds or collect(kernels, tirx.Ramp)


def test_small_kernels_do_not_wake_threads():
    lowered, _ = lower(expression("a + a", "4 16"), Target("llvm"), optimize=False, schedule=True)
    assert "parallel" not in lowered.script()


def test_the_tile_suits_the_registers():
    def of(name):
        return targets.registers(Target({"kind": "llvm", "mtriple": triple, "mcpu": name}))[:2]

    triple = "x86_64-linux-gnu"
    assert [of("skylake-avx512"), of("haswell"), of("x86-64")] == [(512, 32), (256, 16), (128, 16)]


def test_an_epilogue_joins_its_matmul():
    report = build(expression("R.nn.gelu(R.matmul(a, b) + c)", "10 8", "8 35", "35")).report
    assert [*map(str, report.kernels)] == ["matmul_add_gelu: matmul"]


@pytest.mark.parametrize("name", ["symbolic rows", "both transposed", "heads"])
def test_transposes_are_not_kernels(name):
    mod = expression(*KERNELS[name][1:])
    assert build(mod, optimize=False).report.launches == 1


def with_weight(written):
    weight = relax.const(np.random.default_rng(0).standard_normal((512, 513)).astype("float32"))
    x = relax.Var("x", relax.TensorType([8, 512], "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x], pure=not written):
        if written:
            builder.emit(relax.Call(relax.ExternFunc("test.double"), [weight]))
        builder.emit_func_output(relax.op.matmul(x, weight))
    return builder.get(), weight.value.numpy()


@pytest.mark.parametrize("written", [False, True])
def test_a_constant_is_packed_unless_it_may_be_written(written):
    tvm.register_global_func("test.double", lambda t: t.copyfrom(t.numpy() * 2), override=True)
    mod, weight = with_weight(written)
    built, (x,) = build(mod), arguments(mod)
    assert ("prefetch" in built._kernels["matmul"].script()) != written
    assert_close(run(built, [x]), [x @ weight * (1 + written), x])


def test_a_transpose_with_other_uses_stays():
    mod = module("""
        def main(x: M):
            t = R.permute_dims(x)
            return (R.matmul(R.exp(x), t), t)
    """)
    assert check(mod).launches == 3


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("for i in range(64): B[i] = A[i]", "it has no blocks"),
        (
            """for i in range(64):
                with T.sblock("running sum"):
                    v = T.axis.spatial(64, i)
                    B[v] = A[v] + T.if_then_else(v > 0, B[v - 1], T.float32(0))""",
            "it updates a buffer in place",
        ),
        (
            """for i in range(128):
                with T.sblock("last wins"):
                    v = T.axis.spatial(128, i)
                    B[v % 64] = A[v // 2]""",
            "it does not write each element from one iteration",
        ),
    ],
)
def test_a_kernel_that_no_rule_fits_builds_as_it_is(body, reason):
    report = check(with_kernel(body))
    assert [kernel.note for kernel in report.unscheduled] == [reason]
    assert f"kernel: unscheduled ({reason})" in str(report)


def test_empty_tensors():
    report = check(expression("R.nn.relu(R.matmul(a, b))", "0 4", "4 3"))
    assert {kernel.note for kernel in report.kernels} == {"it has an empty loop"}


def test_a_rule_that_fails_gives_way(monkeypatch):
    def refuse(*_):
        raise RuntimeError("no")

    mod = expression("R.sum(a, axis=0)", "9 7")
    monkeypatch.setattr(cpu.loops, "reduction", refuse)
    with pytest.warns(RuntimeWarning, match="`sum` is built without a schedule"):
        assert str(check(mod).kernels[0]) == "sum: unscheduled (scheduling failed: no)"


@pytest.mark.parametrize(
    ("step", "start", "end"),
    [
        ("R.erf(R.tanh(x))", "a", "x"),
        ("R.cos(x)", "R.matmul(a, b)", "x"),
        ("x * x * R.sigmoid(x)", "R.nn.softmax(R.matmul(a, b))", "x"),
        ("R.where(x < c, c, x) - c; x = R.where(x < c, c, x) - b", "a", "x"),
        ("R.where(x < c, c, x) - c; x = R.where(x < c, c, x) - b", "R.matmul(a, b)", "x"),
        ("R.tanh(x)", "R.broadcast_to(c, (8, 8))", "R.matmul(a, x)"),
    ],
)
def test_a_chain_of_functions_does_not_explode(step, start, end):
    steps = "; ".join([f"x = {start}", *[f"x = {step}"] * 6, f"x = {end}"])
    square, row = 'R.Tensor((8, 8), "float32")', 'R.Tensor((8,), "float32")'
    check(module(f"def main(a: {square}, b: {square}, c: {row}): {steps}; return x"))


def test_a_chain_of_roundings_does_not_explode():
    step = "R.astype(R.astype(R.clip(R.round(x * x * x), -99, 99), 'int32') - k, 'float32')"
    steps = "; ".join([f"x = R.tanh({step})"] * 12)
    check(module(f"def main(x: V, k: R.Tensor((), 'int32')): {steps}; return x"))


def test_a_chain_of_squares_does_not_explode():
    steps = "; ".join(["x = R.sin(x * x)"] * 40)
    check(module(f"def main(x: V): {steps}; return x"))


@pytest.mark.parametrize(
    ("op", "exact"),
    [
        ("exp", np.exp),
        ("erf", np.vectorize(math.erf)),
        ("tanh", np.tanh),
        ("sin", np.sin),
        ("cos", np.cos),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
    ],
)
def test_vector_math(op, exact):
    # Evenly spaced bit patterns reach every exponent of both signs, and the NaNs.
    patterns = np.arange(0, 2**32, 20011, dtype="uint64").astype("uint32").view("float32")
    edges = [0.0, -0.0, np.inf, -np.inf, 88.72, 88.73, -87.4, -103.9, -104.1, 0.625, 1.0, 4.0]
    x = np.concatenate([patterns, np.float32(edges)])
    actual = run(build(expression(f"R.{op}(a)", "n")), [x])[0]
    with np.errstate(all="ignore"):
        wanted = exact(x.astype("float64")).astype("float32")
    is_number = ~np.isnan(wanted)
    assert np.array_equal(np.isnan(actual), ~is_number)
    if op == "sigmoid":  # as in TVM's own, exp(-x) overflows before the result is 0
        is_number &= x > -88
    places = actual.view("int32").astype("int64") - wanted.view("int32")
    assert np.abs(places[is_number]).max() <= 3
