"""`Optimize` does what TVM's clean-up passes do, and spoils nothing for those that follow."""

import inspect

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.backend.cuda import cublas  # noqa: F401  (registers its patterns)
from tvm.relax.backend.pattern_registry import get_patterns_with_prefix

import relax_cse
from relax_cse import Optimize, Reason
from relax_cse.ops.facts import lookup
from relax_cse.pipeline.optimize import Pipeline
from tests.support.rewrites import assert_same_bits, expect, run
from tests.support.script import module

THREE_PASSES = tvm.transform.Sequential(
    [
        relax.transform.CanonicalizeBindings(),
        relax.transform.EliminateCommonSubexpr(),
        relax.transform.CanonicalizeBindings(),
        relax.transform.DeadCodeElimination(),
    ]
)
SQUARE = 'R.Tensor((64, 64), "float32")'


def dataflow(parameters, body, outputs="y", result="y"):
    lines = "\n".join(f"        {line.strip()}" for line in body.split(";"))
    return (
        f"def main({parameters}):\n    with R.dataflow():\n{lines}\n"
        f"        R.output({outputs})\n    return {result}"
    )


def count(mod, op):
    return mod["main"].script().count(f"R.{op}(")


@pytest.mark.parametrize(
    "source",
    [
        "def main(x: V): a = x; b = a; return R.exp(b)",
        "def main(x: V, y: V): t = (x, y); return R.add(t[1], t[0])",
        "def main(t: R.Tuple(V, V)): u = (t[0], t[1]); return u",
        "def main(x: V): a = R.match_cast(x, V); return R.exp(a)",
        "def main(x: V): n = T.int64(); a = R.match_cast(x, R.Tensor((n,), 'float32')); return R.exp(a)",
        "def main(x: R.Tensor((3, 4), 'float32')): n, k = T.int64(), T.int64(); a = R.match_cast(x, R.Tensor((n, k), 'float32')); b = R.reshape(a, (n * k,)); return R.exp(b)",
        "def main(x: VAGUE): n = T.int64(); a = R.match_cast(x, R.Tensor((n,), 'float32')); return R.exp(a)",
        "def main(x: V): a = R.exp(x); b = R.exp(x); unused = R.sin(b); return R.add(a, b)",
        "def main(x: V, c: FLAG):\n    a = x\n    if c:\n        r = R.exp(a)\n    else:\n        b = a\n        r = R.sin(b)\n    return r",
        dataflow("x: V", "a = R.exp(x); y = R.sin(a)", "a, y"),
        dataflow("x: V", "a = R.exp(x); y = R.sin(a)", "a, y", "(a, y)"),
        dataflow("x: V", "a = R.exp(x); y = a"),
        dataflow("x: V", "a = R.exp(x); unused = R.cos(a); y = R.sin(a)", "unused, y"),
        dataflow("x: M", "a = R.reshape(x, (6,)); y = R.sin(a)", "a, y"),
        dataflow("x: M, b: R.Tensor((3,), 'float32')", "a = R.exp(x); y = R.add(a, b)"),
    ],
)
def test_it_gives_what_the_three_passes_give(source):
    mod = module(source)
    ours, theirs = run(Optimize(), mod)[0]["main"], THREE_PASSES(mod)["main"]
    tvm.ir.assert_structural_equal([ours.params, ours.body], [theirs.params, theirs.body], True)


def test_an_output_stays_a_copy_if_a_write_could_tell():
    body = "a = R.reshape(x, (4,)); b = bump(a); y = R.add(x, b)"
    mod = module(dataflow("x: V", body, "a, y"))
    assert_same_bits(mod, run(Optimize(), mod)[0])


@pytest.mark.parametrize("make", [Optimize, relax_cse.EliminateDeadCode])
def test_entry_functions_stay_as_they_are(make):
    mod = module("""
        @R.function(private=True)
        def kept(x: V, unused: V): return R.exp(x)
        @R.function(private=True)
        def twin(x: V, unused: V): return R.exp(x)
        @R.function(private=True)
        def dead(x: V): return R.sin(x)
        def main(x: V): return Module.twin(x, x)
    """)
    result = make(entry_functions=["kept", "twin"])(mod)
    assert sorted(var.name_hint for var in result.functions) == ["kept", "main", "twin"]
    assert len(result["twin"].params) == 2
    with pytest.raises((ValueError, relax_cse.PassError), match="no function `absent`"):
        make(entry_functions=["absent"])(mod)


def test_operands_keep_their_order():
    mod = module(dataflow("x: V, b: V", "a = R.exp(x); y = R.add(a, b)"))
    assert Optimize(disable=["OrderOperands", "order_operands"])(mod).same_as(mod)
    assert Optimize()(mod).same_as(mod) and not relax_cse.OrderOperands()(mod).same_as(mod)


