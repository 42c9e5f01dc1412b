import gc
import weakref

import numpy as np
import pytest
import tvm
from tvm import relax

import relax_cse
from relax_cse import EliminateDeadCode, Limits, PassError, PassManager, ShareWork, load
from tests.passes.snippets import kernel, program
from tests.support.script import module

TWINS = """
    def main(x: V, c: FLAG):
        a = R.exp(x)
        b = R.exp(x)
        if c:
            r = R.add(a, b)
        else:
            r = R.add(b, R.const([1.0] * 4))
        return r
"""


def custom(function, name="Custom"):
    return tvm.transform.module_pass(lambda mod, _: function(mod), opt_level=0, name=name)


def ill_formed():
    """An op is called inside another's arguments, which normal form forbids."""
    x = relax.Var("x", relax.TensorType([4], "float32"))
    return tvm.IRModule({"main": relax.Function([x], relax.op.exp(relax.op.exp(x)), x.ty)})


def test_ours_and_tvms_run_in_order_once():
    passes = [relax_cse.EliminateCommonSubexpr(), relax.transform.DeadCodeElimination()]
    passes.append(relax.transform.Normalize())
    _, report = PassManager(passes).run(module(TWINS))
    assert [
        (each.name, each.changed, each.rewrites, each.bindings_before, each.bindings_after)
        for each in report.stages
    ] == [
        ("relax_cse.EliminateCommonSubexpr", True, 1, 5, 5),
        ("DeadCodeElimination", True, None, 5, 4),
        ("Normalize", False, None, 4, 4),
    ]


def test_a_fixed_point_takes_as_many_rounds_as_it_needs():
    passes = [relax.transform.DeadCodeElimination(), relax_cse.EliminateCommonSubexpr()]
    mod = module(TWINS)
    assert PassManager(passes).run(mod)[1].stages[-1].bindings_after == 5
    _, report = PassManager(passes, fixed_point=True).run(mod)
    assert report.converged
    assert [each.changed for each in report.stages] == [False, True, True, False, False]


def test_the_bound_on_rounds_stops_a_pass_that_never_settles():
    versions = [module(f"def main(x: V): return R.{op}(x)") for op in ("sin", "cos")]
    flip = custom(lambda mod: versions["sin" in mod.script()])
    _, report = PassManager([flip], fixed_point=True, max_rounds=3).run(versions[0])
    assert (len(report.stages), report.converged) == (3, False)
    assert "bound on rounds" in str(report)


@pytest.mark.parametrize("name", ["ShareWork", "relax_cse.ShareWork"])
def test_a_pass_can_be_left_out_by_name(name):
    mod, passes = module(TWINS), [ShareWork(), EliminateDeadCode()]
    assert PassManager(passes, disable=[name])(mod).same_as(mod)
    with tvm.transform.PassContext(disabled_pass=[name]):
        assert PassManager(passes)(mod).same_as(mod)
    assert not PassManager(passes)(mod).same_as(mod)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: PassManager([ShareWork()], disable=["Share"]), ValueError, "`Share`.*ShareWork"),
        (lambda: PassManager([ShareWork()], disable="ShareWork"), TypeError, "list of names"),
        (lambda: PassManager([ShareWork]), TypeError, "list of TVM passes"),
        (lambda: PassManager(ShareWork()), TypeError, "list of TVM passes"),
        (lambda: PassManager([], max_rounds=0), ValueError, "max_rounds must be at least 1"),
        (lambda: PassManager([], limits={}), TypeError, "Limits"),
        (lambda: PassManager([])("main"), TypeError, "IRModule"),
        (lambda: Limits(depth=10_000), ValueError, "at most 512"),
        (lambda: Limits(bindings=1.5), TypeError, "bindings must be an integer"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_an_invalid_input_is_not_blamed_on_a_pass():
    with pytest.raises(ValueError, match="the input module is invalid: it is not well-formed"):
        PassManager([ShareWork()])(ill_formed())


@pytest.mark.parametrize(
    ("limit", "amount", "what"),
    [("bindings", 5, "bindings"), ("depth", 1, "levels"), ("constant_bytes", 16, "bytes")],
)
def test_limits(limit, amount, what):
    mod = module(TWINS)
    assert PassManager([], limits=Limits(**{limit: amount}))(mod).same_as(mod)
    with pytest.raises(ValueError, match=f"input module is invalid: it has {amount} {what}"):
        PassManager([], limits=Limits(**{limit: amount - 1}))(mod)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (ill_formed, "not well-formed"),
        (lambda: module("def other(x: V): return x"), "`main` is gone"),
        (lambda: module("def main(y: V): return y"), r"took \(x\), and now takes \(y\)"),
        (lambda: module("def main(x: VAGUE): return x"), "parameters of other types"),
        (lambda: module("def main(x: V): return R.sum(x)"), "now returns"),
        (lambda: module("@R.function(private=True)\ndef main(x: V): return x"), "exported"),
        (lambda: module("def main(x: V): return R.exp(R.exp(R.exp(x)))"), "3 bindings"),
        (lambda: 1 / 0, "failed: division by zero"),
    ],
)
def test_an_error_names_the_guilty_pass(result, message):
    passes = [EliminateDeadCode(), custom(lambda _: result(), "Guilty"), ShareWork()]
    with pytest.raises(PassError, match=f"(?s)pass `Guilty` .*{message}") as raised:
        PassManager(passes, limits=Limits(bindings=2))(module("def main(x: V): return R.exp(x)"))
    assert raised.value.pass_name == "Guilty"


