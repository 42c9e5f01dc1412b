"""The identities that involve no call: bindings that only name an existing object again."""

from tvm import relax

from relax_cse.analysis import casts, types
from relax_cse.analysis.effects.effects import is_recomputed
from relax_cse.analysis.effects.outputs import may_become_view
from relax_cse.ir.graph import ALIAS, CALL, CAST, FIELD, IF, TUPLE, Node
from relax_cse.ir.symbols import may_occur_in_types
from relax_cse.ir.walk import in_same_function, in_scope, outlasts
from relax_cse.rewrite.rewriter import Rewriter, Sweep
from relax_cse.rewrite.rule import step


@step
def drop_aliases(sweep: Sweep) -> None:
    """Removes an alias, a known field, a tuple put back together, or a cast that checks nothing"""
    for rewriter in sweep.rewriters.values():
        for node in rewriter.graph.nodes:
            if node.op is None:
                _visit(rewriter, node)


def _visit(rewriter: Rewriter, node: Node) -> None:
    if node.binding is None or node.scope.sealed or not (found := _named_by(rewriter, node)):
        return
    source, reader = found
    edits, effects = rewriter.edits, rewriter.effects
    if (
        source.var is None
        or source.position > node.position  # a function that is not yet complete
        or not in_scope(source, node)
        or not types.can_stand_for(source.ty, node.ty)
        or not edits.can_replace_in_types(node, source)
        or effects.killed(node)
        or effects.killed(source, reader)
    ):
        return
    is_promoted = node.kind is ALIAS and _can_take_over(rewriter, source, node)
    rewriter.editor.forward(node, source)
    is_plain = node.kind is ALIAS and source is node.operands[0] and not is_promoted
    if (is_plain and _is_indispensable(rewriter, node)) or not rewriter.admit(node):
        rewriter.editor.take_back(node)
    elif is_promoted:
        rewriter.editor.make_output(source, node.var.name)


def _named_by(rewriter: Rewriter, node: Node) -> tuple[Node, Node] | None:
    """The variable that holds the same object as `node`, and the node that reads it."""
    kind = node.kind
    if kind is ALIAS:
        return rewriter.operand(node), node
    if kind is CAST:
        source = rewriter.operand(node)
        return (source, node) if _checks_nothing(rewriter, node, source) else None
    if kind is FIELD:
        whole = rewriter.operand(node).definition
        if whole.kind is TUPLE and in_same_function(whole, node):
            return rewriter.operand(whole, node.expr.index), whole
    if kind is TUPLE and node.operands:
        return _repacked(rewriter, node)
    if kind is IF and node.pattern is None:
        results = {rewriter.operand(body.result) for body in node.bodies}
        # What this sweep has replaced counts as gone, so that a whole nest goes in one.
        inner = (each for body in node.bodies for block in body.blocks for each in block.bindings)
        if len(results) == 1 and all(each in rewriter.edits.replacements for each in inner):
            return results.pop(), node
    return None


def _checks_nothing(rewriter: Rewriter, cast: Node, source: Node) -> bool:
    if cast in rewriter.graph.defined_symbols or not types.can_stand_for(source.ty, cast.pattern):
        return False
    return types.are_identical(source.ty, cast.pattern) or not casts.loses_type(source)


def _repacked(rewriter: Rewriter, node: Node) -> tuple[Node, Node] | None:
    """The tuple whose fields `node` lists. Its type says whether they are all there."""
    fields = [rewriter.operand(node, index) for index in range(len(node.operands))]
    for index, field in enumerate(fields):
        is_in_order = field.kind is FIELD and field.expr.index == index
        if not is_in_order or not in_same_function(field, node):
            return None
    wholes = {rewriter.operand(field) for field in fields}
    return (wholes.pop(), min(fields, key=lambda f: f.position)) if len(wholes) == 1 else None


def _can_take_over(rewriter: Rewriter, source: Node, alias: Node) -> bool:
    """Whether the block can output `source` itself, in place of its alias."""
    if not outlasts(alias, source) or source in rewriter.edits.promoted:
        return False
    if source in rewriter.edits.replacements or may_occur_in_types(source) or is_recomputed(source):
        return False
    # As an output of the block, a view would become a copy.
    is_view = (
        source.kind is CALL and may_become_view(source) and rewriter.effects.calls.may_view(source)
    )
    return not is_view and types.are_identical(source.ty, alias.ty)


def _is_indispensable(rewriter: Rewriter, alias: Node) -> bool:
    """Whether `alias` has users, none of which can name its source."""
    users = rewriter.graph.users.get(alias, [])
    return bool(users) and all(rewriter.edits.operand(alias, user) is alias for user in users)


@step
def localise_outputs(sweep: Sweep) -> None:
    """Makes a dataflow variable of a block's output that only the block uses"""
    for rewriter in sweep.rewriters.values():
        for node in rewriter.graph.nodes:
            is_output = type(node.var) is relax.Var and node.scope.is_dataflow
            if is_output and _can_localise(rewriter, node) and rewriter.admit(node):
                rewriter.editor.make_local(node)


def _can_localise(rewriter: Rewriter, node: Node) -> bool:
    """An output that has no users is a check or an effect, or else dead code."""
    users = rewriter.graph.users.get(node, [])
    if not users or node.scope.sealed or may_occur_in_types(node):
        return False
    if any(user.scope is not node.scope for user in users):
        return False
    # Lowering makes views only of dataflow variables, and a write or a caller can tell a view.
    effects = rewriter.effects
    if node.kind is CALL and effects.calls.may_view(node):
        return not effects.writes_tensors(node) and not rewriter.is_returned(node)
    return True
