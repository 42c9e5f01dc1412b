"""Narrow and quantised weights give the source's results, and are never stored at full width."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from tvm import relax
from tvm.target import Target

import relax_cse
from relax_cse import Model, build
from tests.backend.programs import arguments, assert_close, expression, run
from tests.frontend.test_onnx import floats

RNG = np.random.default_rng(0)


def from_onnx(path, body, target="llvm", signature="float[n,K] x) => (float[n,N] y", **weights):
    """It is compared with ONNX Runtime at several numbers of rows."""
    imports = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    sizes = {name: weights.pop(name) for name in "KN"}
    signature = signature.replace("K", str(sizes["K"])).replace("N", str(sizes["N"]))
    proto = onnx.parser.parse_model(f"{imports} g ({signature}) {{ {body} }}")
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(proto, path := path / "m.onnx")
    built, options = build(relax_cse.load(path), target), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for rows in 1, 3, 9, 37:
        inputs = {"x": floats(rows, sizes["K"])}
        (wanted,) = onnxruntime.InferenceSession(path, options).run(None, inputs)
        found = Model(built).run(inputs)["y"]
        np.testing.assert_allclose(found, wanted, atol=1e-5 * np.abs(wanted).max())
    return built.report


@pytest.mark.parametrize(
    ("depth", "bits", "has_zeros"), [(96, 4, False), (128, 4, True), (80, 4, True), (64, 8, False)]
)
def test_matmul_n_bits(tmp_path, depth, bits, has_zeros):
    blocks = -(-depth // 32)
    weights = {"b": RNG.integers(0, 256, (35, blocks, 4 * bits), "uint8"), "s": floats(35 * blocks)}
    if has_zeros:
        weights["z"] = RNG.integers(0, 256, 35 * -(-blocks // 2), "uint8")
    attributes = f"K={depth}, N=35, bits={bits}, block_size=32"
    body = f"y = com.microsoft.MatMulNBits<{attributes}>(x, {', '.join(weights)})"
    assert from_onnx(tmp_path, body, K=depth, N=35, **weights).planned_bytes < 35 * depth


@pytest.mark.parametrize(
    ("how", "shape"), [("axis=1", [48]), ("axis=0", [64]), ("axis=0, block_size=16", [4, 48])]
)
def test_dequantising_joins_its_matmul(tmp_path, how, shape):
    weights = {"b": RNG.integers(-128, 128, (64, 48), "int8"), "s": floats(*shape)}
    weights["z"] = RNG.integers(-9, 9, shape, "int8")
    body = f"w = DequantizeLinear<{how}>(b, s, z)  y = MatMul(x, w)"
    assert from_onnx(tmp_path, body, K=64, N=48, **weights).launches == 1


@pytest.mark.parametrize("target", ["llvm", Target("llvm")])
@pytest.mark.parametrize(("dtype", "zero"), [("int8", 0), ("int8", [3] * 35), ("uint8", 131)])
def test_integer_matmul(tmp_path, target, dtype, zero):
    # ONNX Runtime's sums of pairs saturate on some CPUs, if the weights take all eight bits.
    low = -64 if dtype == "int8" else 0
    weights = {"b": RNG.integers(low, 64 if low else 256, (64, 35), dtype)}
    body = """q, s, a = DynamicQuantizeLinear(x)  p = MatMulInteger(q, b, a, z)
        f = Cast<to=1>(p)  y = Mul(f, s)"""
    report = from_onnx(tmp_path, body, target, K=64, N=35, z=np.array(zero, dtype), **weights)
    is_x86 = "x86" in report.target or "znver" in report.target
    assert "integer matmul" in str(report) or not is_x86


def test_products_of_the_largest_bytes_are_exact():
    weights = RNG.choice(np.array([-128, 127], "int8"), (512, 19))
    given = RNG.choice(np.array([-128, 127], "int8"), (7, 512))
    x, builder = relax.Var("x", relax.TensorType(given.shape, "int8")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.matmul(x, relax.const(weights), out_dtype="int32"))
    wanted = given.astype("int32") @ weights.astype("int32")
    np.testing.assert_array_equal(run(build(builder.get()), [given])[0], wanted)


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize("rows", [1, 21])
@pytest.mark.parametrize("is_turned", [False, True])
def test_narrow_floats_are_widened_as_they_are_read(dtype, rows, is_turned):
    given, stored = floats(rows, 70), floats(70, 70).astype(dtype)
    x, w = (
        relax.Var(name, relax.TensorType(a.shape, a.dtype.name))
        for name, a in zip("xw", (given, stored), strict=True)
    )
    builder, wide = relax.BlockBuilder(), relax.op.astype(w, "float32")
    with builder.function("main", [x, w]):
        builder.emit_func_output((relax.op.linear if is_turned else relax.op.matmul)(x, wide))
    built, values = build(builder.get()), stored.astype("float32")
    found = Model(built).run({"x": given, "w": stored})
    assert_close([*found.values()], [given @ (values.T if is_turned else values)])
    assert built.report.launches == 1


def test_rounding_is_exact():
    given = np.array([0.5, 1.5, 2.5, 0.49999997, 0, 2**23 - 0.5, 2**23 + 1, np.inf], "float32")
    given = np.concatenate([given, -given, 9 * floats(47), [np.float32("nan")]])
    found = run(build(expression("R.round(a)", "64")), [given])[0]
    assert found[:-1].tobytes() == np.round(given)[:-1].tobytes() and np.isnan(found[-1])


@pytest.mark.parametrize(
    ("rule", "program"),
    [
        ("matmul", ("R.nn.relu(R.matmul(a, R.permute_dims(b)))", "5 40", "33 40")),
        ("convolution", ("R.nn.conv2d(a, b, padding=1)", "1 8 9 9", "8 8 3 3")),
        ("softmax", ("R.nn.softmax(a)", "5 40")),
    ],
)
def test_a_legalised_module_gets_the_same_kernels(rule, program):
    mod = expression(*program)
    plain, legalised = build(mod), build(relax.transform.LegalizeOps()(mod))
    assert_close(run(legalised, arrays := arguments(mod)), run(plain, arrays))
    rules = [sorted(x.rules for x in each.report.kernels) for each in (plain, legalised)]
    assert rules[0] == rules[1] and (rule,) in rules[0]


@pytest.mark.parametrize("target", ["llvm", Target("llvm")])
@pytest.mark.parametrize(
    ("dtype", "zero", "groups", "is_fed"),
    [("uint8", 0, 1, False), ("uint8", 201, 1, True), ("int8", -7, 1, False), ("int8", 5, 3, True)],
)
def test_integer_convolution_is_exact(tmp_path, target, dtype, zero, groups, is_fed):
    ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 3], dtype)
    weights = {"w": RNG.choice(ends, (21, 3 // groups, 3, 2)), "v": np.array(9, dtype)}
    inputs = {"x": RNG.choice(ends, (2, 3, 9, 7))}
    (inputs if is_fed else weights)["z"] = np.array(zero, dtype)
    proto = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21]>
        g ({dtype}[n,3,h,7] x{f", {dtype} z" * is_fed}) => (int32[n,21,?,?] y) {{
        y = ConvInteger<pads=[1,0,2,1], strides=[2,1], group={groups}>(x, w, z, v) }}"""
    )
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(proto, path := tmp_path / "m.onnx")
    built = build(relax_cse.load(path), target)
    (wanted,) = ReferenceEvaluator(proto).run(None, inputs)
    np.testing.assert_array_equal(Model(built).run(inputs)["y"], wanted)
    is_x86 = "x86" in built.report.target or "znver" in built.report.target
    assert ("integer convolution" in str(built.report)) == (groups == 1) or not is_x86
