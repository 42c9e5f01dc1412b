"""Merges equal private functions, kernels and constants across a module."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relax_cse.analysis import constants
from relax_cse.analysis.call_graph import callees_first, name_of, named_indirectly
from relax_cse.analysis.large_types import with_large_types
from relax_cse.ir.edits import Rewrite
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import Graph, Node
from relax_cse.rewrite.editor import Editor
from relax_cse.rewrite.recipe import Recipe
from relax_cse.rewrite.rewriter import Sweep
from relax_cse.rewrite.rule import step

_ITSELF = tvm.ir.GlobalVar("itself")  # stands for a recursive function's own name, in its key


def MergeDefinitions(*, exempt: Iterable[str] = ()) -> tvm.transform.Pass:
    """A pass that keeps one of each set of equal private functions, kernels and constants."""
    return DEFINITIONS.make(exempt)


@step
def merge_functions(sweep: Sweep) -> None:
    """Keeps one of each set of equal private functions and kernels"""
    program = sweep.program
    candidates = _candidates(sweep)
    if not candidates:
        return
    leaders: dict[Hashable, str] = {}
    renamed: dict[str, Any] = {}
    # Callees first, since functions that call equal functions are equal in turn.
    for name in callees_first(program, candidates):
        if name in candidates:
            function = program.functions[name]
            if name in program.graphs:
                editor = Editor(program.graphs[name])
                _rename(editor, renamed, itself=name)
                function = editor.written()
            leader = leaders.setdefault(tvm_ffi.StructuralKey(function), name)
            if leader != name and sweep.admit(name):
                renamed[name] = program.mod.get_global_var(leader)
    for rewriter in sweep.rewriters.values():
        _rename(rewriter.editor, renamed)
    sweep.removed = set(renamed)


def _candidates(sweep: Sweep) -> set[str]:
    """The private functions that are of a size with another, and whose every use can change."""
    program = sweep.program
    sizes = {
        name: (len(function.params), name in program.graphs and len(program.graphs[name].steps))
        for name, function in program.functions.items()
        if type(function) is not relax.ExternFunc and not sweep.is_public(name)
    }
    counts = Counter(sizes.values())
    found = {name for name, size in sizes.items() if counts[size] > 1} - sweep.analysis.exempt
    found -= named_indirectly(program) if found else set()
    return {n for n in found if n not in program.graphs or _is_comparable(program.graphs[n], sweep)}


def _is_comparable(graph: Graph, sweep: Sweep) -> bool:
    """TVM follows each path in a type, and ignores a constant's device and any writes to it."""
    if with_large_types(graph):
        return False
    tensors = (node.expr.value for node in _constants(graph))
    is_written = sweep.analysis.effects.is_written_constant
    is_exempt = graph.root.expr.attrs.get("relax_cse.exempt")
    return not is_exempt and all(constants.is_readable(t) and not is_written(t) for t in tensors)


def _rename(editor: Editor, renamed: dict[str, Any], itself: str | None = None) -> None:
    for mention in editor.edits.graph.globals:
        name = name_of(mention)
        if type(mention.expr) is tvm.ir.GlobalVar and (name == itself or name in renamed):
            editor.replace(mention, Rewrite.to(renamed.get(name, _ITSELF)))


@step
def merge_constants(sweep: Sweep) -> None:
    """Makes equal constants one tensor"""
    key_of = sweep.analysis.effects.constant_key
    leaders: dict[Hashable, Any] = {}
    for rewriter in sweep.rewriters.values():
        for node in _constants(rewriter.graph):
            tensor = node.expr.value
            if tensor.ndim and node.ty.vdevice is None and not node.scope.sealed:
                leader = leaders.setdefault(key_of(tensor), node.expr)
                if handle(leader.value) != handle(tensor) and rewriter.admit(node):
                    rewriter.editor.replace(node, Rewrite.to(leader))


def _constants(graph: Graph) -> Iterator[Node]:
    return (node for node in graph.literals if node.is_tensor_constant)


DEFINITIONS = Recipe("MergeDefinitions", [merge_functions, merge_constants])
