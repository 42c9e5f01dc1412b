"""Makes a matmul read a transposed operand where it lies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm import relax, te, tirx

from relax_cse.ir.ffi import typed
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import rule
from relax_cse.rules.terms import order, reshaped
from relax_cse.sizes.arithmetic import equal


class _Operand(NamedTuple):
    """A tensor, read as if `permute_dims` had put its axes in this order."""

    tensor: relax.Expr
    axes: tuple[int, ...]


@rule("relax.matmul")
def absorb_transposes(call: Any, graph: RuleGraph) -> Any:
    """matmul(permute(a), b) = a kernel that reads `a` where it lies"""
    if any(equal(size, 0) for each in (call, *call.args) for size in graph.shape(each)):
        return None
    left, right = (_operand(graph, each) for each in call.args)
    if left.tensor.same_as(x := right.tensor):
        # A schedule cannot pack one operand alone if both are the same buffer.
        right = right._replace(tensor=typed(reshaped(x, graph.shape(x)), x.ty))
    elif left.tensor.same_as(call.args[0]) and right.tensor.same_as(call.args[1]):
        return None
    return _matmul(graph, call, left, right)


def _operand(graph: RuleGraph, tensor: Any) -> _Operand:
    axes = tuple(range(len(graph.shape(tensor))))
    while (permute := graph.producer(tensor, "relax.permute_dims")) is not None:
        tensor, axes = permute.args[0], tuple(order(graph, permute)[axis] for axis in axes)
    return _Operand(tensor, axes)


def _matmul(graph: RuleGraph, call: relax.Call, left: _Operand, right: _Operand) -> Any:
    dtype = graph.dtype(call)

    def read(tensor: te.Tensor, axes: Sequence[int], indices: Sequence[Any]) -> Any:
        by_axis = dict(zip(axes, indices[-len(axes) :], strict=True))
        return tensor(
            *(
                0 if isinstance(size, tirx.IntImm) and size.value == 1 else by_axis[axis]
                for axis, size in enumerate(tensor.shape)
            )
        ).astype(dtype)

    def matmul(a: te.Tensor, b: te.Tensor, shape: Sequence[Any]) -> te.Tensor:
        k = te.reduce_axis((0, a.shape[left.axes[-1]]), name="k")

        def element(*indices: Any) -> Any:
            batch = list(indices)
            column = [batch.pop()] if b.ndim > 1 else []
            row = [batch.pop()] if a.ndim > 1 else []
            product = read(a, left.axes, [*batch, *row, k]) * read(
                b, right.axes, [*batch, k, *column]
            )
            return te.sum(product, axis=k)

        return te.compute(shape, element, name="matmul")

    return graph.call_te(
        matmul, left.tensor, right.tensor, [*call.ty.shape.values], name="matmul_t"
    )
