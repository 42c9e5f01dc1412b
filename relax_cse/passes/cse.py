"""Common-subexpression elimination.

One walk goes over each function in program order. For each binding:

1. `Classes` gives its leader, the first node that computes the same thing.
2. The walk gives the candidates: the leader's duplicates that are in scope here.
3. It merges into the earliest candidate that no obstacle rules out, or else becomes one itself.

A merge gives the duplicate its replacement's value number. So their users are duplicates in turn,
and one walk finds everything.
"""

import functools
from collections.abc import Callable, Hashable, Iterable

import tvm

from relax_cse.analysis.effects.effects import Effects, is_recomputed
from relax_cse.analysis.numbering.classes import Classes, Fit
from relax_cse.analysis.numbering.values import Values
from relax_cse.ir.graph import ALIAS, CALL, REFERENCES, Node
from relax_cse.ir.program import Program
from relax_cse.ir.walk import ScopedWalk, in_same_function, in_scope, is_reusable, outlasts
from relax_cse.ops.names import exempt_names
from relax_cse.ops.reasons import Obstacle, Reason
from relax_cse.passes.lookalikes import with_lookalikes
from relax_cse.rewrite import decisions
from relax_cse.rewrite.decisions import Verdict
from relax_cse.rewrite.editor import Editor
from relax_cse.support.collector import paused_collector

NAME = "relax_cse.EliminateCommonSubexpr"
RULE = "merge_duplicates"  # what its decisions give as their rule

# Duplicates that stay candidates side by side differ in their types, and there are few in any real
# program. The bound keeps the cost linear in a contrived one.
_MAX_KEPT = 8


