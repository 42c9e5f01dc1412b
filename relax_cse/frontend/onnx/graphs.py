"""Goes through the nodes of an ONNX graph, and holds each value to the type that is stated."""

import collections
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from relax_cse.frontend import limits, signature
from relax_cse.frontend.onnx import ops  # noqa: F401  (registers the converters)
from relax_cse.frontend.onnx.nibbles import Nibbles
from relax_cse.frontend.onnx.registry import CONVERTERS, Node, Subgraph, dtype_name
from relax_cse.frontend.onnx.structure import domain_of, in_order, opsets
from relax_cse.frontend.tensors.builder import current
from relax_cse.frontend.tensors.tensor import Tensor, constant, numpy_dtype
from relax_cse.support.errors import InputError, Refusal

_ADVICE = "Export the model without it, or cut the graph before it with onnx.utils.extract_model"
_BLOCKED, _BLOCKED_ADVICE = (
    "com.microsoft.nchwc",
    "Those of com.microsoft.nchwc fit one machine alone. To avoid them, save the file with "
    "graph_optimization_level = ORT_ENABLE_EXTENDED",
)
_NIBBLES = {onnx.TensorProto.INT4: "int8", onnx.TensorProto.UINT4: "uint8"}
_TAKE_NIBBLES = "DequantizeLinear", "GatherBlockQuantized"
_KIND = onnx.AttributeProto

Values = collections.ChainMap[str, Any]


class _Frame(NamedTuple):
    """What the nodes of the main graph, or of one call of a function, have in common."""

    opsets: Mapping[str, int]
    attributes: Mapping[str, Any] = {}  # of the call
    stated: Mapping[str, Any] = {}  # types, by the name of a value
    is_built_in: bool = False  # the body is onnx's own, so messages name the call alone


def _label(node: Any) -> tuple[str, str]:
    op = f"{node.domain}.{node.op_type}" if domain_of(node) else node.op_type
    return op, node.name or next(filter(None, node.output), "")


@functools.cache
def _schema(domain: str, op: str, opset: int) -> Any:
    """ONNX Runtime's optimiser writes ops such as LayerNormalization into older opsets."""
    for version in range(opset, max(opset, onnx.defs.onnx_opset_version()) + 1):
        if onnx.defs.has(op, version, domain):
            return onnx.defs.get_schema(op, version, domain)
    return None


@functools.cache
def _defining_schema(domain: str, op: str, opset: int) -> Any:
    """One that has a function body. An op may have gained it later, with no other change."""
    own = _schema(domain, op, opset)
    for version in range(opset, onnx.defs.onnx_opset_version() + 1) if own else ():
        later = _schema(domain, op, version)
        if later.attributes.keys() == own.attributes.keys() and _body_versions(later):
            return later
    return None


