"""One sweep over a module: the edits of each function, and the count of rewrites."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from relax_cse.analysis import types
from relax_cse.analysis.effects.outputs import Outputs
from relax_cse.analysis.module import Analysis
from relax_cse.ir import ffi
from relax_cse.ir.edits import Edits
from relax_cse.ir.graph import CALL, Graph, Node
from relax_cse.ir.program import is_public
from relax_cse.ops.facts import Work, facts_of
from relax_cse.ops.reasons import Obstacle
from relax_cse.rewrite.decisions import Verdict
from relax_cse.rewrite.editor import Editor

_COPYABLE = frozenset(
    """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64
    bfloat16 float16 float32 float64""".split()
)
_allowance: contextvars.ContextVar[Iterator[bool]] = contextvars.ContextVar("relax_cse.allowance")


@contextlib.contextmanager
def limited(count: int | None) -> Iterator[None]:
    """Within the block, passes make just the first `count` rewrites that any outer limit allows."""
    outer = _allowance.get(itertools.repeat(True))
    token = _allowance.set(itertools.islice(outer, count))
    try:
        yield
    finally:
        _allowance.reset(token)


def _is_allowed() -> bool:
    allowance = _allowance.get(None)
    return allowance is None or next(allowance, False)


@dataclass(frozen=True)
class Options:
    exempt: frozenset[str] = frozenset()
    separate_outputs: bool = True
    fast_math: bool = False
    disabled: frozenset[str] = frozenset()  # rules, by name
    entry_functions: frozenset[str] = frozenset()  # private ones that count as public


class Rewriter:
    """One function in one sweep."""

    def __init__(self, graph: Graph, analysis: Analysis, options: Options, rule: str) -> None:
        self.graph = graph
        self.analysis = analysis
        self.options = options
        self.effects = analysis.effects
        self.editor = Editor(graph, analysis.effects)
        self.edits = self.editor.edits
        self.verdicts: list[Verdict] = []
        self.kernels: dict[tvm.ir.GlobalVar, Any] = {}  # the new ones that it now calls
        self.rule = rule  # the one at work
        self._outputs: dict[Node, Outputs] = {}

    def admit(self, node: Node | None, earlier: Node | None = None) -> bool:
        """Every rewrite asks this last of all, and must then be made. It is counted here."""
        if not _is_allowed():
            return False
        self.verdicts.append(Verdict(node, earlier, None, self.rule))
        return True

    def refuse(self, node: Node, earlier: Node | None, obstacle: Obstacle) -> None:
        self.verdicts.append(Verdict(node, earlier, obstacle, self.rule))

    def is_open(self, node: Node) -> bool:
        """Whether `node` is a binding that a rule may see through or change."""
        if node.binding is None or node.scope.sealed:
            return False
        return node.kind is not CALL or not (self.effects.barrier(node) or _mixes_dtypes(node))

    def operand(self, node: Node, index: int = 0) -> Node:
        return self.edits.operand(node.operands[index], node)

    def outputs(self, node: Node) -> Outputs | None:
        """Those of the function around `node`, unless they may come to share storage."""
        function = self.graph.function_around(node)
        # A caller within the module may rely on their being separate, whatever the user allows.
        if not self.options.separate_outputs and function not in self.effects.called:
            return None
        if function not in self._outputs:
            self._outputs[function] = Outputs(function, self.effects.calls)
        return self._outputs[function]

    def is_returned(self, node: Node) -> bool:
        outputs = self.outputs(node)
        return outputs is not None and outputs.is_returned(node)

    def copying_op(self, ty: tvm.ir.Type) -> str | None:
        """An op that gives a copy when both its operands are one tensor.

        Relax has no op for a copy, and lowering turns any kernel that only copies into a view.
        """
        dtype = types.dtype_of(ty)
        is_copyable = types.extents(ty) is not None and dtype in _COPYABLE
        if not is_copyable or self.effects.calls.may_be_legalised:
            return None
        return "relax.logical_or" if dtype == "bool" else "relax.maximum"

    def copy(self, ty: tvm.ir.Type, source: relax.Expr) -> Any:
        return ffi.call_of(self.copying_op(ty) or "")(ty, source, source)


class Sweep:
    """One module under one step, or under one list of patterns."""

    def __init__(self, analysis: Analysis, options: Options, rule: str, notes: set[Any]) -> None:
        self.analysis = analysis
        self.program = analysis.program
        self._options = options
        if missing := sorted(options.entry_functions - self.program.functions.keys()):
            raise ValueError(f"the module has no function `{missing[0]}`, of `entry_functions`")
        self.rewriters = {
            name: Rewriter(graph, analysis, options, rule)
            for name, graph in sorted(self.program.graphs.items())
        }
        self.retyped: dict[str, tvm.ir.GlobalVar] = {}  # the functions with new signatures
        self.removed: set[str] = set()
        self.notes = notes  # what the step has learnt in earlier sweeps of this run
        self._verdicts: dict[str, list[Verdict]] = {}  # on whole functions
        self._rule = rule

    def admit(self, function: str) -> bool:
        """As `Rewriter.admit`, for a change to a function or a kernel as a whole."""
        if not _is_allowed():
            return False
        self._verdicts.setdefault(function, []).append(Verdict(None, rule=self._rule))
        return True

    def is_public(self, name: str) -> bool:
        """Whether the function must stay, with the signature that it has."""
        return name in self._options.entry_functions or is_public(
            name, self.program.functions[name]
        )

    def verdicts(self) -> Iterator[tuple[str, list[Verdict]]]:
        yield from self._verdicts.items()
        for name, rewriter in self.rewriters.items():
            yield name, rewriter.verdicts

    def finish(self) -> tvm.IRModule:
        functions: dict[tvm.ir.GlobalVar, Any] = {}
        for name, rewriter in self.rewriters.items():
            edits = rewriter.edits
            if edits and name not in self.removed:
                self._drop_orphans(edits)
                functions |= rewriter.kernels
                var = (
                    self.retyped[name] if edits.signature else self.program.mod.get_global_var(name)
                )
                functions[var] = rewriter.editor.written()
            edits.rewrites.clear()  # a builder may refer to its rewriter, which makes a cycle
        return self.program.with_functions(functions, {*self.removed, *self.retyped})

    def _drop_orphans(self, edits: Edits) -> None:
        """A pass clears up what it has made unused, and leaves what was unused before."""
        if edits.replacements or edits.rewrites or edits.values:
            new = {node for nodes in edits.inserted.values() for node in nodes}
            orphans = edits.graph.users.keys() | edits.replacements.keys() | new
            edits.dropped.update(self.analysis.liveness.unused(edits, orphans.__contains__))


def _mixes_dtypes(call: Node) -> bool:
    """TVM lets a boolean meet a number, as in `x * mask`, and the laws of neither hold then."""
    if len(call.operands) != 2 or facts_of(call.op).work is not Work.ELEMENTWISE:
        return False
    left, right = (types.dtype_of(each.ty) == "bool" for each in call.operands)
    return left != right
