"""Matmuls of floats and of bytes, and the lookup in an embedding that is tied to one."""

from dataclasses import replace

from tvm import relax

from relax_cse.backend.cpu.kernels import matmul, panels, thin
from relax_cse.backend.cpu.kernels.code import Code
from relax_cse.backend.cpu.kernels.operands import (
    Operand,
    Output,
    Strided,
    batched,
    mapped,
    product,
    swapped,
    tensors,
)
from relax_cse.backend.cpu.sites.absorbing import read, read_lazily
from relax_cse.backend.cpu.sites.site import Plan, Site
from relax_cse.backend.graph import forms
from relax_cse.rewrite.graph import NoMatch
from relax_cse.rules.layout import PERMUTE, RESHAPES
from relax_cse.sizes.arithmetic import equal


def is_of_floats(site: Site) -> bool:
    return site.is_float32 and not forms.is_long(site.graph.shape(site.call.args[0])[-1])


def of_floats(site: Site) -> Plan:
    graph, (a, b) = site.graph, site.call.args
    narrow = _narrow_constant(site, b)
    left, right, shape = read_lazily(graph, a), narrow or read_lazily(graph, b), site.shape
    depth, left_rank, right_rank = graph.shape(a)[-1], a.ty.ndim, b.ty.ndim
    if right_rank == 1:
        right, shape = mapped(right, lambda x: x.reshaped([depth, 1])), [*shape, 1]
    *batch, count, columns = [*shape[:-1], 1, shape[-1]] if left_rank == 1 else shape
    left = batched(left, batch, [count, depth])
    if all(equal(n, 1) for n in graph.shape(b)[:-2]):  # then the batch is only more rows
        count, batch = product([*batch, count]), [1] * (right_rank - 2)
        left = mapped(left, lambda x: x.reshaped([1, count, depth]))
    right = batched(right, batch, [depth, columns])
    sizes = matmul.Sizes(product(batch), count, depth, columns)
    output = site.output([sizes.batch, count, columns])
    if equal(columns, 1):  # then the matrix is the left operand
        left, right, sizes = swapped(right), swapped(left), sizes._replace(rows=1, columns=count)
        output = output.mapped(swapped)
    return Plan(_either_kernel, sizes, left, site.packed(right, sizes), output)


def _narrow_constant(site: Site, matrix: relax.Expr) -> Strided | None:
    """What a matrix is widened from, if that is a constant of 16 bits, which panels can hold."""
    graph, source = site.graph, matrix
    while (layout := graph.producer(source, PERMUTE, *RESHAPES)) is not None:
        source = layout.args[0]
    cast = graph.producer(source, "relax.astype")
    if cast is None or matrix.ty.ndim != 2 or equal(graph.shape(matrix)[1], 1):
        return None
    dtype = graph.dtype(cast.args[0])
    if dtype != "bfloat16" and not (dtype == "float16" and site.registers.widens_float16):
        return None
    (stored,) = tensors(read(graph, matrix, 1, ("relax.astype",)))
    is_static = {*map(type, graph.shape(matrix))} == {int}
    return stored if is_static and graph.tensor(stored.tensor) is not None else None


def _either_kernel(
    code: Code, sizes: matmul.Sizes, left: Operand, right: Operand | panels.Packed, output: Output
) -> None:
    """A symbolic number of rows chooses between the two as the kernel runs."""

    def in_tiles() -> None:
        matmul.matmul(code, sizes, matmul.rows_of(left, sizes.depth), right, output)

    if isinstance(right, panels.Packed):
        return in_tiles()
    is_thin = sizes.rows <= thin.most_rows(right)
    return code.either(is_thin, lambda: thin.matmul(code, sizes, left, right, output), in_tiles)


def is_of_bytes(site: Site) -> bool:
    return forms.is_for_dot_products(site.graph, site.call, site.registers)


def of_bytes(site: Site) -> Plan:
    (a, b), in_word = site.call.args, site.registers.integers_in_word
    depth, columns = site.graph.shape(b)
    sizes = matmul.Sizes(1, product(site.shape[:-1]), depth // in_word, columns)
    words = replace(Strided.of(a, [1, sizes.rows, sizes.depth]), dtype="int32")
    right = site.packed(Strided.of(b, [1, depth, columns]), sizes)
    return Plan(matmul.matmul, sizes, words, right, site.output([1, sizes.rows, columns]))


def is_lookup(site: Site) -> bool:
    (table, indices), attrs = site.call.args, site.call.attrs
    is_of_rows = forms.is_plain(table.ty) and table.ty.ndim == 2 and attrs.axis == 0
    has_indices = any(forms.is_plain(indices.ty, dtype) for dtype in ("int32", "int64"))
    return is_of_rows and has_indices and attrs.mode in ("fast", "clip")


def tied_lookup(site: Site) -> Plan:
    """It reads the matmul's panels, so that the table itself need not be stored."""
    table, indices = site.call.args
    known = site.graph.constant(table)
    if known is None or (packed := site.weights.tied_to(known)) is None:
        raise NoMatch
    count = product(site.shape[:-1])
    return Plan(panels.look_up, count, Strided.of(indices, [count]), packed, len(known))