class Importer:
    def __init__(self, model: Any, source: str, array: Callable[[Any], Any]) -> None:
        self._model, self._source, self._array = model, source, array
        self._functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}
        self._holds_numbers = True
        self._expanded = 0  # bytes of sparse weights

    def check_ops(self) -> None:
        nodes = [*self._unknown(self._model.graph.node, opsets(self._model), set())]
        advice = _BLOCKED_ADVICE if _BLOCKED in map(domain_of, nodes) else _ADVICE
        signature.unsupported(self._source, map(_label, nodes), advice)

    def run(self, inputs: Mapping[str, Tensor], holds_numbers: bool) -> list[Any]:
        self._holds_numbers, self._expanded = holds_numbers, 0
        return self._graph(self._model.graph, Values(), _Frame(opsets(self._model)), inputs)

    def _unknown(self, nodes: Iterable[Any], versions: Any, seen: set[Any]) -> Iterator[Any]:
        for node in nodes:
            domain = domain_of(node)
            for attribute in node.attribute:
                yield from self._unknown(attribute.g.node, versions, seen)
            if (key := (domain, node.op_type, node.overload)) in self._functions:
                if key not in seen:
                    seen.add(key)
                    function = self._functions[key]
                    yield from self._unknown(function.node, versions | opsets(function), seen)
            elif key[:2] not in CONVERTERS and not _defining_schema(
                *key[:2], versions.get(domain, 1)
            ):
                yield node

    def _graph(
        self, graph: Any, outer: Values, frame: _Frame, given: Mapping[str, Any]
    ) -> list[Any]:
        values = outer.new_child({each.name: each for each in graph.initializer})
        values.update({each.values.name: each for each in graph.sparse_initializer}, **given)
        stated = {each.name: each.type for each in (*graph.value_info, *graph.output)}
        self._nodes(graph.node, values, frame._replace(stated=stated))
        try:
            return [self._value(values, each.name) for each in graph.output]
        except Refusal as error:
            raise InputError(f"cannot import {self._source}: {error}") from error

    def _value(self, values: Values, name: str, takes_nibbles: bool = False) -> Any:
        """A weight is read when it is first used, so that an unused one can be of any type."""
        owner = next((each for each in values.maps if name in each), None)
        if owner is None:
            raise Refusal(f"nothing before it defines `{name}`")
        if takes_nibbles and (dtype := _NIBBLES.get(getattr(owner[name], "data_type", None))):
            return Nibbles(self._array(owner[name]).astype(dtype))
        if isinstance(owner[name], onnx.TensorProto | onnx.SparseTensorProto):
            owner[name] = self._constant(owner[name])
        return owner[name]

    def _constant(self, proto: Any) -> Tensor:
        if isinstance(proto, onnx.TensorProto):
            return constant(self._array(proto), dtype_name(proto.data_type))
        entries, places = self._array(proto.values), self._array(proto.indices)
        self._expanded += math.prod(proto.dims) * entries.itemsize
        limits.check_expanded_size(self._expanded, f"{self._source}: `{proto.values.name}`")
        dense = np.zeros(proto.dims, entries.dtype)
        dense.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, dense.shape)] = (
            entries
        )
        return constant(dense)

    def _nodes(self, nodes: Iterable[Any], values: Values, frame: _Frame) -> None:
        builder = current()
        for node in in_order(nodes):
            op, name = _label(node)
            place = f"node `{name}` ({op})"
            if not frame.is_built_in:
                builder.place, builder.name = place, next(filter(None, node.output), op)
            try:
                results = self._node(node, values, frame)
                for index, output in enumerate(node.output):
                    if output and index >= len(results):
                        raise Refusal(f"its output {index}, `{output}`, is not supported")
                    if output:
                        values[output] = self._held(results[index], frame.stated.get(output))
                        if isinstance(results[index], Tensor) and frame.stated:
                            builder.note(output, results[index])
            except InputError:
                raise
            except Exception as error:  # TVM raises errors of every class
                if frame.is_built_in:
                    raise
                raise signature.refused(self._source, place, error, _ADVICE) from error

    def _held(self, value: Any, stated: Any) -> Any:
        """Only types and numbers are held. Exporters reuse a name for sizes that differ."""
        if stated is None or not isinstance(value, Tensor):
            return value
        tensor = stated.tensor_type
        if tensor.elem_type and (dtype := dtype_name(tensor.elem_type)) != value.dtype:
            raise Refusal(f"it gives {value.dtype}, but the file says {dtype}")
        if not tensor.HasField("shape"):
            return value
        numbers = [d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim]
        pairs = [*zip(value.shape, numbers, strict=False)]
        differs = any(isinstance(have, int) and 0 <= want != have for have, want in pairs)
        if len(numbers) != value.ndim or (differs and self._holds_numbers):
            said = ", ".join(str(number) if number >= 0 else "?" for number in numbers)
            raise Refusal(f"it gives the shape {[*value.shape]}, but the file says [{said}]")
        return value

    def _node(self, node: Any, values: Values, frame: _Frame) -> Sequence[Any]:
        domain = domain_of(node)
        takes_nibbles = node.op_type in _TAKE_NIBBLES
        inputs = [self._value(values, name, takes_nibbles) if name else None for name in node.input]
        attributes = {}
        for each in node.attribute:
            if not each.ref_attr_name or each.ref_attr_name in frame.attributes:
                attributes[each.name] = frame.attributes.get(each.ref_attr_name, each)
        if function := self._functions.get((domain, node.op_type, node.overload)):
            attributes = {each.name: each for each in function.attribute_proto} | attributes
            return self._call(function, inputs, _Frame(frame.opsets, attributes))
        opset = frame.opsets.get(domain, 1)
        schema = _schema(domain, node.op_type, opset)
        defaults = {
            name: each.default_value
            for name, each in (schema.attributes.items() if schema else ())
            if each.default_value.type
        }
        whole = _with_attributes(node, attributes)
        results: Sequence[Any]
        if (converter := CONVERTERS.get((domain, node.op_type))) is None:
            dtypes = _dtypes(schema, whole, inputs)
            body = _body(opset, whole, inputs)
            results = self._call(
                body, inputs, _Frame(frame.opsets, defaults | attributes, {}, True)
            )
        else:
            dtypes = {} if frame.is_built_in else _dtypes(schema, whole, inputs)
            options = self._options(converter, attributes, defaults, values, frame)
            if "node" in _signature(converter).parameters:
                count = max((i + 1 for i, name in enumerate(node.output) if name), default=0)
                options["node"] = Node(
                    schema.since_version if schema else opset, count, len(node.output)
                )
            results = _applied(converter, inputs, options)
        for name, result in zip(node.output, results, strict=False):
            if isinstance(result, Tensor) and dtypes.get(name, result.dtype) != result.dtype:
                raise Refusal(f"it gives {result.dtype} where ONNX has {dtypes[name]}")
        return results

    def _call(self, function: Any, inputs: Sequence[Any], frame: _Frame) -> list[Any]:
        values = Values(
            dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        )
        self._nodes(
            function.node, values, frame._replace(opsets={**frame.opsets, **opsets(function)})
        )
        return [values.get(name) for name in function.output]

    def _options(
        self, converter: Any, given: Any, defaults: Any, values: Values, frame: _Frame
    ) -> dict[str, Any]:
        honoured, options = _signature(converter).parameters, {}
        takes_all = any(each.kind is each.VAR_KEYWORD for each in honoured.values())
        for name, proto in (defaults | given).items():
            value = self._attribute(proto, values, frame)
            if name in honoured or takes_all:
                options[name] = value
            elif name not in defaults or value != self._attribute(defaults[name], values, frame):
                raise Refusal(f"its attribute {name}={value!r} is not supported")
        return options

    def _attribute(self, proto: Any, values: Values, frame: _Frame) -> Any:
        value = onnx.helper.get_attribute_value(proto)
        if proto.type in (_KIND.TENSOR, _KIND.SPARSE_TENSOR):
            return self._constant(value)
        if proto.type == _KIND.GRAPH:
            names = [each.name for each in value.input]

            def run(*args: Any) -> list[Any]:
                return self._graph(value, values, frame, dict(zip(names, args, strict=True)))

            return Subgraph(run, [len(each.type.tensor_type.shape.dim) for each in value.input])
        if proto.type == _KIND.STRINGS:
            return [each.decode() for each in value]
        return value.decode() if proto.type == _KIND.STRING else value


