"""The safety checks on a rewrite, and the loop that makes a pass of rules."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import tvm

from relax_cse.analysis import types
from relax_cse.analysis.effects.outputs import Outputs
from relax_cse.analysis.module import Analysis, analyse, sharing_analyses
from relax_cse.ir import ffi
from relax_cse.ir.edits import Edits, Rewrite
from relax_cse.ir.graph import CALL, Graph, Node
from relax_cse.ir.program import paused_collector
from relax_cse.ir.walk import in_same_function, in_scope
from relax_cse.ir.write import write
from relax_cse.ops.reasons import Obstacle, Reason
from relax_cse.rewrite import decisions
from relax_cse.support.arguments import names

PREFIX = "relax_cse."


class Rewriter:
    """One function under one rule."""

    def __init__(self, graph: Graph, analysis: Analysis, separate_outputs: bool) -> None:
        self.graph = graph
        self.analysis = analysis
        self.effects = analysis.effects
        self.edits = Edits(graph)
        self.verdicts: list[decisions.Verdict] = []
        self._separate_outputs = separate_outputs
        self._outputs: dict[Node, Outputs] = {}

    def calls(self, ops: Container[str | None]) -> Iterator[Node]:
        """The calls of `ops` that may be rewritten, in program order."""
        return (node for node in self.graph.nodes if node.op in ops and self.is_open(node))

    def is_open(self, node: Node) -> bool:
        """Whether `node` is a plain binding, which a rule may see through or change."""
        if node.binding is None or node.scope.sealed or node.pattern is not None:
            return False
        return node.kind is not CALL or self.effects.barrier(node) is None

    def operand(self, node: Node, index: int = 0) -> Node:
        return self.edits.operand(node.operands[index], node)

    def producer(self, node: Node, ops: Container[str | None], index: int = 0) -> Node | None:
        """The call of one of `ops` that makes an operand of `node`, if there is one to be seen."""
        operand = self.operand(node, index)
        definition = operand.definition
        if definition.op not in ops or not in_same_function(definition, node):
            return None
        is_seen = definition is operand or types.are_identical(definition.ty, operand.ty)
        is_intact = (
            is_seen and self.is_open(definition) and not self.effects.result_written(definition)
        )
        return definition if is_intact else None

    def outputs(self, node: Node) -> Outputs | None:
        """Those of the function around `node`, unless they may come to share storage."""
        function = self.graph.function_around(node)
        # A caller within the module may rely on their being separate, whatever the user allows.
        if not self._separate_outputs and function not in self.effects.called:
            return None
        if function not in self._outputs:
            self._outputs[function] = Outputs(function, self.effects.calls)
        return self._outputs[function]

    def obstacle(self, node: Node, source: Node, reader: Node) -> Obstacle | None:
        """Why `node` may not use the storage of `source`, which is read at `reader`.

        If there is no reason, it is taken to do so from here on.
        """
        if not in_scope(source, node):
            return Obstacle(Reason.OUT_OF_SCOPE, source)
        written = self.effects.result_written(node) or self.effects.result_written(source, reader)
        if written is None and (outputs := self.outputs(node)) and not outputs.share(node, source):
            return Obstacle(Reason.OUTPUT, node)
        return written

    def forward(self, node: Node, source: Node, reader: Node | None = None) -> None:
        """Replace the call `node` by `source`, which had the same bits when `reader` read it."""
        if source.var is None:
            return  # lowering treats an inline constant differently, so it stays where it is
        obstacle = self.obstacle(node, source, reader or node)
        is_round_trip = reader not in (None, node)
        if obstacle is None:
            self.edits.replacements[node] = source
        elif obstacle.reason is Reason.OUTPUT and is_round_trip and self.copy(node, source):
            return
        self.verdicts.append((node, source, obstacle))

    def copy(self, node: Node, source: Node) -> bool:
        """Make `node` a copy of `source`, if that can be written."""
        op = self.copying_op(node.ty)
        if op is not None:
            self.rewrite(node, op, [source, source])
        return op is not None

    def copying_op(self, ty: Any) -> str | None:
        """An op that gives a copy when both its operands are one tensor.

        Relax has no op for a copy, and lowering turns any kernel that only copies into a view.
        """
        dtype = types.dtype_of(ty)
        is_copyable = types.extents(ty) is not None and dtype in _COPYABLE
        if not is_copyable or self.effects.calls.may_be_legalised:
            return None
        return "relax.logical_or" if dtype == "bool" else "relax.maximum"

    def rewrite(self, node: Node, op: str, operands: Sequence[Node], attrs: Any = None) -> None:
        self.edits.rewrites[node] = Rewrite(operands, ffi.call_of(op, attrs, node.expr.span))


_COPYABLE = frozenset(
    """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64
    bfloat16 float16 float32 float64""".split()
)


class Sweep:
    """One module under one rule."""

    def __init__(self, analysis: Analysis, separate_outputs: bool, notes: set[Any]) -> None:
        self.analysis = analysis
        self.program = analysis.program
        self.rewriters = {
            name: Rewriter(graph, analysis, separate_outputs)
            for name, graph in sorted(self.program.graphs.items())
        }
        self.added: dict[tvm.ir.GlobalVar, Any] = {}
        self.removed: set[str] = set()
        self.notes = notes  # what the rule has learnt in earlier sweeps of this run
        self.count = 0

    def finish(self) -> tvm.IRModule:
        functions = dict(self.added)
        for name, rewriter in self.rewriters.items():
            edits = rewriter.edits
            if edits and name not in self.removed:
                self.count += len(edits.nodes() - edits.promoted.keys() - edits.hoisted.keys())
                self._drop_orphans(edits)
                functions[self.program.mod.get_global_var(name)] = write(edits)
            edits.rewrites.clear()  # a builder may refer to its rewriter, which makes a cycle
        self.count += len(self.removed)
        return self.program.with_functions(functions, self.removed)

    def _drop_orphans(self, edits: Edits) -> None:
        """A pass clears up what it has made unused, and leaves what was unused before."""
        if edits.replacements or edits.rewrites:
            users = edits.graph.users
            self.analysis.liveness.drop_unused(
                edits, lambda node: node in users or node in edits.replacements
            )


Rule = Callable[[Sweep], None]


def in_each_function(rule: Callable[[Rewriter], None]) -> Rule:
    def apply(sweep: Sweep) -> None:
        for rewriter in sweep.rewriters.values():
            rule(rewriter)

    return apply


def make_pass(
    name: str, rules: Sequence[Rule], exempt: Iterable[str], separate_outputs: bool = True
) -> tvm.transform.Pass:
    """A pass that applies `rules` until none has anything to change, and so is idempotent."""
    exempted = names("exempt", exempt)

    def transform(mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        with paused_collector(), sharing_analyses():
            return _settle(mod, rules, exempted, bool(separate_outputs))

    return tvm.transform.module_pass(transform, opt_level=1, name=PREFIX + name)


def _settle(
    mod: tvm.IRModule, rules: Sequence[Rule], exempt: frozenset[str], separate_outputs: bool
) -> tvm.IRModule:
    quiet: list[Sweep] = []  # those that have seen the module as it is now
    notes: set[Any] = set()
    count = 0
    for rule in itertools.cycle(rules):
        sweep = Sweep(analyse(mod, exempt), separate_outputs, notes)
        known = len(notes)
        rule(sweep)
        before, mod = mod, sweep.finish()
        count += sweep.count
        _publish(sweep, refusals=False)
        quiet = [*quiet, sweep] if mod.same_as(before) and len(notes) == known else []
        if len(quiet) == len(rules):
            break
    for sweep in quiet:
        _publish(sweep, refusals=True)
    decisions.publish_rewrites(count)
    return mod


def _publish(sweep: Sweep, refusals: bool) -> None:
    for name, rewriter in sweep.rewriters.items():
        chosen = [each for each in rewriter.verdicts if (each[2] is not None) == refusals]
        decisions.publish(name, chosen)
