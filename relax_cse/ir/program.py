"""A module whose Relax functions have been read."""

import contextlib
import gc
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import tvm
from tvm import relax

from relax_cse.ir.graph import FUNCTION, LITERAL, Graph, Node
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


class Callee(NamedTuple):
    name: str | None = None
    function: Node | None = None  # if it is a Relax function, local or global
    kernel: Any = None  # if it is a PrimFunc


class Program:
    def __init__(self, mod: tvm.IRModule, sealed: Container[str] = ()) -> None:
        """`sealed` names the functions that no pass may rewrite."""
        self.mod = mod
        # By name, since the module's own order changes from one process to the next.
        self._functions = {str(var.name_hint): function for var, function in mod.functions_items()}
        self.graphs = {
            name: read(name, function, sealed=name in sealed)
            for name, function in self._functions.items()
            if isinstance(function, relax.Function)
        }
        self._graphs_by_scope = {
            scope.function: graph
            for graph in self.graphs.values()
            for function in graph.functions
            for scope in (function.scope, function.bodies[0].scope)
        }

    def graph_of(self, node: Node) -> Graph:
        return self._graphs_by_scope[node.scope.function]

    def resolve(self, callee: Node) -> Callee:
        """What is known of the function that the value `callee` is."""
        maker = callee.maker
        if maker.kind is FUNCTION:
            return Callee(function=maker)
        cls = type(maker.expr) if maker.kind is LITERAL else None
        if cls is tvm.ir.GlobalVar:
            name = str(maker.expr.name_hint)
        elif cls is relax.ExternFunc:  # the virtual machine looks in the module first
            name = str(maker.expr.global_symbol)
        else:
            return Callee()
        target: Any = self._functions.get(name)
        if type(target) is relax.ExternFunc:
            return Callee(str(target.global_symbol))
        if type(target) is relax.Function:
            return Callee(name, function=self.graphs[name].root)
        return Callee(name, kernel=target if type(target) is tvm.tirx.PrimFunc else None)

    def with_functions(self, functions: dict[str, relax.Function]) -> tvm.IRModule:
        """A module with `functions` in place of their namesakes: the input, if there are none."""
        if not functions:
            return self.mod
        mod = self.mod.clone()
        for name, function in functions.items():
            mod.update_func(mod.get_global_var(name), function)
        return mod
