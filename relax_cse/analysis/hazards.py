"""The operand values on which a call divides by zero, or reads out of bounds."""

from typing import Any, NamedTuple

import numpy as np
from tvm import relax

from relax_cse.analysis import axes, types
from relax_cse.ir.graph import TUPLE, Node
from relax_cse.ops.facts import facts_of


class Hazard(NamedTuple):
    """An operand that is a divisor, or else holds indices up to `last`."""

    operand: Node
    last: int | None = None

    def is_safe(self, values: relax.Expr) -> bool:
        if self.last is not None:
            return bool((values >= 0).all() and (values <= self.last).all())
        return not any((values == divisor).any() for divisor in self._bad_divisors())

    def defused(self, value: Any) -> Any:
        """An expression that is `value` where that is safe, and never makes the call fault."""
        op, dtype = relax.op, types.dtype_of(self.operand.ty)
        if self.last is not None:
            return op.minimum(
                op.maximum(value, relax.const(0, dtype)), relax.const(self.last, dtype)
            )
        for divisor in self._bad_divisors() if types.is_integer_tensor(self.operand.ty) else ():
            value = op.where(
                op.equal(value, relax.const(divisor, dtype)), relax.const(1, dtype), value
            )
        return value

    def _bad_divisors(self) -> tuple[int, ...]:
        # The lowest integer overflows when divided by -1, on which a CPU faults as it does on 0.
        return (0, -1) if types.dtype_of(self.operand.ty).startswith("int") else (0,)


def hazards(call: Node) -> list[Hazard] | None:
    """None if the safe values cannot be told. The operands must have static shapes."""
    facts = facts_of(call.op)
    if not (facts.divides or facts.indexes):
        return []
    data, *others = call.operands
    if facts.divides:
        return [Hazard(others[0])]
    sizes = types.static_extents(data.ty)
    if not sizes or 0 in sizes:
        return None
    if call.op == "relax.take" and call.expr.attrs.mode in ("wrap", "clip"):
        return []
    if call.op in ("relax.take", "relax.gather_elements"):
        pairs = [(others[0], sizes[axes.named(call) or 0])]
    elif call.op == "relax.index_tensor" and others[0].definition.kind is TUPLE:
        pairs = list(zip(others[0].definition.operands, sizes, strict=False))
    else:
        return None
    bounds: dict[Node, int] = {}
    for index, size in pairs:
        dtype = types.dtype_of(index.ty)
        if not dtype.startswith(("int", "uint")):
            return None
        bounds[index] = min(size - 1, int(np.iinfo(dtype).max), bounds.get(index, size))
    return [*map(Hazard, bounds, bounds.values())]
