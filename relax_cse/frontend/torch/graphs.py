"""Goes through the nodes of a graph of torch's, and holds each value to the type that is stated."""

import functools
import inspect
import operator
from collections.abc import Sequence
from typing import Any

import torch

from relax_cse.frontend import signature
from relax_cse.frontend.formulas import Unreadable, formula
from relax_cse.frontend.tensors import sizes
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.sizes import Dim, Size
from relax_cse.frontend.tensors.tensor import Tensor, constant, held, numpy_dtype
from relax_cse.frontend.torch import ops  # noqa: F401  (registers the converters)
from relax_cse.frontend.torch.registry import CONVERTERS, dtype_name, op_name
from relax_cse.support.errors import InputError, Refusal

_ADVICE = "Write that part of the model with other ops, or export it to ONNX and try that file"
# These say where and how a tensor is stored, and change no value.
_STORAGE = ("device", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad")

_signature = functools.cache(inspect.signature)


def spelling(size: Any) -> int | str:
    """A number, or a formula of torch's symbols."""
    text = str(size)
    return int(text) if text.lstrip("-").isdecimal() else text


def from_torch(tensor: Any) -> Tensor:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        raise Refusal(f"a weight that is a {type(tensor).__name__} of its kind is not supported")
    dtype = dtype_name(tensor.dtype)
    kind = numpy_dtype(dtype)
    plain = tensor.detach().cpu().contiguous()
    bits = plain.view(torch.int16) if dtype == "bfloat16" else plain
    return constant(bits.numpy().view(kind), dtype)


def _origin(node: Any) -> str:
    """The node's name, and where in the model it comes from."""
    node = node.args[0] if node.target is operator.getitem else node
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f"{modules[-1]}/{node.name}" if modules else str(node.name)


def _label(node: Any) -> str:
    """A primitive is named by the op that it was decomposed from, and so is one of its results."""
    node = node.args[0] if node.target is operator.getitem else node
    if not isinstance(node.target, torch._ops.OpOverload):
        return op_name(node.target)
    is_primitive = node.target.namespace == "prims"
    return str(node.meta.get("original_aten", node.target) if is_primitive else node.target)


class Importer:
    def __init__(self, source: str) -> None:
        self._source = source
        self.symbols: dict[str, Dim] = {}  # by torch's spelling

    def check_ops(self, module: Any) -> None:
        graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
        calls = (node for graph in graphs for node in graph.nodes if node.op == "call_function")
        unknown = (
            (_label(node), _origin(node))
            for node in calls
            if node.target is not operator.getitem and op_name(node.target) not in CONVERTERS
        )
        signature.unsupported(self._source, unknown, _ADVICE)

    def run(self, module: Any, arguments: Sequence[Any]) -> list[Any]:
        """An argument may be a function that gives its value, to be called if it is used."""
        builder, pending = current(), iter(arguments)
        values: dict[Any, Any] = {}

        def value(node: Any) -> Any:
            return (
                values[node]()
                if node.op == "placeholder" and callable(values[node])
                else values[node]
            )

        for node in module.graph.nodes:
            try:
                if node.op == "placeholder":
                    values[node] = next(pending)
                elif node.op == "get_attr":
                    values[node] = self._attribute(operator.attrgetter(node.target)(module))
                elif node.op == "call_function" and (
                    node.users or node.target is not operator.getitem
                ):
                    builder.place, builder.name = (
                        f"node `{_origin(node)}` ({_label(node)})",
                        node.name,
                    )
                    args, options = torch.fx.node.map_arg((node.args, node.kwargs), value)
                    values[node] = self.held(_call(node, args, options), node.meta.get("val"))
                    if isinstance(values[node], Tensor):
                        builder.note(node.name, values[node])
            except InputError:
                raise
            except Exception as error:  # TVM raises errors of every class
                raise signature.refused(self._source, builder.place, error, _ADVICE) from error
        results = torch.fx.node.map_arg(module.graph.output_node().args[0], value)
        return [*results] if isinstance(results, list | tuple) else [results]

    def _attribute(self, found: Any) -> Any:
        if isinstance(found, torch.Tensor):
            return from_torch(found)

        def run(*arguments: Any) -> list[Any]:
            outer = dict(self.symbols)  # those that a branch defines end with it
            try:
                return self.run(found, arguments)
            finally:
                self.symbols = outer

        return run

    def held(self, value: Any, stated: Any) -> Any:
        """The items of a list are held when they are taken from it."""
        if isinstance(stated, torch.SymInt) and isinstance(value, int | Size):
            size = self._size(stated, value)
            current().require(sizes.equal(size, value), f"a size of {value} must be {size}")
            return size
        if not isinstance(stated, torch.Tensor):
            return value
        if stated.layout != torch.strided:
            raise Refusal(f"tensors in the layout {stated.layout} are not supported")
        if (dtype := dtype_name(stated.dtype)) != value.dtype:
            raise Refusal(f"it gives {value.dtype}, but the file says {dtype}")
        if value.ndim != stated.ndim:
            raise Refusal(
                f"it gives the shape {[*value.shape]}, but the file says {[*stated.shape]}"
            )
        return held(value, [*map(self._size, stated.shape, value.shape)])

    def _size(self, stated: Any, found: Dim) -> Dim:
        """A size that is no formula of known ones depends on data, and `found` then defines it."""
        text = spelling(stated)
        size = text if isinstance(text, int) else self.symbols.get(text)
        try:
            size = formula(str(text), self.symbols.get) if size is None else size
        except Unreadable:
            return self.symbols.setdefault(str(text), found)
        return found if _parts_only_below_two(size, found) else size


def _parts_only_below_two(stated: Dim, found: Dim) -> bool:
    """torch takes each dynamic size to be at least 2, so it states 4 for `min(past + seq, 4)`."""
    symbols = sizes.symbols(stated, found)
    if stated == found or not all(map(current().is_from_inputs, (stated, found))):
        return False

    def at(number: int) -> list[int]:
        return [sizes.evaluate(each, dict.fromkeys(symbols, number)) for each in (stated, found)]

    parts = any(0 <= a != b for a, b in map(at, (0, 1)))
    return parts and all(a == b for a, b in map(at, (2, 3, 17)))


def _call(node: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if node.target is operator.getitem:
        if args[1] >= len(args[0]):
            raise Refusal(f"its result {args[1]} is not supported")
        item = args[0][args[1]]
        return item() if callable(item) else item
    converter = CONVERTERS[op_name(node.target)]
    honoured = _signature(converter).parameters
    if isinstance(node.target, torch._ops.OpOverload):
        args, options = _arguments(node.target._schema, args, options, honoured)
    if "out" in honoured:
        first = torch.utils._pytree.tree_leaves(node.meta["val"])[0]
        options = {**options, "out": dtype_name(first.dtype)}
    if "fake" in honoured:
        options = {**options, "fake": node.args[0].meta["val"]}
    return converter(*args, **options)


def _arguments(schema: Any, args: Any, options: Any, honoured: Any) -> tuple[list[Any], Any]:
    """All those that the converter takes, with the schema's defaults filled in."""
    kinds = [each.kind for each in honoured.values()]
    room = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    takes_all = inspect.Parameter.VAR_POSITIONAL in kinds
    positional, named = [], {}
    for index, each in enumerate(schema.arguments):
        value = args[index] if index < len(args) else options.get(each.name, each.default_value)
        if not each.kwarg_only and (takes_all or index < room):
            positional.append(value)
        elif each.kwarg_only and each.name in honoured and each.name != "out":
            named[each.name] = value
        elif each.name == "dtype" and "out" in honoured:
            continue  # the result has it
        elif each.name not in _STORAGE and (
            isinstance(value, Tensor) or value != each.default_value
        ):
            raise Refusal(f"its argument {each.name} is not supported")
    return positional, named
