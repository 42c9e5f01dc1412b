"""Tensors that are known to hold one value throughout."""

from collections.abc import Callable
from typing import Any

import tvm

from relax_cse.analysis import constants, types
from relax_cse.analysis.effects.effects import Effects
from relax_cse.ir.graph import Node
from relax_cse.ops.facts import facts_of

_MAX_STEPS = 8  # back along ops that spread a value, which keeps the cost linear


def uniform_value(node: Node, effects: Effects, value_of: Callable[[Node], Node]) -> Any:
    """The value of every element of `node`, if there is one and it is never overwritten.

    `value_of` gives the expression that a variable is now bound to.
    """
    for _ in range(_MAX_STEPS):
        is_written, node = effects.result_written(node), value_of(node)
        if is_written or (node.op and not effects.calls.is_plain(node.op)):
            return None
        if node.is_tensor_constant:
            tensor = node.expr.value
            return None if effects.is_written_constant(tensor) else of_tensor(tensor)
        facts = facts_of(node.op)
        if facts.spreads is None:
            return facts.fill
        source = node.operands[facts.spreads]
        if types.dtype_of(source.ty) != types.dtype_of(node.ty):  # `full` may convert it
            return None
        node = source
    return None


def of_tensor(tensor: tvm.runtime.Tensor) -> Any:
    data = constants.as_array(tensor)
    if data is None and str(tensor.dtype) == "bfloat16" and tensor.numel() == 1:
        data = tensor.numpy()
    if data is None or not data.size:
        return None
    raw = data.reshape(-1).view(f"u{data.itemsize}")  # so that the two zeros differ
    # The first test spares reading all of an ordinary weight. The second allocates nothing.
    if (raw[:: max(1, raw.size // 8)] != raw[0]).any() or raw.min() != raw.max():
        return None
    return data.flat[0].item()
