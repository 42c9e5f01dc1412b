"""Recognises a layer norm that is spelled out op by op."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax

from relax_cse.analysis import axes, types
from relax_cse.analysis.uniform import uniform_value
from relax_cse.ir import ffi
from relax_cse.ir.edits import Rewrite
from relax_cse.ir.graph import Node
from relax_cse.ir.walk import in_same_body, in_scope
from relax_cse.rewrite.driver import Rewriter, in_each_function, make_pass

_ADD, _MULTIPLY, _DIVIDE = "relax.add", "relax.multiply", "relax.divide"


def RecognizeLayerNorm(*, exempt: Iterable[str] = ()) -> tvm.transform.Pass:
    """A pass that makes `(x - mean) / sqrt(variance + epsilon) * gamma + beta` one op.

    That op rounds differently, so `Optimize` runs this pass only with `fast_math`.
    """
    rule = in_each_function(lambda rewriter: _Recognizer(rewriter).run())
    return make_pass("RecognizeLayerNorm", [rule], exempt)


class _Norm(NamedTuple):
    data: Node
    axes: tuple[int, ...]
    epsilon: float
    first: Node  # the earliest call that reads `data`


class _Recognizer:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter

    def run(self) -> None:
        rewriter = self._rewriter
        for node in rewriter.calls((_DIVIDE, _MULTIPLY)):
            if types.dtype_of(node.ty) == "float32" and (norm := self._norm(node)):
                last, gamma = self._applied(node, _MULTIPLY, norm)
                last, beta = self._applied(last, _ADD, norm)
                inputs = [each for each in (norm.data, gamma, beta) if each is not None]
                weight_ty = relax.TensorType(_sizes(norm), "float32")
                if len(inputs) < 3 and rewriter.effects.may_be_pooled(weight_ty):
                    continue
                if all(self._is_intact(each, norm.first, last) for each in inputs):
                    self._rewrite(last, norm, gamma, beta)

    def _norm(self, node: Node) -> _Norm | None:
        producer = self._rewriter.producer
        root = "relax.sqrt" if node.op == _DIVIDE else "relax.rsqrt"
        for index in (0,) if node.op == _DIVIDE else (0, 1):
            centred = producer(node, ("relax.subtract",), index)
            mean = centred and producer(centred, ("relax.mean",), 1)
            deviation = producer(node, (root,), 1 - index)
            total = deviation and producer(deviation, (_ADD,))
            if not (centred and mean and total) or not _is_same(centred, mean):
                continue
            for variance, other in self._either(total, ("relax.mean", "relax.variance")):
                epsilon = uniform_value(other, self._rewriter.effects)
                is_scalar = types.static_extents(other.ty) in ([], [1])
                if epsilon is not None and is_scalar and self._is_variance(variance, centred, mean):
                    first = min(mean, variance, key=lambda each: each.position)
                    return _Norm(mean.operands[0], axes.named(mean), epsilon, first)
        return None

    def _either(self, node: Node, ops: tuple[str, ...]) -> Iterator[tuple[Node, Node]]:
        for index in 0, 1:
            if producer := self._rewriter.producer(node, ops, index):
                yield producer, node.operands[1 - index]

    def _is_variance(self, variance: Node, centred: Node, mean: Node) -> bool:
        if not (_trailing_sizes(mean) and _trailing_sizes(mean) == _trailing_sizes(variance)):
            return False
        if variance.op == "relax.variance":
            return _is_same(variance, mean)
        square = self._rewriter.producer(variance, ("relax.square", "relax.power", _MULTIPLY))
        if square is None or square.operands[0].definition is not centred:
            return False
        if square.op == "relax.power":
            is_two = uniform_value(square.operands[1], self._rewriter.effects) == 2
            return is_two and types.have_equal_shapes(square.ty, centred.ty)
        return square.operands[-1].definition is centred

    def _applied(self, node: Node, op: str, norm: _Norm) -> tuple[Node, Node | None]:
        """The one user of `node` and its other operand, if it applies a weight by `op`."""
        user, *others = self._rewriter.graph.users.get(node, [node])
        if not others and user.op == op and user is not node and self._rewriter.is_open(user):
            weight = user.operands[user.operands[0] is node]
            is_near = in_same_body(user, node) and not self._rewriter.effects.result_written(node)
            if is_near and types.static_extents(weight.ty) == _sizes(norm):
                return user, weight
        return node, None

    def _is_intact(self, value: Node, first: Node, last: Node) -> bool:
        is_visible = value.var is None or in_scope(value, last)
        return is_visible and not self._rewriter.effects.result_written(value, first)

    def _rewrite(self, last: Node, norm: _Norm, gamma: Node | None, beta: Node | None) -> None:
        def build(ty: Any, data: Any, *weights: Any) -> Any:
            given = iter(weights)
            args = [
                relax.const(np.full(_sizes(norm), fill, "float32")) if each is None else next(given)
                for each, fill in ((gamma, 1), (beta, 0))
            ]
            attrs = relax.op.nn.layer_norm(data, *args, [*norm.axes], norm.epsilon).attrs
            return ffi.call_of("relax.nn.layer_norm", attrs, last.expr.span)(ty, data, *args)

        inputs = [each for each in (norm.data, gamma, beta) if each is not None]
        self._rewriter.edits.rewrites[last] = Rewrite(inputs, build)


def _is_same(one: Node, other: Node) -> bool:
    return one.operands[0].definition is other.operands[0].definition


def _sizes(norm: _Norm) -> list[int]:
    return [int(size) for size in (types.extents(norm.data.ty) or [])[norm.axes[0] :]]


def _trailing_sizes(reduction: Node) -> list[int] | None:
    """The sizes that are reduced, if they are the last ones, are static, and are kept as ones."""
    sizes, reduced = types.extents(reduction.operands[0].ty), axes.named(reduction)
    if not sizes or not reduced or not reduction.expr.attrs.keepdims:
        return None
    if reduced != tuple(range(reduced[0], len(sizes))):
        return None
    trailing = sizes[reduced[0] :]
    return [*map(int, trailing)] if {*map(type, trailing)} == {tvm.tirx.IntImm} else None
