"""One pass object serves many modules and threads, and nothing keeps a module alive."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax

import relax_cse
from benchmarks import extremes
from benchmarks.extremes import FLAG, TENSOR, Body
from benchmarks.limits import calls_in
from relax_cse import Limits, PassError, PassManager
from relax_cse.support.collector import paused_collector


def evaluator(mod):
    return [np.full(4, 7, "float32")] * len(mod["main"].ret_ty.fields)


PASSES = {
    name: getattr(relax_cse, name)
    for name in """EliminateCommonSubexpr EliminateDeadCode EliminateIdentities ElideLayouts
    FuseEpilogues MergeDefinitions OrderOperands RecognizeLayerNorm ShareWork""".split()
} | {
    "FoldConstants": lambda: relax_cse.FoldConstants(evaluator=evaluator),
    "Optimize": lambda: relax_cse.Optimize(evaluator=evaluator),
    "PassManager": lambda: PassManager(
        [relax_cse.EliminateCommonSubexpr(), relax.transform.CanonicalizeBindings()]
    ),
}
every_pass = pytest.mark.parametrize("make", PASSES.values(), ids=PASSES)


def holding(data, recursive=True):
    """A module with work for most passes, in which a constant lies in the memory of `data`."""
    weight = relax.const(tvm_ffi.from_dlpack(data))
    body, x, flag = Body(), relax.Var("x", TENSOR), relax.Var("flag", FLAG)
    body.op("cos", x)
    value = body.op("add", body.op("exp", weight), body.bind(body.twice("multiply", x, weight)))
    true, false = Body(), Body()
    value = body.branch(flag, *(each.giving(each.op("sin", value)) for each in (true, false)))
    if recursive:
        loop = relax.Var("loop", relax.FuncType([TENSOR], TENSOR))
        inner, y = Body(), relax.Var("y", TENSOR)
        body.bind(inner.function([y], inner.call(loop, inner.op("add", y, weight))), loop)
        value = body.call(loop, value)
    unused = {name: extremes.bindings(10).mod["main"] for name in ("one", "other")}
    return tvm.IRModule({"main": body.function([x, flag], value), **unused})


@pytest.fixture(params=["on", "off"])
def collector(request):
    """It is on or off, but never runs by itself."""
    threshold = gc.get_threshold()
    gc.set_threshold(0)
    if request.param == "off":
        gc.disable()
    yield request.param
    gc.enable()
    gc.set_threshold(*threshold)


def watched():
    data = np.arange(4, dtype="float32")
    return holding(data), weakref.ref(data)


@every_pass
def test_a_pass_and_its_decisions_keep_nothing_alive(make, collector):
    (mod, data), transform = watched(), make()
    with relax_cse.record_decisions() as _decisions:
        result = transform(mod)
    assert data() is not None
    del mod, result
    assert data() is None
    assert gc.isenabled() == (collector == "on")


@pytest.mark.usefixtures("collector")
def test_a_report_keeps_nothing_alive():
    mod, data = watched()
    report = relax_cse.optimize(mod, evaluator=evaluator)[1]
    del mod
    assert report.merges and data() is None


@pytest.mark.usefixtures("collector")
def test_an_instrument_keeps_nothing_alive():
    (mod, data), instrument = watched(), relax_cse.ReportCollector()
    with tvm.transform.PassContext(instruments=[instrument]):
        relax_cse.Optimize(evaluator=evaluator)(mod)
    del mod
    assert instrument.report.merges and data() is None


def broken(*_):
    raise KeyError("broken")


def too_deep(mod):
    mod["deep"] = extremes.tuples(relax_cse.MAX_NESTING + 1, 1, inline=True).mod["main"]
    return relax_cse.EliminateCommonSubexpr()(mod)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: too_deep, ValueError),
        (lambda: relax_cse.Optimize(limits=Limits(bindings=1)), ValueError),
        (lambda: PassManager([], limits=Limits(bindings=1)), ValueError),
        (lambda: relax_cse.FoldConstants(evaluator=broken), KeyError),
        (lambda: relax_cse.Optimize(evaluator=broken), PassError),
        (lambda: PassManager([tvm.transform.module_pass(broken, opt_level=0)]), PassError),
    ],
)
def test_a_run_that_raises_keeps_nothing_alive(make, error, collector):
    (mod, data), transform = watched(), make()
    try:
        transform(mod)
    except error:
        del mod
    assert data() is None
    assert gc.isenabled() == (collector == "on")


def outcome(transform, mod):
    with relax_cse.record_decisions() as decisions:
        return transform(mod), decisions


@pytest.fixture(scope="module")
def modules():
    return [
        holding(np.arange(4, dtype="float32")),
        holding(np.ones(4, "float32"), recursive=False),
        extremes.call_graph(2, extremes.cycle, writes=True).mod,
        extremes.equal_functions(4, towers=2).mod,
        extremes.common_work(2, side=1).mod,
    ]


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


@every_pass
@pytest.mark.usefixtures("frequent_switches")
def test_one_pass_serves_many_modules_and_threads(make, modules):
    expected, transform = [outcome(make(), mod) for mod in modules], make()
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda mod: outcome(transform, mod), modules * 3)]
    for (mod, decisions), (alone, its_decisions) in zip(found, expected * 3, strict=True):
        assert tvm_ffi.structural_equal(mod, alone)
        assert decisions == its_decisions
    assert gc.isenabled()


@pytest.mark.usefixtures("frequent_switches")
def test_threads_all_fold_with_the_default_evaluator(modules):
    with ThreadPoolExecutor(3) as pool:
        found = [*pool.map(relax_cse.FoldConstants(), [modules[1]] * 3)]
    assert [calls_in(each) for each in found] == [calls_in(modules[1]) - 1] * 3


def test_the_collector_survives_a_run_that_starts_as_another_ends(monkeypatch):
    """The second thread finds it off, and the first turns it on before the second goes further."""
    first, is_enabled = paused_collector(), gc.isenabled

    def overtaken():
        answer = is_enabled()
        ending = threading.Thread(target=first.__exit__, args=(None, None, None))
        ending.start()
        ending.join()
        return answer

    first.__enter__()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(gc, "isenabled", overtaken)
            with paused_collector():
                pass
        assert gc.isenabled()
    finally:
        gc.enable()
