"""The bindings of a module by name, read with no help from the package."""

from typing import NamedTuple

import tvm
from tvm import relax


class Entry(NamedTuple):
    binding: object
    value: object
    label: str  # the op, or else the kind of binding
    in_dataflow: bool
    function: str
    owners: tuple  # the names of the ifs and local functions around it


def listing(mod):
    """The generator names each variable differently, and passes keep names."""
    found = {}

    def visit(body, function, owners):
        for block in body.blocks:
            in_dataflow = isinstance(block, relax.DataflowBlock)
            for binding in block.bindings:
                name, value = binding.var.name, binding.value
                found[name] = Entry(
                    binding, value, _label(binding, value), in_dataflow, function, owners
                )
                if isinstance(value, relax.If):
                    visit(value.true_branch, function, (*owners, name))
                    visit(value.false_branch, function, (*owners, name))
                elif isinstance(value, relax.Function):
                    visit(value.body, function, (*owners, name))

    for var, function in mod.functions_items():
        if isinstance(function, relax.Function):
            visit(function.body, var.name_hint, ())
    return found


def _label(binding, value):
    if isinstance(binding, relax.MatchCast):
        return "match_cast"
    if isinstance(value, relax.Call):
        return value.op.name.removeprefix("relax.") if isinstance(value.op, tvm.ir.Op) else "call"
    return "alias" if isinstance(value, relax.Var) else type(value).__name__