def test_checks_can_be_turned_off():
    other = module("def other(x: V): return x")
    assert PassManager([custom(lambda _: other)], verify=False)(module(TWINS)).same_as(other)


def test_a_pass_may_make_the_symbols_of_a_signature_anew():
    source = 'def main(x: R.Tensor((n,), "float32")): return R.{}(x)'
    other = module(source.format("sin"))
    assert PassManager([custom(lambda _: other)])(module(source.format("cos"))).same_as(other)


def test_a_pass_that_changes_its_module_in_place_is_noticed_and_spares_the_input():
    def in_place(mod):
        mod["main"] = module("def main(x: V): return R.sin(x)")["main"]
        return mod

    mod = module("def main(x: V): return R.cos(x)")
    result, report = PassManager([custom(in_place)]).run(mod)
    assert report.stages[0].changed
    assert "sin" in result.script() and "cos" in mod.script()


def test_dumps_show_the_input_and_each_change(tmp_path):
    folder = tmp_path / "new" / "stages"
    passes = [EliminateDeadCode(), ShareWork(), custom(lambda m: m.with_attr("k", 1), "../odd")]
    result = PassManager(passes, dump_dir=folder)(module(TWINS))
    files = sorted(folder.iterdir())
    assert [each.name for each in files] == ["000-input.py", "002-ShareWork.py", "003-.._odd.py"]
    tvm.ir.assert_structural_equal(load(files[-1]), result)


def test_a_dump_reads_back_with_its_constants(tmp_path):
    mod = module(
        "def main(x: V): return R.maximum(x * R.const([1.0, 2.0, 3.0, 4.0]), R.const(0.1))"
    )
    PassManager([], dump_dir=tmp_path)(mod)
    tvm.ir.assert_structural_equal(load(tmp_path / "000-input.py"), mod)


def test_a_pass_is_not_trusted_for_its_name():
    def spoil(mod):
        mod["extra"] = mod["main"].without_attr("global_symbol")
        return mod

    mod = module(TWINS)
    PassManager([custom(spoil, "relax_cse.Spoil")], verify=False)(mod)
    assert "extra" not in mod


def test_the_collector_is_on_during_other_passes():
    seen = []
    PassManager([ShareWork(), custom(lambda m: seen.append(gc.isenabled()) or m, "x")])(
        module(TWINS)
    )
    assert seen == [True]


def test_nothing_keeps_the_module_alive():
    data = np.from_dlpack(tvm.runtime.tensor(np.ones(4, "float32")))  # aligned as TVM needs
    alive = weakref.ref(data)
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([4], "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.exp(x + relax.const(tvm.runtime.from_dlpack(data))))
    manager = PassManager([ShareWork()])
    _, report = manager.run(builder.get())
    del data, builder, _
    gc.collect()
    assert alive() is None
    assert report.stages


PUBLIC = kernel("main", "B[0] = A[0]").replace("private=True, ", "")
SYMBOLIC = 'def main(x: R.Tensor((n,), "float32")): return {}'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def main(A: V, B: V): return A", PUBLIC, "is gone"),
        (PUBLIC, PUBLIC.replace("(A:", "(extra: T.int32, A:"), "other parameters"),
        (SYMBOLIC.format("x"), SYMBOLIC.format("R.sum(x)"), "now returns"),
    ],
    ids=["kind", "parameters of a kernel", "result, with new symbols"],
)
def test_a_change_of_interface_is_an_error(old, new, message):
    with pytest.raises(PassError, match=message):
        PassManager([custom(lambda _: module(new))])(module(old))


def test_passes_share_no_analysis_unless_they_exempt_the_same():
    mod = program("return R.exp(R.flatten(x))")
    passes = [EliminateDeadCode(), relax_cse.EliminateIdentities(exempt=["relax.flatten"])]
    assert PassManager(passes)(mod).same_as(mod)


def test_an_analysis_is_not_reused_after_a_change_in_place():
    def twice(mod):
        EliminateDeadCode()(mod)
        mod["main"] = program("a = R.exp(x); return R.sin(x)")["main"]
        return EliminateDeadCode()(mod)

    result = PassManager([custom(twice)])(program("return R.cos(x)"))
    assert "R.sin" in result.script() and "R.exp" not in result.script()
