"""TVM still has each fault that we work round. A test that fails here frees its workaround."""

import pkgutil
import warnings

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import relax, s_tir, te, tirx
from tvm.relax import transform
from tvm.s_tir import dlight

from relax_cse import build
from relax_cse.backend.cpu import loops
from relax_cse.ir.ffi import collect
from relax_cse.ops.faults import Fault
from relax_cse.support.isolation import isolated
from tests.backend.programs import CONTROL, arguments, expression, run
from tests.support.script import module

SHOWN = {}


def shows(fault):
    """The function gives True if TVM has the fault."""
    return lambda function: SHOWN.setdefault(fault, function)


def stock(mod, *arrays):
    return run(tvm.compile(mod, "llvm"), arrays)[0]


def fused(mod):
    for name in "LegalizeOps", "AnnotateTIROpPattern", "FuseOps", "FuseTIR":
        mod = getattr(transform, name)()(mod)
    return mod


def fails(job, text):
    try:
        job()
    except Exception as error:
        return text in str(error)
    return False


def kernel(compute, *dtypes, shape=(16,)):
    operands = [te.placeholder(shape, dtype) for dtype in dtypes]
    return te.create_prim_func([*operands, compute(*operands)])


def applied(function, *arrays):
    """The last array is the result."""
    tensors = [*map(tvm.runtime.tensor, arrays)]
    tvm.compile(function, "llvm")(*tensors)
    return tensors[-1].numpy()


def inlined(mod):
    """One kernel with one stage, as a schedule makes it."""
    mod = fused(mod)
    (name,) = (var for var, each in mod.functions_items() if isinstance(each, tirx.PrimFunc))
    sch = s_tir.Schedule(mod[name])
    sch.compute_inline(sch.get_child_blocks(sch.get_sblock("root"))[0])
    mod[name] = sch.mod["main"]
    return mod


@shows(Fault.INLINE_SCALARS)
def _():
    return stock(expression("a * R.const(0.0)", "1"), np.float32([np.nan])) == 0


@shows(Fault.REAL_NUMBERS)
def _():
    mod = inlined(expression("(a + b) - a", "1", "1"))
    return stock(mod, np.float32([1e30]), np.float32([1])) == 1


@shows(Fault.NO_OVERFLOW)
def _():
    function = kernel(lambda x: te.compute((16,), lambda i: (x[i] + 1).astype("int64")), "int32")
    return "add nsw" in tvm.compile(function, "llvm").mod.inspect_source("ll")


@shows(Fault.POOLED_RESULTS)
def _():
    mod = module("def main(): return R.arange(0, 4, 1, 'int64')")
    main = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    main().copyfrom(np.zeros(4, "int64"))
    return not main().numpy().any()


@shows(Fault.BRANCH_STORAGE)
def _():
    mod = module(CONTROL["storage in both branches"])
    for name in "LegalizeOps ToNonDataflow RemovePurityChecking CallTIRRewrite".split():
        mod = getattr(transform, name)()(mod)
    is_well_formed = relax.analysis.check_well_formed
    return is_well_formed(mod) and not is_well_formed(transform.StaticPlanBlockMemory()(mod))


@shows(Fault.STORAGE_UNDER_VIEWS)
def _():
    view = 'R.call_pure_packed("vm.builtin.copy", R.exp(x), ty_args=V)'
    mod = module(f"def main(x: V): v = {view}; return R.sin(R.cos(R.sin(x))) + v")
    (x,) = arguments(mod)
    return not np.allclose(stock(mod, x), np.sin(np.cos(np.sin(x))) + np.exp(x), 1e-3)


@shows(Fault.BRANCH_SYMBOLS)
def _():
    mod = module("""
        def main(x: VAGUE, flag: FLAG):
            k = T.int64()
            if flag:
                r = R.match_cast(x, R.Tensor((k,), "float32"))
            else:
                r = x
            s = R.match_cast(r, R.Tensor((k,), "float32"))
            return s
    """)
    return fails(lambda: stock(mod, *arguments(mod, flag=False)), "match_cast error")


@shows(Fault.CLOSURES)
def _():
    mod = module(CONTROL["an op on a closure's result"])
    return fails(lambda: stock(transform.LambdaLift()(mod), *arguments(mod)), "Any")


@shows(Fault.DROPPED_WRITES)
def _():
    mod = module(CONTROL["a write whose result is unused"])
    return "call_tir_inplace" in mod.script() and "call_tir_inplace" not in fused(mod).script()


@shows(Fault.FUSED_SIZES)
def _():
    builder, n = relax.BlockBuilder(), tvm.ir.Var("n", "int64")
    x = relax.Var("x", relax.TensorType([16], "float32"))
    of_any_size = kernel(tvm.topi.exp, "float32", shape=(n,)).without_attr("global_symbol")
    with builder.function("main", [x]):
        with builder.dataflow():
            first = relax.call_tir(builder.add_func(of_any_size, "f"), [relax.op.sin(x)], x.ty)
            result = builder.emit_output(relax.op.cos(first))
        builder.emit_func_output(result)
    return fails(lambda: fused(builder.get()), "Inconsistent buffers")


@shows(Fault.NEGATIVE_NORM_AXIS)
def _():
    def legalise(axis):
        source = f"R.nn.batch_norm(a, b, b, b, b, axis={axis})[0]"
        return transform.LegalizeOps()(expression(source, "2 3", "3"))

    return legalise(1) is not None and fails(lambda: legalise(-1), "")


@shows(Fault.NEGATIVE_SLICE_AXIS)
def _():
    def legalise(axis):
        return transform.LegalizeOps()(expression(f"R.strided_slice(a, [{axis}], [0], [2])", "n 4"))

    return legalise(1) is not None and fails(lambda: legalise(-1), "")


