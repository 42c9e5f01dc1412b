"""One call that is to become a kernel, with the calls that follow it and the weights it reads."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax

from relax_cse.analysis import constants, types
from relax_cse.backend.graph.generation import absorbing
from relax_cse.backend.kernels import matmul
from relax_cse.backend.kernels.code import Code, parts
from relax_cse.backend.kernels.operands import Output, Run, Strided
from relax_cse.backend.kernels.tile import Tile
from relax_cse.backend.targets import Registers
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import Node
from relax_cse.rewrite.graph import NoMatch, RuleGraph
from relax_cse.rules.terms import const
from relax_cse.sizes.arithmetic import Size, equal


def is_plain(ty: Any, dtype: str | None = "float32") -> bool:
    """A tensor with axes and elements."""
    sizes = types.extents(ty) if type(ty) is relax.TensorType and ty.vdevice is None else None
    is_empty = any(getattr(each, "value", None) == 0 for each in sizes or ())
    return bool(sizes) and not is_empty and dtype in (None, types.dtype_of(ty))


class Site:
    def __init__(
        self,
        registers: Registers,
        packed: dict[Any, Any],
        graph: RuleGraph,
        head: Node,
        chain: list[Node],
    ) -> None:
        self.graph, self._head, self._chain, self._packed = graph, head, chain, packed
        self.call = graph.producer(head.var) if chain else graph.draft.expr(head)
        if self.call is None:
            raise NoMatch
        self.shape = graph.shape(self.call)
        self.dtypes = [graph.dtype(each) for each in (*self.call.args, self.call)]
        self.code = Code(registers, graph.site.ty)

    def output(self, shape: list[Size], start: Any = None) -> Output:
        whole = absorbing.output(self.graph, self._head, self._chain, start)
        return whole.mapped(lambda x: x.reshaped(shape))

    def weights(self, right: Any, sizes: matmul.Sizes) -> Any:
        """Packed now, if it is a constant. Small integers go into words along the depth."""
        if not isinstance(right, Strided):
            return right
        batch = [run for run in right.axes[0] if not equal(run.stride, 0)]
        known = self._array(right, [*batch, *right.axes[1], *right.axes[2]])
        if known is None or batch not in ([], [*right.axes[0]]):
            return right
        dtype = "float32" if known.dtype == "float32" else "int32"
        width = Tile.of(self.code, sizes.columns, dtype).width
        key = handle(self.graph.tensor(right.tensor)), right.offset, *batch
        if (key := (*key, *right.axes[1:], width)) not in self._packed:
            values = known.reshape(-1, sizes.depth, 4 // known.itemsize, sizes.columns)
            words = (
                np.ascontiguousarray(values.swapaxes(2, 3)).view(dtype)
                if dtype == "int32"
                else values
            )
            shape = len(values), parts(sizes.columns, width), sizes.depth, width
            tensor = tvm.runtime.empty(shape, dtype)
            matmul.pack(words.reshape(-1, sizes.depth, sizes.columns), constants.as_array(tensor))
            self._packed[key] = known, relax.const(tensor)  # which keeps the handle valid
        return matmul.Packed(self._packed[key][1], not batch)

    def derived(self, view: Strided, shape: list[int], change: Callable[[Any], Any]) -> Any:
        """If it is a finite constant, `change` of it, stored in the order in which it is read."""
        known = self._array(view, [run for axis in view.axes for run in axis])
        if known is None or not np.isfinite(known).all():
            return None
        key = handle(self.graph.tensor(view.tensor)), view.offset, *view.axes, change
        if key not in self._packed:
            changed = change(known.reshape(shape))
            self._packed[key] = known, const(changed, changed.dtype.name)
        new = self._packed[key][1]
        return Strided.of(new, self.graph.shape(new))

    def _array(self, view: Strided, runs: list[Run]) -> Any:
        """Of a constant, with an axis for each of `runs`."""
        known = self.graph.constant(view.tensor)
        if known is None or any(type(n) is not int for n in (view.offset, *sum(runs, ()))):
            return None
        shape, strides = [n for n, _ in runs], [n * known.itemsize for _, n in runs]
        return np.lib.stride_tricks.as_strided(known.reshape(-1)[view.offset :], shape, strides)
