"""CSE with the freedoms that a drop-in pass does not have, and with each merge weighed."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import tvm
from tvm import relax

from relax_cse.analysis import casts
from relax_cse.analysis.cost import CHEAP
from relax_cse.ir import ffi
from relax_cse.ir.edits import Rewrite
from relax_cse.ir.graph import CAST, FIELD, FUNCTION, LITERAL, REFERENCES, TUPLE, Node
from relax_cse.ir.symbols import may_occur_in_types
from relax_cse.ir.walk import in_scope, is_reusable_as_output
from relax_cse.ops.reasons import Obstacle, Reason
from relax_cse.passes.cse import Eliminator
from relax_cse.passes.hoisting import anticipate, hoist
from relax_cse.passes.weighing import Scales
from relax_cse.rewrite.recipe import Recipe
from relax_cse.rewrite.rewriter import Rewriter, Sweep
from relax_cse.rewrite.rule import step


def ShareWork(*, separate_outputs: bool = True, exempt: Iterable[str] = ()) -> tvm.transform.Pass:
    """A pass that computes each value once, wherever that is a gain.

    It merges what `EliminateCommonSubexpr` does, and also across dataflow blocks, across casts to
    different symbols, and out of the two branches of an `if`.
    """
    return SHARING.make(exempt, separate_outputs)


@step
def merge_duplicates(sweep: Sweep) -> None:
    """Binds a duplicate to the earliest equal variable, where that is a gain"""
    for rewriter in sweep.rewriters.values():
        eliminator = _CrossBlockEliminator(rewriter)
        eliminator.run()
        for node, earlier, obstacle, _ in eliminator.verdicts:
            if node and obstacle:
                rewriter.refuse(node, earlier, obstacle)
        _weigh(rewriter)


SHARING = Recipe("ShareWork", [merge_duplicates, hoist, anticipate])


class _CrossBlockEliminator(Eliminator):
    """Also merges across dataflow blocks, and across casts whose symbols must be equal."""

    def __init__(self, rewriter: Rewriter) -> None:
        reusable = functools.partial(is_reusable_as_output, rewriter.graph, rewriter.edits.mentions)
        super().__init__(rewriter.editor, rewriter.effects, reusable=reusable)
        self._rewriter = rewriter

    def _visit_alias(self, alias: Node) -> None:
        """Aliases are left to `EliminateIdentities`, which removes them."""

    def _nodes(self) -> Iterator[Node]:
        for node in self._walk:
            if node.kind is CAST and not node.scope.sealed:
                self._unify(node)
            yield node

    def _unify(self, cast: Node) -> None:
        """Where `cast` gives a new name to a size that has one, keep to the old name."""
        key = CAST, self._values.source(self._values.source(cast.operands[0]).definition)
        earlier = self._walk.candidates(key, cast)
        if not earlier:
            self._walk.offer(key, [cast])
        fresh = self._graph.defined_symbols.get(cast, [])
        if not fresh or not all(self._can_rename(symbol, cast) for symbol in fresh):
            return
        for known in earlier if casts.loses_type(cast.operands[0]) else (*cast.operands, *earlier):
            sizes = casts.match([cast.pattern], [known.ty], fresh) or {}
            if sizes and self._can_spell(cast, sizes.values()) and self._rewriter.admit(cast):
                for symbol, size in sizes.items():
                    size = ffi.substitute(size, self._edits.symbols)
                    self._editor.replace_symbol(symbol, size)
                    if isinstance(size, relax.Var):
                        self._values.symbols[symbol] = size
                return

    def _can_spell(self, cast: Node, sizes: Iterable[tvm.ir.Expr | None]) -> bool:
        """Whether each size is a number or a formula of symbols, which any type may hold.

        With a number in the place of a symbol, lowering may find that a copy can be a view.
        """
        for size in sizes:
            if size is None or str(size.ty.dtype) != "int64":
                return False
            if not self._graph.variables.keys().isdisjoint(ffi.variables(size)):
                return False
            if not isinstance(size, relax.Var) and self._effects.writes_tensors(cast):
                return False
        return True

    def _can_rename(self, symbol: int, cast: Node) -> bool:
        is_unique = len(self._graph.definers[symbol]) == 1
        return is_unique and self._edits.is_only_named_in_body(symbol, cast)


def _weigh(rewriter: Rewriter) -> None:
    """Take back the merges that are no gain. Later ones go first, since they decide what is used.

    A duplicate that stays still equals its original, so the merges that rest on that hold.
    """
    editor, edits, scales = rewriter.editor, rewriter.edits, Scales(rewriter)
    users: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in (
        edits.graph.backwards(edits.replacements.__contains__) if edits.replacements else ()
    ):
        if original := editor.take_back(node):
            is_used = node in users or may_occur_in_types(node)
            reason = (
                _reason_to_keep(rewriter, scales, node, original, users[node]) if is_used else None
            )
            if reason and not _is_worth_a_copy(rewriter, node, original, reason):
                rewriter.refuse(node, original, Obstacle(reason, node))
            elif rewriter.admit(node, None if reason else original):
                if reason:
                    editor.replace(node, Rewrite([original], rewriter.copy))
                else:
                    editor.forward(node, original)
                if is_used and not in_scope(original, node):
                    editor.make_output(original, original.var.name)
        if node in edits.replacements or node in edits.rewrites:
            continue
        for operand in node.operands:
            # An inline tuple only lists the arguments of its user.
            is_list = node.kind is TUPLE and node.var is None
            users[operand] += users[node][:2] if is_list else [node]


def _reason_to_keep(
    rewriter: Rewriter, scales: Scales, node: Node, replacement: Node, users: list[Node]
) -> Reason | None:
    if node.kind in REFERENCES:
        return None if _can_share_contents(rewriter, node, replacement) else Reason.OUTPUT
    if reason := scales.reason_to_keep(node, replacement, users):
        return reason
    outputs = rewriter.outputs(node)
    return Reason.OUTPUT if outputs and not outputs.share(node, replacement) else None


def _can_share_contents(rewriter: Rewriter, node: Node, replacement: Node) -> bool:
    """Two references may hold duplicates, not one object. Merging them merges those, in pairs."""
    outputs, captures = rewriter.outputs(node), rewriter.graph.captures
    pending, seen, merged = [(node, replacement)], set(), rewriter.edits.replacements
    while outputs and pending:
        own, other = pair = tuple(each.definition for each in pending.pop())
        if own is other or own.kind is LITERAL or pair in seen:
            continue
        seen.add(pair)
        if own.kind is FUNCTION:
            ours, theirs = (
                {each.definition for each in captures(x) if each.definition.kind is not LITERAL}
                for x in (own, other)
            )
            # Of two duplicates that it holds, it may return the one where `own` returns the other.
            if ours - theirs or len({merged.get(each, each) for each in theirs}) < len(theirs):
                return False
        elif own.kind is other.kind in (TUPLE, FIELD):
            if own.kind is TUPLE or outputs.is_returned(own):
                pending += zip(own.operands, other.operands, strict=True)
        elif not outputs.share(own, other):
            return False
    return True


def _is_worth_a_copy(rewriter: Rewriter, node: Node, replacement: Node, reason: Reason) -> bool:
    is_costly = rewriter.analysis.costs.work(node) not in CHEAP and node.pattern is None
    is_wanted = reason is Reason.OUTPUT and is_costly and not casts.loses_type(replacement)
    return is_wanted and rewriter.copying_op(node.ty) is not None
