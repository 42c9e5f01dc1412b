"""Moves work ahead of an `if`, so that it is done once."""

from collections import defaultdict, deque

from relax_cse.analysis import types
from relax_cse.analysis.effects.effects import is_recomputed
from relax_cse.analysis.effects.outputs import is_local_reshape
from relax_cse.analysis.numbering.classes import Classes, Fit
from relax_cse.analysis.numbering.values import Values
from relax_cse.ir.graph import CALL, FUNCTION, IF, REFERENCES, Node, Scope
from relax_cse.ir.symbols import may_occur_in_types
from relax_cse.ops.facts import lookup
from relax_cse.rewrite.rewriter import Rewriter, Sweep
from relax_cse.rewrite.rule import step

_MAX_PARTNERS = 8  # that are remembered of one value, which keeps the cost linear


@step
def hoist(sweep: Sweep) -> None:
    """Moves work that both branches of an `if` do ahead of it"""
    for rewriter in sweep.rewriters.values():
        if owners := _branches(rewriter):
            _Hoister(rewriter, owners).run()


@step
def anticipate(sweep: Sweep) -> None:
    """Moves work that always follows an `if` ahead of it, if a branch does that work too"""
    for rewriter in sweep.rewriters.values():
        if owners := _branches(rewriter):
            _Anticipator(rewriter, owners).run()


def _branches(rewriter: Rewriter) -> dict[Scope, Node]:
    return {
        scope: node
        for scope, node in rewriter.graph.owners.items()
        if node.kind is IF and node.binding is not None and not node.scope.sealed
    }


class _Hoister:
    """Only a branch's own bindings are looked at. They run whenever it does, so none is a guess.

    What leaves an `if` becomes such a binding of the branch around it, and may move on at once.
    """

    def __init__(self, rewriter: Rewriter, owners: dict[Scope, Node]) -> None:
        self._rewriter = rewriter
        self._owners = owners
        self._values = Values(rewriter.graph, rewriter.effects.constant_key)
        self._classes = Classes(self._values)
        self._guards: dict[Scope, Node] = {}  # the first effect or check in each branch
        self._offered: dict[tuple[Scope, Node], Node] = {}  # by true branch and leader
        # For each `if`, bindings of its false branch and their duplicates in the true one.
        self._pairs: defaultdict[Node, dict[Node, Node]] = defaultdict(dict)
        self._paired: dict[Node, Node] = {}  # both of a pair, and the last `if` that they met in
        self._merged: dict[Node, Node] = {}  # the pairs that move

    def run(self) -> None:
        for node in self._rewriter.graph.nodes:
            leader, branch = self._classes.add(node), node.scope.body
            moved = self._move(node) if node in self._pairs else []
            if node.binding is None or branch not in self._owners:
                continue
            if not moved:
                self._visit(node, leader, branch)
            # A closure keeps to the variables that it has captured, so they must stay in its reach.
            elif len(self._rewriter.graph.functions) == 1 or not any(each.bodies for each in moved):
                for each in moved:
                    self._visit(each, self._classes.add_again(each), branch)
            if branch not in self._guards and self._rewriter.analysis.liveness.must_run(node):
                self._guards[branch] = node
        self._merge()
        self._promote()

    def _visit(self, node: Node, leader: Node, branch: Scope) -> None:
        if branch.opposite is None:
            self._offered.setdefault((branch, leader), node)
            return
        partner, owner = self._offered.get((branch.opposite, leader)), self._owners[branch]
        if partner is None or self._paired.get(partner) is owner:
            return
        is_alike = self._classes.fit(partner.ty, node.ty) is Fit.IDENTICAL
        if is_alike and self._can_move(node, branch) and self._can_move(partner, branch.opposite):
            self._values.equate(node, partner)
            self._pairs[owner][node] = partner
            self._paired[node] = self._paired[partner] = owner

    def _can_move(self, node: Node, branch: Scope) -> bool:
        guard = self._guards.get(branch)
        is_guarded = guard is not None and guard.position < node.position
        is_written = self._rewriter.effects.written_in_branch(node, branch)
        return not is_written and self._can_precede(node, self._owners[branch], is_guarded)

    def _can_precede(self, node: Node, owner: Node, is_guarded: bool) -> bool:
        rewriter = self._rewriter
        if node.kind is FUNCTION or node.pattern is not None or is_recomputed(node):
            return False
        if (
            not rewriter.is_open(node)
            or may_occur_in_types(node)
            or rewriter.analysis.liveness.must_run(node)
        ):
            return False
        if any(
            owner.start <= each.position
            and self._paired.get(each) is not owner
            and each.position < node.start
            for each in self._inputs(node)
        ):
            return False
        # A guard may define a symbol that the node names, or be what keeps it from faulting.
        if is_guarded and not self._is_harmless(node):
            return False
        if not self._names_only_outer_symbols(node, owner) or self._would_become_view(node):
            return False
        return not rewriter.effects.result_written(node)

    def _would_become_view(self, node: Node) -> bool:
        """A copy in a branch may be a view outside it, which an output must not turn into."""
        if node.kind is not CALL or not node.is_block_local:
            return False
        return self._rewriter.is_returned(node) and bool(
            self._rewriter.effects.calls.may_view(node)
        )

    def _inputs(self, node: Node) -> list[Node]:
        return [*_named_by(node), *(self._rewriter.graph.captures(node) if node.bodies else ())]

    def _is_harmless(self, node: Node) -> bool:
        if node.kind is not CALL:
            return node.kind is not IF
        facts = lookup(node.op)
        if facts is None or facts.divides or facts.indexes:
            return False
        return all(types.static_extents(each.ty) is not None for each in (node, *_named_by(node)))

    def _names_only_outer_symbols(self, node: Node, owner: Node) -> bool:
        graph, mentions = self._rewriter.graph, self._rewriter.edits.mentions
        for inner in (node, *(graph.inside(node) if node.bodies else ()), *node.operands):
            for var in mentions.of(inner):
                bound = graph.variables.get(var)
                definers = [bound] if bound else graph.definers.get(var, [])
                if any(
                    owner.start <= each.position <= max(owner.position, node.position)
                    for each in definers
                ):
                    return False
        return True

    def _move(self, owner: Node) -> list[Node]:
        """Put the duplicates that are worth it ahead of `owner`, and return them."""
        pairs = self._worthwhile(self._pairs[owner])
        pairs = {node: other for node, other in pairs.items() if self._rewriter.admit(node, other)}
        self._merged |= pairs
        for partner in pairs.values():
            self._rewriter.editor.move_before(partner, owner)
        return sorted(pairs.values(), key=lambda partner: partner.position)

    def _worthwhile(self, pairs: dict[Node, Node]) -> dict[Node, Node]:
        """The pairs that do real work, and those that these need. The rest fuse where they are."""
        users, costs = self._rewriter.graph.users, self._rewriter.analysis.costs
        needed: set[Node] = set()
        chosen = {}
        for node, partner in reversed(pairs.items()):
            is_free = node.kind in REFERENCES or any(
                is_local_reshape(each) or costs.is_free_to_repeat(each, users.get(each, []))
                for each in (node, partner)
            )
            if not is_free or node in needed or partner in needed:
                chosen[node] = partner
                needed.update(self._inputs(partner))
        return dict(reversed(chosen.items()))

    def _merge(self) -> None:
        """A partner that has left one `if` may be the duplicate in the next."""
        edits = self._rewriter.edits
        for node, partner in reversed(self._merged.items()):
            self._rewriter.editor.forward(node, edits.replacements.get(partner, partner))

    def _promote(self) -> None:
        """Make each block-local partner an output of its block, if it is needed beyond it."""
        edits, users = self._rewriter.edits, self._rewriter.graph.users
        # What moves from dataflow blocks forms one block, unless something else comes between.
        broken = {
            owner for partner, owner in edits.hoisted.items() if not partner.scope.is_dataflow
        }
        for node in dict.fromkeys([*edits.hoisted, *edits.replacements]):
            partner = edits.replacements.get(node, node)
            owner = edits.hoisted[partner]
            if partner.is_block_local and (
                owner in broken
                or any(
                    user not in edits.replacements and edits.hoisted.get(user) is not owner
                    for user in _naming(node, users)
                )
            ):
                self._rewriter.editor.make_output(partner, partner.var.name)


