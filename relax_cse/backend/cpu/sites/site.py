"""One call that is to become a kernel, with the calls that follow it."""

from collections.abc import Callable
from typing import Any

from tvm import relax

from relax_cse.analysis import types
from relax_cse.backend.cpu.kernels.code import Code
from relax_cse.backend.cpu.kernels.matmul import Sizes
from relax_cse.backend.cpu.kernels.operands import Operand, Output
from relax_cse.backend.cpu.sites import absorbing
from relax_cse.backend.cpu.sites.weights import Weights
from relax_cse.backend.targets import Registers
from relax_cse.ir.graph import Node
from relax_cse.rewrite.graph import NoMatch, RuleGraph
from relax_cse.sizes.arithmetic import Size


class Plan:
    """`write(code, *arguments)` writes a kernel, and depends on nothing else.

    So calls whose plans differ only in their tensors share one kernel, which is written once.
    """

    def __init__(self, write: Callable[..., None], *arguments: object) -> None:
        self.write, self.arguments = write, arguments


class Site:
    """`head` is the call, and `epilogue` the calls after it that the kernel takes over."""

    def __init__(
        self,
        registers: Registers,
        weights: Weights,
        graph: RuleGraph,
        head: Node,
        epilogue: list[Node],
    ) -> None:
        self.registers, self.weights, self.graph = registers, weights, graph
        self._head, self._epilogue = head, epilogue
        self.call: relax.Call = graph.producer(head.var) if epilogue else graph.draft.expr(head)
        if self.call is None:
            raise NoMatch
        self.shape, self.dtype = graph.shape(self.call), graph.dtype(self.call)

    @property
    def is_float32(self) -> bool:
        return all(types.dtype_of(each.ty) == "float32" for each in (self.call, *self.call.args))

    def new_code(self) -> Code:
        return Code(self.registers, self.graph.site.ty, self.dtype)

    def output(self, shape: list[Size], start: Operand = None) -> Output:
        whole = absorbing.output(self.graph, self._head, self._epilogue, start)
        return whole.mapped(lambda x: x.reshaped(shape))

    def packed(self, right: Operand, sizes: Sizes, may_narrow: bool = True) -> Any:
        """`right` as it is, unless it is a constant."""
        found = self.weights.packed(self.graph, self.new_code(), right, sizes, may_narrow)
        return right if found is None else found
