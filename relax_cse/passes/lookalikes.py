"""Gives a reason to the bindings that would be duplicates, were it not for a write to a constant.

Such a constant equals only itself, so `Classes` never pairs them, and nothing is there to refuse.
"""

from relax_cse.analysis.effects.effects import Effects
from relax_cse.analysis.numbering.classes import Classes
from relax_cse.analysis.numbering.values import Values
from relax_cse.ir.edits import Edits
from relax_cse.ir.graph import CALL
from relax_cse.ops.reasons import Obstacle, Reason
from relax_cse.rewrite.decisions import Verdict


def with_lookalikes(
    verdicts: list[Verdict], edits: Edits, effects: Effects, call_only: bool, rule: str
) -> list[Verdict]:
    """`verdicts`, which led to `edits`, and a refusal for each such binding. It changes nothing."""
    if not effects.writes_constants:
        return verdicts
    values = Values(edits.graph, effects.constant_bits)
    classes, found = Classes(values), []
    undecided = {
        node
        for node in edits.graph.backwards(edits.replacements.__contains__)
        if node.binding is not None and (node.kind is CALL or not call_only)
    } - {verdict.node for verdict in verdicts}
    for node in edits.graph.nodes:
        leader = classes.add(node)
        if node in edits.replacements:
            values.equate(node, edits.replacements[node])
        elif leader is not node and leader.binding is not None and node in undecided:
            found.append(Verdict(node, leader, Obstacle(Reason.CONSTANT_WRITTEN, node), rule))
    return sorted([*verdicts, *found], key=lambda verdict: verdict.position)
