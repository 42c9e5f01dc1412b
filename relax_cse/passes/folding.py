"""Constant folding."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

import tvm
from tvm import relax

from relax_cse.analysis import types
from relax_cse.analysis.constant_expressions import ConstantExpressions, leaves
from relax_cse.analysis.cost import CHEAP, size_in_bytes
from relax_cse.ir.edits import Rewrite
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import ALIAS, CAST, TUPLE, Node
from relax_cse.ops.reasons import Reason
from relax_cse.passes.evaluation import Evaluator, Job, evaluate, evaluate_with_tvm, first_failure
from relax_cse.rewrite.recipe import Recipe
from relax_cse.rewrite.rewriter import Rewriter, Sweep
from relax_cse.rewrite.rule import step
from relax_cse.support.arguments import count

MAX_GROWTH = 4 << 20
_TINY = 256  # bytes. Such a constant takes less room than the call that it replaces.
_PASSES_ON = (ALIAS, TUPLE)


def FoldConstants(
    *,
    max_growth: int = MAX_GROWTH,
    evaluator: Evaluator | None = None,
    separate_outputs: bool = True,
    exempt: Iterable[str] = (),
) -> tvm.transform.Pass:
    """A pass that replaces each expression of constants by its value.

    Args:
        max_growth: By how many bytes the constants of a module may grow.
        evaluator: Is given a module whose `main` takes nothing and returns a tuple of tensors, and
            returns those as tensors or NumPy arrays. It raises NotImplementedError if it cannot.
            The default builds the module with TVM for this machine.
    """
    return folding(max_growth, evaluator).make(exempt, separate_outputs)


def folding(max_growth: int = MAX_GROWTH, evaluator: Evaluator | None = None) -> Recipe:
    if evaluator is not None and not callable(evaluator):
        raise TypeError(f"evaluator must be a function of a module, not {evaluator!r}")
    count("max_growth", max_growth)

    @step
    def fold_constants(sweep: Sweep) -> None:
        """Replaces an expression of constants by its value"""
        _fold(sweep, max_growth, evaluator or evaluate_with_tvm)

    return Recipe("FoldConstants", [fold_constants])


def _fold(sweep: Sweep, budget: int, evaluator: Evaluator) -> None:
    def plan(largest: int, may_rearrange: bool = False) -> list[_Plan]:
        return [_Plan(x, largest, sweep.notes, may_rearrange) for x in sweep.rewriters.values()]

    # Folding only as many as fit would let each further run spend the budget again.
    plans = plan(budget, may_rearrange=True)
    if _net_growth(plans) > budget:
        plans = plan(budget)
        if sum(each.growth for each in plans) > budget:
            plans = plan(min(budget, _TINY))
    jobs = [job for each in plans for job in each.jobs]
    wanted = [node for each in plans for node in each.wanted]
    try:
        tensors = evaluate(jobs, wanted, sweep.program, evaluator) if jobs else []
    except NotImplementedError:
        sweep.notes.add(_signature(first_failure(jobs, sweep.program, evaluator)))
        return
    values = dict(zip(wanted, tensors, strict=True))
    for each in plans:
        each.apply(values)


def _net_growth(plans: list["_Plan"]) -> int:
    """The new constants, less those that nothing names any more, as when weights are reordered."""
    if not any(each.jobs for each in plans):
        return 0
    consumed = {key: size for each in plans for key, size in each.consumed().items()}
    remaining = {key for each in plans for key in each.remaining()}
    return sum(each.stored for each in plans) - sum(
        consumed[x] for x in consumed.keys() - remaining
    )


def _signature(node: Node) -> Hashable:
    """What a call that cannot be evaluated is taken to have in common with others that cannot."""
    callee = getattr(node.operands[0].expr, "name_hint", None) if node.operands else None
    return node.op, callee, *(types.dtype_of(each.ty) for each in (node, *node.operands))


def _known_to_fail(notes: set[Any], node: Node) -> Reason | None:
    if node.var in notes:
        return Reason.UNDEFINED
    return Reason.NOT_EVALUATED if notes and _signature(node) in notes else None


class _Plan:
    """What to evaluate in one function, and which of the values to keep."""

    def __init__(
        self, rewriter: Rewriter, largest: int, notes: set[Any], may_rearrange: bool
    ) -> None:
        """`notes` holds the variables and signatures that earlier sweeps have failed on."""
        self._rewriter = rewriter
        self._notes = notes
        self._found = found = ConstantExpressions(
            rewriter.graph,
            rewriter.analysis,
            largest,
            functools.partial(_known_to_fail, notes),
            may_rearrange,
        )
        self._kept: list[Node] = []
        self.jobs: list[Job] = []
        self._cast = {node.definition for node in rewriter.graph.nodes if node.kind is CAST}
        needed: set[Node] = set()  # by a job
        named: set[Node] = set()  # by a binding that stays
        for node in reversed(rewriter.graph.nodes) if found.hazards else ():
            if node in found.hazards and node in named and self._can_store(node):
                self._kept.append(node)
                needed.add(node)
            elif node in named or not (node in found.hazards or node.kind in _PASSES_ON):
                named.update(node.operands)
            if node in needed:
                self.jobs.append(Job(node, found.hazards[node]))
                needed.update(found.inputs(node))
        self.jobs.reverse()
        risky = [hazard.operand.definition for job in self.jobs for hazard in job.hazards]
        self.wanted = list(dict.fromkeys([*self._kept, *risky]))
        large = [node for node in self._kept if size_in_bytes(node.ty) > _TINY]
        self.growth = sum(map(found.growth, large))
        self.stored = sum(size_in_bytes(node.ty) for node in large)
        self._named = named

    def consumed(self) -> dict[int, int]:
        """By handle, the size of each constant that a job reads."""
        read = (leaf.definition for job in self.jobs for leaf in leaves(job.node))
        return {handle(x.expr.value): size_in_bytes(x.ty) for x in read if x.is_tensor_constant}

    def remaining(self) -> set[int]:
        """The handles of the constants that the function will still name."""
        nodes = self._rewriter.graph.nodes
        named = self._named if self._found.hazards else [x for n in nodes for x in (n, *n.operands)]
        return {handle(x.definition.expr.value) for x in named if x.definition.is_tensor_constant}

    def _can_store(self, node: Node) -> bool:
        # TVM cannot compile some casts of a constant: it frees a value that has no register.
        if type(node.ty) is not relax.TensorType or node in self._cast:
            return False
        # A constant lives on between calls, so a caller must not be handed one to write to.
        if not self._rewriter.is_returned(node):
            return True
        is_costly = self._rewriter.analysis.costs.work(node) not in CHEAP and node.op is not None
        return is_costly and self._rewriter.copying_op(node.ty) is not None

    def apply(self, values: dict[Node, Any]) -> None:
        unfoldable: set[Node] = set()
        for node, hazards in self.jobs:
            if not unfoldable.isdisjoint(self._found.inputs(node)):
                unfoldable.add(node)
            elif not all(each.is_safe(values[each.operand.definition].numpy()) for each in hazards):
                unfoldable.add(node)
                self._notes.add(node.var)
        for node in self._kept:
            if node not in unfoldable and self._rewriter.admit(node):
                self._store(node, relax.const(values[node]))
        for node, obstacle in self._found.refusals.items():
            self._rewriter.refuse(node, None, obstacle)

    def _store(self, node: Node, constant: relax.Expr) -> None:
        rewriter = self._rewriter
        value = rewriter.copy(node.ty, constant) if rewriter.is_returned(node) else constant
        rewriter.editor.replace(node, Rewrite.to(value))
