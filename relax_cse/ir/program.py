"""A module whose Relax functions have been read."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax

from relax_cse.ir.graph import FUNCTION, LITERAL, Graph, Node, Scope
from relax_cse.ir.read import read


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """Hold off Python's cycle collector, which would scan a growing graph again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Program:
    def __init__(self, mod: tvm.IRModule) -> None:
        self.mod = mod
        # By name, since the module's own order changes from one process to the next.
        self._functions = {str(var.name_hint): function for var, function in mod.functions_items()}
        self.graphs = {
            name: read(name, function)
            for name, function in self._functions.items()
            if isinstance(function, relax.Function)
        }
        self._owners = {
            function.bodies[0].scope: (graph, function)
            for graph in self.graphs.values()
            for function in graph.functions
        }

    def graph_of(self, function: Node) -> Graph:
        return self._owners[function.bodies[0].scope][0]

    def function_of(self, scope: Scope) -> Node:
        """The innermost function around `scope`."""
        return self._owners[scope.function][1]

    def name_of(self, callee: Node) -> str | None:
        """The name by which `callee` refers to a function in or outside the module."""
        expr = callee.maker.expr if callee.maker.kind is LITERAL else None
        if type(expr) is tvm.ir.GlobalVar:
            expr = self._functions.get(expr.name_hint) if self._is_extern(expr) else expr
        if type(expr) is tvm.ir.GlobalVar:
            return str(expr.name_hint)
        if type(expr) is relax.ExternFunc:
            return str(expr.global_symbol)
        return None

    def relax_function(self, callee: Node) -> Node | None:
        """The local or global Relax function that `callee` is known to be."""
        if callee.maker.kind is FUNCTION:
            return callee.maker
        graph = self.graphs.get(self.name_of(callee) or "")
        return graph.root if graph else None

    def kernel(self, callee: Node) -> Any:
        """The PrimFunc that `callee` is known to be, or None."""
        function = self._functions.get(self.name_of(callee) or "")
        return function if type(function) is tvm.tirx.PrimFunc else None

    def with_functions(self, functions: dict[str, relax.Function]) -> tvm.IRModule:
        """A module with `functions` in place of their namesakes: the input, if there are none."""
        if not functions:
            return self.mod
        mod = self.mod.clone()
        for name, function in functions.items():
            mod.update_func(mod.get_global_var(name), function)
        return mod

    def _is_extern(self, var: Any) -> bool:
        return type(self._functions.get(var.name_hint)) is relax.ExternFunc
