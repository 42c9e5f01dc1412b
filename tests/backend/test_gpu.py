"""CUDA builds: as far as source everywhere, to PTX with nvcc, and on the emulator."""

import functools
import os
import pathlib
import platform
import shutil
import subprocess
import sys

import pytest
import tvm
import tvm.support.nvcc
from tvm import relax
from tvm.target import Target

from relax_cse import build
from relax_cse.backend.gpu import rules as gpu
from relax_cse.runtime import host
from tests.backend.programs import CONTROL, KERNELS, expression
from tests.support.modes import LONG
from tests.support.script import module

SM_90 = {"kind": "cuda", "arch": "sm_90"}


def training_step():
    loss = expression(
        "R.mean(R.nn.softmax(R.matmul(R.tanh(R.matmul(a, b)), c)) * a)", *["16 16"] * 3
    )
    adjoint = relax.transform.Gradient("main")(loss)["main_adjoint"]
    return tvm.IRModule({"main": adjoint.with_attr("global_symbol", "main")})


def program(name):
    if name == "sort along columns":
        return expression("R.sort(a, axis=0)", "16 5")
    if name == "training step":
        return training_step()
    return module(CONTROL[name]) if name in CONTROL else expression(*KERNELS[name][1:])


def source(built):
    return built.mod.imports[0].imports[0].inspect_source()


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("symbolic rows", "matmul"),
        ("matrix by vector", "gemv"),
        ("column sums", "reduction"),
        ("softmax", "general reduction"),
        ("mask", "fallback"),
        ("a row written into a cache", "thread per element"),
        ("sort along columns", "thread per element"),
        ("a write whose result is unused", "one thread"),
    ],
)
def test_rule(name, rule):
    built = build(program(name), SM_90)
    assert (rule,) in [kernel.rules for kernel in built.report.kernels]
    assert not built.report.unscheduled
    assert "__global__" in source(built)


def test_a_reduction_over_one_element_is_not_applied_twice():
    assert source(build(program("norm of one element"), SM_90)).count("sqrtf(") == 1


def test_narrow_integers_are_not_reduced_across_threads():
    (kernel,) = build(expression("R.sum(a, axis=1)", "4 128 int8"), SM_90).report.kernels
    assert kernel.rules == ("fallback",)


def test_a_rule_that_fails_gives_way():
    (kernel,) = build(program("mean of all"), SM_90).report.kernels
    assert kernel.rules == ("general reduction",)
    assert kernel.note.startswith("the reduction rule failed")


def test_a_rule_that_binds_no_threads_gives_way(monkeypatch):
    class Idle:
        def apply(self, kernel, *_):
            return tvm.s_tir.Schedule(kernel)

    monkeypatch.setitem(gpu._RULES, "matmul", Idle)
    (kernel,) = build(program("mask"), SM_90).report.kernels
    assert kernel.rules == ("fallback",)
    assert kernel.note == "the matmul rule failed: it left a stage on the host"


def test_without_scheduling_kernels_still_get_threads():
    report = build(program("epilogue"), SM_90, schedule=False).report
    assert {kernel.rules for kernel in report.kernels} == {("fallback",)}


def test_exports(tmp_path):
    build(program("storage in both branches"), SM_90).export_library(str(tmp_path / "gpu.so"))
    assert b"fused_tir_sin_tir_exp_sum_kernel" in (tmp_path / "gpu.so").read_bytes()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
@pytest.mark.parametrize("name", ["training step", "a row written into a cache"])
def test_compiles_to_ptx(name):
    code = source(build(program(name), SM_90))
    with Target(SM_90):
        ptx = tvm.support.nvcc.compile_cuda(code, target_format="ptx", compiler="nvcc")
    assert b".target sm_90" in ptx
    assert b".entry" in ptx


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
@pytest.mark.parametrize("fast_math", [False, True])
def test_only_fast_math_approximates(monkeypatch, fast_math):
    monkeypatch.setenv("TVM_CUDA_COMPILE_MODE", "nvcc")
    to_ptx = functools.partial(tvm.support.nvcc._compile_cuda_nvcc, target_format="ptx")
    monkeypatch.setattr(tvm.support.nvcc, "compile_cuda", lambda code, **_: to_ptx(code))
    code = source(build(expression("R.sin(a) / a", "64"), SM_90, fast_math=fast_math))
    with Target(SM_90):
        ptx = bytes(tvm.get_global_func("tvm_callback_cuda_compile")(code))
    found = [word in ptx for word in (b"sin.approx", b"div.approx", b".ftz.f32", b"div.rn.f32")]
    assert found == [fast_math, fast_math, fast_math, not fast_math]
    assert "TVM_CUDA_NVCC_NO_FAST_MATH" not in os.environ


@pytest.mark.parametrize(("kind", "word"), [("opencl", "__kernel"), ("metal", "kernel void")])
def test_other_gpus_pass_through(kind, word):
    assert word in source(build(program("softmax"), kind))


@pytest.mark.skipif(tvm.cuda().exist, reason="there is a CUDA device")
@pytest.mark.parametrize("target", ["cuda", {"kind": "cuda"}])
def test_a_missing_device(target):
    with pytest.raises(RuntimeError, match=r"no CUDA device.*arch"):
        build(program("mask"), target)


@pytest.mark.skipif(tvm.cuda().exist, reason="there is a CUDA device")
def test_a_missing_library_is_told_from_a_missing_device(monkeypatch):
    def lacking(*names):
        def load(name):
            if name in names:
                raise OSError

        monkeypatch.setattr(host.ctypes, "CDLL", load)
        return host.why_no_gpu()

    assert "driver" in lacking("libcuda.so.1", "libcudart.so.13")
    assert "[cuda]" in lacking("libcudart.so.13")
    assert "are installed" in lacking()


@pytest.mark.skipif(
    tvm.cuda().exist or platform.machine() != "x86_64" or not shutil.which("g++"),
    reason="the emulator needs g++ on x86-64, and is not needed beside a device",
)
@pytest.mark.parametrize(
    "chosen",
    [
        "against_the_cpu and True",
        pytest.param("against_the_cpu and False", marks=LONG),
        "not against_the_cpu",
    ],
)
def test_the_device_tests_pass_on_the_emulator(chosen):
    options = ["-q", "-p", "tests.cuda_emulator.plugin", "-p", "no:cacheprovider", "-k", chosen]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "tests/backend/test_device.py"],
        cwd=pathlib.Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-4000:]