class _Anticipator(_Hoister):
    """Partial redundancy. What moves ran on every path already, so no path gains work or a fault.

    Ahead of the `if`, it is available to the duplicate within, which then merges as any other.
    """

    def run(self) -> None:
        rewriter = self._rewriter
        members: defaultdict[Node, deque[Node]] = defaultdict(lambda: deque(maxlen=_MAX_PARTNERS))
        for node in rewriter.graph.nodes:
            leader, body = self._classes.add(node), node.scope.body
            if node.binding is None:
                continue
            for partner in members.get(leader, ()):
                if (owner := self._sibling_around(partner, body)) and self._is_free(
                    node, partner, owner
                ):
                    self._values.equate(node, partner)
                    self._pairs[owner][partner] = node
                    self._paired[node] = owner
                    break
            if body in self._owners and not node.bodies:
                members[leader].append(node)
            if rewriter.analysis.liveness.must_run(node):
                self._guards[body] = node  # here, the latest
        for owner, pairs in self._pairs.items():
            for node in self._worthwhile(pairs).values():
                if rewriter.admit(node):
                    rewriter.editor.move_before(node, owner)
        self._promote()

    def _sibling_around(self, node: Node, body: Scope) -> Node | None:
        """The `if` of `body` that holds `node`."""
        while (owner := self._owners.get(node.scope.body)) and owner.scope.body is not body:
            node = owner
        return owner

    def _is_free(self, node: Node, partner: Node, owner: Node) -> bool:
        effects, guard = self._rewriter.effects, self._guards.get(node.scope.body)
        if partner in self._pairs[owner] or effects.result_written(partner):
            return False
        is_guarded = guard is not None and guard.position >= owner.position
        is_written = effects.written_in_branch(node, owner.bodies[0].scope)
        return not is_written and self._can_precede(node, owner, is_guarded)


def _naming(node: Node, users: dict[Node, list[Node]]) -> list[Node]:
    """The bindings and results in whose values `node` is."""
    found: dict[Node, None] = {}
    pending = [*users.get(node, ())]
    while pending:
        if (user := pending.pop()) not in found:
            found[user] = None
            pending += users.get(user, ()) if user.binding is None else ()
    return [user for user in found if user.binding is not None or user not in users]


def _named_by(node: Node) -> list[Node]:
    """The variables in the value of `node`, its bodies aside."""
    found: dict[Node, None] = {}
    pending = list(node.operands)
    while pending:
        if (operand := pending.pop()) not in found:
            found[operand] = None
            pending += operand.operands if operand.var is None else ()
    return [operand for operand in found if operand.var is not None]
