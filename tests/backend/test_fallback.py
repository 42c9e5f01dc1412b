"""What TVM's code generator cannot take in vectors still builds."""

import numpy as np
import tvm
from tvm import relax

from relax_cse import build
from relax_cse.backend import loops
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


def test_if_code_generation_fails_the_build_is_unscheduled_and_says_so(monkeypatch):
    monkeypatch.setattr(loops, "_SCALAR_ONLY", set())
    report = check(build(module(HYPERBOLIC)))
    assert report.unscheduled == report.kernels
    assert "Generating scheduled code" in str(report)
