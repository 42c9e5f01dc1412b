"""Checks of any of our passes against a listing."""

import re

import tvm
import tvm_ffi
from tvm import relax

import relax_cse
from tests.support.execute import bits, execute, sample_inputs
from tests.support.script import module


def run(transform, mod):
    """Apply a pass, check what must always hold, and return the result with the decisions."""
    snapshot = tvm.ir.save_json(mod)
    with relax_cse.record_decisions() as decisions:
        result = transform(mod)
    assert tvm.ir.save_json(mod) == snapshot, "the input was mutated"
    relax.analysis.well_formed(result)
    assert transform(result).same_as(result), "a second run changed the module"
    return result, decisions


def expect(transform, listing, runs=False):
    """In `listing`, a line `old  #> new` changes, `old  #-` goes, and `#+ new` appears.

    With `runs`, both modules are also built, and must give the same bits.
    """
    before = module(re.sub(r"  #[>-].*", "", listing))
    text = re.sub(r"(?m)^( *).*  #> ", r"\1", re.sub(r"(?m)^.*  #-\n", "", listing))
    expected = module(text.replace("#+ ", ""))
    result, decisions = run(transform, before)
    tvm.ir.assert_structural_equal(result, expected)
    assert not tvm_ffi.structural_equal(result, before)
    if runs:
        assert_same_bits(before, result)
    return decisions


def expect_kept(transform, source, *reasons):
    """The pass changes nothing, and gives exactly these reasons."""
    mod = module(source)
    result, decisions = run(transform, mod)
    assert result.same_as(mod), result.script()
    assert tuple(decision.reason for decision in decisions) == reasons
    return decisions


def assert_same_bits(before, after, inputs=None):
    inputs = inputs or sample_inputs(before["main"])
    expected = bits(execute(before, inputs))
    assert any(expected), "the module never ran to its end"
    assert bits(execute(after, inputs)) == expected
