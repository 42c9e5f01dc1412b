import numpy as np
import pytest
import tvm
from tvm import relax, te
from tvm.target import Target

import relax_cse
from relax_cse import build
from relax_cse.backend import targets
from relax_cse.runtime import host
from tests.backend.programs import arguments, assert_close, expression, run
from tests.support.script import module

TWICE = "R.nn.relu(R.matmul(a, b)) + R.matmul(a, b)", "8 16", "16 32"


def expected(a, b):
    return [np.maximum(a @ b, 0) + a @ b, a, b]


@pytest.mark.parametrize(
    ("optimize", "schedule", "launches"),
    [(False, False, 4), (True, False, 3), (False, True, 2), (True, True, 1)],
)
def test_options(optimize, schedule, launches):
    mod = expression(*TWICE)
    snapshot = tvm.ir.save_json(mod)
    built = build(mod, optimize=optimize, schedule=schedule)
    assert tvm.ir.save_json(mod) == snapshot
    assert built.report.launches == launches
    assert bool(built.report.unscheduled) != schedule
    assert_close(run(built, arguments(mod)), expected(*arguments(mod)))


def test_a_pass_takes_the_place_of_optimize():
    theirs = relax.transform.EliminateCommonSubexpr()
    assert build(expression(*TWICE), optimize=theirs, schedule=False).report.launches == 3


def test_planned_storage_counts_shared_buffers_once():
    mod = expression("R.sin(R.cos(R.sin(R.cos(a))))", "100")
    assert build(mod, schedule=False).report.planned_bytes == 3 * 400  # two in turn, and the result
    assert build(mod).report.planned_bytes == 400


def test_export(tmp_path):
    mod = expression(*TWICE)
    build(mod).export_library(path := str(tmp_path / "built.so"))
    assert_close(run(tvm.runtime.load_module(path), arguments(mod)), expected(*arguments(mod)))


@pytest.mark.parametrize("target", ["llvm", None])
def test_registered_pipeline(target):
    mod = expression(*TWICE)
    built = tvm.compile(mod, target, relax_pipeline="relax_cse")
    assert built.as_text().count("call  matmul_") == 1
    assert_close(run(built, arguments(mod)), expected(*arguments(mod)))


def test_the_pipeline_takes_options():
    pipeline = relax.get_pipeline("relax_cse", schedule=False)
    assert "fused" not in tvm.compile(expression(*TWICE), "llvm", relax_pipeline=pipeline).as_text()


def test_only_a_bare_name_means_this_cpu():
    assert targets.resolve("llvm").attrs["mcpu"] == tvm.target.codegen.llvm_get_system_cpu()
    assert "mcpu" not in targets.resolve({"kind": "llvm"}).attrs
    given = Target("llvm")
    assert targets.resolve(given) is given


def test_features_that_the_machine_withholds_are_off(monkeypatch):
    monkeypatch.setattr(host, "_x86_flags", lambda: {"avx", "avx2", "fma"})
    assert targets.registers(targets.resolve("llvm")).bits <= 256


