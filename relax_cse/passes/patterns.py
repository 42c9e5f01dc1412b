"""The passes that are lists of rules."""

from collections.abc import Iterable

import tvm

from relax_cse.ops.facts import ops_where
from relax_cse.passes.steps.branches import join_branches
from relax_cse.passes.steps.functions import inline_function, prune_signatures
from relax_cse.passes.steps.parallel_matmuls import merge_matmuls
from relax_cse.passes.steps.references import drop_aliases, localise_outputs
from relax_cse.rewrite.recipe import Recipe
from relax_cse.rewrite.rule import Rule, checked, rule
from relax_cse.rules import (
    activations,
    algebra,
    attention,
    broadcasts,
    control_flow,
    identities,
    layout,
    logic,
    normalisation,
    repetition,
    shrinking,
    sinking,
    slicing,
    weights,
)


def ApplyRules(
    rules: Iterable[Rule],
    *,
    fast_math: bool = False,
    separate_outputs: bool = True,
    exempt: Iterable[str] = (),
) -> tvm.transform.Pass:
    """A pass that applies your rules wherever that is safe, until none has anything to change.

    Those that are marked as needing `fast_math` are left out without it.
    """
    return users_rules(rules).make(exempt, separate_outputs, fast_math)


def users_rules(rules: Iterable[Rule]) -> Recipe:
    listed = checked(rules)
    return Recipe("ApplyRules", listed, is_foreign=not all(each.is_built_in for each in listed))


IDENTITIES = Recipe("EliminateIdentities", [*identities.RULES, drop_aliases, localise_outputs])


def EliminateIdentities(
    *, fast_math: bool = False, separate_outputs: bool = True, exempt: Iterable[str] = ()
) -> tvm.transform.Pass:
    """A pass that removes aliases, and calls whose result is one of their operands.

    With `fast_math`, it takes either zero to be neutral in sums of floats.
    """
    return IDENTITIES.make(exempt, separate_outputs, fast_math)


LAYOUTS = Recipe("ElideLayouts", layout.RULES)


def ElideLayouts(
    *, separate_outputs: bool = True, exempt: Iterable[str] = ()
) -> tvm.transform.Pass:
    """A pass that makes one op of a chain of reshapes, permutes or broadcasts, or none at all."""
    return LAYOUTS.make(exempt, separate_outputs)


SIMPLIFY = Recipe(
    "Simplify",
    [
        *control_flow.RULES,
        *slicing.RULES,
        *shrinking.RULES,
        *sinking.RULES,
        *broadcasts.RULES,
        *repetition.RULES,
        *logic.RULES,
        *normalisation.RMS_NORM,
        *activations.RULES,
        *attention.RULES,
        *algebra.RULES,
        *weights.RULES,
        inline_function,
        join_branches,
        prune_signatures,
        merge_matmuls,
    ],
)


def Simplify(
    *, fast_math: bool = False, separate_outputs: bool = True, exempt: Iterable[str] = ()
) -> tvm.transform.Pass:
    """A pass that does less work for the same bits: in branches, slices, layouts and algebra.

    With `fast_math`, it also folds constants into weights, and makes one op of a known formula.
    """
    return SIMPLIFY.make(exempt, separate_outputs, fast_math)


def operand_order() -> Recipe:
    """`declare` may have added to the ops that commute."""
    ops = {*ops_where(lambda facts: facts.mirror)} & {*tvm.ir.Op.list_op_names()}
    return Recipe(
        "OrderOperands", [rule(*ops, examples=[lambda x, y: -y + x])(algebra.order_operands)]
    )


def OrderOperands(*, fast_math: bool = False, exempt: Iterable[str] = ()) -> tvm.transform.Pass:
    """A pass that puts the operand that is defined earlier first, and an inline constant last.

    With `fast_math`, it also does so for `minimum` and `maximum` of floats.
    """
    return operand_order().make(exempt, fast_math=fast_math)


LAYER_NORM = Recipe("RecognizeLayerNorm", normalisation.LAYER_NORM)


def RecognizeLayerNorm(*, exempt: Iterable[str] = ()) -> tvm.transform.Pass:
    """A pass that makes `(x - mean) / sqrt(variance + epsilon) * gamma + beta` one op.

    That op rounds differently, so `Optimize` runs this pass only with `fast_math`.
    """
    return LAYER_NORM.make(exempt, fast_math=True)