def EliminateCommonSubexpr(
    call_only: bool = False, *, exempt: Iterable[str] = ()
) -> tvm.transform.Pass:
    """A pass that binds each duplicate to the earliest equal variable, and uses that one instead.

    Args:
        call_only: Merge only calls, and leave tuples, casts, branches and the rest as they are.
        exempt: Names of ops, packed functions and global functions whose calls never merge.
            The body of such a global function is left alone too.
    """
    if isinstance(call_only, tvm.IRModule):
        raise TypeError("make the pass, then apply it: EliminateCommonSubexpr()(mod)")
    exempted = exempt_names(exempt)

    def transform(mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        with paused_collector():
            return _eliminate(Program(mod, sealed=exempted), bool(call_only), exempted)

    return tvm.transform.module_pass(transform, opt_level=1, name=NAME)


class Eliminator:
    """Decides the merges in one function. The walk's table is keyed by each binding's leader."""

    def __init__(
        self,
        editor: Editor,
        effects: Effects,
        call_only: bool = False,
        reusable: Callable[[Node, Node], bool] = is_reusable,
    ) -> None:
        self._editor, self._edits = editor, editor.edits
        self._graph = graph = editor.edits.graph
        self._effects = effects
        self._call_only = call_only
        self._walk = ScopedWalk(graph, reusable)
        self._values = Values(graph, effects.constant_key)
        self._classes = Classes(self._values)
        self._leaders: dict[Node, Node] = {}  # of the bindings that have a duplicate
        self.verdicts: list[Verdict] = []

    def run(self) -> None:
        leader_of = self._classes.add
        for node in self._nodes():
            leader = leader_of(node)
            if leader is node and node.kind is CALL:
                continue  # by far the most common case: nothing like it has been seen
            if node.binding is None:
                continue
            if node.kind is CALL or not self._call_only:
                if leader is not node:
                    self._visit_duplicate(node, leader)
                elif node.kind is ALIAS:
                    self._visit_alias(node)
            self._visit_export(node)

    def _nodes(self) -> Iterable[Node]:
        """The hook for `ShareWork`, which unifies the symbols of each cast as it passes."""
        return self._walk

    def _visit_duplicate(self, node: Node, leader: Node) -> None:
        self._leaders[node] = leader
        candidates = self._walk.candidates(leader, node)
        if not candidates and leader.binding is not None:
            obstacle = self._effects.barrier(node) or Obstacle(Reason.OUT_OF_SCOPE, leader)
            self.verdicts.append(Verdict(node, leader, obstacle, RULE))
        self._merge_or_offer(node, leader, candidates)

    def _merge_or_offer(self, node: Node, key: Hashable, candidates: list[Node]) -> None:
        """Merge `node` into the earliest candidate that can replace it, or make it one itself."""
        refusals: list[Verdict] = []
        kept = []
        for candidate in candidates:
            obstacle = self._obstacle_from_here_on(candidate, node)
            if obstacle is None:
                kept.append(candidate)
                obstacle = self._obstacle_here_only(candidate, node)
            # The users of `node` were checked against its type, and are not inferred again.
            if obstacle is None and (fit := self._classes.fit(candidate.ty, node.ty)):
                self._merge(node, candidate, fit)
                return
            refusals.append(
                Verdict(node, candidate, obstacle or Obstacle(Reason.TYPE, candidate), RULE)
            )
        self.verdicts += refusals[:1]
        # After a recomputation, reusing the original would keep it alive after all.
        self._walk.offer(key, [node] if is_recomputed(node) else [*kept[:_MAX_KEPT], node])

    def _obstacle_from_here_on(self, candidate: Node, node: Node) -> Obstacle | None:
        """What rules `candidate` out for `node` and for all later duplicates, so that it can go."""
        effects = self._effects
        if node.scope.sealed:
            return Obstacle(Reason.SEALED)
        if node.kind in REFERENCES:  # the two are one object already, whatever is written to it
            return effects.killed(candidate)
        earlier = self._values.source(candidate)
        return (
            effects.barrier(node)
            or effects.result_written(earlier)
            or effects.operand_written(earlier, node)
        )

    def _obstacle_here_only(self, candidate: Node, node: Node) -> Obstacle | None:
        """What rules `candidate` out for `node` alone."""
        if is_recomputed(node):
            return Obstacle(Reason.RECOMPUTED, node)
        if not self._edits.can_replace_in_types(node, candidate):
            return Obstacle(Reason.OUT_OF_SCOPE, candidate)
        if node.kind in REFERENCES:
            return self._effects.killed(node)
        return self._effects.result_written(node)

    def _merge(self, duplicate: Node, replacement: Node, fit: Fit) -> None:
        # The bodies of the duplicate go, and what was decided inside them with them.
        while self.verdicts and self.verdicts[-1].position > duplicate.start:
            self.verdicts.pop()
        self.verdicts.append(Verdict(duplicate, replacement, None, RULE))
        self._values.equate(duplicate, replacement)
        self._editor.forward(duplicate, replacement, takes_type=fit is Fit.RESPELLED)

    # Two kinds of binding need more: exports of a block, and aliases.

    def _visit_export(self, export: Node) -> None:
        """A variable that passes on a block-local value stands for it once the block has ended."""
        source = self._values.source
        for local in self._edits.replacements.get(export, export), source(export):
            if not local.is_block_local or (export.is_block_local and export.scope is local.scope):
                continue
            key = self._leaders.get(local, local)
            candidates = self._walk.candidates(key, export)
            holders = (each for each in candidates if source(each) is source(local))
            if all(outlasts(export, each) for each in holders):
                self._walk.offer(key, [*candidates, export])

    def _visit_alias(self, alias: Node) -> None:
        """An alias repeats another of the same variable, unless either is what a merge leaves.

        Merges leave aliases that are unused wherever their replacement is in scope. Merging those
        in turn would give every second run something to change.
        """
        if alias.scope.sealed:
            return
        named = self._edits.operand(alias.operands[0], alias)

        def counts(node: Node) -> bool:
            user = self._first_users.get(node)
            return user is not None and in_scope(named, user)

        others = self._walk.candidates((ALIAS, named), alias)
        if not others or counts(alias):
            self._merge_or_offer(alias, (ALIAS, named), [*filter(counts, others)])

    @functools.cached_property
    def _first_users(self) -> dict[Node, Node]:
        """The first use of each alias in its own function."""
        return {
            operand: node
            for node in reversed(self._graph.nodes)
            for operand in node.operands
            if operand.kind is ALIAS and in_same_function(operand, node)
        }


def _eliminate(program: Program, call_only: bool, exempt: frozenset[str]) -> tvm.IRModule:
    """Unlike a pass of rules, this runs once, and like TVM's it leaves unused bindings in place."""
    effects = Effects(program, exempt)
    rewritten, count = {}, 0
    for name, graph in program.graphs.items():
        editor = Editor(graph, effects)
        eliminator, edits = Eliminator(editor, effects, call_only), editor.edits
        eliminator.run()
        if decisions.is_recording():
            decisions.publish(
                NAME, name, with_lookalikes(eliminator.verdicts, edits, effects, call_only, RULE)
            )
        if edits.replacements:
            rewritten[program.mod.get_global_var(name)] = editor.written()
            count += len(edits.replacements)
    decisions.publish_rewrites(count)
    return program.with_functions(rewritten)
