"""Dead-code elimination."""

from collections.abc import Iterable

import tvm
from tvm import relax

from relax_cse.analysis.call_graph import callees_first, name_of
from relax_cse.ir.program import is_public
from relax_cse.rewrite.driver import Sweep, make_pass


def EliminateDeadCode(*, exempt: Iterable[str] = ()) -> tvm.transform.Pass:
    """A pass that removes unused bindings and private functions.

    Effects, in-place writes, checks that could fail, and parameters all stay.
    """
    return make_pass("EliminateDeadCode", [_drop_bindings, _drop_functions], exempt)


def _drop_bindings(sweep: Sweep) -> None:
    for rewriter in sweep.rewriters.values():
        sweep.analysis.liveness.drop_unused(rewriter.edits, lambda _: True)


def _drop_functions(sweep: Sweep) -> None:
    program = sweep.program
    public = {name for name, function in program.functions.items() if is_public(name, function)}
    named = {
        name_of(mention)
        for name in public & program.graphs.keys()
        for mention in program.graphs[name].globals
    }
    # With no public function, there is no telling what the module is for.
    if public and program.functions.keys() - public - named:
        needed = callees_first(program, public | sweep.analysis.exempt)
        sweep.removed = {
            name
            for name in program.functions.keys() - needed
            if type(program.functions[name]) is not relax.ExternFunc
        }
