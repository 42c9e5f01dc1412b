"""Dead-code elimination."""

from collections.abc import Iterable

import tvm
from tvm import relax

from relax_cse.analysis.call_graph import callees_first, name_of
from relax_cse.ops.names import exempt_names
from relax_cse.rewrite.recipe import Recipe
from relax_cse.rewrite.rewriter import Options, Sweep
from relax_cse.rewrite.rule import step
from relax_cse.support.arguments import names


def EliminateDeadCode(
    entry_functions: Iterable[str] | None = None, *, exempt: Iterable[str] = ()
) -> tvm.transform.Pass:
    """A pass that removes unused bindings, and private functions other than `entry_functions`.

    Effects, in-place writes, checks that could fail, and parameters all stay.
    """
    entries = names("entry_functions", entry_functions or ())
    return DEAD_CODE.under(Options(exempt_names(exempt), entry_functions=entries))


@step
def drop_bindings(sweep: Sweep) -> None:
    """Removes a binding that nothing uses, and that has no effect"""
    for rewriter in sweep.rewriters.values():
        for node in sweep.analysis.liveness.unused(rewriter.edits, rewriter.admit):
            rewriter.editor.drop(node)


@step
def drop_functions(sweep: Sweep) -> None:
    """Removes the private functions that no public one leads to"""
    program = sweep.program
    public = {*filter(sweep.is_public, program.functions)}
    named = {
        name_of(mention)
        for name in public & program.graphs.keys()
        for mention in program.graphs[name].globals
    }
    # With no public function, there is no telling what the module is for.
    if public and program.functions.keys() - public - named:
        needed = callees_first(program, public | sweep.analysis.exempt)
        unused = program.functions.keys() - needed
        unused -= {name for name in unused if type(program.functions[name]) is relax.ExternFunc}
        if unused and sweep.admit(min(unused)):  # as one rewrite, since they may name each other
            sweep.removed = unused


DEAD_CODE = Recipe("EliminateDeadCode", [drop_bindings, drop_functions])
