"""Weights take fewer bytes and less work, and give the same bits."""

import re

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import relax

import relax_cse
from relax_cse import Model, build
from relax_cse.backend.cpu.sites import weights
from relax_cse.support.errors import InputError
from tests.backend.programs import arguments, assert_close, expression, run
from tests.support.script import module


def bound(mod, **constants):
    return relax.transform.BindParams("main", constants)(mod)


def matrix(dtype, shape=(203, 150)):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype).astype("float32")


@pytest.mark.parametrize(
    ("dtype", "rows"), [("float16", "n"), ("bfloat16", "n"), ("bfloat16", "40")]
)
def test_exact_weights_are_stored_narrow_and_change_no_bit(dtype, rows, monkeypatch):
    values = matrix(dtype)
    values[0, :4] = (
        np.inf,
        -0.0,
        ml_dtypes.finfo(dtype).smallest_subnormal,
        ml_dtypes.finfo(dtype).max,
    )
    mod = bound(expression("R.matmul(a, b)", f"{rows} 203", "203 150"), b=values)
    narrow = build(mod)
    assert f"{values.nbytes // 2:,} bytes saved" in str(narrow.report)
    monkeypatch.setattr(weights, "_WORTH_NARROWING", 1 << 30)
    wide = build(mod)
    assert not wide.report.narrowed_bytes
    for n in 1, 5, 7, 150:
        arrays = arguments(mod, n=n)
        found = run(narrow, arrays)[0]
        assert found.tobytes() == run(wide, arrays)[0].tobytes()
        assert_close([found[:, 4:]], [arrays[0] @ values[:, 4:]])


def test_one_weight_that_needs_its_width_keeps_all_wide():
    values = matrix("bfloat16")
    values[-1, -1] = 1 + 2**-20
    built = build(bound(expression("R.matmul(a, b)", "n 203", "203 150"), b=values))
    assert not built.report.narrowed_bytes
    assert run(built, [np.eye(203, dtype="float32")])[0].tobytes() == values.tobytes()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_constants_of_16_bits_are_packed_as_they_are(dtype):
    values, source = matrix(dtype), "R.matmul(a, R.permute_dims(b.astype('float32')))"
    stored = relax.const(tvm.runtime.tensor(values.astype(dtype)))
    mod = bound(expression(source, "n 150", f"203 150 {dtype}"), b=stored)
    built = build(mod, optimize=False)
    assert built.report.launches == 1 and "prefetch" in built._kernels["matmul"].script()
    for n in 1, 20:
        (x,) = arguments(mod, n=n)
        assert_close(run(built, [x])[:1], [x @ values.T])


@pytest.mark.parametrize(("dtype", "share"), [("float32", 1), ("bfloat16", 0.5)])
@pytest.mark.parametrize("is_tied", [True, False])
def test_a_tied_embedding_is_stored_once(dtype, share, is_tied, tmp_path):
    table = matrix(dtype, (4001, 128))
    head = table.T.copy()
    head[5, 7] *= 1 if is_tied else 2
    source = "R.matmul(R.take(b, a, 0, mode='clip'), c)"
    mod = bound(expression(source, "n int64", "4001 128", "128 4001"), b=table, c=head)
    build(mod).export_library(path := tmp_path / "model.so")
    ids = np.array([0, 7, 63, 64, 4000, 5000, -1])
    found = Model(path).run({"a": ids})["output"]
    assert_close([found], [table[ids.clip(0, 4000)] @ head])
    assert path.stat().st_size / table.nbytes == pytest.approx(share + (not is_tied), abs=0.1)


def with_weights():
    source = "R.matmul(R.nn.conv1d(a, b * b, padding=1), R.permute_dims(c)) + R.exp(d)"
    mod = expression(source, "n 3 9", "20 3 3", "7 9", "7")
    mod["main"] = mod["main"].with_attr("num_input", 1)
    return mod, arguments(mod)


@pytest.mark.parametrize("external", [False, True])
def test_weights_that_are_parameters_are_prepared_once(external, tmp_path):
    mod, (a, *rest) = with_weights()
    wanted = run(tvm.compile(mod, "llvm"), [a, *rest])[:1]
    built, given = build(mod, prepare_weights=True), dict(zip("bcd", rest, strict=True))
    built.export_library(path := tmp_path / "model.so", external_weights=external)
    model = Model(path, weights=given)
    launched = {kernel.name for kernel in relax_cse.profile(built, {"a": a}, weights=given).kernels}
    assert "packing" in str(built.report) and not any(
        re.search("pack|exp|mult", x) for x in launched
    )
    given["d"][:] = 0  # the model has copies
    assert [port.name for port in model.inputs] == ["a"]
    assert_close([*model.run({"a": a}).values()], wanted)


def test_mistakes_with_prepared_weights_are_named():
    mod, (_, b, c, d) = with_weights()
    built = build(mod, prepare_weights=True)
    with pytest.raises(InputError, match="needs Model"):
        Model(built)
    with pytest.raises(InputError, match="`c` must be float32"):
        Model(built, weights={"b": b, "c": c.T, "d": d})
    with pytest.raises(InputError, match="takes no weights"):
        Model(build(expression("a + a", "2")), weights={})
    with pytest.raises(ValueError, match="past its `num_input`"):
        build(expression("a + a", "2"), prepare_weights=True)
    written = module("def main(x: V, w: V): R.func_attr({'num_input': 1}); return x + bump(w)")
    with pytest.raises(ValueError, match="`w` may be written"):
        build(written, prepare_weights=True)
