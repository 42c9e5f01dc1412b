import re
import signal
import sys
import threading
import time

import numpy as np
import pytest
import tvm
from tvm import relax

import relax_cse
from relax_cse import build, check_equivalent
from relax_cse.check.inputs.generation import generate, probes
from tests.backend.programs import arguments, expression, run
from tests.support.script import module


def compare(before, after, *types, **options):
    return check_equivalent(expression(before, *types), expression(after, *types), **options)


def packed(function):
    """A module that calls `function`."""
    tvm.register_global_func("test.equivalence", function, override=True)
    return module("""
        def main(x: V):
            return R.call_pure_packed("test.equivalence", x, ty_args=V)
    """)


def test_equal_modules_with_symbolic_shapes():
    result = compare("R.exp(a) + R.exp(a) + b", "R.exp(a) * R.const(2.0) + b", "n m", "m")
    assert result
    assert re.fullmatch(r"equal: bit for bit, in \d+ calls of `main`", str(result))


def test_main_is_compared_though_it_has_no_symbol():
    before, after = (
        tvm.IRModule({"main": expression(code, "4")["main"].without_attr("global_symbol")})
        for code in ("R.exp(a)", "R.sin(a)")
    )
    assert check_equivalent(before, after).verdict == "different"


def test_names_the_first_difference_and_its_inputs():
    given = [np.array([[1, 2], [-3, -4]], "float32")]
    result = compare("(R.exp(a), R.abs(a))", "(R.exp(a), a)", "2 2", inputs=given)
    assert not result
    assert str(result) == (
        "different in `main`: result[1] at [1, 0] is 3.0 before and -3.0 after "
        "(2 of 4 elements differ)"
    )
    assert result.inputs[0] is given[0]


def test_last_bits_differ_unless_there_is_a_tolerance():
    forms = "(a + b) + c", "a + (b + c)", "99", "99", "99"
    assert compare(*forms).verdict == "different"
    assert compare(*forms, atol=1e-5)
    assert compare("a + b", "a - b", "9", "9", atol=1e-5).verdict == "different"


def test_the_sign_of_zero_is_a_difference():
    assert compare("a", "R.abs(a)", "1", inputs=[np.float32([-0.0])]).verdict == "different"


def test_integers_get_no_tolerance():
    assert compare("a", "a + R.const(1)", "4 int32", atol=5).verdict == "different"


@pytest.mark.parametrize("after", ["a.astype('float64')", "R.reshape(a, (2, 2))", "(a, a)"])
def test_results_of_another_form(after):
    assert compare("a", after, "4").verdict == "different"


def test_every_setting_of_the_flags_is_run():
    source = """
        def main(x: V, flags: R.Tuple(FLAG, FLAG)):
            if R.logical_and(flags[0], R.logical_not(flags[1])):
                r = R.{}(x)
            else:
                r = x
            return r
    """
    result = check_equivalent(module(source.format("sin")), module(source.format("cos")))
    assert result.verdict == "different"
    assert "[True, False]" in result.explanation


def test_every_public_function_is_run():
    source = "def main(x: V): return R.sin(x)\ndef other(x: V): return R.{}(x)"
    before = module(source.format("sin"))
    assert check_equivalent(before, module(source.format("cos"))).function == "other"
    missing = check_equivalent(before, module("def main(x: V): return R.sin(x)"))
    assert (missing.verdict, missing.function) == ("different", "other")


def test_scalars_and_shapes():
    source = """
        def main(s: R.Shape([n, 2 * n]), k: T.int64, f: T.float32):
            return (R.shape([n + 1]), k + {}, f)
    """
    assert check_equivalent(module(source.format(1)), module(source.format(1)))
    result = check_equivalent(module(source.format(1)), module(source.format(2)))
    assert result.explanation.startswith("result[1] is")


def test_a_write_to_an_argument_is_a_difference():
    before = module("def main(x: V): return x + R.const(1.0)")
    result = check_equivalent(before, module("def main(x: V): return bump(x)"))
    assert result.explanation == "only `after` writes to argument 0"


def test_nans_prove_nothing():
    source = "(a, R.sqrt(R.negative(R.exp(a))))"
    result = compare(source, source, "4")
    assert not result
    assert str(result) == "inconclusive in `main`: result[1] is all NaN, which proves nothing"


def test_one_trial_gets_past_a_log():
    assert compare("R.sum(R.log(a))", "R.sum(R.log(a))", "50")


