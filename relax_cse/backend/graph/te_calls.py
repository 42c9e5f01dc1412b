"""Lets a rule call a kernel of its own."""

from collections.abc import Callable
from typing import Any

from tvm import relax

from relax_cse.rules.terms import Graph


def call_te(graph: Graph, name: str, compute: Callable[..., Any], *args: Any) -> Any:
    """As `BlockBuilder.call_te`. Each tensor among `args` must have its type."""
    kernel, given, types = relax.utils.gen_call_tir_inputs(compute, *args)
    return relax.call_tir(graph.context.kernel(name, kernel), given, types)
