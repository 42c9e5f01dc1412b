"""The whole pipeline, as a pass and as a function."""

import os
from collections.abc import Iterable
from typing import Any

import tvm
import tvm_ffi

from relax_cse.passes.dead_code import EliminateDeadCode
from relax_cse.passes.definitions import MergeDefinitions
from relax_cse.passes.evaluation import Evaluator
from relax_cse.passes.folding import MAX_GROWTH, FoldConstants
from relax_cse.passes.fusion import NAME as FUSION
from relax_cse.passes.fusion import FuseEpilogues
from relax_cse.passes.identities import EliminateIdentities
from relax_cse.passes.layer_norm import RecognizeLayerNorm
from relax_cse.passes.layouts import ElideLayouts
from relax_cse.passes.operand_order import OrderOperands
from relax_cse.passes.share_work import ShareWork
from relax_cse.pipeline.manager import PassManager, check_names
from relax_cse.pipeline.report import Report
from relax_cse.pipeline.verify import Limits
from relax_cse.support.arguments import names

NAME = "relax_cse.Optimize"


class Pipeline(PassManager):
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
    ) -> None:
        exempt = names("exempt", exempt)
        shared: dict[str, Any] = {"exempt": exempt, "separate_outputs": separate_outputs}
        layer_norm, fusion = RecognizeLayerNorm(exempt=exempt), FuseEpilogues(exempt=exempt)
        # In this order, one round does nearly all the work.
        passes = [
            EliminateDeadCode(exempt=exempt),
            FoldConstants(max_growth=max_growth, evaluator=evaluator, **shared),
            EliminateIdentities(fast_math=fast_math, **shared),
            ElideLayouts(**shared),
            OrderOperands(fast_math=fast_math, exempt=exempt),
            MergeDefinitions(exempt=exempt),
            ShareWork(**shared),
            layer_norm,
            fusion,
        ]
        unwanted = [each for each, is_on in ((layer_norm, fast_math), (fusion, fuse)) if not is_on]
        disabled = check_names(disable, [each.info.name for each in passes])
        super().__init__(
            passes,
            fixed_point=True,
            max_rounds=max_rounds,
            disable=[*disabled, *(str(each.info.name) for each in unwanted)],
            verify=verify,
            limits=limits,
            dump_dir=dump_dir,
        )

    def _phases(self, passes: list[tvm.transform.Pass]) -> list[list[tvm.transform.Pass]]:
        # No pass can see into a kernel, so fusion waits until the others are done.
        if passes and passes[-1].info.name == FUSION:
            return [passes[:-1], [passes[-1], *passes[:-1]]]
        return [passes]


def Optimize(**options: Any) -> tvm.transform.Pass:
    """A pass that removes all the redundancy that it safely can, and checks each step.

    Args:
        fast_math: Allow rewrites that may change the bits of a float result.
        fuse: Finish with `FuseEpilogues`.
        separate_outputs: Outputs that had storage of their own keep it.
        exempt: As for `EliminateCommonSubexpr`.
        max_growth, evaluator: As for `FoldConstants`.
        disable, max_rounds, verify, limits, dump_dir: As for `PassManager`.
    """
    pipeline = Pipeline(**options)
    return tvm.transform.module_pass(lambda mod, _: pipeline(mod), opt_level=1, name=NAME)


def optimize(mod: tvm.IRModule, **options: Any) -> tuple[tvm.IRModule, Report]:
    """Run `Optimize` with these options, and return the module with a report."""
    return Pipeline(**options).run(mod)


tvm_ffi.register_global_func(f"transform.{NAME}", Optimize, override=True)
