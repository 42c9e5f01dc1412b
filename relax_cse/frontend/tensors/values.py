"""Between the elements of tensors and sizes: reading them, and checking them."""

from tvm import relax

from relax_cse.frontend.tensors import layout, sizes
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor, constant, elements, emit


def integers(x: Tensor, is_natural: bool = False) -> list[Dim]:
    """The elements as sizes. Those that depend on data get new symbols, when the program runs.

    Magnitudes beyond `sizes.LARGEST` may be cut to it.
    """
    is_natural = is_natural or x.dtype == "bool"
    x = layout.reshape(x.astype("int64"), [int(x.size)])
    if x.known is not None:
        return [*elements(x)]
    if x.size == 0:
        return []
    builder = current()
    if (key := ("integers", x.var)) not in builder.scope.values:
        # TVM takes every symbol to be from 0 up, so any other number is a difference of two.
        clipped = _clip(x, 0 if is_natural else -sizes.LARGEST)
        parts = clipped if is_natural else _clip(layout.concat([clipped, -clipped], 0), 0)
        shape = builder.bind(relax.op.tensor_to_shape(parts.expr))
        found: list[Dim] = [builder.symbol("value") for _ in range(int(parts.size))]
        builder.cast(shape, relax.ShapeType([*map(builder.spell, found)]))
        count = int(x.size)
        if not is_natural:
            found = [a - b for a, b in zip(found[:count], found[count:], strict=True)]
        builder.scope.values[key] = found
    return [*builder.scope.values[key]]


def integer(x: Tensor, is_natural: bool = False) -> Dim:
    return integers(layout.reshape(x, [1]), is_natural)[0]


def truth(x: Tensor) -> Dim:
    """A tensor of one element, as a condition."""
    return sizes.less(0, integer(x.astype("bool")))


def require_all(holds: Tensor, message: str) -> None:
    if holds.known is not None:
        for each in dict.fromkeys(elements(holds).flat):
            current().require(each, message)
    elif 0 not in holds.shape:
        failures = emit(relax.op.sum((~holds).astype("int64").expr))
        current().require(sizes.equal(integer(failures, is_natural=True), 0), message)


def _clip(x: Tensor, low: int) -> Tensor:
    floor = emit(relax.op.maximum(x.expr, constant(low, "int64").expr))
    return emit(relax.op.minimum(floor.expr, constant(sizes.LARGEST, "int64").expr))