_signature = functools.cache(inspect.signature)


def _applied(converter: Any, inputs: list[Any], options: dict[str, Any]) -> Sequence[Any]:
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    try:
        bound = _signature(converter).bind(*inputs, **options)
    except TypeError as error:
        raise Refusal(f"its inputs and attributes are not supported: {error}") from None
    results = converter(*bound.args, **bound.kwargs)
    return results if isinstance(results, tuple) else [results]


def _with_attributes(node: Any, attributes: Mapping[str, Any]) -> Any:
    """The node as onnx needs to see it: with no reference to an attribute of a call."""
    if not any(each.ref_attr_name for each in node.attribute):
        return node
    whole = onnx.helper.make_node(node.op_type, node.input, node.output, domain=node.domain)
    for name, each in attributes.items():
        whole.attribute.append(each)
        whole.attribute[-1].name = name
    return whole


def _type(value: Any) -> Any:
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(_type(value[0] if value else None))
    code = onnx.helper.np_dtype_to_tensor_dtype(numpy_dtype(value.dtype))
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return onnx.helper.make_tensor_type_proto(code, shape)


def _dtypes(schema: Any, node: Any, inputs: Sequence[Any]) -> dict[str, str]:
    """Those that ONNX gives the node's outputs. It raises if the node is not valid."""
    named = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
    is_plain = all(isinstance(value, Tensor) for value in named.values())
    if not (schema and named and is_plain) or schema.deprecated:
        return {}
    if any(each.type == _KIND.GRAPH for each in node.attribute):
        return {}
    types = {name: _type(value) for name, value in named.items()}
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types)
    except onnx.shape_inference.InferenceError as error:
        if "ShapeInferenceError" in str(error):  # some of its rules need the values of inputs
            return {}
        raise
    codes = {name: each.tensor_type.elem_type for name, each in found.items()}
    return {name: dtype_name(code) for name, code in codes.items() if code}


def _body_versions(schema: Any) -> list[int]:
    return sorted(
        {*schema.function_opset_versions, *schema.context_dependent_function_opset_versions}
    )


def _body(opset: int, node: Any, inputs: Sequence[Any]) -> Any:
    """The function that ONNX defines the op by. It may be written in a later opset than the op."""
    if (schema := _defining_schema(domain_of(node), node.op_type, opset)) is None:
        raise Refusal(f"its definition needs {node.op_type}, which is not supported")
    versions = _body_versions(schema)
    version = max((each for each in versions if each <= opset), default=versions[0])
    if version in schema.function_opset_versions:
        data = schema.get_function_with_opset_version(version)
    else:
        types = [_type(each).SerializeToString() for each in inputs]
        data = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    if not (body := onnx.FunctionProto.FromString(data)).node:
        raise Refusal("onnx has no definition of it for these inputs")
    return body
