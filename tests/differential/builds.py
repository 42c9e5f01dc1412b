"""The properties that take TVM's compiler and virtual machine. Run them in a `Child`.

TVM cannot build every well-formed program, and crashes on some. So each check is a generator of
notes, which says `THEIRS` before it tries an input on TVM alone, and `OURS` once that has worked.
"""

import contextlib

import tvm
import tvm_ffi
from tvm import relax

import relax_cse
from tests.differential import leeway, machine
from tests.differential.oracle import Oracle
from tests.differential.outcome import TRIALS, arguments, difference
from tests.differential.programs import module_of
from tests.support.execute import lowering_for, run_passes

THEIRS, OURS = "theirs", "ours"
_MATCH, _STORE, _CHECK = "vm.builtin.match_shape", 1, 3
_FUSING = ["AnnotateTIROpPattern", "FoldConstant", "FuseOps", "FuseTIR"]
# These may drop or reorder effects and change bits, whatever came before them.
_UNSAFE = {"FoldConstant", "FuseOps"}
# What each pipeline has before TVM's default one, and between its legalising and the rest.
PIPELINES = {
    "default": ([], []),
    "fusing": ([], _FUSING),
    "inplace": (["DataflowUseInplaceCalls"], []),
    "gradient": (["Gradient", "DataflowUseInplaceCalls"], []),
}


def _evaluate(mod):
    executable = machine.link(run_passes(mod, lowering_for(mod)))
    return list(relax.VirtualMachine(executable, tvm.cpu(), "naive")["main"]())


_PASSES = {
    "EliminateCommonSubexpr": relax_cse.EliminateCommonSubexpr(),
    "Optimize": relax_cse.Optimize(evaluator=_evaluate),
}


def against_tvm(plan):
    """The oracle does what TVM's default build does, and so do the results of our passes."""
    mod = module_of(plan)
    yield THEIRS
    _require_stored_sizes(run_passes(mod, lowering_for(mod))["main"].body, set())
    real = _outcomes(mod, lowering_for(mod))
    yield OURS
    for old, new in zip(real, _predicted(mod), strict=True):
        assert (found := difference(old, new)) is None, f"the oracle: {found}"
        assert new.shared == old.shared, f"the oracle shares {new.shared}, not {old.shared}"
    yield "the oracle agrees with TVM"
    _check_passes(mod, lowering_for(mod), real)


def scheduled(plan, may_refuse):
    """`build` agrees with the program as it was written. It may refuse one that TVM does."""
    mod = module_of(plan)
    yield THEIRS if may_refuse else OURS
    # `Optimize` removes much of what would trip TVM, so every other program goes without.
    optimize = len(plan.steps) % 2 == 0 and _PASSES["Optimize"]
    executable = relax_cse.build(machine.copy(mod), optimize=optimize)
    yield OURS
    yield from (f"`build` falls back: {note[:70]}" for note in executable.report.notes)
    # Like the executable, these carry over what one run has written to a constant.
    oracle, watch = Oracle(mod, as_tvm=False), leeway.Schedules()
    for trial in reversed(TRIALS):
        arrays = arguments(mod["main"], trial)
        old = oracle.run(arrays, trial.calls, watch, keep_constants=True)
        new = machine.run(executable, arrays, trial.calls)
        assert (found := difference(old, new, watch.agree)) is None, f"build: {found}"
        assert new.shared <= old.shared, f"build shares {new.shared - old.shared}"
        yield f"runs of `build` compared by {watch.agree.__name__}"
    yield "`build` agrees"


def after_each_stage(plan, pipeline):
    """Our passes keep the results of a module that is anywhere on its way through `pipeline`."""
    mod = module_of(plan)
    stages, (first, middle) = lowering_for(mod), PIPELINES[pipeline]
    cut = stages.index("LegalizeOps") + 1
    stages = [*first, *stages[:cut], *middle, *stages[cut:]]
    expected = None
    # A pipeline that only adds to the front of the default one is tried only there.
    for index, stage in enumerate(first or stages):
        yield THEIRS
        before, mod = mod, run_passes(mod, [stage])
        if tvm_ffi.structural_equal(before, mod):
            continue
        rest = [each for each in stages[max(index + 1, len(first)) :] if each not in _UNSAFE]
        if expected is None or stage in (*first, *_UNSAFE):
            expected = _outcomes(mod, rest)
        relax.analysis.well_formed(mod)
        yield OURS
        with _naming(f"after {stage}"):
            _check_passes(mod, rest, expected)
        yield f"after {stage}"


def _check_passes(mod, lowering, expected):
    for name, transform in _PASSES.items():
        with _naming(name):
            result = transform(mod)
            if result.same_as(mod):
                continue
            relax.analysis.well_formed(result)
            assert transform(result).same_as(result), "a second run changed the module"
            for old, new in zip(expected, _outcomes(result, lowering), strict=True):
                assert (found := difference(old, new)) is None, found
                assert new.shared <= old.shared or name != "Optimize", "outputs share storage"


def _require_stored_sizes(body, lost):
    """TVM may check a size against a slot that only another branch fills, which is garbage."""
    stored = set()
    for value in (binding.value for block in body.blocks for binding in block.bindings):
        if isinstance(value, relax.If):
            for branch in (value.true_branch, value.false_branch):
                lost |= _require_stored_sizes(branch, lost)
        elif isinstance(value, relax.Call) and getattr(value.op, "global_symbol", "") == _MATCH:
            codes = [int(each) for each in value.args[3:-1]]
            for code, slot in zip(codes[::2], codes[1::2], strict=True):
                assert code != _CHECK or slot not in lost, "TVM checks against an empty slot"
                if code == _STORE:
                    stored.add(slot)
    return stored


def _outcomes(mod, lowering):
    lowered = run_passes(mod, lowering)
    return [
        machine.run(machine.link(lowered), arguments(mod["main"], trial), trial.calls)
        for trial in TRIALS
    ]


def _predicted(mod):
    oracle = Oracle(mod)
    return [oracle.run(arguments(mod["main"], trial), trial.calls) for trial in TRIALS]


@contextlib.contextmanager
def _naming(step):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{step}: {error}") from error
