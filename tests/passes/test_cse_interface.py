"""The pass as a citizen of TVM's pass infrastructure, and its options."""

import concurrent.futures
import gc
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax

import relax_cse
from relax_cse import EliminateCommonSubexpr, Reason
from tests.support.script import check_kept, check_lines, module

NAME = "relax_cse.EliminateCommonSubexpr"
TWINS = """
    def main(x: V):
        a = R.exp(x)
        b = R.exp(x)  #> b = a
        return R.add(a, b)  #> return R.add(a, a)
"""


def changes(transform, **context):
    mod = module(TWINS)
    with tvm.transform.PassContext(**context):
        return not tvm_ffi.structural_equal(tvm.transform.Sequential([transform])(mod), mod)


def test_pass_info():
    transform = EliminateCommonSubexpr()
    assert isinstance(transform, tvm.transform.Pass)
    assert (transform.info.name, transform.info.opt_level) == (NAME, 1)


def test_obeys_the_pass_context():
    assert changes(EliminateCommonSubexpr(), opt_level=1)
    assert not changes(EliminateCommonSubexpr(), opt_level=0)
    assert changes(EliminateCommonSubexpr(), opt_level=0, required_pass=[NAME])
    assert not changes(EliminateCommonSubexpr(), disabled_pass=[NAME])


@pytest.mark.parametrize("allow", [True, False])
def test_obeys_instruments(allow):
    seen = []

    @tvm.instrument.pass_instrument
    class Gate:
        def should_run(self, mod, info):
            return allow or info.name != NAME

        def run_after_pass(self, mod, info):
            seen.append(info.name)

    assert changes(EliminateCommonSubexpr(), instruments=[Gate()]) == allow
    assert seen.count(NAME) == allow


def test_another_pass_can_require_it():
    def identity(required):
        return tvm.transform.module_pass(lambda mod, _: mod, 0, "identity", required)

    assert changes(identity([NAME]))
    assert not changes(identity([]))


def test_exempt_op():
    check_kept(TWINS, Reason.EXEMPT, exempt=["relax.exp"])
    check_lines(TWINS, exempt=["relax.sin"])


def test_exempt_function_keeps_its_body_and_its_calls():
    source = (
        TWINS.replace("main", "helper")
        + """
    def main(x: V):
        c = Module.helper(x)
        d = Module.helper(x)  #> d = c
        return d  #> return c
    """
    )
    check_kept(source, Reason.SEALED, Reason.EXEMPT, exempt=["helper"])
    check_lines(source, exempt=["another"])


@pytest.mark.parametrize("exempt", ["relax.exp", [tvm.ir.Op.get("relax.exp")], None])
def test_exempt_must_list_names(exempt):
    with pytest.raises(TypeError, match="exempt must be a list of names"):
        EliminateCommonSubexpr(exempt=exempt)


def test_module_in_place_of_options():
    with pytest.raises(TypeError, match="make the pass, then apply it"):
        EliminateCommonSubexpr(module(TWINS))


def test_module_without_relax_functions():
    empty = tvm.IRModule({})
    assert EliminateCommonSubexpr()(empty).same_as(empty)


def test_same_output_in_every_process():
    script = """
import sys
sys.modules["torch"] = None  # which TVM would take seconds to import
import relax_cse
from tests.support.random_programs import random_module
for seed in range(40):
    with relax_cse.record_decisions() as decisions:
        print(relax_cse.EliminateCommonSubexpr()(random_module(seed, seed % 2)), *decisions)
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script],
            env={**os.environ, "PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        for seed in "12"
    )
    assert first == second and b"now reuses it" in first


def test_threads_share_a_pass_and_keep_their_own_records():
    transform, mod = EliminateCommonSubexpr(), module(TWINS)

    def count(runs):
        with relax_cse.record_decisions() as decisions:
            for _ in range(runs):
                transform(mod)
        return len(decisions)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, [50, 60, 70, 80])) == [50, 60, 70, 80]
    assert gc.isenabled()


def test_weights_are_released_without_the_cycle_collector():
    def run():
        data = np.ones(4, "float32")
        builder = relax.BlockBuilder()
        with builder.function("main", []):
            weight = relax.const(tvm_ffi.from_dlpack(data))
            builder.emit_func_output([builder.emit(relax.op.exp(weight)) for _ in range(2)])
        return weakref.ref(data), builder.get()

    data, mod = run()
    gc.collect()
    gc.disable()
    try:
        with relax_cse.record_decisions() as decisions:
            transform = EliminateCommonSubexpr()
            transform(mod)
        assert not gc.isenabled() and data() is not None
        del mod
        assert decisions and data() is None
    finally:
        gc.enable()
