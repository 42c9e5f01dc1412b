"""The inputs of `benchmarks.limits`, at small sizes. Work is counted, and never timed.

A tuple that is shared 60 levels deep has so many paths that a walk of each would never end.
"""

import sys
import tracemalloc

import pytest
import tvm
from tvm import relax

import relax_cse
from benchmarks import extremes
from benchmarks.extremes import FLAG, TENSOR, Body
from benchmarks.limits import CASES, calls_in, cse, optimize
from relax_cse import MAX_NESTING, Limits, PassError, PassManager, Reason
from relax_cse.ir import ffi, program
from relax_cse.ir.type_graph import INTRACTABLE, LARGE, paths


def named(*starts):
    return [name for name in CASES if name.startswith(starts)]


def work(make, size):
    """How many calls of Python functions the two passes make. Both must leave what they should."""
    mod, *left = make(size)
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    tracer = sys.gettrace()
    sys.settrace(note)
    try:
        results = cse(mod), optimize(mod)
    finally:
        sys.settrace(tracer)
    assert [*map(calls_in, results)] == left
    return count


@pytest.mark.parametrize("name", named("calls: one", "calls: hub", "calls: two", "nesting"))
def test_work_grows_linearly(name):
    small, large = (work(CASES[name].make, size) for size in (5, 15))
    assert large < 3.4 * small


@pytest.mark.parametrize("name", named("shared"))
def test_work_on_shared_tuples_grows_linearly(name):
    small, large = (work(CASES[name].make, size) for size in (20, 60))
    assert large < 3.4 * small


@pytest.mark.parametrize("name", named("constants"))
def test_constants_are_not_copied(name):
    mod, *left = CASES[name].make(64 << 20)
    given = {node.expr.value.data_ptr() for node in program.Program(mod).graphs["main"].literals}
    tracemalloc.start()
    try:
        results = cse(mod), optimize(mod)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 << 20  # half of one
    assert [*map(calls_in, results)] == left
    for result in results:
        literals = program.Program(result).graphs["main"].literals
        assert {node.expr.value.data_ptr() for node in literals} <= given


def test_a_tall_twin_merges_after_one_that_was_out_of_reach():
    body, x, flag = Body(), relax.Var("x", TENSOR), relax.Var("flag", FLAG)
    first = Body()
    hidden = body.branch(flag, first.giving(extremes.tower(x, [flag] * 5, first)), Body().giving(x))
    twins = [extremes.tower(x, [flag] * 5, body) for _ in range(2)]
    mod = tvm.IRModule({"main": body.function([x, flag], body.op("ewise_fma", hidden, *twins))})
    with relax_cse.record_decisions() as decisions:
        cse(mod)
    last = decisions[-1]
    assert (last.variable, last.twin, last.reason) == ("v2", "v1", Reason.EQUAL)


def shared(body, leaf, depth=60):
    for _ in range(depth):
        leaf = body.bind(relax.Tuple([leaf, leaf]))
    return leaf


def test_a_merged_shape_is_replaced_throughout_a_shared_type():
    vague = relax.TensorType(ndim=1, dtype="float32")
    body, x = Body(), relax.Var("x", vague)
    shape_of = ffi.call_of("relax.shape_of")
    first, second = (body.bind(shape_of(relax.ShapeType(ndim=1), x)) for _ in range(2))
    ones = body.bind(relax.BlockBuilder().normalize(relax.op.ones(second, "float32")))
    shared(body, ones)
    result = cse(tvm.IRModule({"main": body.function([x], x)}))
    ty = result["main"].body.blocks[0].bindings[-1].var.ty
    for _ in range(60):
        ty = ty.fields[1]
    is_replaced = ty.shape.same_as(first)
    assert is_replaced


