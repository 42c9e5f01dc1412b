"""The forms of a call that generated kernels take, and that the other rewrites here aim for."""

import math
from typing import Any

from tvm import relax

from relax_cse.analysis import types
from relax_cse.backend.targets import Registers
from relax_cse.backend.tir.sums import LONG_CONTRACTION
from relax_cse.ir.ffi import op_name
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rules.layout import PERMUTE
from relax_cse.rules.weights import MATMUL
from relax_cse.sizes.arithmetic import Size

# Of the operands of a dot product, by how many go into a word.
DOT_DTYPES = {4: ("uint8", "int8"), 2: ("int16", "int16")}
DEEPEST_DOT = 1 << 15  # so that no sum of products of bytes overflows


def is_plain(ty: Any, dtype: str | None = "float32") -> bool:
    """A tensor with axes and elements."""
    sizes = types.extents(ty) if type(ty) is relax.TensorType and ty.vdevice is None else None
    is_empty = any(getattr(each, "value", None) == 0 for each in sizes or ())
    return bool(sizes) and not is_empty and dtype in (None, types.dtype_of(ty))


def is_long(length: Size) -> bool:
    """Such a sum is left to the schedules, which add it up in float64."""
    return type(length) is int and length > LONG_CONTRACTION


def is_convolution(graph: RuleGraph, call: relax.Call, registers: Registers) -> bool:
    """Whether a kernel can be generated for it, once its channels come last."""
    attrs, shapes = call.attrs, graph.shape(call.args[1])
    layouts = str(attrs.data_layout) + str(attrs.kernel_layout) + str(attrs.out_layout)
    is_static = {*map(type, shapes)} == {int} and not is_long(math.prod(shapes) // max(shapes))
    dtype = None if is_for_dot_products(graph, call, registers) else "float32"
    return (
        layouts.isupper() and is_static and all(is_plain(x.ty, dtype) for x in (call, *call.args))
    )


def is_for_dot_products(graph: RuleGraph, call: relax.Call, registers: Registers) -> bool:
    dtypes = tuple(map(graph.dtype, (*call.args, call)))
    if not registers.dot_product or dtypes != (*DOT_DTYPES[registers.integers_in_word], "int32"):
        return False
    if op_name(call) == MATMUL:
        weights = graph.constant(call.args[1])
        return weights is not None and fills_words(weights.shape, graph.shape(call))
    turned = graph.producer(call.args[1], PERMUTE)
    weights = graph.constant(call.args[1] if turned is None else turned.args[0])
    if weights is None or call.attrs.groups != 1 or not call.attrs.kernel_layout.isupper():
        return False
    inputs, outputs = (graph.shape(call.args[1])[call.attrs.kernel_layout.index(n)] for n in "IO")
    return inputs % 4 == 0 and fills_words(
        (weights.size // max(outputs, 1), outputs), graph.shape(call)
    )


def fills_words(weights: tuple[int, ...], result: list[Any]) -> bool:
    is_matrix = (
        len(weights) == 2 and 0 not in weights and 0 not in (n for n in result if type(n) is int)
    )
    return is_matrix and weights[0] % 4 == 0 and weights[0] <= DEEPEST_DOT
