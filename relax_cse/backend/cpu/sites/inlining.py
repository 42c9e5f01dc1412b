"""A kernel that unpacks or rescales a tensor, as an operand that is worked out where it is read.

Its indices must be sums of digits, such as `k // 8` and `k % 8`, since those have strides.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from relax_cse.analysis import types
from relax_cse.analysis.kernels import kernel_may_trap
from relax_cse.backend.cpu.kernels.operands import (
    COUNT,
    Apply,
    Inexpressible,
    Operand,
    Run,
    Strided,
)
from relax_cse.backend.cpu.sites.scalars import DTYPES, is_vectorisable
from relax_cse.backend.tir.fences import with_fences, with_wrapping
from relax_cse.backend.tir.stages import nests, stage_of
from relax_cse.ir import ffi
from relax_cse.ir.ffi import collect, handle, op_name
from relax_cse.rewrite.graph import RuleGraph

_MAX_STAGES = 8
_DIVISIONS = tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod
_ARITHMETIC = tvm.ir.Var, tirx.Add, tirx.Sub, tirx.Mul, *_DIVISIONS


class _Digit(NamedTuple):
    """`index // unit % base * scale`, for the index along `axis`."""

    axis: int
    unit: int
    base: int
    scale: int


class _Sum(NamedTuple):
    digits: list[_Digit]
    constant: int = 0

    def plus(self, other: "_Sum", factor: int = 1) -> "_Sum":
        scaled = [each._replace(scale=each.scale * factor) for each in other.digits]
        return _Sum(self.digits + scaled, self.constant + other.constant * factor)

    def divided(self, divisor: int) -> tuple["_Sum", "_Sum"]:
        """The quotient and the remainder."""
        if divisor <= 0 or min([self.constant, *(each.scale for each in self.digits)]) < 0:
            raise Inexpressible
        high, low = [], []
        for axis, unit, base, scale in self.digits:
            inner = divisor // math.gcd(scale, divisor)  # the steps that make a whole quotient
            if base % inner == 0:
                high.append(_Digit(axis, unit * inner, base // inner, scale * inner // divisor))
            low.append(_Digit(axis, unit, base if base % inner else inner, scale))
        if self.constant % divisor + sum((x.base - 1) * x.scale for x in low) >= divisor:
            raise Inexpressible
        return _Sum(high, self.constant // divisor), _Sum(low, self.constant % divisor)

    def strided(self, tensor: Any, shape: list[int]) -> Strided:
        axes = []
        for axis, length in enumerate(shape):
            own = [each for each in self.digits if each.axis == axis and each.base > 1]
            marks = sorted({1, length, *(n for x in own for n in (x.unit, x.unit * x.base))})
            runs = []
            for low, high in itertools.pairwise(marks):
                if high % low:
                    raise Inexpressible
                steps = (x.scale * low // x.unit for x in own if x.unit <= low < x.unit * x.base)
                runs.append(Run(high // low, sum(steps)))
            axes.append(tuple(runs[::-1]))
        return Strided(tensor, tuple(axes), self.constant)


def inlined(graph: RuleGraph, call: Any) -> Operand:
    """Of a `call_tir`. Raises Inexpressible unless each element is a formula of a few others."""
    kernel, given = graph.called_kernel(call), graph.fields(call.args[1])
    shapes = [types.static_extents(each.ty) for each in (*given, call)]
    if kernel is None or None in shapes or not _is_formula(kernel, shapes):
        raise Inexpressible
    kernel, shape = with_wrapping(with_fences(kernel), is_llvm=True), shapes[-1] or []
    stages = {handle(x.stores[0].buffer): x for x in map(stage_of, nests(kernel)) if x}
    tensors = dict(zip(map(handle, kernel.params), given, strict=False))

    def element(buffer: Any, indices: list[_Sum]) -> Operand:
        if handle(buffer) in tensors:
            address = _Sum([])
            for index, length in zip(indices, buffer.shape, strict=True):
                address = index.plus(address, int(length))
            return address.strided(tensors[handle(buffer)], shape)
        if handle(buffer) not in stages:
            raise Inexpressible
        stage = stages[handle(buffer)]
        known = {handle(axis.var): _Sum([]) for axis in stage.axes}
        known |= zip(map(handle, stage.stores[0].indices), indices, strict=True)
        operands: list[Operand] = []
        holes: list[Any] = []

        def hole(operand: Operand, like: Any) -> Any:
            operands.append(operand)
            holes.append(tvm.ir.Var("x", like.ty))
            return holes[-1]

        def load(part: Any) -> Any:
            return hole(element(part.source, [_parsed(i, known) for i in part.indices]), part)

        def count(part: Any) -> Any:
            names = ffi.variables(part)
            is_index = names and names <= known.keys() and "int" in str(part.ty.dtype)
            return hole(_parsed(part, known).strided(COUNT, shape), part) if is_index else part

        rules = [(tvm.ir.TensorLoad, load), *((cls, count) for cls in _ARITHMETIC)]
        value = tvm_ffi.structural_map(stage.stores[0].value, rules, order="pre")
        return Apply(functools.partial(_filled, value, holes), tuple(operands))

    whole = [_Sum([_Digit(axis, 1, length, 1)]) for axis, length in enumerate(shape)]
    return element(kernel.params[-1], whole)


def _filled(value: Any, holes: list[Any], *values: Any) -> Any:
    pairs = zip(holes, values, strict=True)
    return ffi.substitute(value, {handle(x): new.astype(str(x.ty.dtype)) for x, new in pairs})


def _is_formula(kernel: tirx.PrimFunc, shapes: list[Any]) -> bool:
    own = [
        [getattr(n, "value", None) for n in getattr(x.ty, "shape", [None])] for x in kernel.params
    ]
    if own != shapes or not is_vectorisable(kernel) or kernel_may_trap(kernel):
        return False
    stages = [stage for stage in map(stage_of, nests(kernel)) if stage]
    accesses = [x.buffer for s in stages for x in s.stores] + [
        x.source for s in stages for x in s.loads
    ]
    inputs = {*map(handle, kernel.params[:-1])}
    # A branch may be what keeps a load within its tensor.
    is_guarded = "prim.if_then_else" in map(op_name, collect(kernel.body, tvm.ir.Call))
    divides_data = any(collect(x, tvm.ir.TensorLoad) for x in collect(kernel.body, *_DIVISIONS[:2]))
    return (
        len(stages) <= _MAX_STAGES
        and not (is_guarded or divides_data)
        and {str(each.dtype) for each in accesses} <= DTYPES
        and all(len(x.stores) == 1 and not (x.reduced or x.outputs & inputs) for x in stages)
        and all(_fills(stage) for stage in stages)
    )


def _fills(stage: Any) -> bool:
    lengths = {handle(axis.var): axis.dom.extent for axis in stage.axes}
    pairs = zip(stage.stores[0].indices, stage.stores[0].buffer.shape, strict=True)
    return all(
        getattr(lengths.get(handle(i)), "value", 1) == getattr(n, "value", 0) for i, n in pairs
    )


def _parsed(index: Any, known: dict[int, _Sum]) -> _Sum:
    kind = type(index)
    if kind is tirx.IntImm:
        return _Sum([], int(index.value))
    if handle(index) in known:
        return known[handle(index)]
    if kind is tirx.Cast and str(index.ty.dtype) in ("int32", "int64", "uint32"):
        return _parsed(index.value, known)
    if kind not in _ARITHMETIC[1:]:
        raise Inexpressible
    a, b = _parsed(index.a, known), _parsed(index.b, known)
    if kind in (tirx.Add, tirx.Sub):
        return a.plus(b, 1 if kind is tirx.Add else -1)
    a, b = (b, a) if kind is tirx.Mul and b.digits else (a, b)
    if b.digits:
        raise Inexpressible
    if kind is tirx.Mul:
        return _Sum([]).plus(a, b.constant)
    return a.divided(b.constant)[kind in (tirx.FloorMod, tirx.Mod)]
