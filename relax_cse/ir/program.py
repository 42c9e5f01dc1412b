"""A module whose Relax functions have been read."""

from collections.abc import Collection, Container, Iterable, Iterator
from typing import Any, NamedTuple

import tvm
from tvm import relax

from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import FUNCTION, LITERAL, Graph, Node
from relax_cse.ir.read import read
from relax_cse.ir.type_graph import Known

# Attributes of a function that was imported from a model file.
INPUT_NAMES, OUTPUT_NAMES = "input_names", "output_names"
STATE_NAMES = "state_names"  # of its last parameters, which it updates in place
SIZE_RANGES = "size_ranges"  # TVM's own attribute for bounds would have memory planned at them
USUAL_SIZES = "usual_sizes"  # what the file's labels say of some symbols, though any value will do
# Of a kernel that checks sizes against what the file rules out: the message that it gives.
STATED_LIMIT = "relax_cse.stated_limit"


def functions_of(mod: tvm.IRModule) -> dict[str, Any]:
    return {str(var.name_hint): function for var, function in mod.functions_items()}


def is_public(name: str, function: Any) -> bool:
    """Whether code outside the module may call `function`. Lowering gives `main` a symbol."""
    if isinstance(function, relax.ExternFunc):
        return False
    return name == "main" or function.attrs.get("global_symbol") is not None


def entry_points(mod: tvm.IRModule) -> dict[str, relax.Function]:
    """The public Relax functions, in the order of their names."""
    return {
        name: function
        for name, function in sorted(functions_of(mod).items())
        if isinstance(function, relax.Function) and is_public(name, function)
    }


class Callee(NamedTuple):
    name: str | None = None
    function: Node | None = None  # if it is a Relax function, local or global
    kernel: Any = None  # if it is a PrimFunc


class Program:
    def __init__(
        self, mod: tvm.IRModule, sealed: Container[str] = (), earlier: Iterable[Graph] = ()
    ) -> None:
        """`sealed` names the functions that no pass may rewrite.

        A function that one of the `earlier` graphs shows is not read again.
        """
        self.mod = mod
        # By name, since the module's own order changes from one process to the next.
        self.functions = functions_of(mod)
        self.new_kernels: dict[str, Any] = {}  # that rules have made, and may come to call
        self._callees: Known[Callee] = {}
        known = {
            (each.name, handle(each.root.expr), each.root.scope.sealed): each for each in earlier
        }
        self.graphs = {
            name: known.get((name, handle(function), name in sealed))
            or read(name, function, sealed=name in sealed)
            for name, function in self.functions.items()
            if isinstance(function, relax.Function)
        }
        self._graphs_by_scope = {
            scope.function: graph
            for graph in self.graphs.values()
            for function in graph.functions
            for scope in (function.scope, function.bodies[0].scope)
        }

    def open_nodes(self) -> Iterator[Node]:
        """Those that are ours to lower, as opposed to a fused group's or another compiler's."""
        return (n for graph in self.graphs.values() for n in graph.nodes if not n.scope.sealed)

    def graph_of(self, node: Node) -> Graph:
        return self._graphs_by_scope[node.scope.function]

    def resolve(self, callee: Node) -> Callee:
        """What is known of the function that the value `callee` is."""
        definition = callee.definition
        if definition.kind is FUNCTION:
            return Callee(function=definition)
        if definition.kind is not LITERAL:
            return Callee()
        if (key := handle(definition.expr)) not in self._callees:
            self._callees[key] = definition.expr, self._named(definition.expr)
        return self._callees[key][1]

    def _named(self, expr: Any) -> Callee:
        if type(expr) is tvm.ir.GlobalVar:
            name = str(expr.name_hint)
        elif type(expr) is relax.ExternFunc:  # the virtual machine looks in the module first
            name = str(expr.global_symbol)
        else:
            return Callee()
        target: Any = self.functions.get(name, self.new_kernels.get(name))
        if type(target) is relax.ExternFunc:
            return Callee(str(target.global_symbol))
        if type(target) is relax.Function:
            return Callee(name, function=self.graphs[name].root)
        return Callee(name, kernel=target if type(target) is tvm.tirx.PrimFunc else None)

    def is_offloaded(self, name: str | None) -> bool:
        """Whether `RunCodegen` has compiled a group of ops to the function of this name.

        The compiled code that a module carries may also be a user's own, which could do anything.
        All that tells the two apart is the prefix that TVM gives to the groups that it forms.
        """
        if name is None or not name.startswith("fused_"):
            return False
        compiled = self.mod.get_attr("external_mods") or ()
        return any(each.implements_function(name, True) for each in compiled)

    def with_functions(
        self, functions: dict[tvm.ir.GlobalVar, Any], without: Collection[str] = ()
    ) -> tvm.IRModule:
        """A module with `functions` added or replaced: the input, if there is nothing to do."""
        if not functions and not without:
            return self.mod
        mod = self.mod.clone()
        for name in without:
            del mod[name]
        for var, function in functions.items():
            mod.update_func(var, function)
        return mod