def test_gradient_still_applies():
    mod = module(dataflow("x: M", "y = R.sum(R.take(R.exp(x), R.const([1, 2], 'int64'), axis=1))"))
    relax.analysis.well_formed(relax.transform.Gradient("main")(Optimize()(mod)))


def test_a_weight_that_is_used_twice_keeps_both_its_cublas_matches():
    body = "h = R.nn.relu(R.matmul(x, R.permute_dims(w))); y = R.matmul(h, R.permute_dims(w))"
    result, decisions = run(Optimize(), module(dataflow(f"x: {SQUARE}, w: {SQUARE}", body)))
    assert {each.reason for each in decisions} == {Reason.ABSORBED}
    fused = relax.transform.FuseOpsByPattern(get_patterns_with_prefix("cublas"))(result)
    assert fused["main"].script().count("fused_relax_permute_dims_relax_matmul(") == 2


@pytest.mark.parametrize(("op", "left"), [("square(x)", 2), ("matmul(x, x)", 1)])
def test_cheap_work_is_not_kept_alive_across_the_peak(op, left):
    peak = "u = R.tile(R.sum(a), (512, 512)); v = R.cumsum(u, 0); s = R.sum(v)"
    mod = module(dataflow(f"x: {SQUARE}", f"a = R.{op}; {peak}; y = R.add(R.{op}, s)"))
    assert count(run(Optimize(), mod)[0], op.partition("(")[0]) == left


def test_the_signature_has_every_option():
    assert inspect.signature(Optimize).parameters == dict(inspect.signature(Pipeline).parameters)


def test_reasons_name_only_the_users_variables():
    body = "a = R.permute_dims(x); b = R.exp(a); c = R.sin(b); d = R.permute_dims(c); e = R.exp(x); y = R.add(d, e)"
    report = relax_cse.optimize(module(dataflow("x: M", body)))[1]
    assert report.merges and "__" not in repr([each.to_dict() for each in report.rewrites])


# TVM's runtime

_KV = "vm.builtin.attention_kv_cache_"
_NUMBERS = "R.prim_value(0), R.prim_value(0.5)"
SPARE_THE_WEIGHTS = [
    f'R.call_dps_packed("{_KV}attention_with_fused_qkv", (cache, {_NUMBERS}, a), out_ty=V)',
    f'R.call_dps_packed("{_KV}self_attention", (cache, {_NUMBERS}, a, a, a), out_ty=[V, V])[0]',
    'R.call_dps_packed("vm.builtin.rnn_state_get", (cache, R.prim_value(0), R.prim_value(0)), out_ty=V)',
    'R.call_pure_packed("vm.builtin.rnn_state_set", cache, R.prim_value(0), R.prim_value(0), a, ty_args=R.Any)',
    'R.call_pure_packed("vm.builtin.kv_state_popn", cache, R.prim_value(0), R.prim_value(1), ty_args=R.Any)',
    'R.call_dps_packed("runtime.disco.allreduce", (a, R.shape([0]), R.prim_value(True)), out_ty=V)',
    'R.call_pure_packed("tests.remember", cache, a, ty_args=V)',
    "R.ccl.allreduce(a)",
    "Module.layer(a, cache)",
]


def around(call):
    return module(f"""
        @R.function(private=True)
        def layer(a: V, cache: R.Any) -> V: return {SPARE_THE_WEIGHTS[0]}
        def main(w: V, cache: R.Any):
            a = R.exp(w)
            first = {call}
            second = {call}
            return (first, second, R.sin(R.exp(w)))
    """)


@pytest.mark.parametrize("call", SPARE_THE_WEIGHTS)
def test_work_is_shared_across_a_call_of_the_runtime_which_itself_stays(call):
    relax_cse.declare("tests.remember", deterministic=False, writes_inside=[0])
    with relax_cse.record_decisions() as decisions:
        result = relax_cse.EliminateCommonSubexpr()(around(call))
    assert count(result, "exp") == 1 and sum(each.merged for each in decisions) == 1


def test_a_view_of_a_cache_made_here_is_read_again_after_a_write():
    mod = module(f"""
        def main(w: V):
            cache = R.call_pure_packed("vm.builtin.paged_attention_kv_cache_create", ty_args=R.Any)
            places = R.call_pure_packed("{_KV}get_query_positions", cache, ty_args=V)
            a = R.exp(places)
            b = {SPARE_THE_WEIGHTS[0]}
            return (b, R.sin(R.exp(places)))
    """)
    assert count(Optimize()(mod), "exp") == 2


def test_every_function_on_a_cache_or_a_state_has_facts():
    names = tvm_ffi.registry.list_global_func_names()
    own = [x for x in names if x.startswith("vm.builtin.") and ("kv_" in x or "rnn_" in x)]
    assert len(own) > 40 and not [name for name in own if lookup(name) is None]


