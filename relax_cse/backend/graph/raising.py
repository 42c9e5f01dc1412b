"""Turns the kernels of a legalised module back into ops.

A kernel's body suggests some calls. One counts only if TVM makes that very kernel of it.
"""

import contextlib
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax import op

from relax_cse.analysis import types
from relax_cse.backend.tir.calls import legalised
from relax_cse.backend.tir.stages import Stage, factors, nests, stage_of
from relax_cse.ir.ffi import collect, handle, op_name, structural_equal
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import Rule, rule
from relax_cse.rules.terms import ELEMENTWISE, call_op, const, reshaped, size
from relax_cse.sizes.arithmetic import equal

_MAX_GUESSES = 24


def raising() -> Rule:
    others: set[Any] = set()  # the kernels that are no op's, with the types of their calls

    @rule("relax.call_tir")
    def raise_kernel(call: Any, graph: RuleGraph) -> Any:
        """call_tir(the kernel that TVM makes of f(x), x) = f(x)"""
        kernel = graph.called_kernel(call)
        if (
            kernel is None
            or type(call.ty) is not relax.TensorType
            or "tirx.is_scheduled" in kernel.attrs
        ):
            return None
        given = graph.fields(call.args[1])
        tensors = [each for each in given if type(each.ty) is relax.TensorType]
        if not tensors or not hasattr(kernel.body, "block"):
            return None
        key = call.args[0].name_hint, tvm_ffi.StructuralKey([x.ty for x in (call, *given)])
        if key in others:
            return None
        guesses = _guesses(graph, kernel, call, tensors)
        with contextlib.suppress(ValueError, TypeError, IndexError):  # a guess may be ill-formed
            for guess in itertools.islice(guesses, _MAX_GUESSES):
                if _is_made_of(guess, kernel, call, given):
                    return guess
        others.add(key)
        return None

    return raise_kernel


def _is_made_of(guess: Any, kernel: tirx.PrimFunc, call: Any, given: list[Any]) -> bool:
    if (found := legalised(guess)) is None:
        return False
    made, legal = found
    if [*map(handle, legal.args[1].fields)] != [*map(handle, given)]:
        return False
    bare = (tirx.PrimFunc(each.params, each.body) for each in (made, kernel))
    return types.are_identical(legal.ty, call.ty) and structural_equal(*bare)


def _guesses(graph: RuleGraph, kernel: tirx.PrimFunc, call: Any, args: list[Any]) -> Iterator[Any]:
    stages = [stage for stage in map(stage_of, nests(kernel)) if stage]
    numbers = [*dict.fromkeys(each.value for each in collect(kernel.body, tirx.FloatImm))]
    products = sum(factors(stage) is not None for stage in stages)
    if len(stages) != len(nests(kernel)):
        return
    if products == 2:
        for scale, mask in itertools.product([None, *numbers], [None, "TopLeft", "BottomRight"]):
            factor = scale and tirx.FloatImm("float32", scale)
            yield op.nn.attention(*args, scale=factor, causal_mask=mask)
    elif products and len(stages) == 1:
        yield op.matmul(*args, out_dtype=graph.dtype(call))
    elif products:
        yield from _convolutions(graph, kernel, *args)
    elif any(stage.reduced for stage in stages):
        yield from _row_ops(args, numbers)
    elif len(stages) == len(args) == 1 and type(stages[0].stores[0].value) is tvm.ir.TensorLoad:
        yield from _layouts(stages[0], args[0], graph.shape(call))
    elif all(map(_goes_by_element, stages)):
        yield from _elementwise(graph, kernel, call, args, numbers)


def _row_ops(args: list[Any], numbers: list[float]) -> Iterator[Any]:
    if len(args) == 1:
        yield op.nn.softmax(*args)
    else:
        norm, axes = (
            op.nn.rms_norm if len(args) == 2 else op.nn.layer_norm,
            range(-args[1].ty.ndim, 0),
        )
        yield from (norm(*args, [*axes], epsilon) for epsilon in numbers)