def test_an_error_on_one_side_differs_and_on_both_proves_nothing():
    cast = module("def main(x: VAGUE): y = R.match_cast(x, V); return y")
    assert check_equivalent(cast, cast).verdict == "inconclusive"
    result = check_equivalent(module("def main(x: VAGUE): return x"), cast)
    assert result.explanation.startswith("only `after` raised")


def test_objects_need_inputs():
    mod = module("def main(x: R.Any): return x")
    assert "`x`; pass `inputs`" in check_equivalent(mod, mod).explanation
    assert check_equivalent(mod, mod, {"main": [np.ones(3)]})


@pytest.mark.parametrize(
    ("source", "types", "highest"),
    [
        ("R.take(a, b.astype('int32'), axis=1)", ["50 3", "99 int64"], 2),
        ("R.take(a, b, axis=0)", ["1 50", "99 int64"], 0),
        ("R.take(a, b, axis=0)", ["7 2", "99 int64"], 6),
        ("R.gather_nd(a, b)", ["9 4", "99 2 int64"], 3),
    ],
)
@pytest.mark.parametrize("legalised", [False, True])
def test_integers_are_safe_as_indices(source, types, highest, legalised):
    mod = expression(source, *types)
    if legalised:
        mod = tvm.relax.transform.LegalizeOps()(mod)
    drawn = np.concatenate([case.arguments[1] for case in generate(mod, "main", 0, {})])
    assert (drawn.min(), drawn.max()) == (0, highest)


def test_indices_are_safe_in_callees_and_for_symbolic_sizes():
    mod = module("""
        def pick(x: V, i: R.Tensor((99,), "int32")): return R.take(x, i, axis=0)
        def main(x: V, i: R.Tensor((99,), "int32")): return Module.pick(x, i)
    """)
    assert {case.arguments[1].max() for case in generate(mod, "main", 0, {})} == {0, 3}
    mod = expression("R.take(a, b, axis=0)", "n", "999 int64")
    *drawn, (_, zeros) = (case.arguments for case in generate(mod, "main", 0, {}))
    assert not zeros.any()
    for table, indices in drawn:
        assert indices.max() == len(table) - 1


def test_integers_are_safe_as_divisors():
    assert compare("R.floor_divide(a, b)", "R.floor_divide(a, b)", "99 int32", "99 int32")


def test_sizes_and_seeds_decide_the_inputs():
    mod = expression("a", "n 2*n")

    def draw(seed):
        return [case.arguments[0] for case in generate(mod, "main", seed, {"n": 4})]

    assert {array.shape for array in draw(0)} == {(4, 8)}
    assert np.array_equal(draw(0), draw(0))
    assert not np.array_equal(draw(0), draw(1))


def test_a_crash_is_reported():
    crashing = packed(lambda x: signal.raise_signal(signal.SIGSEGV))
    result = check_equivalent(module("def main(x: V): return x"), crashing)
    assert str(result) == "failed in `main`: `after` crashed with SIGSEGV"


def test_a_hang_is_reported():
    hanging = packed(lambda x: time.sleep(1000))
    result = check_equivalent(hanging, hanging, timeout=0.5)
    assert result.verdict == "failed"
    assert "more than 0.5 seconds" in result.explanation


def test_a_module_that_cannot_be_built_is_reported():
    mod = module("def main(x: VAGUE): return R.exp(x)")
    result = check_equivalent(mod, mod)
    assert result.verdict == "failed"
    assert result.explanation.startswith("building `before` raised ValueError")


def test_a_random_module_is_not_blamed_on_the_change():
    mod = packed(lambda x: tvm.runtime.tensor(np.random.default_rng().random(4, "float32")))
    assert "from one run to the next" in check_equivalent(mod, mod).explanation


def test_threads_work_after_the_caller_has_used_them():
    mod = expression("R.exp(a)", "256 256")
    tvm.get_global_func("runtime.config_threadpool")(0, 2)
    run(build(mod), arguments(mod))
    assert check_equivalent(mod, mod, schedule=True, timeout=60)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"inputs": []}, ValueError, "takes 1 arguments"),
        ({"inputs": np.ones(4)}, TypeError, "must be a list"),
        ({"inputs": {"mian": []}}, ValueError, "public functions are"),
        ({"sizes": {"k": 3}}, ValueError, "symbolic sizes"),
        ({"sizes": {"n": -1}}, TypeError, "from 0 up"),
        ({"rtol": -1}, ValueError, "rtol"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"schedule": "yes"}, TypeError, "schedule"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        compare("a", "a", "n", **options)


