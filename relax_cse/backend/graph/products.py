"""Brings products of narrow floats and of small integers into the forms that have kernels."""

from typing import Any

import numpy as np
from tvm import relax

from relax_cse.backend.graph.forms import DEEPEST_DOT, DOT_DTYPES, fills_words, is_for_dot_products
from relax_cse.backend.targets import Registers
from relax_cse.ir.ffi import op_name
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import Rule, rule
from relax_cse.rules.algebra import SUBTRACT
from relax_cse.rules.layout import PERMUTE, RESHAPES
from relax_cse.rules.sinking import CONVOLUTIONS
from relax_cse.rules.terms import const, has_shape_of, order, scalar, with_operands
from relax_cse.rules.weights import MATMUL
from relax_cse.sizes.arithmetic import are_ones

_NARROW = {"float16", "bfloat16"}
_BYTES = "uint8", "int8"


@rule(MATMUL)
def widen_matmul(call: Any, graph: RuleGraph) -> Any:
    """matmul(a, b) = narrow(matmul(wide(a), wide(b))), for floats of 16 bits"""
    given, dtype = {*map(graph.dtype, call.args)}, graph.dtype(call)
    if not given & _NARROW or not {dtype, *given} <= {"float32", *_NARROW}:
        return None
    return _cast(
        relax.op.matmul(*(_cast(x, graph.dtype(x), "float32") for x in call.args)), "float32", dtype
    )


@rule("relax.power")
def multiply_out(call: Any, graph: RuleGraph) -> Any:
    """power(x, 3) = x * x * x, which TVM would ask for on stderr"""
    x, exponent = call.args
    is_cube = graph.dtype(call) == "float32" and scalar(graph, exponent) == 3
    return x * x * x if is_cube and has_shape_of(graph, x, call) else None


def rules(registers: Registers) -> list[Rule]:
    @rule(MATMUL)
    def multiply_bytes(call: Any, graph: RuleGraph) -> Any:
        """matmul(a - y, b + z) = matmul(a, b) + sum(a) * z - y * sum(b + z), if b + z is known"""
        if graph.dtype(call) != "int32" or is_for_dot_products(graph, call, registers):
            return None
        left, weights = _bytes(graph, call.args[0]), _weights(graph, call.args[1])
        if left is None or weights is None or not fills_words(weights.shape, graph.shape(call)):
            return None
        if np.ptp(weights, 0).max() > 255:
            return None
        (a, y), (left_dtype, right_dtype) = left, DOT_DTYPES[registers.integers_in_word]
        if y is not None and not are_ones(graph.shape(y)[-1:]):
            return None
        a, y = _unsigned(graph, a, y)
        z = _excess(weights, (0,))
        b = const(weights - z, right_dtype)
        result = with_operands(call, _cast(a, "uint8", left_dtype), b, out_dtype="int32")
        if z.any():
            result += relax.op.sum(relax.op.astype(a, "int32"), -1, True) * const(z, "int32")
        return result if y is None else result - y * const(weights.sum(0), "int32")

    @rule(*CONVOLUTIONS)
    def convolve_bytes(call: Any, graph: RuleGraph) -> Any:
        """As `multiply_bytes`, with the image padded by y and to whole words of channels"""
        is_usual = call.attrs.data_layout[:2] == "NC" and call.attrs.kernel_layout[:2] == "OI"
        if graph.dtype(call) != "int32" or is_for_dot_products(graph, call, registers):
            return None
        left, weights = _bytes(graph, call.args[0]), _weights(graph, call.args[1])
        if left is None or weights is None or not is_usual or call.attrs.out_layout[:2] != "NC":
            return None
        if left[1] is not None and not _is_one_byte(graph, left[1], graph.dtype(left[0])):
            return None
        within = tuple(range(1, weights.ndim))
        if call.attrs.groups != 1:  # too few terms to fill a word, but so few are exact as floats
            if np.abs(weights).sum(within).max() * 255 >= 1 << 24:
                return None
            wide = relax.op.astype(call.args[0], "float32"), const(weights, "float32")
            return relax.op.astype(with_operands(call, *wide, out_dtype="float32"), "int32")
        if weights[0].size > DEEPEST_DOT // 2 or np.ptp(weights, within).max() > 255:
            return None
        left_dtype, right_dtype = DOT_DTYPES[registers.integers_in_word]
        a, y = _unsigned(graph, *left)
        extra = [(0, 0), (0, -weights.shape[1] % 4), *[(0, 0)] * (weights.ndim - 2)]
        a, padding = _padded(a, y, call, extra)

        def convolved(kernel: Any) -> Any:
            operands = _cast(a, "uint8", left_dtype), const(np.pad(kernel, extra), right_dtype)
            return with_operands(call, *operands, padding=padding, out_dtype="int32")

        def by_channel(values: Any) -> Any:
            return const(values.reshape(-1, *[1] * (weights.ndim - 2)), "int32")

        z = _excess(weights, within)
        result = convolved(weights - z)
        if z.any():
            result += convolved(np.ones_like(weights[:1])) * by_channel(z)
        return result if y is None else result - y * by_channel(weights.sum(within))

    for_bytes = [multiply_bytes, convolve_bytes] if registers.dot_product else []
    return [widen_matmul, multiply_out, *for_bytes]


