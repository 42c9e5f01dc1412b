"""Moves work that both branches of an `if` do ahead of it."""

from relax_cse.analysis import types
from relax_cse.analysis.effects import is_recomputed
from relax_cse.analysis.facts import lookup
from relax_cse.analysis.outputs import is_sure_view
from relax_cse.analysis.twins import Fit, Twins
from relax_cse.analysis.values import Values
from relax_cse.ir.graph import CALL, FUNCTION, IF, REFERENCES, Node, Scope
from relax_cse.ir.symbols import may_occur_in_types
from relax_cse.passes.rewriting import Rewriter


def hoist(rewriter: Rewriter) -> None:
    owners = {
        body.scope: node
        for node in rewriter.graph.nodes
        if node.kind is IF and node.binding is not None and not node.scope.sealed
        for body in node.bodies
    }
    if owners:
        _Hoister(rewriter, owners).run()


class _Hoister:
    """Only a branch's own bindings are looked at. They run whenever it does, so none is a guess."""

    def __init__(self, rewriter: Rewriter, owners: dict[Scope, Node]) -> None:
        self._rewriter = rewriter
        self._owners = owners
        self._values = Values(rewriter.graph, rewriter.effects.constant_key)
        self._twins = Twins(self._values)
        self._guards: dict[Scope, Node] = {}  # the first effect or check in each branch
        self._pairs: dict[Node, Node] = {}  # from the false branch, and its twin in the true one
        self._paired: set[Node] = set()

    def run(self) -> None:
        offered: dict[tuple[Scope, Node], Node] = {}
        for node in self._rewriter.graph.nodes:
            leader, branch = self._twins.add(node), node.scope.body
            if node.binding is None or branch not in self._owners:
                continue
            if branch.rival is None:
                offered.setdefault((branch, leader), node)
            elif (twin := offered.get((branch.rival, leader))) and self._can_pair(node, twin):
                self._values.equate(node, twin)
                self._pairs[node] = twin
                self._paired |= {node, twin}
            if branch not in self._guards and self._rewriter.analysis.liveness.must_run(node):
                self._guards[branch] = node
        self._move(self._worthwhile())

    def _can_pair(self, node: Node, twin: Node) -> bool:
        is_alike = twin not in self._paired and self._twins.fit(twin.ty, node.ty) is Fit.IDENTICAL
        return is_alike and self._can_move(node) and self._can_move(twin)

    def _can_move(self, node: Node) -> bool:
        rewriter, effects = self._rewriter, self._rewriter.effects
        owner = self._owners[node.scope.body]
        if node.kind is FUNCTION or not rewriter.is_open(node) or is_recomputed(node):
            return False
        if may_occur_in_types(node) or rewriter.analysis.liveness.must_run(node):
            return False
        inputs = [*_named_by(node), *(rewriter.graph.captures(node) if node.bodies else ())]
        if any(
            owner.start <= each.position < owner.position and each not in self._paired
            for each in inputs
        ):
            return False
        guard = self._guards.get(node.scope.body)
        # A guard may define a symbol that the node names, or be what keeps it from faulting.
        if guard is not None and guard.position < node.position and not self._is_harmless(node):
            return False
        if not self._names_only_outer_symbols(node, owner):
            return False
        return not effects.result_written(node) and not effects.written_in_branch(node)

    def _is_harmless(self, node: Node) -> bool:
        if node.kind is not CALL:
            return node.kind is not IF
        facts = lookup(node.op or "")
        if facts is None or facts.divides or facts.indexes:
            return False
        return all(types.static_extents(each.ty) is not None for each in (node, *_named_by(node)))

    def _names_only_outer_symbols(self, node: Node, owner: Node) -> bool:
        graph, mentions = self._rewriter.graph, self._rewriter.edits.mentions
        for inner in (node, *(graph.inside(node) if node.bodies else ()), *node.operands):
            for var in mentions.of(inner):
                bound = graph.variables.get(var)
                definers = [bound] if bound else graph.definers.get(var, [])
                if any(owner.start <= each.position < owner.position for each in definers):
                    return False
        return True

    def _worthwhile(self) -> dict[Node, Node]:
        """The pairs that do real work, and those that these need. The rest fuse where they are."""
        users, costs = self._rewriter.graph.users, self._rewriter.analysis.costs
        needed: set[Node] = set()
        chosen = {}
        for node, twin in reversed(self._pairs.items()):
            is_free = node.kind in REFERENCES or any(
                is_sure_view(each) or costs.is_free_to_repeat(each, users.get(each, []))
                for each in (node, twin)
            )
            if not is_free or node in needed or twin in needed:
                chosen[node] = twin
                needed.update(_named_by(twin))
                needed.update(self._rewriter.graph.captures(twin) if twin.bodies else ())
        return dict(reversed(chosen.items()))

    def _move(self, pairs: dict[Node, Node]) -> None:
        edits, users = self._rewriter.edits, self._rewriter.graph.users
        for node, twin in pairs.items():
            edits.survivors[node] = twin
            edits.hoisted[twin] = self._owners[twin.scope.body]
            self._rewriter.verdicts.append((node, twin, None))
        # What moves from dataflow blocks forms one block, unless something else comes between.
        broken = {twin.scope.body for twin in edits.hoisted if not twin.scope.is_dataflow}

        def stays(user: Node) -> bool:
            if user.binding is None and user in users:
                return any(map(stays, users[user]))
            return user not in pairs and user not in edits.hoisted

        for node, twin in pairs.items():
            is_needed_after = any(map(stays, [*users.get(node, []), *users.get(twin, [])]))
            if twin.is_block_local and (is_needed_after or twin.scope.body in broken):
                edits.promoted[twin] = twin.var.name


def _named_by(node: Node) -> list[Node]:
    """The variables in the value of `node`, its bodies aside."""
    found: dict[Node, None] = {}
    pending = list(node.operands)
    while pending:
        if (operand := pending.pop()) not in found:
            found[operand] = None
            pending += operand.operands if operand.var is None else ()
    return [operand for operand in found if operand.var is not None]