ZEROS = 'R.const([0.0] * 8, "float32")'


@pytest.mark.parametrize(
    ("first", "second", "shape", "tolerance", "finding"),
    [
        (f"R.where(R.isnan(a), {ZEROS}, a)", "R.maximum(a, a)", "8", 0, "different.* nan after"),
        (f"R.where(R.isinf(a), {ZEROS}, a)", "R.maximum(a, a)", "8", 0, "different.*inf after"),
        (f"a + {ZEROS}", "R.maximum(a, a)", "8", 0, "different.* -0.0 after"),
        ("R.nn.softmax(R.sin(a))", "R.nn.softmax(R.cos(a))", "50000", 1e-4, "below the tolerance"),
        (
            "R.strided_slice(a, [0], [9000000], [9900000])",
            "R.strided_slice(-a, [0], [9000000], [9900000])",
            "n",
            0,
            "was empty",
        ),
        ("R.sin(a) > R.const(2.0)", "R.cos(a) > R.const(2.0)", "8", 0, "was constant"),
        ("R.zeros_like(a)", "R.zeros_like(a)", "8", 0, "^equal"),
        ("R.tuple(R.sin(a), R.sin(a))", None, "8", 0, "share storage"),
    ],
)
def test_what_proves_nothing_and_what_ordinary_values_miss(
    first, second, shape, tolerance, finding
):
    before = expression(first, shape)
    after = (
        relax_cse.EliminateCommonSubexpr()(before) if second is None else expression(second, shape)
    )
    assert re.search(finding, str(check_equivalent(before, after, rtol=tolerance, atol=tolerance)))


@pytest.mark.parametrize(
    ("before", "after", "types"),
    [
        ("R.exp(a) > R.abs(b)", "R.exp(a) >= R.abs(b)", ["8", "8"]),
        ("a < b", "a <= b", ["1", "1"]),
        ("a > R.const(0.3)", "a >= R.const(0.3)", ["3"]),
        ("a > R.const(777)", "a > R.const(778)", ["4 int32"]),
        ('a.astype("int16").astype("int32")', "R.maximum(a, a)", ["8 int32"]),
        ('a.astype("float32").astype("int64")', "R.maximum(a, a)", ["2 int64"]),
        ("R.sum(R.strided_slice(a, [0], [0], [32]))", "R.sum(a)", ["n"]),
        ("R.sum(R.strided_slice(a, [1], [0], [5000]))", "R.sum(a)", ["n m"]),
    ],
)
def test_inputs_reach_ties_constants_ends_and_bounds(before, after, types):
    assert compare(before, after, *types).verdict == "different"


def test_no_size_goes_beyond_a_table_that_is_read_unchecked():
    mod = module("""
        def main(x: R.Tensor((n,), "float32"), table: R.Tensor((64,), "float32")):
            return R.take(table, R.arange(n)) + R.sum(R.strided_slice(x, [0], [0], [50000]))
    """)
    assert all(len(case.arguments[0]) <= 64 for _, case in probes([mod], ["main"], {}, 0, {}, True))


def test_offloaded_functions_are_run_as_their_bodies_say():
    def offloaded(code):
        pattern = relax.dpl.is_op("relax.matmul")(relax.dpl.wildcard(), relax.dpl.wildcard())
        mod = expression(code, "4 4", "4 4")
        return relax.transform.FuseOpsByPattern([("other.matmul", pattern)], False, True)(mod)

    before = expression("R.exp(R.matmul(a, b))", "4 4", "4 4")
    assert "Codegen" in offloaded("R.exp(R.matmul(a, b))").script()
    assert check_equivalent(offloaded("R.exp(R.matmul(a, b))"), before)
    assert check_equivalent(before, offloaded("R.exp(R.matmul(b, a))")).verdict == "different"


@pytest.mark.parametrize("compiler", [build, lambda mod: tvm.compile(mod, "llvm")])
def test_a_check_beside_a_thread_that_builds_and_prints(compiler):
    small, done = expression("R.exp(a)", "4"), threading.Event()
    other = expression("R.nn.softmax(a)", "8 64")

    def keep_building():
        while not done.is_set():
            print(compiler(other), file=sys.stderr)

    (thread := threading.Thread(target=keep_building)).start()
    try:
        assert [check_equivalent(small, small, timeout=60).verdict for _ in range(4)] == [
            "equal"
        ] * 4
    finally:
        done.set()
        thread.join()
