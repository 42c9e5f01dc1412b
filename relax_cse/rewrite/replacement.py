"""The one checked replacement: all that must hold before a binding takes what a rule has given.

The rule vouches that the two are equal as values. They must also have one type, the new one must
name only what is in scope, no write may have come between the values that the rule has seen, and
nothing may be able to tell that storage is shared in another way.
"""

import bisect
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import tvm
from tvm import relax

from relax_cse.analysis import types
from relax_cse.analysis.effects.outputs import holds
from relax_cse.analysis.effects.views import may_become_constant
from relax_cse.ir import ffi
from relax_cse.ir.edits import Rewrite
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import CALL, IF, LITERAL, Body, Node
from relax_cse.ir.walk import in_same_function, may_name, outlasts, sees_symbols
from relax_cse.ops.facts import facts_of
from relax_cse.ops.reasons import Obstacle, Reason
from relax_cse.rewrite.context import Context
from relax_cse.rewrite.patterns.equation import Several
from relax_cse.rewrite.proposal import Proposal


class Refusal(NamedTuple):
    """Why a binding may not take what a rule has given."""

    earlier: Node | None  # the variable that was offered, or None for a new expression
    obstacle: Obstacle


# The nodes to match next, if the rewrite was made; or a refusal; or None for no change.
Outcome = list[Node] | Refusal | None


