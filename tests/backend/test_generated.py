"""The generated kernels: their results, what they absorb, and what a failure of theirs costs."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.target import Target

import relax_cse
from relax_cse import build
from tests.backend.programs import arguments, assert_close, expression, run
from tests.support.script import module

ATTENTION = "R.matmul(R.nn.softmax(R.matmul(a, R.permute_dims(b, [0, 2, 1])) + c), b)"


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_agree_with_torch(seed):
    pytest.importorskip("torch")
    from tests.backend import kernel_cases

    assert kernel_cases.check(seed)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 7, 10, 13, 21])
def test_nans_and_infinities_come_out_as_in_torch(seed):
    pytest.importorskip("torch")
    from tests.backend import kernel_cases

    assert kernel_cases.check(seed, is_finite=False)


def test_winograd_gives_each_infinity_the_sign_of_its_tap():
    """The middle tap is far too small to survive the transform, and one corner is pruned."""
    weights = np.ones((32, 32, 3, 3), "float32")
    weights[:, :, 1, 1], weights[:, :, 0, 0] = -1e-20, 0
    x = relax.Var("x", relax.TensorType([1, 32, 13, 13], "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.nn.conv2d(x, relax.const(weights), padding=1))
    built, image = build(builder.get()), np.zeros((1, 32, 13, 13), "float32")
    assert "Winograd" in str(built.report)
    image[0, 5, 6, 6] = np.inf
    image[0, 0, 11, 1], image[0, 0, 11, 3] = 3e38, -3e38  # whose difference overflows
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image[0], 1)[1:-1], (3, 3), (1, 2))
    with np.errstate(invalid="ignore"):
        wanted = (windows * weights[0, :, None, None].astype("float64")).sum((0, 3, 4))
    np.testing.assert_allclose(run(built, [image])[0][0, 17], wanted, atol=1e32)


def test_attention_hides_nothing_that_would_show_in_the_source():
    source = "R.matmul(R.nn.softmax(R.matmul(a, R.permute_dims(b)) + d), c)"
    mod = expression(source, "n 8", "m 8", "m 19", "n m")
    built = build(mod)
    assert built.report.launches == 1
    for n in 1, 17:
        assert (run(built, arguments(mod, n=n, m=0))[0] == np.zeros((n, 19))).all()
    for operand, value in (1, np.nan), (1, 1e33), (2, np.inf), (2, np.nan):
        q, k, v, mask = arrays = arguments(mod, n=17, m=200)
        mask[:], mask[:, 20:], arrays[operand][190, 3] = 0, -2e30, value
        with np.errstate(invalid="ignore"):
            scores = q.astype("float64") @ k.T + mask
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            wanted = (weights[..., None] * v).sum(1) / weights.sum(-1, keepdims=True)
        np.testing.assert_allclose(run(built, arrays)[0], wanted, atol=1e-4)


def test_attention_stores_no_scores():
    report = build(expression(ATTENTION, "2 300 8", "2 300 8", "300 300")).report
    assert (report.launches, report.planned_bytes) == (1, 2 * 300 * 8 * 4)


def test_scores_that_are_needed_elsewhere_are_stored():
    x = relax.Var("x", relax.TensorType([8, 8], "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        weights = builder.emit(relax.op.nn.softmax(relax.op.matmul(x, x)))
        builder.emit_func_output((weights, relax.op.matmul(weights, x)))
    mod = builder.get()
    built, arrays = build(mod), arguments(mod)
    assert "attention" not in str(built.report)
    assert_close(run(built, arrays), run(tvm.compile(mod, "llvm"), arrays))


def test_channels_stay_last_between_convolutions():
    source = "R.nn.conv2d(R.nn.relu(R.nn.conv2d(a, b, padding=1) + c), b, padding=1) + a"
    report = build(expression(source, "1 8 9 9", "8 8 3 3", "8 1 1")).report
    others = {kernel.name for kernel in report.kernels if kernel.rules != ("convolution",)}
    assert (report.launches, others) == (4, {"fused_transpose_pad", "pad"})


@pytest.mark.parametrize(
    "other", ["R.flip({}, 1)", "R.nn.softmax({}, 1)", "R.permute_dims({}, [0, 2, 1])"]
)
def test_channels_of_one_dimensional_convolutions_settle(other):
    """On three axes, one permutation moves the channels both ways."""
    convolved = "R.nn.conv1d(a, b, padding=1)"
    mod = expression(f"{convolved} * {other.format(f'R.abs({convolved})')}", "2 8 8", "8 8 3")
    built, arrays = build(mod), arguments(mod)
    assert not built.report.notes
    assert_close(run(built, arrays), run(tvm.compile(mod, "llvm"), arrays))


@pytest.mark.parametrize("guard", ["R.isnan(weights)", "R.astype(R.min(hidden, -1, True), 'bool')"])
def test_a_guarded_row_keeps_the_nans_of_the_values(guard):
    mod = module(f"""
        def main(a: R.Tensor((2, n, 8), "float32"), v: R.Tensor((2, n, 19), "float32"),
                 mask: R.Tensor((n, n), "float32")):
            scores = R.matmul(a, R.permute_dims(a, [0, 2, 1])) + mask
            weights = R.nn.softmax(scores)
            hidden = R.astype(R.equal(scores, R.const(float("-inf"))), "int8")
            return R.matmul(R.where({guard}, R.const(0.0), weights), v)
    """)
    built = build(mod)
    assert built.report.launches == 1
    for n in 3, 101:
        a, v, mask = arguments(mod, n=n)
        mask[0], mask[1, 2], v[0, 1, 4], v[1, 2, 18] = -np.inf, np.nan, np.nan, np.inf
        with np.errstate(invalid="ignore"):
            scores = np.exp(a @ a.swapaxes(1, 2) + mask, dtype="float64")
            weights = scores / scores.sum(-1, keepdims=True)
            weights[:, : 2 if "isnan" in guard else 1] = 0
            wanted = (weights[..., None] * v[:, None]).sum(2)
        np.testing.assert_allclose(run(built, [a, v, mask])[0], wanted, atol=1e-4)


@pytest.mark.parametrize("zeros", ["R.zeros_like({})", "R.full_like({}, R.const(0.0))"])
@pytest.mark.parametrize(("fill", "is_one_kernel"), [("", True), (" + R.const(1.0)", False)])
def test_a_guard_whose_zeros_take_their_shape_from_the_weights(zeros, fill, is_one_kernel):
    mod = module(f"""
        def main(a: R.Tensor((2, n, 8), "float32"), mask: R.Tensor((n, n), "float32")):
            scores = R.matmul(a, R.permute_dims(a, [0, 2, 1])) + mask
            weights = R.nn.softmax(scores)
            hidden = R.astype(R.equal(scores, R.const(float("-inf"))), "int8")
            blind = R.astype(R.min(hidden, axis=[-1], keepdims=True), "bool")
            return R.matmul(R.where(blind, {zeros.format("weights")}{fill}, weights), a)
    """)
    built, (a, mask) = build(mod), arguments(mod, n=21)
    scores = np.exp(a @ a.swapaxes(1, 2) + mask, dtype="float64")
    weights = scores / scores.sum(-1, keepdims=True)
    mask[3], weights[:, 3] = -np.inf, bool(fill)
    assert (built.report.launches == 1) == is_one_kernel
    assert_close(run(built, [a, mask])[:1], [(weights @ a).astype("float32")])


@pytest.mark.parametrize(("scale", "center"), [(True, True), (False, True), (True, False)])
def test_a_batch_norm_of_unknown_statistics_joins_its_convolution(scale, center):
    options = f"axis=1, scale={scale}, center={center}, training=False"
    source = f"R.nn.relu(R.nn.batch_norm(R.nn.conv2d(a, b), c, d, e, R.exp(c), {options})[0])"
    mod = expression(source, "n 3 4 5", "6 3 1 1", "6", "6", "6")
    built, arrays = build(mod), arguments(mod)
    c, d, e = (each[:, None, None] for each in arrays[2:])
    x = np.einsum("nihw,oi->nohw", arrays[0], arrays[1][..., 0, 0])
    wanted = (x - e) / np.sqrt(np.exp(c) + 1e-5) * (c if scale else 1) + (d if center else 0)
    assert built.report.launches == 2
    assert_close(run(built, arrays)[:1], [np.maximum(wanted, 0)])


def test_a_tied_weight_is_stored_once(tmp_path):
    weight = relax.const(np.random.default_rng(0).standard_normal((512, 512)).astype("float32"))
    x = value = relax.Var("x", relax.TensorType([4, 512], "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        for _ in range(6):
            value = builder.emit(relax.op.tanh(relax.op.matmul(value, weight)))
        builder.emit_func_output(value)
    build(builder.get()).export_library(str(path := tmp_path / "tied.so"))
    assert 1 << 20 < path.stat().st_size < 2 << 20


@pytest.mark.parametrize(
    ("triple", "cpu", "instruction"),
    [
        ("aarch64-linux-gnu", "neoverse-n1", "fmla"),
        ("x86_64-linux-gnu", "skylake-avx512", "zmm"),
        ("x86_64-linux-gnu", "x86-64", "mulps"),
    ],
)
def test_code_for_other_cpus(triple, cpu, instruction):
    target = Target({"kind": "llvm", "mtriple": triple, "mcpu": cpu})
    built = build(expression(ATTENTION, "2 40 8", "2 40 8", "40 40"), target)
    assert instruction in built.mod.imports[0].inspect_source("asm")


def test_a_profile_counts_launches_and_arithmetic_at_the_sizes_given():
    mod = expression("R.matmul(R.matmul(R.sin(a), b), b)", "n 16", "16 16")
    inputs = dict(zip("ab", arguments(mod, n=3), strict=True))
    found = relax_cse.profile(build(mod), inputs, threads=1)
    kernels = {each.name: each for each in found.kernels}
    assert kernels.keys() == {"matmul", "tir_sin"}
    assert kernels["matmul"][1:3] == ((3, 16), 2)
    assert kernels["matmul"].flops == 2 * (2 * 3 * 16 * 16)
    assert "GFLOP/s" in str(found)
    with pytest.raises(TypeError, match="only what `build` returns"):
        relax_cse.profile("model.so", inputs)


@pytest.mark.parametrize(
    ("image", "stays_last"),
    [
        ("R.permute_dims(R.reshape(a, [2, 3, 4, 8]), [0, 3, 1, 2])", True),
        ("R.reshape(R.permute_dims(a, [0, 2, 1]), [2, 8, 3, 4])", True),
        ("R.reshape(R.permute_dims(a, [0, 2, 1]), [2, 4, 6, 4])", False),
    ],
)
def test_channels_stay_last_through_a_resize(image, stays_last):
    taken = f"R.take({image}, b, axis=3, mode='clip')"
    source = f"R.permute_dims(R.concat([R.exp({taken}), {image}], 3), [0, 2, 3, 1])"
    mod = expression(source, "2 12 8", "5 int64")
    built, arrays = build(mod), arguments(mod)
    assert_close(run(built, arrays), run(tvm.compile(mod, "llvm"), arrays))
    assert (built._kernels["take"].params[-1].shape[2] == 5) == stays_last


def test_a_matrix_that_is_worked_out_from_comparisons():
    """As in the alignment of a speech model."""
    mask = "R.logical_and(R.less_equal(b, c), R.less(c, b + R.const(3, 'int64')))"
    source = f"R.matmul(R.permute_dims(a), {mask}.astype('float32'))"
    mod = expression(source, "n 640", "n 1 int64", "m int64")
    a, b, c = arrays = arguments(mod, n=9, m=70)
    assert_close(run(build(mod), arrays)[:1], [a.T @ ((b <= c) & (c < b + 3)).astype("float32")])
