"""The converters of ONNX's ops, by domain and name, and what they share.

A converter takes the node's inputs in order, and its attributes by name. Its signature is the list
of what it honours: a node with any other input or attribute is refused. An attribute that became an
input in a later opset arrives in the same parameter. One named `node` is given a `Node`.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import onnx

from relax_cse.frontend.tensors import control, sizes, values
from relax_cse.frontend.tensors.sizes import Dim
from relax_cse.frontend.tensors.tensor import Tensor

MICROSOFT = "com.microsoft"

Converter = TypeVar("Converter", bound=Callable[..., Any])
Integers: TypeAlias = Tensor | Sequence[int]  # an input, or an attribute of an older opset

CONVERTERS: dict[tuple[str, str], Callable[..., Any]] = {}


class Node(NamedTuple):
    version: int  # the opset that last changed the op
    outputs: int  # up to the last that is named
    all_outputs: int


class Subgraph(NamedTuple):
    """An attribute that is a graph."""

    run: Callable[..., list[Any]]
    ranks: list[int]  # that it states for its inputs, or 0


def converts(names: str, domain: str = "") -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update({(domain, name): converter for name in names.split()})
        return converter

    return register


def dtype_name(code: int) -> str:
    if code == onnx.TensorProto.STRING:
        return "string"
    return str(onnx.helper.tensor_dtype_to_np_dtype(code).name)


def integers(given: "Integers | int", is_natural: bool = False) -> list[Dim]:
    if isinstance(given, Tensor):
        return values.integers(given, is_natural)
    return [given] if isinstance(given, int) else [*given]


def over_axes(
    axes: "Integers | int",
    rank: int,
    body: Callable[[list[int]], Any],
    is_set: bool = False,
    excluded: Sequence[int] = (),
) -> Any:
    """`body` of the axes. If they depend on data, each way that they can be gets a branch."""
    found = integers(axes)
    if all(isinstance(axis, int) for axis in found):
        return body([*map(int, found)])
    found = [sizes.select(sizes.less(axis, 0), axis + rank, axis) for axis in found]

    def case(chosen: Sequence[int]) -> tuple[Dim, control.Body]:
        if is_set:
            tests = (sizes.less(0, sum(sizes.equal(a, b) for a in found)) for b in chosen)
        else:
            tests = (sizes.equal(a, b) for a, b in zip(found, chosen, strict=True))
        return sizes.product(tests), lambda: [body([*chosen])]

    allowed = [axis for axis in range(rank) if axis not in excluded]
    choices = (itertools.combinations if is_set else itertools.permutations)(allowed, len(found))
    cases = [*map(case, itertools.islice(choices, control.MAX_CASES + 1))]
    return control.switch(cases, "its axes are out of range, or repeat")[0]