def _layouts(stage: Stage, x: Any, shape: list[Any]) -> Iterator[Any]:
    read, own = [*map(handle, stage.loads[0].indices)], [handle(axis.var) for axis in stage.axes]
    if sorted(read) == sorted(own):
        yield op.permute_dims(x, [*map(read.index, own)])
    yield reshaped(x, shape)
    if len(shape) >= x.ty.ndim:
        yield op.broadcast_to(x, shape)
        ones = [axis for axis, length in enumerate(shape) if equal(length, 1)]
        for axes in itertools.combinations(ones, len(shape) - x.ty.ndim):
            yield op.expand_dims(x, axes)


def _goes_by_element(stage: Stage) -> bool:
    indices = (index for load in stage.loads for index in load.indices)
    return all(isinstance(index, tvm.ir.Var | tirx.IntImm) for index in indices)


def _elementwise(
    graph: RuleGraph, kernel: tirx.PrimFunc, call: Any, args: list[Any], numbers: list[float]
) -> Iterator[Any]:
    x, operations = args[0], _operations(kernel)
    if len(args) == 1 and graph.dtype(x) != graph.dtype(call):
        yield op.astype(x, graph.dtype(call))
    if len(args) == 1 and operations == {"Max", "Min"}:
        yield from (op.clip(x, *ends) for ends in itertools.permutations(numbers, 2))
    for name, count in _by_operations().get(operations, ()):
        if count == len(args):
            yield call_op(name, *args)
        for number in numbers if (count, len(args)) == (2, 1) else ():
            scalar = const(number, graph.dtype(x))
            yield from (call_op(name, x, scalar), call_op(name, scalar, x))


def _operations(kernel: tirx.PrimFunc) -> frozenset[str]:
    """What a kernel does to its elements, whatever their shapes and dtypes."""
    values = [store.value for store in collect(kernel.body, tirx.BufferStore)]
    leaves = tvm.ir.Var, tvm.ir.TensorLoad, tvm.ir.Op, tirx.IntImm, tirx.FloatImm, tirx.Cast
    parts = (part for part in collect(values, tvm.ir.Expr) if not isinstance(part, leaves))
    return frozenset(op_name(part) or type(part).__name__ for part in parts)


@functools.cache
def _by_operations() -> dict[frozenset[str], list[tuple[str, int]]]:
    """The elementwise ops that have no attributes, each with its number of operands."""
    found = defaultdict(list)
    for name in sorted(ELEMENTWISE):
        known, dtypes = tvm.ir.Op.get(name), _sample_dtypes(name)
        sample = call_op(name, *(relax.Var("x", relax.TensorType([2], x)) for x in dtypes))
        if not known.attrs_type_key and (made := legalised(sample)) is not None:
            found[_operations(made[0])].append((name, len(dtypes)))
    return found


def _sample_dtypes(name: str) -> list[str]:
    if name == "relax.where":
        return ["bool", "float32", "float32"]
    dtype = (
        "bool" if "logical" in name else "int32" if re.search("bitwise|shift", name) else "float32"
    )
    return [dtype] * int(tvm.ir.Op.get(name).num_inputs)


def _convolutions(graph: RuleGraph, kernel: Any, x: Any, w: Any) -> Iterator[Any]:
    """With channels first, as much padding before as after, and the same steps along each axis."""
    (_, channels, *lengths), padded = graph.shape(x), kernel.body.block.alloc_buffers[0].shape
    sides = [size(new - old) // 2 for new, old in zip(padded[2:], lengths, strict=True)]
    taps = graph.shape(w)[2:]
    make = [op.nn.conv1d, op.nn.conv2d, op.nn.conv3d][len(taps) - 1]
    for dilation, stride in itertools.product((1, 2, 4), dict.fromkeys((1, 2, taps[0], 3, 4))):
        yield make(x, w, stride, sides * 2, dilation, channels // graph.shape(w)[1])