def test_a_shared_tuple_may_define_a_symbol_of_its_callee():
    def tensor():
        return relax.Var("x", relax.TensorType([relax.Var("n", "int64")], "float32"))

    body, x, y = Body(), tensor(), relax.Var("y", TENSOR)
    whole, inner = relax.Var("whole", shared(Body(), tensor()).ty), Body()
    callee = body.bind(inner.function([whole], inner.op("exp", y)))
    body.call(callee, shared(body, x))  # unused, but it checks its argument
    left = calls_in(optimize(tvm.IRModule({"main": body.function([x, y], y)})))
    assert left == 2


def test_closures_over_shared_tuples_merge():
    body, x = Body(), relax.Var("x", TENSOR)
    results = []
    for _ in range(2):
        inner, y = Body(), relax.Var("y", TENSOR)
        closure = body.bind(inner.function([y], shared(inner, inner.op("exp", y))))
        results.append(body.call(closure, x))
    mod = tvm.IRModule({"main": body.function([x], body.bind(relax.Tuple(results)))})
    left = calls_in(cse(mod)), calls_in(relax_cse.Optimize(separate_outputs=False)(mod))
    assert left == (2, 2)


@pytest.mark.parametrize("depth", [13, 60])
def test_a_fault_beside_shared_tuples_is_found(depth):
    body, x = Body(), relax.Var("x", TENSOR)
    body.bind(ffi.call_of("relax.exp")(relax.TensorType([4], "int32"), x))
    count = paths(shared(body, x, depth).ty)
    assert count > LARGE and (count > INTRACTABLE) == (depth == 60)
    with pytest.raises(ValueError, match="input module is invalid: it is not well-formed"):
        optimize(tvm.IRModule({"main": body.function([x], x)}))


def test_a_shared_tuple_out_of_scope_is_found():
    body, inner, x, flag = Body(), Body(), relax.Var("x", TENSOR), relax.Var("flag", FLAG)
    local = shared(inner, x)
    body.branch(flag, inner.giving(x), Body().giving(x))
    body.bind(relax.TupleGetItem(local, 0))
    with pytest.raises(ValueError, match="`main` names what is not in scope"):
        optimize(tvm.IRModule({"main": body.function([x, flag], x)}))


def test_another_pass_may_rebuild_shared_tuples_but_not_change_the_result():
    def returning(depth):
        return extremes.tuples(depth, 2, inline=False, use="returned").mod

    def manager(depth):
        return PassManager([tvm.transform.module_pass(lambda *_: returning(depth), opt_level=0)])

    manager(60)(returning(60))
    with pytest.raises(PassError, match="`main` returns another type"):
        manager(61)(returning(60))


def test_shared_tuples_are_not_dumped(tmp_path):
    with pytest.raises(ValueError, match="too large to write out"):
        relax_cse.optimize(extremes.tuples(60, 2, inline=False).mod, dump_dir=tmp_path)


def test_optimize_takes_nesting_at_the_limit_and_no_more():
    mod, _, left = extremes.common_work(MAX_NESTING, side=0)
    assert calls_in(optimize(mod)) == left
    with pytest.raises(ValueError, match=f"nested too deeply: the limit is {MAX_NESTING}"):
        optimize(extremes.common_work(MAX_NESTING + 1, side=0).mod)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (Limits(bindings=12_000), "at least 12,001 bindings, and the limit is 12,000"),
        (Limits(depth=0), "at least 1 levels of nesting, and the limit is 0"),
    ],
)
def test_a_large_module_is_refused_before_it_is_read(limits, message, monkeypatch):
    body, inner, x, flag = Body(), Body(), relax.Var("x", TENSOR), relax.Var("flag", FLAG)
    value = body.branch(flag, inner.giving([inner.bind(x) for _ in range(12_000)][-1]), x)
    mod = tvm.IRModule({"main": body.function([x, flag], value)})
    monkeypatch.delattr(program, "read")
    with pytest.raises(ValueError, match=f"the input module is invalid: it has {message}"):
        relax_cse.optimize(mod, limits=limits)
