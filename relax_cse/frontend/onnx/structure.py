"""The structure of an ONNX file, apart from what its ops mean: order, nesting and size."""

from collections.abc import Iterable, Iterator
from typing import Any

from relax_cse.frontend import limits
from relax_cse.support.errors import InputError
from relax_cse.support.graphs import post_order

Key = tuple[str, str, str]  # of a function: its domain, name and overload


def opsets(owner: Any) -> dict[str, int]:
    return {domain_of(each): each.version for each in owner.opset_import}


def domain_of(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def in_order(nodes: Iterable[Any]) -> list[Any]:
    """Each node after those that it reads, and otherwise as they were.

    ONNX asks that of a file, but ONNX Runtime sorts them, and its float16 converter relies on that.
    """
    listed = [*nodes]
    producers = {name: index for index, node in enumerate(listed) for name in node.output if name}

    def read_by(index: int) -> Iterator[int]:
        return (producers[name] for name in _reads(listed[index]) if name in producers)

    return [listed[index] for index in post_order(range(len(listed)), read_by)]


def _reads(node: Any) -> list[str]:
    """Its inputs, and the names that its subgraphs take from outside."""
    names = [*node.input]
    for graph in _subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in _reads(inner)]
        names += [x for x in (*used, *(each.name for each in graph.output)) if x not in own]
    return names


def _subgraphs(node: Any) -> list[Any]:
    return [each.g for each in node.attribute if each.HasField("g")]


def has_attention(model: Any) -> bool:
    pending = [node for owner in (model.graph, *model.functions) for node in owner.node]
    ops = set()
    while pending:
        ops.add((node := pending.pop()).op_type)
        pending += [inner for graph in _subgraphs(node) for inner in graph.node]
    is_spelt_out = "Softmax" in ops and any("MatMul" in op for op in ops)
    return is_spelt_out or any(op.endswith("Attention") for op in ops)


def check_limits(model: Any, source: str) -> None:
    """Each call of a function counts as its body, which is how it is imported."""
    functions = {(domain_of(each), each.name, each.overload): each for each in model.functions}
    measured: dict[Key, tuple[int, int] | None] = {}  # None while it is being measured

    def measure(nodes: Iterable[Any], depth: int) -> tuple[int, int]:
        """How many nodes they come to, and how many levels lie below them."""
        limits.check_nesting(depth, source, limits.MAX_IMPORTED_NESTING)
        count = height = 0
        for node in nodes:
            inner = [measure(graph.node, depth + 1) for graph in _subgraphs(node)]
            if (key := (domain_of(node), node.op_type, node.overload)) in functions:
                inner.append(called(key, depth + 1))
            count += 1 + sum(size for size, _ in inner)
            height = max([height, *(below + 1 for _, below in inner)])
        limits.check_node_count(count, source)
        limits.check_nesting(depth + height, source, limits.MAX_IMPORTED_NESTING)
        return count, height

    def called(key: Key, depth: int) -> tuple[int, int]:
        if key not in measured:
            measured[key] = None
            measured[key] = measure(functions[key].node, depth)
        if (found := measured[key]) is None:
            raise InputError(f"cannot import {source}: its function `{key[1]}` calls itself")
        return found

    measure(model.graph.node, 0)
    for weight in model.graph.initializer:
        limits.check_tensor_size(weight.dims, 1, f"{source}: its weight `{weight.name}`")
