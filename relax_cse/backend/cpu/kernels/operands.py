"""What a kernel reads: tensors seen through any layout, and elementwise functions of such."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tvm_ffi
from tvm import tirx

from relax_cse.analysis import types
from relax_cse.analysis.cost import size_in_bytes
from relax_cse.backend.cpu.kernels.code import Code, Index
from relax_cse.backend.tir.fences import opaque
from relax_cse.rules.terms import size
from relax_cse.sizes.arithmetic import Size, equal

_MOST_SHARING = 16  # two-bit numbers in a word
COUNT = object()  # in the place of a tensor: each element is its own address


class Inexpressible(Exception):
    """No strides give that layout."""


def product(factors: Iterable[Size]) -> Size:
    """Not simplified, which would multiply sums out, and so hide the factors."""
    split = [*map(_factors, factors)]
    number, symbols = math.prod(n for n, _ in split), [x for _, own in split for x in own]
    return math.prod(symbols, start=number) if number else 0


class Run(NamedTuple):
    length: Size
    stride: Size


@dataclass(frozen=True, eq=False)
class Strided:
    """Each axis is a list of runs, outermost first, so that any axes can be merged into one."""

    tensor: Any
    axes: tuple[tuple[Run, ...], ...]
    offset: Index = 0
    dtype: str | None = None  # if the tensor's bytes are read as another's

    @classmethod
    def of(cls, tensor: Any, shape: Sequence[Size]) -> "Strided":
        runs = (Run(n, product(shape[at + 1 :])) for at, n in enumerate(shape))
        return cls(tensor, tuple(joined([run]) for run in runs))

    def permuted(self, order: Sequence[int]) -> "Strided":
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def broadcast(self, shape: Sequence[Size]) -> "Strided":
        axes = zip(((),) * (len(shape) - len(self.axes)) + self.axes, shape, strict=True)
        new = tuple(runs or joined([Run(n, 0)]) for runs, n in axes)
        if not all(
            equal(product(r.length for r in runs), n) for runs, n in zip(new, shape, strict=True)
        ):
            raise Inexpressible
        return replace(self, axes=new)

    def reshaped(self, shape: Sequence[Size]) -> "Strided":
        runs, axes = [run for axis in self.axes for run in axis], []
        for wanted in reversed(shape):
            own: list[Run] = []
            while not equal(wanted, 1):
                if not runs:
                    raise Inexpressible
                run = runs.pop()
                if (rest := _quotient(wanted, run.length)) is not None:
                    own.append(run)
                    wanted = rest
                elif (rest := _quotient(run.length, wanted)) is not None:
                    own.append(Run(wanted, run.stride))
                    runs.append(Run(rest, product([run.stride, wanted])))
                    wanted = 1
                elif runs and len(both := joined([runs.pop(), run])) == 1:
                    runs += both
                else:
                    raise Inexpressible
            axes.append(joined(own[::-1]))
        if runs:
            raise Inexpressible
        return replace(self, axes=tuple(axes[::-1]))

    def sliced(self, axis: int, start: Size, length: Size, step: int) -> "Strided":
        if len(self.axes[axis]) > 1:
            raise Inexpressible
        stride = self.stride(axis)
        axes = (
            *self.axes[:axis],
            joined([Run(length, size(stride * step))]),
            *self.axes[axis + 1 :],
        )
        return replace(self, axes=axes, offset=size(self.offset + start * stride))

    def stride(self, axis: int) -> Size:
        """From one element to the next, within a run."""
        return self.axes[axis][-1].stride if self.axes[axis] else 0

    def along(self, axis: int, index: Index) -> Index:
        offset = 0
        for at, (length, stride) in reversed([*enumerate(self.axes[axis])]):
            offset, index = offset + (index % length if at else index) * stride, index // length
        return offset

    def fixed(self, code: Code, indices: Sequence[Index]) -> "Strided":
        """Without its first axes, which are at these indices."""
        offset = self.offset + sum(self.along(axis, index) for axis, index in enumerate(indices))
        return replace(self, axes=self.axes[len(indices) :], offset=code.let(offset))

    def address(self, code: Code, start: Index, lane: Index) -> Index:
        """Along its one axis. `start` is that of a whole vector, unless `lane` is 0."""
        runs = self.axes[0]
        if len(runs) > 1 and (type(runs[-1].length) is not int or runs[-1].length % code.lanes):
            return self.offset + self.along(0, start + lane)
        return self.offset + self.along(0, start) + lane * self.stride(0)

    def load(self, code: Code, start: Index, lane: Index) -> Any:
        """Where a few elements fill a vector, as the scales of groups do, they are blended."""
        length, stride = self.axes[0][-1] if len(self.axes[0]) > 1 else (code.lanes, 1)
        is_repeated = equal(stride, 0) and type(length) is int and code.lanes % length == 0
        if type(lane) is int or not is_repeated:
            return self._element(code, self.address(code, start, lane))
        value = self.load(code, start, 0)
        for first in range(length, code.lanes, length):
            value = tirx.Select(lane < first, value, self.load(code, start + first, 0))
        return value

    def _element(self, code: Code, address: Index) -> Any:
        """A bfloat16 is widened at once, since TVM has no vectors of those."""
        if self.tensor is COUNT:
            return tirx.const(0, "int64") + address
        if types.dtype_of(self.tensor.ty) == "bfloat16":
            bits = code.buffer(self.tensor, "uint16")[address].astype("uint32")
            return tirx.reinterpret("float32", bits << 16)
        return code.buffer(self.tensor, self.dtype)[address]


@dataclass(frozen=True, eq=False)
class Apply:
    function: Callable[..., Any]  # of scalars
    operands: tuple["Operand", ...]


Operand = Strided | Apply | None  # None is the value that the kernel has computed


def mapped(operand: Operand, change: Callable[[Strided], Strided], known: Any = None) -> Any:
    """With each tensor in another layout."""
    known = {} if known is None else known
    if operand not in known:
        if isinstance(operand, Apply):
            new = Apply(operand.function, tuple(mapped(x, change, known) for x in operand.operands))
        known[operand] = new if isinstance(operand, Apply) else operand and change(operand)
    return known[operand]


def tensors(operand: Operand) -> list[Strided]:
    found: list[Strided] = []
    mapped(operand, lambda each: found.append(each) or each)  # type: ignore[func-returns-value]
    return found


def bulk(operand: Operand) -> Strided:
    """The largest tensor in it, in whose order it is best read."""
    return max(tensors(operand), key=lambda x: x.tensor is not COUNT and size_in_bytes(x.tensor.ty))


def sharing(x: Strided, axis: int) -> int | None:
    """How many neighbours along `axis` lie in one element, if those elements are adjacent."""
    runs, count = [*x.axes[axis]], 1
    if len(runs) > 1 and equal(runs[-1].stride, 0):
        count = runs.pop().length
    is_short = type(count) is int and count <= _MOST_SHARING
    return count if is_short and runs and equal(runs[-1].stride, 1) else None


def phases(code: Code, operand: Operand, count: int) -> list[Any]:
    """For each place in a group of `count` along its one axis, the operand at that place in all."""

    def phase(x: Strided, place: int) -> Strided:
        groups = _quotient(product(run.length for run in x.axes[0]), count)
        if groups is None:
            raise Inexpressible
        return x.reshaped([groups, count]).permuted([1, 0]).fixed(code, [place])

    if count == 1:
        return [operand]
    return [mapped(operand, functools.partial(phase, place=place)) for place in range(count)]


def fixed(code: Code, operand: Operand, *indices: Index) -> Any:
    return mapped(operand, lambda each: each.fixed(code, indices))


def load(code: Code, operand: Operand, start: Index, lane: Index, computed: Any = None) -> Any:
    """An element of what has one axis left."""
    known: dict[Operand, Any] = {None: computed}
    uses = iter(range(2, 1 << 30))

    def value(each: Operand) -> Any:
        if each not in known and isinstance(each, Strided):
            known[each] = each.load(code, start, lane)
        elif each not in known and isinstance(each, Apply):
            # Behind fences, or the simplifier would take them for real numbers.
            known[each] = code.computed(
                each.function(*(opaque(value(x), next(uses)) for x in each.operands))
            )
        return known[each]

    return value(operand)


class Output(NamedTuple):
    """What becomes of each value that a kernel computes, and where that goes."""

    epilogue: Operand
    place: Strided

    def mapped(self, change: Callable[[Strided], Strided]) -> "Output":
        return Output(mapped(self.epilogue, change), change(self.place))

    def write(
        self,
        code: Code,
        row: Sequence[Index],
        first: Index,
        count: Index,
        value: Callable[[Index, Index], Any],
        step: int = 1,
    ) -> None:
        """`count` values of one row, from its column `first` on, which starts a vector."""
        epilogue, place = self.mapped(lambda each: each.fixed(code, row))

        def body(start: Index, lane: Index) -> None:
            result = load(code, epilogue, first + start, lane, code.let(value(start, lane)))
            code.store(code.buffer(None), place.address(code, first + start, lane), result)

        # Several vectors at once, since each step of a function such as `erf` waits for the last.
        runs = (x.axes[0][-1].length for x in (place, *tensors(epilogue)) if len(x.axes[0]) > 1)
        spans = [count if type(count) is int else step, *(n if type(n) is int else 1 for n in runs)]
        code.across(count, body, step, max(math.gcd(*spans, 4 * code.lanes) // code.lanes, 1))


def joined(runs: Sequence[Run]) -> tuple[Run, ...]:
    joined: list[Run] = []
    for run in (each for each in runs if not equal(each.length, 1)):
        if joined and equal(joined[-1].stride, product(run)):
            run = Run(product([joined.pop().length, run.length]), run.stride)
        joined.append(run)
    return tuple(joined)


def _quotient(whole: Size, part: Size) -> Size | None:
    """If `part` is some of the factors of `whole`."""
    (number, symbols), (divisor, others) = _factors(whole), _factors(part)
    for other in others:
        at = next((at for at, x in enumerate(symbols) if tvm_ffi.structural_equal(x, other)), None)
        if at is None:
            return 1 if equal(whole, part) else None
        del symbols[at]
    return None if not divisor or number % divisor else product([number // divisor, *symbols])


def _factors(whole: Size) -> tuple[int, list[Any]]:
    if type(whole) in (int, tirx.IntImm):
        return int(whole), []
    if not isinstance(whole, tirx.Mul):
        return 1, [whole]
    left, right = _factors(whole.a), _factors(whole.b)
    return left[0] * right[0], left[1] + right[1]


def batched(operand: Operand, batch: list[Size], last: list[Size]) -> Any:
    """Broadcast, and with one axis for all of the batch."""
    shape = [product(batch), *last]
    return mapped(operand, lambda x: x.broadcast([*batch, *last]).reshaped(shape))


def swapped(operand: Operand) -> Any:
    """Of a batch of matrices."""
    return mapped(operand, lambda x: x.permuted([0, 2, 1]))
