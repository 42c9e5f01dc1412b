"""Where TVM fails on a kernel, that kernel alone does without, and there is a warning."""

import numpy as np
import pytest
import tvm
from tvm import relax, tirx

import relax_cse
from relax_cse import build
from relax_cse.backend.cpu import loops
from relax_cse.backend.cpu.kernels import rows
from relax_cse.backend.graph import kernel_fusion, products
from tests.backend.programs import arguments, assert_close, expression, run
from tests.support.script import module

HYPERBOLIC = 'def main(x: R.Tensor((3, 16), "float32")): return R.cosh(x) + R.sinh(x)'


def check(executable):
    x = np.linspace(-1, 1, 48, dtype="float32").reshape(3, 16)
    result = relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(x))
    np.testing.assert_allclose(result.numpy(), np.exp(x), rtol=1e-5)
    return executable.report


def test_functions_that_have_no_vector_form_are_scheduled_without_one():
    report = check(build(module(HYPERBOLIC)))
    assert not report.unscheduled and not report.notes


def test_a_kernel_that_code_generation_fails_on_alone_does_without_its_schedule(monkeypatch):
    monkeypatch.setattr(loops, "SCALAR_ONLY", set())
    mod = expression("R.matmul(R.cosh(a), b)", "3 16", "16 16")
    with pytest.warns(RuntimeWarning, match="`tir_cosh` is built without its schedule"):
        built = build(mod)
    assert {each.name: each.rules for each in built.report.kernels} == {
        "tir_cosh": (),
        "matmul": ("matmul",),
    }
    a, b = arrays = arguments(mod)
    assert_close(run(built, arrays), [np.cosh(a) @ b, a, b])


def test_a_group_that_cannot_be_fused_alone_stays_apart(monkeypatch):
    merge = kernel_fusion._merge

    def failing(mod):
        if any("fused" in var.name_hint and "sin" in var.name_hint for var in mod.functions):
            raise RuntimeError("no")
        return merge(mod)

    monkeypatch.setattr(kernel_fusion, "_merge", failing)
    mod = expression("R.exp(R.matmul(R.sin(R.cos(a)), b))", "n 4", "4 4")
    with pytest.warns(RuntimeWarning, match="Fusing tir_cos, tir_sin failed: no"):
        report = build(mod).report
    assert "matmul_exp" in [kernel.name for kernel in report.kernels]


def test_a_fallback_is_an_error_in_these_tests(monkeypatch):
    monkeypatch.setattr(loops, "SCALAR_ONLY", set())
    with pytest.raises(RuntimeWarning):
        build(module(HYPERBOLIC))


@pytest.mark.parametrize(
    "program",
    [
        ("R.tanh(R.concat([a, b], 1))", "128 512", "128 256"),
        ("R.nn.conv2d_transpose(a, b, strides=2)", "1 16 n m", "16 8 2 2"),
        ("R.exp(R.nn.pad(R.nn.pad(a, [1, 0, 0, 0]), [1, 0, 0, 0]))", "n 4"),
    ],
)
def test_what_tvm_fails_on_is_avoided(program):
    mod = expression(*program)
    built, arrays = build(mod, optimize=False), arguments(mod)
    assert not built.report.unscheduled
    assert_close(run(built, arrays), run(tvm.compile(mod, "llvm"), arrays))


def two_kernels():
    mod = expression("R.matmul(R.nn.softmax(a) * a, b)", "5 16", "16 16")
    built, (a, b) = build(mod), arguments(mod)
    assert_close(run(built, [a, b])[:1], [np.exp(a) / np.exp(a).sum(1, keepdims=True) * a @ b])
    return built.report, {rule for kernel in built.report.kernels for rule in kernel.rules}


def test_a_generator_that_fails_costs_its_own_kernel(monkeypatch):
    monkeypatch.setattr(rows, "softmax", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="Generating a softmax failed"):
        report, rules = two_kernels()
    assert "matmul" in rules and "softmax" not in rules and len(report.notes) == 1


def test_a_generated_kernel_that_does_not_compile_costs_only_itself(monkeypatch):
    def uncompilable(code, *given):
        softmax(code, *given)
        code.store(code.buffer(None), code.vector(0), tirx.cosh(code.buffer(None)[code.vector(0)]))

    softmax = rows.softmax
    monkeypatch.setattr(rows, "softmax", uncompilable)
    with pytest.warns(RuntimeWarning, match="`softmax_multiply` is not used"):
        _, rules = two_kernels()
    assert "matmul" in rules and "softmax" not in rules


def test_a_rewrite_for_speed_that_fails_is_left_out(monkeypatch):
    failing = relax_cse.rule("relax.matmul")(lambda call, graph: 1 / 0)
    monkeypatch.setattr(products, "rules", lambda _: [failing])
    with pytest.warns(RuntimeWarning, match="The step Products failed"):
        assert two_kernels()[1] == {"matmul", "softmax"}