@shows(Fault.NARROW_SUMS)
def _():
    return stock(expression("R.sum(a)", "4096 float16"), np.ones(4096, "float16")) == 2048


@shows(Fault.LOST_ROUNDING)
def _():
    mod = inlined(expression("R.astype(a + b, 'float32')", "1 bfloat16", "1 bfloat16"))
    return stock(mod, *np.array([[256], [1]], ml_dtypes.bfloat16)) == 257


@shows(Fault.FLOAT8_CASTS)
def _():
    codes = np.arange(256, dtype="uint8").view(ml_dtypes.float8_e4m3fn)
    found = stock(expression("R.astype(a, 'float32')", "256 float8_e4m3fn"), codes)
    return not np.array_equal(found, codes.astype("float32"), equal_nan=True)


@shows(Fault.BFLOAT16_NAN)
def _():
    nan = np.uint32([0x7FFFFFFF]).view("float32")
    return stock(expression("R.astype(a, 'bfloat16')", "1"), nan) == 0


@shows(Fault.BFLOAT16_QUERIES)
def _():
    return fails(lambda: tvm.compile(expression("R.isnan(a)", "4 bfloat16"), "llvm"), "bfloat16")


@shows(Fault.BFLOAT16_IN_LET)
def _():
    def bound(x):
        t = tvm.ir.Var("t", "float32")
        return te.compute((16,), lambda i: tirx.Let(t, tirx.exp(x[i].astype("float32")), t * t))

    found = applied(
        kernel(bound, "bfloat16"), np.ones(16, ml_dtypes.bfloat16), np.ones(16, "float32")
    )
    return not np.allclose(found, np.exp(2), 1e-2)


@shows(Fault.EXPANDED_LETS)
def _():
    value = x = tvm.ir.Var("x", "float32")
    analyzer = tvm.sym.Analyzer()
    for _ in range(8):
        analyzer.bind(t := tvm.ir.Var("t", "float32"), value * value)
        value = t
    return sum(map(x.same_as, collect(analyzer.simplify(value), tvm.ir.Var))) == 2**8


@shows(Fault.VECTOR_COMPARISONS)
def _():
    x = tirx.decl_buffer((16,), "float32")[tirx.Ramp(0, 1, 16)]
    value = tirx.Cast("float32x16", tirx.And(x < x * x, x > x + x))
    return fails(lambda: tvm.sym.Analyzer().bind(tvm.ir.Var("t", value.ty), value), "boolx16")


@shows(Fault.SORTED_DTYPES)
def _():
    mod = relax.backend.DispatchSortScan()
    with tvm.target.Target("llvm"):
        mod = mod(expression("R.sort(a)", "4 int8"))
    return fails(lambda: stock(mod, np.int8([3, 1, 2, 0])), "dtype")


@shows(Fault.EMPTY_REDUCTIONS)
def _():
    shape = 2, tvm.ir.Var("n", "int64")
    function = kernel(lambda x: tvm.topi.sum(x, 1), "float32", shape=shape)
    return (applied(function, np.zeros((2, 0), "float32"), np.full(2, 7, "float32")) == 7).all()


@shows(Fault.EMPTY_SCANS)
def _():
    function = kernel(lambda x: tvm.topi.cumsum(x, 0), "float32", shape=(tvm.ir.Var("n", "int64"),))
    source, behind = (tvm.runtime.tensor(np.full(4, value, "float32")) for value in (1, 7))
    tvm.compile(function, "llvm")(source._create_view((0,)), behind._create_view((0,)))
    return behind.numpy()[0] == 1


@shows(Fault.UNIT_REDUCTIONS)
def _():
    sch = s_tir.Schedule(kernel(lambda x: tvm.topi.sum(x, 1) + 1.0, "float32", shape=(4, 1)))
    dlight.try_inline(sch, dlight.normalize_prim_func(sch))
    return (applied(sch.mod["main"], np.ones((4, 1), "float32"), np.ones(4, "float32")) == 3).all()


@shows(Fault.SCALAR_FUNCTIONS)
def _():
    def vectorised(function):
        sch = s_tir.Schedule(kernel(function, "float32"))
        sch.vectorize(*sch.get_loops(sch.get_child_blocks(sch.get_sblock("root"))[0]))
        return tvm.compile(sch.mod, "llvm")

    return vectorised(tvm.topi.exp) is not None and fails(lambda: vectorised(tvm.topi.cosh), "")


@shows(Fault.FUSED_LOOPS)
def _():
    def build_with_any_loops_fused():
        loops._has_sum = lambda _: False  # in the child alone
        warnings.simplefilter("error")
        summed = "R.sum(R.concat([a, a, b], 2), 0)"
        build(expression(summed, "9 2 n 3 16", "9 2 1 3 16"), optimize=False)

    return fails(build_with_any_loops_fused, "CanProveDivisible")


@shows(Fault.SHARED_BODIES)
def _():
    function = kernel(tvm.topi.exp, "float32")
    before = function.script()
    sch = s_tir.Schedule(function.with_body(function.body))
    sch.parallel(*sch.get_loops(sch.get_child_blocks(sch.get_sblock("root"))[0]))
    return function.script() != before


@pytest.mark.parametrize("fault", Fault, ids=lambda fault: fault.name)
def test_tvm_still_has_it(fault):
    assert pkgutil.resolve_name(f"relax_cse.{fault.workaround}")
    is_shown = next(isolated(lambda: iter([bool(SHOWN[fault]())]), 60))
    assert is_shown, f"TVM is mended, so remove {fault.workaround}"
