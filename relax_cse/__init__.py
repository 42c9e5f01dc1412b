"""Scoped common-subexpression elimination for Apache TVM's Relax IR."""

from relax_cse import _versions  # noqa: F401  (checks TVM before anything relies on it)
from relax_cse.analysis.facts import declare
from relax_cse.analysis.reasons import Reason
from relax_cse.ir.read import MAX_NESTING
from relax_cse.passes.cse import EliminateCommonSubexpr
from relax_cse.passes.decisions import Decision, record_decisions

__all__ = [
    "MAX_NESTING",
    "Decision",
    "EliminateCommonSubexpr",
    "Reason",
    "declare",
    "record_decisions",
]