@pytest.mark.parametrize(("name", "left"), [("fused_relax_exp_mock", 1), ("my_counter", 2)])
def test_offloaded_groups_merge_and_other_compiled_code_does_not(name, left):
    call = f'R.call_dps_packed("{name}", (x,), out_ty=V)'
    compiled = tvm.runtime._ffi_api.CSourceModuleCreate("", "c", [name], [])
    mod = module(f"def main(x: V): return R.add({call}, {call})")
    assert count(Optimize()(mod.with_attr("external_mods", [compiled])), "call_dps_packed") == left


@pytest.mark.parametrize("name", ["relax.nn.rellu", "relax.relu"])
def test_a_misspelt_op_is_an_error_that_offers_the_near_name(name):
    for use in (
        lambda: relax_cse.declare(name, deterministic=True),
        lambda: relax_cse.EliminateCommonSubexpr(exempt=[name]),
        lambda: relax_cse.rule(name),
    ):
        with pytest.raises(ValueError, match=r"did you mean `relax\.nn\.relu`"):
            use()


# What pipelines leave behind


@pytest.mark.parametrize(
    ("there", "back", "left"),
    [
        ("lambda i, j: (j, i)", "lambda j, i: (i, j)", 0),
        ("lambda i, j: (i, j // 4, j % 4)", "lambda i, j, k: (i, j * 4 + k)", 0),
        ("lambda i, j: (i, j // 4, j % 4)", "lambda i, j, k: (i, k * 2 + j)", 2),
    ],
)
def test_a_layout_and_its_inverse(there, back, left):
    chain = f"a = R.layout_transform(x, {there}); b = R.layout_transform(a, {back})"
    mod = module(f"def main(x: R.Tensor((8, 8), 'float32')): {chain}; return R.exp(b)")
    result = run(Optimize(), mod)[0]
    assert count(result, "layout_transform") == left
    assert_same_bits(mod, result)


@pytest.mark.parametrize(
    ("back", "use", "left"),
    [("llvm:0", "R.exp(b)", 0), ("cuda:1", "R.exp(b)", 2), ("llvm:0", "b", 2)],
)
def test_a_trip_to_a_device_and_back(back, use, left):
    mod = module(f"""
        I.module_global_infos({{"vdevice": [I.vdevice("llvm"), I.vdevice("cuda", 0), I.vdevice("cuda", 1)]}})
        def main(x: R.Tensor((4,), "float32", "llvm:0")):
            b = R.to_vdevice(R.to_vdevice(x, "cuda:0"), "{back}")
            return {use}
    """)
    result = run(Optimize(), mod)[0]
    assert count(result, "to_vdevice") == left or (use == "b" and count(result, "maximum") == 1)


def test_both_halves_of_rotary_angles_are_computed_once():
    listing = """
        def main(f: M):
            e = R.concat((f, f), axis=1)  #-
            #+ a = R.cos(f)
            c = R.cos(e)  #> c = R.concat((a, a), axis=1)
            #+ b = R.sin(f)
            s = R.sin(e)  #> s = R.concat((b, b), axis=1)
            return (c, s)
    """
    expect(Optimize(), listing, runs=True)


# Weights


@pytest.mark.parametrize("shared", [True, ["decode", "prefill"]])
def test_functions_share_a_transform_as_in_tvms_pass(shared):
    def function(name, own):
        return f"""
        def {name}(x: V, w: V, u: V):
            R.func_attr({{"num_input": 1}})
            with R.dataflow():
                a = R.exp(w)
                b = R.{own}(u)
                r = x * a + b
                R.output(r)
            return r"""

    mod = module(function("decode", "sin") + function("prefill", "cos"))
    ours = run(relax_cse.LiftTransformParams(shared), mod)[0]
    theirs = relax.transform.LiftTransformParams(shared)(mod)
    assert {var.name_hint: f.ty for var, f in ours.functions_items()} == {
        var.name_hint: f.ty for var, f in theirs.functions_items()
    }
    machine = relax.VirtualMachine(tvm.compile(ours, "llvm"), tvm.cpu())
    x, w, u = np.random.default_rng(0).standard_normal((3, 4), "float32")
    weights = machine["transform_params"]([*map(tvm.runtime.tensor, (w, u))])
    for name, own in ("decode", np.sin), ("prefill", np.cos):
        found = machine[name](tvm.runtime.tensor(x), *weights).numpy()
        np.testing.assert_allclose(found, x * np.exp(w) + own(u), 1e-5, 1e-6)


def test_functions_with_other_weights_cannot_share_a_transform():
    mod = module("""
        def one(x: V, w: V): R.func_attr({"num_input": 1}); return x + R.exp(w)
        def other(x: V, w: M): R.func_attr({"num_input": 1}); return x + R.sum(w)
    """)
    with pytest.raises(ValueError, match="weights differ"):
        relax_cse.LiftTransformParams(True)(mod)
