"""Which kernel serves which operator and shape, so that a lost kernel fails a test."""

import numpy as np
import pytest
import tvm
from tvm import relax, tirx
from tvm.target import Target

from relax_cse import build
from relax_cse.backend.cpu import select
from relax_cse.backend.cpu.kernels import matmul
from relax_cse.backend.lowering import lower
from tests.backend.programs import arguments, assert_close, expression, run

ICE_LAKE = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "icelake-server"}
ATTENTION = "R.matmul(R.nn.softmax(R.matmul(a, R.permute_dims(a))), a)"
OF_BYTES = "(a.astype('int32'), b.astype('int32'))"

# The generated kernels, and the arguments of `expression`. `b` is a constant.
CHOICES = [
    ("attention", ATTENTION, "n 8"),
    ("matmul", "R.matmul(a, b)", "n 8", "8 8"),
    ("matmul", "R.matmul(a, b)", "4 8 float16", "8 8 float16"),
    ("integer matmul", f"R.matmul{OF_BYTES}", "4 8 uint8", "8 8 int8"),
    ("integer convolution", f"R.nn.conv2d{OF_BYTES}", "1 4 5 5 uint8", "8 4 3 3 int8"),
    ("depthwise convolution", "R.nn.conv2d(a, b, groups=8)", "1 8 5 5", "8 1 3 3"),
    ("depthwise convolution", "R.nn.conv2d(a, b, groups=4)", "1 32 5 5", "32 8 3 3"),
    ("convolution", "R.nn.conv2d(a, b, groups=2)", "1 32 5 5", "32 16 3 3"),
    ("Winograd convolution", "R.nn.conv2d(a, b)", "1 32 16 16", "32 32 3 3"),
    ("convolution", "R.nn.conv2d(a, b)", "1 32 7 7", "32 32 3 3"),
    ("convolution", "R.nn.conv2d(a, b, strides=2)", "1 32 32 32", "32 32 3 3"),
    ("convolution", "R.nn.conv1d(a, b, dilation=3)", "1 4 n", "8 4 7"),
    ("softmax", "R.nn.softmax(a)", "4 n"),
    ("", "R.nn.softmax(a, 0)", "4 8"),
    ("norm", "R.nn.rms_norm(a, b)", "n 8", "8"),
    ("concat", "R.concat([a, b])", "n 8", "2 8"),
    ("", "R.concat([a, b], 1)", "2 8", "2 8"),
    ("reduction", "R.mean(a, 0)", "600 8"),
    ("reduction", "R.max(a, 1)", "8 600"),
    ("", "R.sum(a, 1)", "8 60"),
    ("matmul,tied lookup", "R.matmul(R.take(b, a, 0), R.permute_dims(b))", "n int64", "9 8"),
    ("contraction", "R.matmul(a, b)", "4 8 float64", "8 8 float64"),
    ("", "R.matmul(a, b)", "4 8 int64", "8 8 int64"),
]


def generated(mod):
    _, report = lower(mod, Target(ICE_LAKE), optimize=True, schedule=True)
    names = {kernel.name for rows in select.FOR_OPS + select.FOR_KERNELS for kernel in rows}
    own = (each.rules[0] for each in report.kernels if each.rules and each.rules[0] in names)
    return ",".join(sorted(rule for rule in {*own} if rule != "reduction" or is_ours(report)))


def is_ours(report):
    """A scheduled reduction has the same rule, but the name of its op."""
    return any(kernel.name == "reduction" for kernel in report.kernels)


@pytest.mark.parametrize("case", CHOICES, ids=lambda case: " ".join(case[1:]))
def test_choice(case):
    wanted, *program = case
    mod = expression(*program)
    if len(program) > 2:
        mod = relax.transform.BindParams("main", {"b": arguments(mod)[1]})(mod)
    assert generated(mod) == wanted


def test_each_row_of_the_table_is_pinned():
    pinned = {name for case in CHOICES for name in case[0].split(",") if name}
    assert pinned == {row.name for rows in select.FOR_OPS + select.FOR_KERNELS for row in rows}


def renamed(mod):
    """Legalised, with names that mislead."""
    mod = relax.transform.LegalizeOps()(mod)
    kernels = [var for var, each in mod.functions_items() if isinstance(each, tirx.PrimFunc)]
    text = tvm.ir.save_json(mod)
    for number, var in enumerate(kernels):
        text = text.replace(f'"{var.name_hint}"', f'"softmax{number + 7}"')
    return tvm.ir.load_json(text)


@pytest.mark.parametrize(
    ("name", "program"),
    [
        ("matmul_add_gelu", ("R.nn.gelu(R.matmul(a, R.permute_dims(b)) + c)", "n 8", "9 8", "9")),
        ("convolution_clip", ("R.clip(R.nn.conv2d(a, b, strides=2), 0, 6)", "1 3 8 8", "4 3 2 2")),
        ("norm_multiply", ("R.nn.layer_norm(a, b, b, -1) * R.const(2.0)", "3 8", "8")),
        ("attention", (ATTENTION, "9 8")),
    ],
)
def test_a_legalised_kernel_is_known_by_its_body(name, program):
    mod = expression(*program)
    built, arrays = build(renamed(mod)), arguments(mod)
    (kernel,) = built.report.kernels
    assert kernel.name.startswith(name)
    assert_close(run(built, arrays), run(tvm.compile(mod, "llvm"), arrays))


@pytest.mark.parametrize("rows", ["n", "12"])
def test_a_product_within_a_fused_kernel_gets_the_same_tile(rows):
    mod = expression("R.tanh(R.matmul(R.permute_dims(a), b) + c)", f"8 {rows}", "8 20", "20")
    for name in "LegalizeOps", "AnnotateTIROpPattern", "FuseOps", "FuseTIR":
        mod = getattr(relax.transform, name)()(mod)
    built, (a, b, c) = build(mod), arguments(mod)
    assert "contraction" in str(built.report)
    assert_close(run(built, [a, b, c])[:1], [np.tanh(a.T @ b + c)])


def test_a_product_of_integers_wraps_around():
    built = build(expression("R.matmul(a, b).astype('int64')", "9 3 int32", "3 20 int32"))
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-(2**31), 2**31, shape, "int32") for shape in [(9, 3), (3, 20)])
    np.testing.assert_array_equal(run(built, [a, b])[0], a @ b)


def test_equal_kernels_are_written_once_and_others_are_not_taken_for_them(monkeypatch):
    written, write = [], matmul.matmul
    monkeypatch.setattr(matmul, "matmul", lambda *given: written.append(write(*given)))
    source = "R.matmul(R.matmul(R.matmul(R.matmul(a, b) + c, c) + b, b) + b, c) - a"
    mod = expression(source, "20 20", "20 20", "20 20")
    a, b, c = arrays = arguments(mod)
    assert_close(run(build(mod), arrays)[:1], [(((a @ b + c) @ c + b) @ b + b) @ c - a])
    assert len(written) == 3
