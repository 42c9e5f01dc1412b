"""Has torch bring a program down to the ops that have converters, with no write in place."""

import functools
import warnings
from typing import Any

import torch
import torch._decomp
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from relax_cse.frontend.torch.registry import CONVERTERS, RECURRENT, op_name

TRACED_FROM = 2  # torch traces as if no dynamic size were smaller, and then runs those too

# torch warns of its own use of this class whenever it copies a program.
warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`", FutureWarning, "copyreg")


def decomposed(program: Any) -> tuple[Any, list[str]]:
    """The new program, and the conditions on sizes that decomposing took for granted."""
    _untie(program)
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                if node.op == "call_function" and op_name(node.target) in RECURRENT:
                    node.target = _stand_in(node.target)
            module.recompile()
    mode = torch._guards.detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    if mode is None or mode.shape_env is None:
        return program.run_decompositions(rules()), []
    sizes, start = mode.shape_env, len(mode.shape_env.guards)
    for key, ends in [*sizes.var_to_range.items()]:
        if not key.is_Symbol:  # loading files sizes such as `2*n` here, and decomposing then fails
            del sizes.var_to_range[key]
        elif key in sizes.backed_var_to_val and sizes.backed_var_to_val[key] >= TRACED_FROM:
            sizes.var_to_range[key] = ends & ValueRanges(TRACED_FROM, int_oo)
    return program.run_decompositions(rules()), [
        str(sizes.replace(each.expr)) for each in sizes.guards[start:]
    ]


def _untie(program: Any) -> None:
    """torch cannot decompose a write to a tensor that has two names, even if one is unused.

    An export gives a buffer a second name if the model reaches it through a cache object.
    """
    nodes = (node for node in program.graph.nodes if node.op == "placeholder")
    first: dict[Any, Any] = {}
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        table = program.state_dict if spec.target in program.state_dict else program.constants
        if isinstance(x := table.get(spec.target), torch.Tensor) and x.numel():
            owner = first.setdefault((x.data_ptr(), x.shape, x.stride(), x.dtype), node)
            if owner is not node:
                node.replace_all_uses_with(owner)
                blank = torch.empty_like(x)
                is_parameter = isinstance(x, torch.nn.Parameter)
                table[spec.target] = torch.nn.Parameter(blank, False) if is_parameter else blank


@functools.cache
def rules() -> dict[Any, Any]:
    """All the decompositions that torch has, for the ops that have no converter."""
    more = {
        op: rule
        for op, rule in torch._decomp.decomposition_table.items()
        if isinstance(op, torch._ops.OpOverload) and not op._schema.is_mutable
    }
    every = more | torch.export.default_decompositions().materialize()
    return {op: rule for op, rule in every.items() if op_name(op) not in CONVERTERS}


@functools.cache
def _stand_in(op: Any) -> Any:
    """An op of the same schema. torch unrolls its own to find shapes, which fixes the length."""
    name = op_name(op).removesuffix(".input")
    torch.library.define(f"relax_cse::{name}", "(" + str(op._schema).partition("(")[2])

    def shapes(x: Any, initial: Any, *options: Any) -> tuple[Any, ...]:
        states = [initial] if isinstance(initial, torch.Tensor) else initial
        width = states[0].shape[2] * (2 if options[-2] else 1)
        return x.new_empty([*x.shape[:2], width]), *(x.new_empty(each.shape) for each in states)

    torch.library.register_fake(f"relax_cse::{name}", shapes)
    return getattr(torch.ops.relax_cse, name).default
