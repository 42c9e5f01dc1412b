"""For each kind of call, the sizes and operands that its kernel is written from."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import tirx

from relax_cse.backend.graph.generation import products
from relax_cse.backend.graph.generation.absorbing import read, read_lazily
from relax_cse.backend.graph.generation.site import Site, is_plain
from relax_cse.backend.kernels import attention, convolution, matmul, rows, thin, winograd
from relax_cse.backend.kernels.convolution import Window
from relax_cse.backend.kernels.operands import Apply, Strided, mapped, product
from relax_cse.backend.kernels.tile import integers_in_word
from relax_cse.backend.targets import Registers
from relax_cse.rewrite.graph import NoMatch, RuleGraph
from relax_cse.rules import attention as patterns
from relax_cse.rules.normalisation import ADD, DIVIDE, MULTIPLY
from relax_cse.rules.terms import own_axes, scalar
from relax_cse.sizes.arithmetic import Size, equal

# Any longer sum is left to the schedules, which add it up in float64.
_LONGEST = 1 << 16
_WORTH_TURNING = 16  # channels, which are put last once and not by each window that reads them
Writer = Callable[[Site], str]  # writes the kernel, and gives the name of its rule


def _merged(operand: Any, batch: list[Size], last: list[Size]) -> Any:
    """With one axis for all of the batch."""
    shape = [product(batch), *last]
    return mapped(operand, lambda x: x.broadcast([*batch, *last]).reshaped(shape))


def _swapped(operand: Any) -> Any:
    return mapped(operand, lambda x: x.permuted([0, 2, 1]))


def _matmul(site: Site) -> str:
    if {*site.dtypes} != {"float32"}:
        return _integer_matmul(site)
    graph, code, (a, b) = site.graph, site.code, site.call.args
    left, right, shape = read_lazily(graph, a), read_lazily(graph, b), site.shape
    depth, ranks = graph.shape(a)[-1], [len(graph.shape(x)) for x in (a, b)]
    if ranks[1] == 1:
        right, shape = mapped(right, lambda x: x.reshaped([depth, 1])), [*shape, 1]
    *batch, count, columns = [*shape[:-1], 1, shape[-1]] if ranks[0] == 1 else shape
    left = _merged(left, batch, [count, depth])
    if all(equal(n, 1) for n in graph.shape(b)[:-2]):  # then the batch is only more rows
        count, batch = product([*batch, count]), [1] * (ranks[1] - 2)
        left = mapped(left, lambda x: x.reshaped([1, count, depth]))
    right = _merged(right, batch, [depth, columns])
    sizes = matmul.Sizes(product(batch), count, depth, columns)
    output = site.output([sizes.batch, count, columns])
    if equal(columns, 1):  # then the matrix is the left operand
        left, right, sizes = _swapped(right), _swapped(left), sizes._replace(rows=1, columns=count)
        output = output.mapped(_swapped)
    if _is_long(depth):
        raise NoMatch
    right = site.weights(right, sizes)
    code.either(
        not isinstance(right, matmul.Packed) and sizes.rows <= thin.most_rows(right),
        lambda: thin.matmul(code, sizes, left, right, output),
        lambda: matmul.matmul(code, sizes, matmul.rows_of(left, depth), right, output),
    )
    return "matmul"


def _integer_matmul(site: Site) -> str:
    """In the form that `products` gives it."""
    graph, code, (a, b) = site.graph, site.code, site.call.args
    if not products.is_for_dot_products(graph, site.call, code.registers):
        raise NoMatch
    each, (depth, columns) = integers_in_word(code.registers), graph.shape(b)
    sizes = matmul.Sizes(1, product(site.shape[:-1]), depth // each, columns)
    words = replace(Strided.of(a, [1, sizes.rows, sizes.depth]), dtype="int32")
    right = site.weights(Strided.of(b, [1, depth, columns]), sizes)
    matmul.matmul(code, sizes, words, right, site.output([1, sizes.rows, columns]))
    code.flops *= each
    return "integer matmul"


def _is_long(length: Size) -> bool:
    return type(length) is int and length > _LONGEST


def is_convolution(graph: RuleGraph, call: Any, registers: Registers) -> bool:
    """Whether a kernel can be generated for it, once its channels come last."""
    attrs, shapes = call.attrs, graph.shape(call.args[1])
    layouts = str(attrs.data_layout) + str(attrs.kernel_layout) + str(attrs.out_layout)
    is_static = {*map(type, shapes)} == {int} and not _is_long(math.prod(shapes) // max(shapes))
    dtype = None if products.is_for_dot_products(graph, call, registers) else "float32"
    return (
        layouts.isupper() and is_static and all(is_plain(x.ty, dtype) for x in (call, *call.args))
    )


def _convolution(site: Site) -> str:
    graph, code, attrs, (x, w) = site.graph, site.code, site.call.attrs, site.call.args
    rank = len(site.shape) - 2
    names = "DHW"[3 - rank :]
    if not is_convolution(graph, site.call, code.registers) or attrs.out_layout != f"N{names}C":
        raise NoMatch
    turns = (
        [attrs.data_layout.index(n) for n in f"N{names}C"],
        [attrs.kernel_layout.index(n) for n in f"{names}IO"],
    )
    image, weights = (
        read(graph, each).permuted(turn) for each, turn in zip((x, w), turns, strict=True)
    )
    images, *lengths, _ = (graph.shape(x)[axis] for axis in turns[0])
    *taps, inputs, outputs = (graph.shape(w)[axis] for axis in turns[1])
    groups, padding = int(attrs.groups), [*map(int, attrs.padding)]
    moves = map(int, attrs.strides), map(int, attrs.dilation), padding[:rank], padding[rank:]
    windows = [*map(Window, lengths, site.shape[1:-1], taps, *moves)]
    if min(padding) < 0:
        raise NoMatch
    if site.dtypes[-1] == "int32":
        return _integer_convolution(site, windows, weights, inputs)
    if inputs == 1 and groups == outputs > 1 and rank <= 2:
        windows = [Window(1, 1, 1), *windows][-2:]
        image = image.reshaped([images, *(each.length for each in windows), groups])
        output = site.output([images, *(each.count for each in windows), groups])
        weights = weights.reshaped([math.prod(taps), groups])
        weights = site.derived(weights, [math.prod(taps), groups], np.asarray) or weights
        convolution.depthwise(code, images, windows, groups, image, weights, output)
        return "depthwise convolution"
    count = product(site.shape[:-1])
    sizes = matmul.Sizes(groups, count, math.prod(taps) * inputs, outputs // groups)
    is_reread = math.prod(each.taps / each.stride for each in windows) > 2
    if is_reread and inputs >= _WORTH_TURNING and not equal(image.stride(-1), 1):
        image = Strided.of(x, graph.shape(x)).permuted(turns[0])
    image = image.reshaped([images, *lengths, groups, inputs]).permuted(
        [rank + 1, *range(rank + 1), rank + 2]
    )
    if groups == 1 and winograd.pays(code, windows, inputs, outputs):
        spread = site.derived(weights, [9, inputs, outputs], winograd.transformed)
        if spread is not None:
            packed = site.weights(spread, matmul.Sizes(winograd.PLACES, count, inputs, outputs))
            signs = site.derived(weights, [9, inputs, outputs], winograd.signs).tensor
            both, output = winograd.Weights(packed, signs), site.output(site.shape)
            winograd.convolution(code, images, windows, (inputs, outputs), image, both, output)
            return "Winograd convolution"
    left: Any = convolution.windows_of(image, windows, inputs)
    if all(map(_is_pointwise, windows)) and equal(image.stride(-1), 1):
        left = matmul.rows_of(image.reshaped([groups, count, inputs]), inputs)
    right = weights.reshaped([sizes.depth, groups, sizes.columns]).permuted([1, 0, 2])
    output = site.output([count, groups, sizes.columns]).mapped(lambda y: y.permuted([1, 0, 2]))
    matmul.matmul(code, sizes, left, site.weights(right, sizes), output)
    return "convolution"


def _integer_convolution(site: Site, windows: list[Window], weights: Strided, inputs: int) -> str:
    """In the form that `products` gives it. A word of the image holds several channels."""
    x, each = site.call.args[0], integers_in_word(site.code.registers)
    if site.call.attrs.data_layout != site.call.attrs.out_layout:
        raise NoMatch
    *pixels, _ = site.graph.shape(x)
    taps, columns = math.prod(window.taps for window in windows), site.shape[-1]
    sizes = matmul.Sizes(1, product(site.shape[:-1]), taps * inputs // each, columns)
    words = replace(Strided.of(x, [1, *pixels, inputs // each]), dtype="int32")
    left: Any = convolution.windows_of(words, windows, inputs // each, "int32")
    if all(map(_is_pointwise, windows)):
        left = words.reshaped([1, sizes.rows, sizes.depth])
    right = site.weights(weights.reshaped([1, taps * inputs, columns]), sizes)
    matmul.matmul(site.code, sizes, left, right, site.output([1, sizes.rows, columns]))
    site.code.flops *= each
    return "integer convolution"


def _is_pointwise(window: Window) -> bool:
    return window[2:] == (1, 1, 1, 0, 0)


def attend(site: Site) -> str:
    graph = site.graph
    if (found := patterns.match(site.call, graph)) is None:
        raise NoMatch
    (query, first), (keys, second) = (
        patterns.unscaled(graph, x) for x in (found.query, found.keys)
    )
    *batch, count, width = site.shape
    depth, length = graph.shape(keys)[-2:]
    if _is_long(length) or not all(is_plain(x.ty) for x in (site.call, query, keys, found.values)):
        raise NoMatch
    masks: list[Any] = []

    plan = []
    for op, operands in found.steps:
        listed: list[Any] = []
        for each in operands:
            value = None if each is None else scalar(graph, each)
            if each is not None and value is None:
                masks.append(_swapped(_merged(read_lazily(graph, each), batch, [count, length])))
            listed.append(
                None if each is None else len(masks) - 1 if value is None else float(value)
            )
        plan.append((_SCORE_OPS[op], listed))

    def score(product: Any, *values: Any) -> Any:
        result = product * (first * second)
        for function, listed in plan:
            result = function(
                *(
                    result
                    if x is None
                    else values[x]
                    if type(x) is int
                    else tirx.const(x, "float32")
                    for x in listed
                )
            )
        return result

    left = [
        _swapped(_merged(read(graph, x), batch, last))
        for x, last in ((keys, [depth, length]), (found.values, [length, width]))
    ]
    if any(len(each.axes[2]) > 1 for each in left):
        raise NoMatch
    sizes = attention.Sizes(product(batch), count, length, depth, width)
    queries = _swapped(_merged(read(graph, query), batch, [count, depth]))
    output = site.output([sizes.batch, count, width])
    scores = attention.Scores(score, masks, found.guard)
    attention.attention(site.code, sizes, queries, left[0], left[1], scores, output)
    return "attention"


_SCORE_OPS = {
    ADD: tirx.Add,
    MULTIPLY: tirx.Mul,
    DIVIDE: tirx.Div,
    patterns.WHERE: lambda flag, a, b: tirx.Select(flag > 0.5, a, b),
}


def _row_op(site: Site) -> str:
    graph, (x, *weights) = site.graph, site.call.args
    over, rank = own_axes(graph, site.call), len(site.shape)
    if {*site.dtypes} != {"float32"} or not over or over != [*range(rank - len(over), rank)]:
        raise NoMatch
    shape = [product(site.shape[: over[0]]), product(site.shape[over[0] :])]
    given = read(graph, x).reshaped(shape)
    if not weights:
        if _is_long(shape[1]):
            raise NoMatch
        rows.softmax(site.code, shape[0], shape[1], given, site.output(shape))
        return "softmax"
    attrs = site.call.attrs
    is_affine = getattr(attrs, "center", True) and getattr(attrs, "scale", True)
    if type(shape[1]) is not int or _is_long(shape[1]) or not is_affine:
        raise NoMatch
    start = None
    for function, weight in zip((tirx.Mul, tirx.Add), weights, strict=False):
        start = Apply(function, (start, read(graph, weight).broadcast(site.shape)))
    output = site.output(shape, start)
    rows.normalise(
        site.code, shape[0], shape[1], given, float(attrs.epsilon), len(weights) > 1, output
    )
    return "norm"


BY_OP: dict[str, Writer] = {
    "relax.matmul": _matmul,
    **{f"relax.nn.conv{rank}d": _convolution for rank in (1, 2, 3)},
    **{f"relax.nn.{name}": _row_op for name in ("layer_norm", "rms_norm", "softmax")},
}
