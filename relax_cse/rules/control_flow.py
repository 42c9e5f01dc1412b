"""Conditions. Within a branch, `graph.uniform` knows the flag that led there."""

from typing import Any

from tvm import relax

from relax_cse.ir.ffi import branches
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import rule

NOT = "relax.logical_not", "relax.bitwise_not"


@rule("if")
def known_condition(choice: relax.Expr, graph: RuleGraph) -> relax.Expr | None:
    """(a if true else b) = a"""
    truth = graph.uniform(choice.cond)
    return None if truth is None else branches(choice)[not truth]


@rule("if", of=NOT)
def negated_condition(choice: relax.Expr, graph: RuleGraph) -> relax.Expr | None:
    """(a if not c else b) = (b if c else a)"""
    flag = negated(graph, choice.cond)
    return relax.If(flag, *branches(choice)[::-1]) if isinstance(flag, relax.Var) else None


def negated(graph: RuleGraph, expr: relax.Expr) -> Any:
    """The booleans of which `expr` is the negation, if it is one."""
    inner = graph.producer(expr, *NOT)
    return inner.args[0] if inner is not None and graph.dtype(inner.args[0]) == "bool" else None


RULES = [known_condition, negated_condition]
