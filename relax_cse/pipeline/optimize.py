"""The whole pipeline, as a pass and as a function."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import tvm

from relax_cse.ops.names import exempt_names
from relax_cse.passes import patterns
from relax_cse.passes.dead_code import DEAD_CODE
from relax_cse.passes.definitions import DEFINITIONS
from relax_cse.passes.evaluation import Evaluator
from relax_cse.passes.folding import MAX_GROWTH, folding
from relax_cse.passes.fusion import FUSION
from relax_cse.passes.share_work import SHARING
from relax_cse.pipeline.manager import PassManager, check_names
from relax_cse.pipeline.recorder import Recorder
from relax_cse.pipeline.report import Report
from relax_cse.pipeline.verify import Limits
from relax_cse.rewrite.recipe import PREFIX, Recipe
from relax_cse.rewrite.rewriter import Options, limited
from relax_cse.rewrite.rule import Rule
from relax_cse.support.arguments import count, names, truth

NAME = "relax_cse.Optimize"
_CHANGE_FUNCTIONS = {"drop_functions", "merge_functions", "prune_signatures"}


def recipes(fold: Recipe, rules: Iterable[Rule] = ()) -> list[Recipe]:
    """In this order, one round does nearly all the work."""
    own = patterns.users_rules(rules)
    return [
        DEAD_CODE,
        fold,
        patterns.IDENTITIES,
        patterns.LAYOUTS,
        DEFINITIONS,
        SHARING,
        *[own] * bool(own.rules),
        patterns.LAYER_NORM,
        patterns.SIMPLIFY,
        FUSION,
    ]


def list_rules() -> dict[str, list[Rule]]:
    """Our rules, by the name of their pass. `Optimize` has all but those of `OrderOperands`."""
    listed = [*recipes(folding()), patterns.operand_order()]
    return {PREFIX + each.name: [*each.rules] for each in listed}


class Pipeline(PassManager):
    _trusts_passes = True

    def __init__(
        self,
        *,
        fast_math: bool = False,
        fuse: bool = False,
        separate_outputs: bool = True,
        exempt: Iterable[str] = (),
        max_growth: int = MAX_GROWTH,
        evaluator: Evaluator | None = None,
        disable: Iterable[str] = (),
        max_rounds: int = 10,
        verify: bool = True,
        limits: Limits = Limits(),  # noqa: B008  (it is frozen)
        dump_dir: str | os.PathLike[str] | None = None,
        rules: Iterable[Rule] = (),
        rewrite_limit: int | None = None,
        entry_functions: Iterable[str] | None = None,
    ) -> None:
        fast_math, fuse = truth("fast_math", fast_math), truth("fuse", fuse)
        separate_outputs = truth("separate_outputs", separate_outputs)
        order = patterns.operand_order()  # which is never run here, but may be named in `disable`
        listed = [*recipes(folding(max_growth, evaluator), rules), order]
        rule_names = {rule.name for each in listed for rule in each.rules}
        disabled = names("disable", disable)
        unwanted = check_names(
            disabled - rule_names, [each.name for each in listed], has_rules=True
        )
        unwanted |= {
            each.name
            for each, is_on in ((patterns.LAYER_NORM, fast_math), (FUSION, fuse), (order, False))
            if not is_on
        }
        entries = names("entry_functions", entry_functions or ())
        options = Options(exempt_names(exempt), separate_outputs, fast_math, disabled, entries)
        self._limit = None if rewrite_limit is None else count("rewrite_limit", rewrite_limit)
        wanted = [each for each in listed if each.name not in unwanted]
        self._early: dict[str, tvm.transform.Pass] = {}
        # A user's rule may come to call any function, so none goes until the rules have run.
        if not all(rule.is_built_in for each in wanted for rule in each.rules):
            keeping = replace(options, disabled=disabled | _CHANGE_FUNCTIONS)
            self._early = {PREFIX + each.name: each.under(keeping) for each in wanted}
        super().__init__(
            [each.under(options) for each in wanted],
            fixed_point=True,
            max_rounds=max_rounds,
            verify=verify,
            limits=limits,
            dump_dir=dump_dir,
        )

    def _run(self, mod: tvm.IRModule) -> tuple[tvm.IRModule, Recorder, bool]:
        with limited(self._limit):
            return super()._run(mod)

    def _phases(self, passes: list[tvm.transform.Pass]) -> list[list[tvm.transform.Pass]]:
        # No pass can see into a kernel, so fusion waits until the others are done.
        fusion = [each for each in passes if each.info.name == PREFIX + FUSION.name]
        others = passes[: len(passes) - len(fusion)]
        early = [self._early[each.info.name] for each in others if self._early]
        return [phase for phase in (early, others, fusion and fusion + others) if phase]


def Optimize(
    *,
    fast_math: bool = False,
    fuse: bool = False,
    separate_outputs: bool = True,
    exempt: Iterable[str] = (),
    entry_functions: Iterable[str] | None = None,
    max_growth: int = MAX_GROWTH,
    evaluator: Evaluator | None = None,
    rules: Iterable[Rule] = (),
    rewrite_limit: int | None = None,
    disable: Iterable[str] = (),
    max_rounds: int = 10,
    verify: bool = True,
    limits: Limits = Limits(),  # noqa: B008  (it is frozen)
    dump_dir: str | os.PathLike[str] | None = None,
) -> tvm.transform.Pass:
    """A pass that removes all the redundancy that it safely can, and checks each step.

    Args:
        fast_math: Allow rewrites that may change the bits of a float result.
        fuse: Finish with `FuseEpilogues`.
        separate_outputs: Outputs that had storage of their own keep it.
        exempt: As for `EliminateCommonSubexpr`.
        entry_functions: Private functions to keep as if they were public.
        max_growth, evaluator: As for `FoldConstants`.
        rules: Your own, as for `ApplyRules`.
        rewrite_limit: Stop after so many rewrites.
        disable: Names of passes and of rules to leave out.
        max_rounds, verify, limits, dump_dir: As for `PassManager`.
    """
    pipeline = Pipeline(
        fast_math=fast_math,
        fuse=fuse,
        separate_outputs=separate_outputs,
        exempt=exempt,
        entry_functions=entry_functions,
        max_growth=max_growth,
        evaluator=evaluator,
        rules=rules,
        rewrite_limit=rewrite_limit,
        disable=disable,
        max_rounds=max_rounds,
        verify=verify,
        limits=limits,
        dump_dir=dump_dir,
    )
    return tvm.transform.module_pass(lambda mod, _: pipeline(mod), opt_level=1, name=NAME)


def optimize(mod: tvm.IRModule, **options: Any) -> tuple[tvm.IRModule, Report]:
    """Run `Optimize` with these options, and return the module with a report."""
    return Pipeline(**options).run(mod)