def _unsigned(graph: RuleGraph, a: Any, zero: Any) -> tuple[Any, Any]:
    """`a - zero`, with `a` as uint8, and None for a zero point of 0."""
    if graph.dtype(a) == "int8":
        a = relax.op.astype(relax.op.astype(a, "int32") + const(128, "int32"), "uint8")
        shift = 128
    else:
        shift = 0
    known = 0 if zero is None else scalar(graph, zero)
    if known is not None:
        return a, const(known + shift, "int32") if known + shift else None
    return a, zero + const(shift, "int32") if shift else zero


def _excess(weights: Any, axes: tuple[int, ...]) -> Any:
    """For each output, what to take from its weights so that they fit int8."""
    high, low = weights.max(axes, keepdims=True), weights.min(axes, keepdims=True)
    return np.maximum(high - 127, 0) + np.minimum(low + 128, 0)


def _is_one_byte(graph: RuleGraph, zero: Any, dtype: str) -> bool:
    """Whether it is one number that `dtype` holds, so that an image can be padded with it."""
    if (known := scalar(graph, zero)) is not None:
        return bool(np.iinfo(dtype).min <= known <= np.iinfo(dtype).max)
    while (reshape := graph.producer(zero, *RESHAPES)) is not None:
        zero = reshape.args[0]
    found = _bytes(graph, zero, is_centred=False)
    return found is not None and graph.dtype(found[0]) == dtype and are_ones(graph.shape(zero))


def _padded(
    image: Any, zero: Any, call: Any, extra: list[tuple[int, int]]
) -> tuple[Any, list[int]]:
    """The image, and the padding that is left to the convolution, which pads with 0."""
    padding, rank = [*map(int, call.attrs.padding)], len(extra) - 2
    if zero is not None and any(padding):
        extra = [*extra[:2], *zip(padding[:rank], padding[rank:], strict=True)]
        padding = [0] * len(padding)
    if not any(widths := [width for pair in extra for width in pair]):
        return image, padding
    if zero is None:
        return relax.op.nn.pad(image, widths), padding
    # Both steps wrap round, and so leave the image as it was.
    filler = relax.op.astype(zero, "uint8")
    return relax.op.nn.pad(image - filler, widths) + filler, padding


def _bytes(graph: RuleGraph, expr: Any, is_centred: bool = True) -> tuple[Any, Any] | None:
    """`expr` as a tensor of bytes, less any zero point."""
    zero = None
    may_subtract = is_centred and graph.dtype(expr) == "int32"
    if may_subtract and (difference := graph.producer(expr, SUBTRACT)) is not None:
        expr, zero = difference.args
        if not has_shape_of(graph, expr, difference):
            return None
    if graph.dtype(expr) == "int32" and (cast := graph.producer(expr, "relax.astype")) is not None:
        expr = cast.args[0]
    return (expr, zero) if graph.dtype(expr) in _BYTES else None


def _weights(graph: RuleGraph, expr: Any) -> Any:
    """Its values, if they are integers that follow from constants. Folding would widen them."""
    if (known := graph.constant(expr)) is not None:
        return known.astype("int64") if known.dtype.kind in "iu" and known.size else None
    call = graph.producer(expr, "relax.astype", SUBTRACT, PERMUTE, *RESHAPES)
    if call is None or (first := _weights(graph, call.args[0])) is None:
        return None
    if op_name(call) == PERMUTE:
        return first.transpose(order(graph, call))
    if op_name(call) in RESHAPES:
        return first.reshape(graph.shape(call))
    second = _weights(graph, call.args[1]) if op_name(call) == SUBTRACT else 0
    if second is None or graph.dtype(call) != "int32":
        return None
    return (first - second).astype("int32").astype("int64")


def _cast(expr: Any, old: str, new: str) -> Any:
    return expr if old == new else relax.op.astype(expr, new)
