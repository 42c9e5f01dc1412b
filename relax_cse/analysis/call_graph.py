"""Which global functions name which."""

from collections.abc import Iterable

import tvm
from tvm import relax

from relax_cse.ir.ffi import collect
from relax_cse.ir.graph import Node
from relax_cse.ir.program import Program
from relax_cse.support.graphs import post_order


def name_of(mention: Node) -> str:
    """The name in a node of `Graph.globals`."""
    expr = mention.expr
    return str(expr.global_symbol if type(expr) is relax.ExternFunc else expr.name_hint)


def callees_first(program: Program, roots: Iterable[str]) -> list[str]:
    """The functions that `roots` may lead to, each after those that it names, cycles aside."""
    order = post_order(sorted(roots), lambda name: _named_by(program, name))
    return [name for name in order if name in program.functions]


def named_indirectly(program: Program) -> set[str]:
    """The functions with a use that no pass can change: by a string, or in a kernel."""
    found = set()
    for name in program.functions:
        if name in program.graphs:
            mentions = program.graphs[name].globals
            found |= {name_of(each) for each in mentions if type(each.expr) is relax.ExternFunc}
        else:
            found |= {*_named_by(program, name)}
    return found


def _named_by(program: Program, name: str) -> list[str]:
    if (function := program.functions.get(name)) is None:
        return []
    if name in program.graphs:
        return [*map(name_of, program.graphs[name].globals)]
    if type(function) is relax.ExternFunc:
        return [str(function.global_symbol)]
    return [str(var.name_hint) for var in collect(function, tvm.ir.GlobalVar)]
