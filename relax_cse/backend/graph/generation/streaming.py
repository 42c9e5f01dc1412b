"""Generates kernels for the concatenations and reductions that schedules do badly."""

from collections.abc import Callable
from typing import Any

from tvm import relax

from relax_cse.backend.graph.generation.absorbing import read
from relax_cse.backend.graph.generation.site import is_plain
from relax_cse.backend.kernels import streams
from relax_cse.backend.kernels.code import Code
from relax_cse.backend.kernels.operands import Inexpressible, mapped, product
from relax_cse.backend.targets import Registers
from relax_cse.ir.ffi import op_name
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import Rule, rule
from relax_cse.rules.terms import own_axes
from relax_cse.sizes.arithmetic import equal

_FEW = 4  # operands, which a fused kernel can choose among for each element
_WIDE = 64  # elements. If vectors do not divide such a row, those choices cost more than a copy.
_SHORT = 512  # terms. The schedules do well on shorter sums, and fuse more with them.
_EXTREMES = "relax.max", "relax.min"
_DEPTH = 3  # of elementwise ops before a sum


def rules(registers: Registers) -> list[Rule]:
    def generated(name: str, call: Any, graph: RuleGraph, write: Callable[[Code], None]) -> Any:
        try:
            write(code := Code(registers, call.ty))
        except Inexpressible:
            return None
        kernel, arguments = code.finish(name)
        return relax.call_tir(graph.kernel(name, kernel), arguments, call.ty)

    @rule("relax.concat")
    def generate_concat(call: Any, graph: RuleGraph) -> Any:
        given, shape = graph.fields(call.args[0]), graph.shape(call)
        if call.attrs.axis is None or not all(is_plain(x.ty) for x in (call, *given)):
            return None
        axis = int(call.attrs.axis) % len(shape)
        lengths = [graph.shape(x)[axis] for x in given]
        is_ragged = any(type(n) is int and n > _WIDE and n % 8 for n in lengths)
        if len(given) == 1 or (len(given) <= _FEW and axis == len(shape) - 1 and not is_ragged):
            return None
        outer, inner = product(shape[:axis]), product(shape[axis + 1 :])

        def write(code: Code) -> None:
            pairs = ((graph.shape(x)[axis], read(graph, x)) for x in given)
            streams.concat(
                code, outer, inner, [(n, x.reshaped([outer, n, inner])) for n, x in pairs]
            )

        return generated("concat", call, graph, write)

    @rule("relax.sum", "relax.mean", *_EXTREMES)
    def generate_reduction(call: Any, graph: RuleGraph) -> Any:
        shape, over = graph.shape(x := call.args[0]), sorted(own_axes(graph, call) or ())
        if not is_plain(x.ty) or not over or over != [*range(over[0], over[-1] + 1)]:
            return None
        parts = shape[: over[0]], shape[over[0] : over[-1] + 1], shape[over[-1] + 1 :]
        outer, length, inner = sizes = [*map(product, parts)]
        op, is_short = op_name(call), type(length) is int and length <= _SHORT
        if is_short or (op in _EXTREMES and not equal(inner, 1)):
            return None

        def write(code: Code) -> None:
            axes = sizes[:2] if equal(inner, 1) else sizes
            terms = mapped(read(graph, x, _DEPTH), lambda each: each.reshaped(axes))
            if op in _EXTREMES:
                streams.extreme(code, outer, length, terms, op == "relax.max")
            else:
                streams.total(code, outer, length, inner, terms, op == "relax.mean")

        return generated("reduction", call, graph, write)

    return [generate_concat, generate_reduction]