class Replacer:
    """Checks what a pattern rule has returned, and commits it to the draft or refuses it.

    `_obstacles` lists the checks. An `if` has its own, in `_rebranch`.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._draft = context.draft
        self._rewriter = context.rewriter
        self._effects = context.effects
        self._builder = relax.BlockBuilder()

    def replace(self, node: Node, result: relax.Expr | Several) -> Outcome:
        if node.kind is IF:
            return self._rebranch(node, result)
        if isinstance(result, Several):
            return self._replace_several(result)
        if (new := self._proposed(node, result)) is None:
            return None
        earlier = new.root if new.is_variable else None
        if obstacle := next(filter(None, self._obstacles(node, new)), None):
            is_output = obstacle.reason is Reason.OUTPUT
            if is_output and earlier and self._is_worth_a_copy(node, earlier):
                return self.replace(node, self._rewriter.copy(earlier.ty, earlier.var))
            return Refusal(earlier, obstacle)
        if not self._rewriter.admit(node, earlier):
            return None
        return self._commit(node, new)

    def _proposed(
        self, node: Node, result: relax.Expr, earlier: Proposal | None = None
    ) -> Proposal | None:
        """None if it would change nothing, or lose a cast."""
        new = Proposal(result, node, self._draft, self._builder, earlier)
        if types.contradicts(new.type, node.expr.ty):
            raise TypeError(f"it changes a type from {node.expr.ty} to {new.type}")
        if new.is_variable:
            return new if node.pattern is None else None
        return None if ffi.structural_equal(new.root.expr, self._draft.expr(node)) else new

    def _replace_several(self, result: Several) -> Outcome:
        """All or none. The driver meets the later bindings again, but not what is new in them."""
        site, proposals, last = self._context.site, {}, None
        for node, value in result.values.items():
            if (new := self._proposed(node, value, last)) is not None:
                proposals[node] = last = new
        for node, new in proposals.items():
            if obstacle := self._is_too_early(site, new) or next(
                filter(None, self._obstacles(node, new)), None
            ):
                return Refusal(None, obstacle)
        if not proposals or not self._rewriter.admit(site):
            return None
        made = {node: self._commit(node, new) for node, new in proposals.items()}
        for node in made.keys() - {site}:
            self._draft.edits.inserted.setdefault(node, []).extend(proposals[node].inner)
        return made.get(site, [])

    def _is_too_early(self, site: Node, new: Proposal) -> Obstacle | None:
        """Work of a later binding may now be done at the site, ahead of any write or check."""
        for later in (seen for seen in self._context.seen if seen.position > site.position):
            for value in self._named_by(later):
                if write := self._effects.clobbered(value, site, later):
                    return write
        may_fault = (facts_of(each.op).divides or facts_of(each.op).indexes for each in new.nodes)
        if any(may_fault):
            end = max(seen.position for seen in self._context.seen)
            steps = self._draft.graph.steps[site.position : end]
            must_run = self._rewriter.analysis.liveness.must_run
            checks = (each for each in steps if isinstance(each, Node) and must_run(each))
            return next((Obstacle(Reason.CHECKS, check) for check in checks), None)
        return None

    def _obstacles(self, node: Node, new: Proposal) -> Iterator[Obstacle | None]:
        yield self._changes_type(node, new)
        yield self._changes_effects(node, new)
        yield self._is_out_of_scope(node, new)
        yield self._is_stale(node, new)
        yield self._changes_sharing(node, new)  # last, since it takes its answer as final

    def _changes_type(self, node: Node, new: Proposal) -> Obstacle | None:
        """The users of `node` were checked against its type, and are not inferred again."""
        wanted = node.ty if node.pattern is None else node.expr.ty
        if types.can_stand_for(new.type, wanted) or self._is_slice_for_ops(node, new):
            is_named = new.is_variable and not self._draft.edits.can_replace_in_types(
                node, new.root
            )
            return Obstacle(Reason.OUT_OF_SCOPE, new.root) if is_named else None
        return Obstacle(Reason.TYPE, new.root if new.is_variable else node)

    def _is_slice_for_ops(self, node: Node, new: Proposal) -> bool:
        """TVM types a whole slice of `n` as `min(end, n)`, and cannot tell that this is `n`.

        It accepts either type as the operand of an op, but not in a tuple, an alias or a result.
        """
        if node.op != "relax.strided_slice" or not new.is_variable or outlasts(node, new.root):
            return False
        users = self._draft.users
        return all(
            self._effects.calls.is_plain(call.op) and in_same_function(call, node)
            for user in users(node)
            for call in ((users(user) or [user]) if user.binding is None else [user])
        )

    def _changes_effects(self, node: Node, new: Proposal) -> Obstacle | None:
        must_run = self._rewriter.analysis.liveness.must_run
        if node.pattern is None and must_run(self._draft.value(node)):
            return Obstacle(Reason.CHECKS, node)
        for each in new.nodes:
            if (barrier := self._effects.barrier(each)) and not self._is_vouched_for(each):
                return barrier
            if each.is_tensor_constant and self._effects.may_be_pooled(each.expr.ty):
                return Obstacle(Reason.CONSTANT_WRITTEN, node)
        return None

    def _is_vouched_for(self, call: Node) -> bool:
        """A rule that calls an undeclared packed function as pure says that it only computes."""
        if call.op not in ("relax.call_dps_packed", "relax.call_pure_packed"):
            return False
        effect = self._effects.calls.effect(call)
        return effect.barrier is Reason.UNKNOWN and not effect.leaks

    def _is_out_of_scope(self, node: Node, new: Proposal) -> Obstacle | None:
        graph = self._draft.graph
        for leaf in new.leaves:
            if not may_name(graph, leaf, node):
                return Obstacle(Reason.OUT_OF_SCOPE, leaf)
        for var in new.mentions:
            if bound := graph.variables.get(var):
                is_known = may_name(graph, bound, node)
            else:
                is_known = any(sees_symbols(each, node) for each in graph.definers.get(var, ()))
            if not is_known:
                return Obstacle(Reason.OUT_OF_SCOPE, bound or node)
        return None

    def _is_stale(self, node: Node, new: Proposal) -> Obstacle | None:
        """Whether the rule has taken values from different times to be of one."""
        if not self._effects.has_writes(node):
            return None
        seen = self._context.seen
        shown = {*seen, *(each for user in (node, *seen) for each in self._named_by(user))}
        # Of a variable that it has kept from some other call, there is no telling what it knows.
        kept = (
            self._effects.clobbered(None, each, node) for each in new.leaves if each not in shown
        )
        return next(filter(None, (*map(self._context.clobbered, seen), *kept)), None)

    def _changes_sharing(self, node: Node, new: Proposal) -> Obstacle | None:
        effects, calls = self._effects, self._effects.calls
        outputs = self._rewriter.outputs(node)
        if not effects.has_writes(node) and not (outputs and outputs.is_returned(node)):
            if outputs:
                outputs.take(node, new.root.definition)
            return None
        held, opened = [new.root], set()
        for each in held:  # which grows
            if each in new.nodes and each not in opened:
                opened.add(each)
                held += () if self._is_vouched_for(each) else holds(each, calls)
        old = [
            each
            for each in held
            if each not in new.nodes or each.kind is LITERAL or may_become_constant(each)
        ]
        is_fresh = not old and len({*held}) == len(held)
        # A new value that it holds counts too. No write is on record for that, so a later rewrite
        # would be free to put an old one in its place.
        if effects.has_writes(node) and (
            old or len(held) > 1 or holds(node, calls) or holds(self._draft.value(node), calls)
        ):
            found = (effects.result_written(each, node) for each in (node, *old))
            if written := next(filter(None, found), None):
                return written
        if outputs:
            if is_fresh:
                outputs.take(node, new.root)
            elif not outputs.share(node, new.root):
                return Obstacle(Reason.OUTPUT, node)
        return None

    def _is_worth_a_copy(self, node: Node, source: Node) -> bool:
        """A round trip costs more than a copy does."""
        is_direct = source in self._named_by(node)
        return not is_direct and self._rewriter.copying_op(source.ty) is not None

    def _named_by(self, node: Node) -> list[Node]:
        operands = self._draft.edits.operands
        return [
            f for each in operands(node) for f in (operands(each) if each.var is None else [each])
        ]

    def _commit(self, node: Node, new: Proposal) -> list[Node]:
        if new.is_variable:
            self._draft.replace(node, new.root)
            return []
        self._draft.rebind(node, new.root, new.inner)
        for var in new.mentions:
            self._draft.edits.new_users_by_type.setdefault(var, []).extend((node, *new.inner))
        made = self._rewriter.analysis.program.new_kernels
        for each in new.nodes:
            if type(each.expr) is tvm.ir.GlobalVar and each.expr.name_hint in made:
                self._rewriter.kernels[each.expr] = made[each.expr.name_hint]
        return [*new.inner, node]

    # An `if` may become one of its branches, or an `if` on the same branches.

    def _rebranch(self, node: Node, result: Any) -> Outcome:
        bodies = {handle(body.original): body for body in node.bodies}
        if body := bodies.get(handle(result)):
            rewrite, obstacle = Rewrite((), lambda _, seq: seq, [body]), self._splices(node, body)
        elif type(result) is relax.If and {*map(handle, ffi.branches(result))} == bodies.keys():
            new = Proposal(result.cond, node, self._draft, self._builder)
            if not new.is_variable:
                raise TypeError("the condition of an `if` must be a variable")
            order = [bodies[handle(each)] for each in ffi.branches(result)]
            rewrite = Rewrite([new.root], lambda ty, *parts: ffi.typed(relax.If(*parts), ty), order)
            obstacle = self._is_out_of_scope(node, new) or self._is_stale(node, new)
        else:
            raise TypeError("an `if` can only become one of its branches, or an `if` on the two")
        if obstacle:
            return Refusal(None, obstacle)
        if not self._rewriter.admit(node):
            return None
        self._draft.edits.rewrites[node] = rewrite
        if body:
            self._draft.results[node] = body.result.operands[0]
        return []

    def _splices(self, node: Node, body: Body) -> Obstacle | None:
        """What would be otherwise outside the branch than in it."""
        if node.pattern is not None:
            return Obstacle(Reason.CHECKS, node)
        graph, tied = self._draft.graph, self._tied_to_branch
        first, last = (
            bisect.bisect(tied, end, key=_position) for end in (node.start, node.position)
        )
        for each in tied[first:last]:
            if not body.scope.start < each.position < body.scope.end:
                continue
            # A cast after the `if` would check the symbol that it now defines anew.
            for symbol in graph.defined_symbols.get(each, ()):
                if graph.definers[symbol][-1].position > node.position:
                    return Obstacle(Reason.CHECKS, graph.definers[symbol][-1])
            if each.pattern is None:
                return self._effects.result_written(each) or Obstacle(Reason.OUTPUT, each)
        # The result of an `if` has a register of its own, and an alias has not.
        result = body.result.operands[0]
        return (
            self._effects.killed(node)
            or self._effects.killed(result, node)
            or next(filter(None, map(self._context.clobbered, self._context.seen)), None)
        )

    @functools.cached_property
    def _tied_to_branch(self) -> list[Node]:
        """The casts whose symbols have namesakes, and the copies that it matters are no views."""
        graph, effects = self._draft.graph, self._effects

        def is_tied(node: Node) -> bool:
            if node.pattern is not None:
                return any(len(graph.definers[s]) > 1 for s in graph.defined_symbols.get(node, ()))
            if node.kind is not CALL or not node.is_block_local or not effects.calls.may_view(node):
                return False
            return bool(effects.result_written(node)) or self._rewriter.is_returned(node)

        return [*filter(is_tied, graph.nodes)]


def _position(node: Node) -> int:
    return node.position
