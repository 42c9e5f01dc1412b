"""Scoped common-subexpression elimination for Apache TVM's Relax IR, and the passes around it."""

import importlib as _importlib
import typing as _typing

from relax_cse import _registration

if _typing.TYPE_CHECKING:
    from relax_cse._compiler import *  # noqa: F403
    from relax_cse.runtime.model import Model

# ruff: noqa: F405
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


def __getattr__(name: str) -> object:
    """A name is loaded on its first use, so that running a library does not wait for a compiler."""
    if name not in __all__:
        raise AttributeError(f"module 'relax_cse' has no attribute {name!r}")
    home = "relax_cse.runtime.model" if name == "Model" else "relax_cse._compiler"
    value = globals()[name] = getattr(_importlib.import_module(home), name)
    return value


def __dir__() -> list[str]:
    return [*__all__]


_registration.register_with_tvm()