def test_cross_compiles_for_another_cpu():
    target = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a72"}
    assert "fmla" in build(expression(*TWICE), target).mod.imports[0].inspect_source("asm")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "lvm"}, ValueError, "unknown target 'lvm'"),
        ({"target": {"kind": "llvm", "mcpu": "z80"}}, ValueError, "no CPU named 'z80'"),
        ({"target": {"kind": "llvm", "cpu": "x"}}, ValueError, "unknown target"),
        ({"target": tvm.cpu()}, TypeError, "target must be"),
        ({"optimize": "no"}, TypeError, "optimize must be"),
        ({"schedule": 1}, TypeError, "schedule must be"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        build(expression(*TWICE), **options)


def test_bad_modules():
    with pytest.raises(TypeError, match="IRModule, not Function"):
        build(expression(*TWICE)["main"])
    stray = relax.Var("stray", relax.TensorType([4], "float32"))
    with pytest.raises(ValueError, match="not well formed"):
        build(tvm.IRModule({"main": relax.Function([], stray, stray.ty)}))
    with pytest.raises(ValueError, match=r"no kernel for relax\.exp.*`y` in `main`.*match_cast"):
        build(module("def main(x: VAGUE): y = R.exp(x); return y"))
    with pytest.raises(ValueError, match="RunCodegen"):
        build(module('def main(x: V): R.func_attr({"Codegen": "other"}); return x'))


def test_public_names():
    assert isinstance(build(expression("a + a", "4")).report, relax_cse.BuildReport)


STAGES = """LegalizeOps AnnotateTIROpPattern FuseOps FuseTIR RewriteDataflowReshape ToNonDataflow
    RemovePurityChecking CallTIRRewrite StaticPlanBlockMemory LowerAllocTensor KillAfterLastUse
    LowerRuntimeBuiltin ComputePrimValue VMShapeLower AttachGlobalSymbol""".split()


def test_a_module_at_any_stage_of_a_pipeline():
    mod = expression("R.nn.relu(R.flatten(R.exp(a)))", "n 8")
    (x,) = arrays = arguments(mod)
    for stage in STAGES:
        mod = getattr(relax.transform, stage)()(mod)
        assert_close(run(build(mod), arrays), [np.exp(x).ravel(), x])


def test_a_module_that_carries_compiled_code():
    a = te.placeholder((4,))
    doubled = te.create_prim_func([a, te.compute((4,), lambda i: a[i] * 2)])
    code = tvm.tirx.build(doubled.with_attr("global_symbol", "mine"), "llvm")
    call = 'R.call_dps_packed("mine", (R.exp(a) + R.exp(a),), R.Tensor([4], "float32"))'
    mod = relax_cse.Optimize()(expression(call, "4").with_attr("external_mods", [code]))
    (x,) = arrays = arguments(mod)
    assert_close(run(build(mod), arrays), [4 * np.exp(x), x])


def test_a_callback_that_returns_nothing():
    mod = module("""
        def main(x: V, report: R.Callable([V], R.Tuple([]))):
            _ = report(R.add(x, x))
            return R.tuple()
    """)
    seen, x = [], tvm.runtime.tensor(np.ones(4, "float32"))
    relax.VirtualMachine(build(mod), tvm.cpu())["main"](x, lambda y: seen.append(y.numpy()))
    np.testing.assert_array_equal(seen, [[2] * 4])


def test_the_options_of_tvms_build_are_passed_on(monkeypatch):
    mod, seen, real = expression(*TWICE), [], relax.build
    built = build(mod, exec_mode="compiled")
    assert "__vmtir__main" in built.mod.imports[0].inspect_source()
    assert_close(run(built, arguments(mod)), expected(*arguments(mod)))
    assert (
        "TVMFFIEnvModRegisterSystemLibSymbol"
        in build(mod, system_lib=True).mod.imports[0].inspect_source()
    )
    monkeypatch.setattr(
        relax, "build", lambda *args, **rest: seen.append(rest["params"]) or real(*args, **rest)
    )
    build(mod, params=(params := {"w": tvm.runtime.tensor(np.ones(2))}))
    assert seen == [params]


def test_exporting_prints_nothing(tmp_path, capfd):
    build(expression("R.sin(R.cos(a))", "100"), schedule=False).export_library(
        str(tmp_path / "a.so")
    )
    assert capfd.readouterr() == ("", "")


def _passes():
    names = [name for name in relax_cse.__all__ if name[0].isupper()]
    annotations = {name: getattr(getattr(relax_cse, name), "__annotations__", {}) for name in names}
    return [name for name in names if annotations[name].get("return") is tvm.transform.Pass]


USES = {
    **{name: lambda mod, name=name: getattr(relax_cse, name)()(mod) for name in _passes()},
    "ApplyRules": relax_cse.ApplyRules(relax_cse.list_rules()["relax_cse.ElideLayouts"]),
    "build": build,
    "build unscheduled": lambda mod: build(mod, schedule=False),
    "build for a GPU": lambda mod: build(mod, {"kind": "cuda", "arch": "sm_90"}),
    "pipeline": lambda mod: tvm.compile(mod, "llvm", relax_pipeline="relax_cse"),
    "optimize": lambda mod: relax_cse.optimize(mod, fuse=True, fast_math=True),
    "PassManager": lambda mod: relax_cse.PassManager([relax_cse.Optimize()]).run(mod),
    "check_equivalent": lambda mod: relax_cse.check_equivalent(mod, mod),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("stages", [0, 1])
def test_no_public_function_changes_its_input(use, stages):
    mod = expression("R.sum(R.exp(R.matmul(a, b) + R.matmul(a, b)), axis=0)", "n 16", "16 32")
    mod = relax.transform.LegalizeOps()(mod) if stages else mod
    snapshot = tvm.ir.save_json(mod)
    USES[use](mod)
    assert tvm.ir.save_json(mod) == snapshot
