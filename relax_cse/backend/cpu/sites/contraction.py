"""Any kernel that is one sum of products, such as an einsum or a matmul of float64.

If its indices are linear, each axis has a stride in each operand. It is then a batch of matmuls.
"""

from typing import Any

import tvm
from tvm import tirx

from relax_cse.backend.cpu.kernels import matmul
from relax_cse.backend.cpu.kernels.operands import (
    Apply,
    Operand,
    Output,
    Run,
    Strided,
    joined,
    product,
)
from relax_cse.backend.cpu.sites.site import Plan, Site
from relax_cse.backend.graph.splitting import contraction_in
from relax_cse.backend.tir.calls import symbols_as_called
from relax_cse.backend.tir.stages import Stage, mentions, nests, stage_of
from relax_cse.ir.ffi import handle, substitute
from relax_cse.rewrite.graph import NoMatch
from relax_cse.rules.terms import size


def plan(site: Site) -> Plan:
    kernel = site.graph.called_kernel(site.call)
    if kernel is None or (found := contraction_in(kernel)) is None or len(nests(kernel)) != 1:
        raise NoMatch
    stage, symbols = stage_of(nests(kernel)[0]), symbols_as_called(kernel, site.call)
    if stage is None or symbols is None:
        raise NoMatch
    given = [*site.graph.fields(site.call.args[1]), None]
    if len(given) != len(kernel.params):
        raise NoMatch
    tensors = dict(zip(map(handle, kernel.params), given, strict=True))
    left, right, store = found.left, found.right, stage.stores[0]

    def own(load: Any, other: Any) -> list[Any]:
        return [
            x for x in stage.spatial if mentions(load.indices, x) and not mentions(other.indices, x)
        ]

    def view(buffer: Any, indices: Any, *groups: list[Any]) -> Strided:
        strides, offset = _strides(stage, buffer, indices, symbols)
        axes = (
            joined([Run(length(axis), strides[stage.position(axis)]) for axis in group])
            for group in groups
        )
        return Strided(tensors[handle(buffer)], tuple(axes), offset)

    def length(axis: Any) -> Any:
        return size(substitute(axis.dom.extent.astype("int64"), symbols))

    rows, columns = own(left, right), own(right, left)
    batch = [axis for axis in stage.spatial if not any(map(axis.same_as, [*rows, *columns]))]
    sizes = matmul.Sizes(*(product(map(length, x)) for x in (batch, rows, stage.reduced, columns)))
    first = _widened(site, view(left.source, left.indices, batch, rows, stage.reduced))
    second = _widened(site, view(right.source, right.indices, batch, stage.reduced, columns))
    output = Output(None, view(store.buffer, store.indices, batch, rows, columns))
    packed = site.packed(second, sizes) if site.dtype == "float32" else second
    return Plan(matmul.matmul, sizes, matmul.rows_of(first, sizes.depth), packed, output)


def _strides(stage: Stage, buffer: Any, indices: Any, symbols: Any) -> tuple[list[Any], Any]:
    """For each axis of the stage, and the offset."""
    variables, address = [axis.var for axis in stage.axes], [0] * (len(stage.axes) + 1)
    for index, extent in zip(indices, buffer.shape, strict=True):
        terms = tvm.sym.detect_linear_equation(index, variables)
        address = [
            a * extent.astype("int64") + b.astype("int64")
            for a, b in zip(address, terms, strict=True)
        ]
    *strides, offset = (size(substitute(tirx.const(0, "int64") + x, symbols)) for x in address)
    return strides, offset


def _widened(site: Site, operand: Strided) -> Operand:
    return (
        operand
        if site.graph.dtype(operand.tensor) == site.dtype
        else Apply(_CASTS[site.dtype], (operand,))
    )


_CASTS = {
    "float32": lambda x: x.astype("float32"),
    "float64": lambda x: x.astype("float64"),
    "int32": lambda x: x.astype("int32"),
}
