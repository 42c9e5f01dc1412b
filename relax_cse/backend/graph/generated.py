"""Puts a generated kernel in the place of each float32 matmul, convolution, attention and norm."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, tirx

from relax_cse.analysis import types
from relax_cse.backend.graph import absorbing
from relax_cse.backend.graph.absorbing import read, read_lazily
from relax_cse.backend.kernels import attention, convolution, matmul, rows
from relax_cse.backend.kernels.code import Code
from relax_cse.backend.kernels.convolution import Window
from relax_cse.backend.kernels.operands import (
    Apply,
    Inexpressible,
    Output,
    Strided,
    mapped,
    product,
)
from relax_cse.backend.kernels.tile import Tile
from relax_cse.backend.targets import Registers
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import Node
from relax_cse.rewrite.driver import Walk
from relax_cse.rewrite.graph import NoMatch
from relax_cse.rewrite.rewriter import Rewriter, Sweep
from relax_cse.rewrite.rule import Rule, rule, step
from relax_cse.rules import attention as patterns
from relax_cse.rules.terms import Graph, Size, const, equal, own_axes, scalar

# Any longer sum is left to the schedules, which add it up in float64.
_LONGEST = 1 << 16
# With fewer rows, turning a transposed operand round costs more than the schedules lose.
_WORTH_TURNING = 48
_FEWEST_QUERIES = 4
_Writer = Callable[["_Site"], str]  # writes the kernel, and gives the name of its rule


def steps(registers: Registers) -> list[Rule]:
    packed: dict[Any, Any] = {}  # so that a tied weight is packed and stored once

    def choose(sweep: Sweep, writers: dict[str, _Writer]) -> None:
        for rewriter in sweep.rewriters.values():
            _replace_heads(rewriter, writers, lambda *place: _Site(registers, packed, *place))

    @step
    def generate_attention(sweep: Sweep) -> None:
        if any("relax.nn.softmax" in graph.ops for graph in sweep.program.graphs.values()):
            choose(sweep, {"relax.matmul": _attention})

    @step
    def generate_kernels(sweep: Sweep) -> None:
        choose(sweep, _WRITERS)

    return [generate_attention, generate_kernels]


def _replace_heads(
    rewriter: Rewriter, writers: dict[str, _Writer], site: Callable[..., "_Site"]
) -> None:
    taken: set[Node] = set()
    chains: dict[Node, tuple[Node, list[Node]]] = {}  # by last call
    for head in (
        node for node in rewriter.graph.nodes if node.op in writers and rewriter.is_open(node)
    ):
        tensors = (each.ty for each in (head, *head.operands))
        if head.pattern is None and all(map(_is_plain, tensors)):
            chain = absorbing.followers(rewriter, head, taken)
            taken.update(chain)
            chains[[head, *chain][-1]] = head, chain

    def generate(_: Any, graph: Graph) -> Any:
        head, chain = chains.pop(graph.context.site, (None, []))
        if head is None:
            return None
        place = site(graph, head, chain)
        try:
            name = writers[head.op or ""](place)
        except Inexpressible:
            if chain:  # the head alone may yet do
                alone.append(head)
            return None
        kernel, arguments = place.code.finish(name)
        ops = dict.fromkeys((each.op or "").rpartition(".")[2] for each in chain)
        label = "_".join([name.replace(" ", "_"), *ops])
        return relax.call_tir(graph.context.kernel(label, kernel), arguments, graph.context.site.ty)

    alone: list[Node] = []
    if chains:
        walk = Walk(
            rewriter,
            [rule(*{node.op or "" for node in chains})(generate), rule(*writers)(generate)],
        )
        for last in sorted(chains, key=lambda node: node.position):
            walk.visit(last)
            while alone:
                chains[alone[-1]] = alone[-1], []
                walk.visit(alone.pop())


def _is_plain(ty: Any) -> bool:
    sizes = types.extents(ty) if type(ty) is relax.TensorType and ty.vdevice is None else None
    is_empty = any(getattr(each, "value", None) == 0 for each in sizes or ())
    return bool(sizes) and not is_empty and types.dtype_of(ty) == "float32"


class _Site:
    """One call that is to become a kernel, with the calls that follow it."""

    def __init__(
        self,
        registers: Registers,
        packed: dict[Any, Any],
        graph: Graph,
        head: Node,
        chain: list[Node],
    ) -> None:
        self.graph, self._head, self._chain, self._packed = graph, head, chain, packed
        self.call = graph.producer(head.var) if chain else graph.context.draft.expr(head)
        if self.call is None:
            raise NoMatch
        self.shape = graph.shape(self.call)
        self.code = Code(registers, graph.context.site.ty)

    def output(self, shape: list[Size], start: Any = None) -> Output:
        whole = absorbing.output(self.graph, self._head, self._chain, start)
        return whole.mapped(lambda x: x.reshaped(shape))

    def weights(self, right: Any, sizes: matmul.Sizes) -> Any:
        """Packed now, if it is a constant."""
        known = self.graph.constant(right.tensor) if isinstance(right, Strided) else None
        runs = [] if known is None else [run for axis in right.axes[1:] for run in axis]
        batch = [] if known is None else [run for run in right.axes[0] if not equal(run.stride, 0)]
        if known is None or batch not in ([], [*right.axes[0]]):
            return right
        if {type(n) for n in (right.offset, *(n for run in batch + runs for n in run))} != {int}:
            return right
        width = Tile.of(self.code, sizes.columns).width
        key = (
            handle(self.graph.context.tensor(right.tensor)),
            right.offset,
            *batch,
            *right.axes[1:],
            width,
        )
        if key not in self._packed:
            shape, strides = ([run[side] for run in batch + runs] for side in (0, 1))
            view = np.lib.stride_tricks.as_strided(
                known.reshape(-1)[right.offset :], shape, [4 * n for n in strides]
            )
            panels = matmul.packed(view.reshape(-1, sizes.depth, sizes.columns), width)
            self._packed[key] = known, const(panels, "float32")  # which keeps the handle valid
        return matmul.Packed(self._packed[key][1], not batch)


def _merged(operand: Any, batch: list[Size], last: list[Size]) -> Any:
    """With one axis for all of the batch."""
    shape = [product(batch), *last]
    return mapped(operand, lambda x: x.broadcast([*batch, *last]).reshaped(shape))


def _swapped(operand: Any) -> Any:
    return mapped(operand, lambda x: x.permuted([0, 2, 1]))


def _matmul(site: _Site) -> str:
    graph, (a, b) = site.graph, site.call.args
    if min(len(graph.shape(a)), len(graph.shape(b))) < 2:
        raise NoMatch
    (*batch, count, columns), depth = site.shape, graph.shape(a)[-1]
    left, right = _merged(read(graph, a), batch, [count, depth]), read_lazily(graph, b)
    if all(equal(n, 1) for n in graph.shape(b)[:-2]):  # then the batch is only more rows
        count, batch = product([*batch, count]), [1] * (len(graph.shape(b)) - 2)
        left = left.reshaped([1, count, depth])
    sizes = matmul.Sizes(product(batch), count, depth, columns)
    right = site.weights(_merged(right, batch, [depth, columns]), sizes)
    is_turned = isinstance(right, Strided) and matmul.copy_cycles(right) >= 1
    if (
        (is_turned and type(count) is int and count < _WORTH_TURNING)
        or _is_long(depth)
        or equal(columns, 1)
    ):
        raise NoMatch
    output = site.output([sizes.batch, count, columns])
    matmul.matmul(site.code, sizes, matmul.rows_of(left, depth), right, output)
    return "matmul"


def _is_long(length: Size) -> bool:
    return type(length) is int and length > _LONGEST


def is_convolution(graph: Graph, call: Any) -> bool:
    """Whether a kernel can be generated for it, once its channels come last."""
    attrs, shapes = call.attrs, graph.shape(call.args[1])
    layouts = str(attrs.data_layout) + str(attrs.kernel_layout) + str(attrs.out_layout)
    is_static = {*map(type, shapes)} == {int} and not _is_long(math.prod(shapes) // max(shapes))
    return layouts.isupper() and is_static and all(_is_plain(x.ty) for x in (call, *call.args))


def _convolution(site: _Site) -> str:
    graph, code, attrs, (x, w) = site.graph, site.code, site.call.attrs, site.call.args
    rank = len(site.shape) - 2
    names = "DHW"[3 - rank :]
    if not is_convolution(graph, site.call) or attrs.out_layout != f"N{names}C":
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
    if inputs == 1 and groups == outputs > 1 and rank <= 2:
        windows = [Window(1, 1, 1), *windows][-2:]
        image = image.reshaped([images, *(each.length for each in windows), groups])
        output = site.output([images, *(each.count for each in windows), groups])
        weights = weights.reshaped([math.prod(taps), groups])
        if (known := graph.constant(weights.tensor)) is not None and type(weights.offset) is int:
            weights = _adjacent(weights, known, [math.prod(taps), groups])
        convolution.depthwise(code, images, windows, groups, image, weights, output)
        return "depthwise convolution"
    count = product(site.shape[:-1])
    sizes = matmul.Sizes(groups, count, math.prod(taps) * inputs, outputs // groups)
    image = image.reshaped([images, *lengths, groups, inputs]).permuted(
        [rank + 1, *range(rank + 1), rank + 2]
    )
    left: Any = convolution.windows_of(image, windows, inputs)
    if all(each[2:] == (1, 1, 1, 0, 0) for each in windows) and equal(image.stride(-1), 1):
        left = matmul.rows_of(image.reshaped([groups, count, inputs]), inputs)
    right = weights.reshaped([sizes.depth, groups, sizes.columns]).permuted([1, 0, 2])
    output = site.output([count, groups, sizes.columns]).mapped(lambda y: y.permuted([1, 0, 2]))
    matmul.matmul(code, sizes, left, site.weights(right, sizes), output)
    return "convolution"


def _adjacent(view: Strided, known: Any, shape: list[int]) -> Strided:
    """A constant, stored in the order in which it is read."""
    lengths, strides = ([run[side] for axis in view.axes for run in axis] for side in (0, 1))
    values = np.lib.stride_tricks.as_strided(
        known.reshape(-1)[view.offset :], lengths, [4 * n for n in strides]
    )
    return Strided.of(const(values.reshape(shape), "float32"), shape)


def _attention(site: _Site) -> str:
    graph = site.graph
    if (found := patterns.match(site.call, graph)) is None:
        raise NoMatch
    (query, first), (keys, second) = (
        patterns.unscaled(graph, x) for x in (found.query, found.keys)
    )
    *batch, count, width = site.shape
    depth, length = graph.shape(keys)[-2:]
    is_few = type(count) is int and count < _FEWEST_QUERIES
    if is_few or _is_long(length) or not all(_is_plain(each.ty) for each in (query, keys)):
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
    "relax.add": tirx.Add,
    "relax.multiply": tirx.Mul,
    "relax.divide": tirx.Div,
    "relax.where": lambda flag, a, b: tirx.Select(flag > 0.5, a, b),
}


def _row_op(site: _Site) -> str:
    graph, (x, *weights) = site.graph, site.call.args
    over, rank = own_axes(graph, site.call), len(site.shape)
    if not over or over != [*range(rank - len(over), rank)]:
        raise NoMatch
    shape = [product(site.shape[: over[0]]), product(site.shape[over[0] :])]
    given = read(graph, x).reshaped(shape)
    if not weights:
        if _is_long(shape[1]):
            raise NoMatch
        rows.softmax(site.code, *shape, given, site.output(shape))  # type: ignore[call-arg]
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


_WRITERS: dict[str, _Writer] = {
    "relax.matmul": _matmul,
    **{f"relax.nn.conv{rank}d": _convolution for rank in (1, 2, 3)},
    **{f"relax.nn.{name}": _row_op for name in ("layer_norm", "rms_norm", "softmax")},
}
