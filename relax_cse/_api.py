"""The public names. Importing this loads TVM, and registers the passes and the pipeline with it."""

from relax_cse import _versions  # noqa: F401  (checks TVM before anything relies on it)
from relax_cse.backend.build import build
from relax_cse.backend.build_report import BuildReport
from relax_cse.check.equivalence import Comparison, check_equivalent
from relax_cse.check.library import check_library
from relax_cse.frontend.loading import load
from relax_cse.ir.read import MAX_NESTING
from relax_cse.ops.facts import declare
from relax_cse.ops.reasons import Reason
from relax_cse.passes.cse import EliminateCommonSubexpr
from relax_cse.passes.dead_code import EliminateDeadCode
from relax_cse.passes.definitions import MergeDefinitions
from relax_cse.passes.folding import FoldConstants
from relax_cse.passes.fusion import FuseEpilogues
from relax_cse.passes.identities import EliminateIdentities
from relax_cse.passes.layer_norm import RecognizeLayerNorm
from relax_cse.passes.layouts import ElideLayouts
from relax_cse.passes.operand_order import OrderOperands
from relax_cse.passes.share_work import ShareWork
from relax_cse.pipeline.manager import PassError, PassManager
from relax_cse.pipeline.optimize import Optimize, optimize
from relax_cse.pipeline.recorder import ReportCollector
from relax_cse.pipeline.report import Report
from relax_cse.pipeline.verify import Limits
from relax_cse.rewrite.decisions import Decision, record_decisions
from relax_cse.runtime.model import Model

__all__ = [
    "MAX_NESTING",
    "BuildReport",
    "Comparison",
    "Decision",
    "ElideLayouts",
    "EliminateCommonSubexpr",
    "EliminateDeadCode",
    "EliminateIdentities",
    "FoldConstants",
    "FuseEpilogues",
    "Limits",
    "MergeDefinitions",
    "Model",
    "Optimize",
    "OrderOperands",
    "PassError",
    "PassManager",
    "Reason",
    "RecognizeLayerNorm",
    "Report",
    "ReportCollector",
    "ShareWork",
    "build",
    "check_equivalent",
    "check_library",
    "declare",
    "load",
    "optimize",
    "record_decisions",
]
