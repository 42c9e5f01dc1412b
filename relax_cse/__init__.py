"""Scoped common-subexpression elimination for Apache TVM's Relax IR, and the passes around it."""

from relax_cse import _versions  # noqa: F401  (checks TVM before anything relies on it)
from relax_cse.backend.build import build
from relax_cse.backend.build_report import BuildReport
from relax_cse.check.bisection import bisect
from relax_cse.check.comparison import Comparison
from relax_cse.check.equivalence import check_equivalent
from relax_cse.check.library import check_library
from relax_cse.check.rules.verdict import RuleCheck, check_rule
from relax_cse.frontend.loading import load
from relax_cse.ir.read import MAX_NESTING
from relax_cse.ops.facts import declare
from relax_cse.ops.reasons import Reason
from relax_cse.passes.cse import EliminateCommonSubexpr
from relax_cse.passes.dead_code import EliminateDeadCode
from relax_cse.passes.definitions import MergeDefinitions
from relax_cse.passes.folding import FoldConstants
from relax_cse.passes.fusion import FuseEpilogues
from relax_cse.passes.lifting import LiftTransformParams
from relax_cse.passes.patterns import (
    ApplyRules,
    ElideLayouts,
    EliminateIdentities,
    OrderOperands,
    RecognizeLayerNorm,
    Simplify,
)
from relax_cse.passes.share_work import ShareWork
from relax_cse.pipeline.manager import PassManager
from relax_cse.pipeline.optimize import Optimize, list_rules, optimize
from relax_cse.pipeline.recorder import ReportCollector
from relax_cse.pipeline.report import Report
from relax_cse.pipeline.verify import Limits
from relax_cse.rewrite.decisions import Decision, record_decisions
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.recipe import PassError
from relax_cse.rewrite.rule import Rule, rule
from relax_cse.rewrite.why_not import why_not
from relax_cse.runtime.model import Model
from relax_cse.runtime.profiling import profile

__all__ = [
    "MAX_NESTING",
    "ApplyRules",
    "BuildReport",
    "Comparison",
    "Decision",
    "ElideLayouts",
    "EliminateCommonSubexpr",
    "EliminateDeadCode",
    "EliminateIdentities",
    "FoldConstants",
    "FuseEpilogues",
    "LiftTransformParams",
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
    "Rule",
    "RuleCheck",
    "RuleGraph",
    "ShareWork",
    "Simplify",
    "bisect",
    "build",
    "check_equivalent",
    "check_library",
    "check_rule",
    "declare",
    "list_rules",
    "load",
    "optimize",
    "profile",
    "record_decisions",
    "rule",
    "why_not",
]
