"""Writes and checks that the build's own rewrites could lose."""

import numpy as np
import pytest
import tvm
from tvm import relax

from relax_cse import ApplyRules, build
from relax_cse.backend import targets
from relax_cse.backend.graph import transposes
from relax_cse.backend.lowering import lower
from relax_cse.ir.ffi import collect
from tests.backend.programs import arguments, assert_close, run
from tests.passes.snippets import branches, dataflow, kernel, program
from tests.support.script import module

SQUARE = 'R.Tensor((2, 2), "float32")'


def fill(buffer, value):
    block = f"with T.sblock('{buffer}'): v = T.axis.spatial(4, i); {buffer}[v] = T.float32({value})"
    return f"for i in range(4):\n  {block}"


ABSORB = ApplyRules([transposes.absorb_transposes])


def absorbs(mod):
    result = ABSORB(mod)
    relax.analysis.well_formed(result)
    return "R.permute_dims" not in result["main"].script()


def test_a_write_in_a_branch_parts_a_transpose_from_its_matmul():
    lines = "e = R.permute_dims(q)", "return R.matmul(q, e)"
    assert absorbs(program(*lines, q=SQUARE))
    assert not absorbs(program(lines[0], branches("write(q); r = q", "r = q"), lines[1], q=SQUARE))


def test_a_transpose_of_a_local_is_not_absorbed_beyond_its_block():
    block = dataflow("h = R.exp(q); e = R.permute_dims(h)", "e")
    assert not absorbs(program(block, "return R.matmul(q, e)", q=SQUARE))


@pytest.mark.parametrize("is_written", [False, True])
def test_a_written_weight_is_not_packed_ahead(is_written):
    weight = "R.const([[1.0, 2.0], [3.0, 4.0]])"
    lines = f"write({weight})" * is_written, f"return R.matmul(q, {weight})"
    mod = program(*lines, q='R.Tensor((8, 2), "float32")')
    lowered, _ = lower(mod, targets.resolve("llvm"), optimize=False, schedule=True)
    constants = collect(lowered["main"], tvm.ir.GenericConst)
    ranks = {each.ty.ndim for each in constants if isinstance(each.ty, tvm.relax.TensorType)}
    assert ranks == ({2} if is_written else {4})


def check_cleared(call, beside=""):
    """`call` clears `x`, so the kernels on either side of it must not become one."""
    mod = program(f"a = R.exp(x); e = {call}; return R.add(a, x)", beside=beside)
    (x,) = arguments(mod)
    assert_close(run(build(mod, optimize=False), [x]), [np.exp(x), 0 * x])


def test_a_kernel_that_writes_to_its_input_keeps_its_place():
    # Only kernels with 64-bit sizes are fused at all.
    clear = kernel("clear", fill("A", 0), fill("B", 1)).replace("4", "T.int64(4)")
    check_cleared("R.call_tir(Module.clear, (x,), V)", clear)


def test_a_packed_call_that_is_marked_pure_keeps_its_place():
    def clear(tensor):
        tensor.copyfrom(np.zeros(4, "float32"))

    tvm.register_global_func("test.clear", clear, override=True)
    check_cleared('R.call_pure_packed("test.clear", x, ty_args=R.Tuple())')


def test_an_unused_call_still_runs_in_a_module_that_is_fused_already():
    seen = []
    tvm.register_global_func("test.tick", lambda: seen.append(1), override=True)
    mod = program(dataflow("r = R.exp(x) + x", "r"), "return r")
    for name in "LegalizeOps", "AnnotateTIROpPattern", "FuseOps":
        mod = getattr(relax.transform, name)()(mod)
    ticks = program('e = R.call_pure_packed("test.tick", ty_args=R.Tuple()); return x')
    mod["ticks"] = ticks["main"].with_attr("global_symbol", "ticks")
    machine = relax.VirtualMachine(build(mod, optimize=False, schedule=False), tvm.cpu())
    machine["ticks"](tvm.runtime.tensor(np.ones(4, "float32")))
    assert seen == [1]


def test_a_branch_gets_no_storage_that_the_other_allocates():
    code = branches("r = R.sum(R.sin(R.exp(x)))", "r = R.max(R.cos(R.abs(x)))")
    mod = program(code, "return r")
    x, flag = arguments(mod, False)
    built = build(mod, optimize=False, schedule=False)
    assert_close(run(built, [x, flag])[:1], [np.cos(np.abs(x)).max()])


@pytest.mark.parametrize("truth", [False, True])
def test_a_function_that_holds_an_if_gets_planned_storage(truth):
    def chain(start):
        return "R.sin(" * 8 + start + ")" * 8

    mod = program(branches(f"r = {chain('x')}", f"r = {chain('R.exp(x)')}"), f"return {chain('r')}")
    x, flag = arguments(mod, truth)
    built, wanted = build(mod, optimize=False, schedule=False), x if truth else np.exp(x)
    for _ in range(16):
        wanted = np.sin(wanted)
    assert_close(run(built, [x, flag])[:1], [wanted])
    assert built.report.planned_bytes <= 10 * x.nbytes  # of 25 results


def test_storage_is_not_reused_under_the_view_that_a_packed_function_returns():
    view = 'R.call_pure_packed("vm.builtin.copy", R.exp(x), ty_args=V)'
    mod = module(f"def main(x: V): v = {view}; return R.sin(R.cos(R.sin(x))) + v")
    (x,) = arrays = arguments(mod)
    found = run(build(mod, schedule=False), arrays)[0]
    np.testing.assert_allclose(found, np.sin(np.cos(np.sin(x))) + np.exp(x), 1e-5)
