"""Whatever TVM's lowering turns into a view, the analysis must have expected to be one."""

import numpy as np
import pytest
import tvm
from tvm import relax

from relax_cse.analysis.effects.calls import Calls
from relax_cse.ir.program import Program
from tests.support.execute import expressions, run_passes
from tests.support.script import check_lines, module

UNARY = """abs bitwise_not ceil floor round trunc sign negative square logical_not flatten squeeze
    permute_dims sum prod max min mean variance std nn.relu nn.batch_flatten""".split()
BINARY = """add subtract multiply divide floor_divide floor_mod mod power maximum minimum
    bitwise_and bitwise_or bitwise_xor left_shift right_shift logical_and logical_or
    logical_xor""".split()
CALLS = [
    *(f"R.{op}(x)" for op in UNARY),
    *(f"R.{op}(x, R.const({k}, DTYPE))" for op in BINARY for k in (0, 1, -1)),
    *(f"R.{op}(R.const({k}, DTYPE), x)" for op in BINARY for k in (0, 1)),
    *(f"R.{op}(x, R.const({k}, DTYPE))" for op in BINARY for k in (-(2**31), 2**31 - 1, 2**32 - 1)),
    *(f"R.{op}(x, x)" for op in BINARY),
    "R.astype(x, DTYPE)",
    "R.clip(x, -1e300, 1e300)",
    "R.nn.leakyrelu(x, 1.0)",
    "R.broadcast_to(x, (1, 1, 1))",
    "R.collapse_sum_like(x, x)",
    "R.concat((x,))",
    'R.einsum((x,), "ij->ji")',
    "R.expand_dims(x, 0)",
    "R.flip(x, 0)",
    "R.layout_transform(x, lambda i, j: (i, j))",
    "R.nn.dropout(x, 0.0)",
    "R.nn.pad(x, [0, 0, 0, 0])",
    "R.repeat(x, 1, 0)",
    "R.reshape(x, (1,))",
    "R.split(x, 1)",
    "R.stack((x,))",
    "R.strided_slice(x, [0], [0], [1])",
    "R.sum(x, axis=[])",
    "R.tile(x, [1])",
    "R.tril(x)",
    "R.where(R.const(True), x, x)",
]


def views_among(dtype, stage):
    """For each call that TVM accepts: is it expected to be a view, and does it become one?"""
    for call in CALLS:
        try:
            mod = module(f"""
                def main(x: R.Tensor((1, 1), "{dtype}")):
                    with R.dataflow():
                        v = {call.replace("DTYPE", repr(dtype))}
                        out = (v,)
                        R.output(out)
                    return out
            """)
            legal = run_passes(mod, ["LegalizeOps"])
        except (OverflowError, RuntimeError, TypeError, ValueError):
            continue
        lowered = run_passes(legal, ["RewriteDataflowReshape"])
        first = next(expr for expr in expressions(lowered) if not isinstance(expr, relax.Binding))
        program = Program(legal if stage == "legalised" else mod)
        node = next(node for node in program.graphs["main"].variables.values() if node.op)
        expected = bool(Calls(program, frozenset()).may_view(node))
        yield call, expected, first.op.name == "relax.reshape"


@pytest.mark.parametrize(
    ("dtype", "stage"),
    [
        ("float32", "ops"),
        ("uint32", "ops"),
        ("int32", "ops"),
        ("bool", "ops"),
        ("int32", "legalised"),
    ],
)
def test_no_view_comes_as_a_surprise(dtype, stage):
    results = list(views_among(dtype, stage))
    assert [call for call, expected, is_view in results if is_view and not expected] == []
    assert sum(is_view for *_, is_view in results) > 10
    assert sum(not expected for _, expected, _ in results) > 10


def test_kernel_without_a_root_block():
    check_lines("""
        @T.prim_func(private=True, s_tir=True)
        def loop(A: T.Buffer((4,), "float32"), B: T.Buffer((4,), "float32")):
            for i in range(4):
                B[i] = A[i]

        def main(x: V):
            a = R.exp(x)
            t = R.call_tir(Module.loop, (x,), out_ty=V)
            w = bump(t)
            b = R.exp(x)  #> b = a
            return (w, b)  #> return (w, a)
    """)


def test_scalar_constant_with_lanes():
    scalar = relax.const(tvm.runtime.empty((), "float32x4").copyfrom(np.ones(4, "float32")))
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([4], "float32x4"))
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.multiply(x, scalar))
    program = Program(builder.get())
    (call,) = (node for node in program.graphs["main"].variables.values() if node.op)
    assert Calls(program, frozenset()).may_view(call) == [call.operands[0]]
