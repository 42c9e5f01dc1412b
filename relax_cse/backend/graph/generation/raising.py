"""Turns the kernels of a legalised module back into ops.

A kernel's name and numbers suggest some calls. One counts only if TVM makes that very kernel of it.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

import tvm_ffi
from tvm import relax, tirx
from tvm.relax import op

from relax_cse.analysis import types
from relax_cse.backend.graph.generation.scalars import legalised
from relax_cse.backend.schedule.stages import nests, stage_of
from relax_cse.ir.ffi import collect, handle, structural_equal
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.rule import Rule, rule
from relax_cse.rules.terms import ELEMENTWISE, call_op, const, reshaped, size
from relax_cse.sizes.arithmetic import equal

_BY_NAME = {name.rpartition(".")[2]: name for name in ELEMENTWISE}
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
        guesses = _guesses(graph, key[0], kernel, call, tensors)
        with contextlib.suppress(ValueError, TypeError, IndexError):  # a name may mislead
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


def _guesses(graph: RuleGraph, name: str, kernel: Any, call: Any, args: list[Any]) -> Iterator[Any]:
    name = name.removeprefix("tir_")
    stem = name if name in _BY_NAME else re.sub(r"_?\d+$", "", name)
    x, dtype, shape = args[0], graph.dtype(call), graph.shape(call)
    numbers = [*dict.fromkeys(each.value for each in collect(kernel.body, tirx.FloatImm))]
    if stem == "matmul":
        yield op.matmul(*args, out_dtype=dtype)
    elif stem == "transpose" and (stage := stage_of(nests(kernel)[0])):
        read = [*map(handle, stage.loads[0].indices)]
        yield op.permute_dims(x, [read.index(handle(axis.var)) for axis in stage.axes])
    elif stem == "reshape":
        yield reshaped(x, shape)
    elif stem == "expand_dims":
        ones = [axis for axis, length in enumerate(shape) if equal(length, 1)]
        for axes in itertools.combinations(ones, len(shape) - x.ty.ndim):
            yield op.expand_dims(x, axes)
    elif stem == "broadcast_to":
        yield op.broadcast_to(x, shape)
    elif stem == "cast":
        yield op.astype(x, dtype)
    elif stem == "softmax":
        yield op.nn.softmax(x)
    elif stem in ("layer_norm", "rms_norm"):
        axes = [*range(-args[1].ty.ndim, 0)]
        yield from (getattr(op.nn, stem)(*args, axes, epsilon) for epsilon in numbers)
    elif stem in ("attention", "attention_bias"):
        for scale, mask in itertools.product([None, *numbers], [None, "TopLeft", "BottomRight"]):
            yield op.nn.attention(
                *args, scale=scale and tirx.FloatImm("float32", scale), causal_mask=mask
            )
    elif stem in ("conv1d", "conv2d", "conv3d"):
        yield from _convolutions(graph, getattr(op.nn, stem), kernel, *args)
    elif stem == "clip":
        yield from (op.clip(x, *ends) for ends in itertools.permutations(numbers, 2))
    elif stem in _BY_NAME:
        yield call_op(_BY_NAME[stem], *args)
        for number in numbers if len(args) == 1 else ():
            scalar = const(number, graph.dtype(x))
            yield from (call_op(_BY_NAME[stem], x, scalar), call_op(_BY_NAME[stem], scalar, x))


def _convolutions(graph: RuleGraph, make: Any, kernel: Any, x: Any, w: Any) -> Iterator[Any]:
    """With channels first, as much padding before as after, and the same steps along each axis."""
    (_, channels, *lengths), padded = graph.shape(x), kernel.body.block.alloc_buffers[0].shape
    sides = [size(new - old) // 2 for new, old in zip(padded[2:], lengths, strict=True)]
    taps = graph.shape(w)[2:]
    for dilation, stride in itertools.product((1, 2, 4), dict.fromkeys((1, 2, taps[0], 3, 4))):
        yield make(x, w, stride, sides * 2, dilation, channels // graph.shape(w)[1])
