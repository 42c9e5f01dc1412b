"""Constant operands, laid out once at build time in the order in which kernels read them."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tvm
from tvm import relax

from relax_cse.analysis import constants
from relax_cse.analysis.call_graph import name_of
from relax_cse.analysis.cost import size_in_bytes
from relax_cse.backend.cpu.kernels import panels
from relax_cse.backend.cpu.kernels.code import Code, ceil_div
from relax_cse.backend.cpu.kernels.matmul import Sizes
from relax_cse.backend.cpu.kernels.operands import Operand, Run, Strided
from relax_cse.backend.cpu.kernels.panels import Packed
from relax_cse.backend.cpu.kernels.tile import Tile
from relax_cse.ir.ffi import handle
from relax_cse.rewrite.graph import RuleGraph, with_type
from relax_cse.rules.terms import const
from relax_cse.sizes.arithmetic import equal

_WORTH_NARROWING = 1 << 14  # elements. Fewer stay in a cache.
_CACHE_BYTES = 2 << 20  # the second caches of a few cores


class Weights:
    """Those of one module. A weight that several calls share is packed and stored once.

    The parameters past `num_input` of the function `prepared` are packed by kernels, which
    `LiftTransformParams` is to move out of it.
    """

    def __init__(self, prepared: str | None = None) -> None:
        self._prepared = prepared
        # Each key has a handle, which the tensor beside the result keeps valid.
        self._made: dict[Hashable, tuple[Any, relax.Expr]] = {}
        self._matrices: list[tuple[Any, Packed]] = []
        self.narrowed_bytes = 0  # that float32 weights save by being stored in 16 bits

    def packed(
        self, graph: RuleGraph, code: Code, right: Operand, sizes: Sizes, may_narrow: bool = True
    ) -> Packed | None:
        """If `right` is a constant. Small integers go into words along the depth."""
        if not isinstance(right, Strided):
            return None
        batch = [run for run in right.axes[0] if not equal(run.stride, 0)]
        known = _array(graph, right, [*batch, *right.axes[1], *right.axes[2]])
        if batch not in ([], [*right.axes[0]]):
            return None
        if known is None:
            is_fixed = graph.dtype(right.tensor) == "float32" and self._is_fixed(
                graph, right.tensor
            )
            return _packed_by_kernel(graph, code, right, sizes, not batch) if is_fixed else None
        has_words = known.dtype.kind == "i"
        width = Tile.of(code, sizes.columns, has_words).width
        key = handle(graph.tensor(right.tensor)), right.offset, *batch, *right.axes[1:], width
        if key not in self._made:
            matrices = _in_words(known, sizes) if has_words else known.reshape(-1, *sizes[2:])
            stored = self._narrowest(matrices, code) if may_narrow else matrices
            shape = len(stored), ceil_div(sizes.columns, width), sizes.depth, width
            tensor = tvm.runtime.empty(shape, stored.dtype.name)
            panels.pack(stored, constants.as_array(tensor))
            self._made[key] = graph.tensor(right.tensor), relax.const(tensor)
            if matrices.dtype == "float32" and np.may_share_memory(matrices, known) and not batch:
                self._matrices.append((matrices[0], Packed(self._made[key][1], True)))
        function, packed = graph.draft.graph, self._made[key][1]
        is_in_loop = function.name in map(name_of, function.globals)
        return Packed(packed, not batch, is_in_loop and size_in_bytes(packed.ty) <= _CACHE_BYTES)

    def derived(
        self, graph: RuleGraph, view: Strided, shape: list[int], change: Callable[[Any], Any]
    ) -> Strided | None:
        """If `view` is a finite constant, `change` of it."""
        known = _array(graph, view, [run for axis in view.axes for run in axis])
        if known is None or not np.isfinite(known).all():
            return None
        key = handle(graph.tensor(view.tensor)), view.offset, *view.axes, change
        if key not in self._made:
            changed = change(known.reshape(shape))
            self._made[key] = graph.tensor(view.tensor), const(changed, changed.dtype.name)
        new = self._made[key][1]
        return Strided.of(new, graph.shape(new))

    def tied_to(self, table: Any) -> Packed | None:
        """The packed matrix whose columns are the rows of a float32 `table`, bit for bit."""
        for matrix, packed in self._matrices:
            ours, theirs = matrix.T.view("uint32"), table.view("uint32")
            is_alike = ours.shape == theirs.shape and np.array_equal(ours[-1], theirs[-1])
            if is_alike and np.array_equal(ours, theirs):
                return packed
        return None

    def _is_fixed(self, graph: RuleGraph, tensor: relax.Expr) -> bool:
        function = graph.draft.graph
        if (
            function.name != self._prepared
            or graph.site.scope.body is not function.root.bodies[0].scope
        ):
            return False
        count = int(function.root.expr.attrs["num_input"])
        return any(graph.same(tensor, weight) for weight in function.root.expr.params[count:])

    def _narrowest(self, matrices: Any, code: Code) -> Any:
        if matrices.dtype == "float32" and matrices.size >= _WORTH_NARROWING:
            dtypes = ["bfloat16", "float16"] if code.registers.widens_float16 else ["bfloat16"]
            for dtype in dtypes:
                if (narrow := constants.narrowed(matrices, dtype)) is not None:
                    self.narrowed_bytes += narrow.nbytes
                    return narrow
        return matrices


def _packed_by_kernel(
    graph: RuleGraph, code: Code, right: Strided, sizes: Sizes, is_shared: bool
) -> Packed | None:
    numbers = right.offset, *graph.shape(right.tensor), *sizes[2:], 1 if is_shared else sizes.batch
    if any(type(n) is not int for n in numbers):
        return None
    width = Tile.of(code, sizes.columns).width
    shape = [numbers[-1], ceil_div(sizes.columns, width), sizes.depth, width]
    packing = Code(code.registers, ty := relax.TensorType(shape, "float32"))
    panels.pack_when_run(packing, right, shape, sizes.columns)
    kernel, arguments = packing.finish("packing")
    return Packed(
        with_type(relax.call_tir(graph.kernel("packing", kernel), arguments, ty)), is_shared
    )


def _in_words(integers: Any, sizes: Sizes) -> Any:
    by_word = integers.reshape(-1, sizes.depth, 4 // integers.itemsize, sizes.columns)
    return np.ascontiguousarray(by_word.swapaxes(2, 3)).view("int32")[..., 0]


def _array(graph: RuleGraph, view: Strided, runs: list[Run]) -> Any:
    """Of a constant, with an axis for each of `runs`. A bfloat16 comes as its bits."""
    tensor = graph.tensor(view.tensor)
    if tensor is None or any(type(n) is not int for n in (view.offset, *sum(runs, ()))):
        return None
    is_bfloat16 = tensor.dtype == "bfloat16"
    known = tensor.numpy().view("uint16") if is_bfloat16 else constants.as_array(tensor)
    if known is None:
        return None
    shape, strides = [n for n, _ in runs], [n * known.itemsize for _, n in runs]
    return np.lib.stride_tricks.as_strided(known.reshape(-1)[view.offset :], shape, strides)
