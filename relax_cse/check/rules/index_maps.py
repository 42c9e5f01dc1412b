"""A tensor as a shape and a map from an index to a term, with symbols for sizes."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import z3
from tvm import relax, tirx

from relax_cse.analysis import types
from relax_cse.check.rules.theories import NotProvable, Theory
from relax_cse.ir import ffi
from relax_cse.ir.ffi import handle
from relax_cse.ops.facts import Work, facts_of

Index = Sequence[z3.ArithRef]

_ARITHMETIC = {tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul}


@dataclass
class Tensor:
    shape: list[z3.ArithRef]
    dtype: str
    at: Callable[[Index], z3.ExprRef]
    # The same by offset, where that is known. It spares the solver divisions.
    at_offset: Callable[[z3.ArithRef], z3.ExprRef] | None = None


class IndexMaps:
    """What a shape needs joins the theory's `conditions`, and what holds of sizes its `facts`."""

    def __init__(self, theory: Theory, values: dict[int, relax.Expr], has_reshapes: bool) -> None:
        self._theory, self._values, self._has_reshapes = theory, values, has_reshapes

    def of(self, expr: relax.Expr) -> Any:
        """A tensor, or a list for a tuple or a shape, or a size."""
        expr = self._values.get(handle(expr), expr)
        if isinstance(expr.ty, tvm.ir.PrimType):
            return self._size(expr)
        if isinstance(expr, relax.Var):
            return self._parameter(expr)
        if isinstance(expr, relax.Tuple | relax.ShapeExpr):
            return [*map(self.of, expr.fields if isinstance(expr, relax.Tuple) else expr.values)]
        if isinstance(expr, relax.TupleGetItem):
            return self.of(ffi.whole_of(expr))[expr.index]
        if isinstance(expr, relax.Call):
            return self._call(expr, [*map(self.of, expr.args)])
        array = expr.value.numpy()
        if array.size != 1:
            raise NotProvable("it holds a constant of several elements")
        return self._filled([*map(z3.IntVal, array.shape)], array.dtype.name, array.item())

    def _size(self, size: tvm.ir.Expr) -> z3.ArithRef:
        if isinstance(size, tirx.IntImm):
            return z3.IntVal(size.value)
        if isinstance(size, tvm.ir.Var):
            symbol = z3.Int(str(size.name))
            self._theory.facts += [symbol >= 0, symbol < 2**62]
            return symbol
        if type(size) not in _ARITHMETIC:
            raise NotProvable(f"it holds the scalar `{size}`")
        return _ARITHMETIC[type(size)](self._size(size.a), self._size(size.b))

    def _parameter(self, var: relax.Var) -> Tensor:
        shape, dtype = [*map(self._size, types.extents(var.ty) or ())], types.dtype_of(var.ty)
        rank = 1 if self._has_reshapes else len(shape)
        element = z3.Function(str(var.name), *[z3.IntSort()] * rank, self._theory.sort(dtype))
        if self._has_reshapes:
            return Tensor(shape, dtype, lambda index: element(_offset(index, shape)), element)
        return Tensor(shape, dtype, lambda index: element(*index))

    def _filled(self, shape: list[z3.ArithRef], dtype: str, value: float) -> Tensor:
        return Tensor(shape, dtype, lambda _: self._theory.number(value, dtype))

    def _call(self, call: relax.Call, args: list[Any]) -> Any:
        op, dtype, x = ffi.op_name(call), types.dtype_of(call.ty), args[0]
        name, facts, attrs = op.removeprefix("relax."), facts_of(op), call.attrs
        if facts.fill is not None:
            return self._filled(x.shape if isinstance(x, Tensor) else x, dtype, facts.fill)
        if facts.spreads == 1:  # `full` and `full_like`
            value = self._theory.cast(args[1].at([]), args[1].dtype, dtype)
            return Tensor(x.shape if isinstance(x, Tensor) else x, dtype, lambda _: value)
        if name == "astype":
            return Tensor(x.shape, dtype, lambda i: self._theory.cast(x.at(i), x.dtype, dtype))
        if (
            facts.work is Work.ELEMENTWISE
            and attrs is None
            and all(isinstance(y, Tensor) for y in args)
        ):
            return self._elementwise(call, args)
        if name == "permute_dims":
            order = [*range(len(x.shape))][::-1] if attrs.axes is None else _axes(attrs.axes, x)
            back = [order.index(axis) for axis in range(len(order))]
            return Tensor([x.shape[a] for a in order], dtype, lambda i: x.at([i[a] for a in back]))
        if name == "flip":
            (axis,) = _axes([attrs.axis], x)
            return _moved(x, axis, x.shape[axis], lambda at: x.shape[axis] - 1 - at)
        if name == "broadcast_to":
            return self._broadcast(x, args[1])
        if facts.work is Work.RESHAPE:
            return self._reshaped(x, [*map(self._size, _extents(call.ty))])
        if name == "strided_slice":
            return self._sliced(attrs.assume_inbound, *args)
        if name == "concat" and attrs.axis is not None:
            return functools.reduce(functools.partial(self._joined, attrs.axis), x)
        if name == "split" and not isinstance(attrs.indices_or_sections, tirx.IntImm):
            (axis,) = _axes([attrs.axis], x)
            cuts = [z3.IntVal(0), *map(self._size, attrs.indices_or_sections), x.shape[axis]]
            self._theory.conditions += [a <= b for a, b in itertools.pairwise(cuts)]
            return [_moved(x, axis, b - a, a.__add__) for a, b in itertools.pairwise(cuts)]
        raise NotProvable(f"the prover does not know `{op}`")

    def _elementwise(self, call: relax.Call, args: list[Tensor]) -> Tensor:
        name = ffi.op_name(call).removeprefix("relax.")
        if name in ("add", "subtract"):  # lowering drops a sum with an inline zero
            for place in (1, 0) if name == "add" else (1,):
                operand = call.args[place]
                if isinstance(operand, tvm.ir.GenericConst) and operand.value.numpy().tolist() == 0:
                    return args[1 - place]
        columns = itertools.zip_longest(*(x.shape[::-1] for x in args), fillvalue=z3.IntVal(1))
        shape = [functools.reduce(_wider, sizes) for sizes in columns][::-1]
        whole = [self._broadcast(x, shape) for x in args]
        apply = functools.partial(self._theory.apply, name, args[-1].dtype)
        return Tensor(shape, types.dtype_of(call.ty), lambda i: apply(*(x.at(i) for x in whole)))

    def _broadcast(self, x: Tensor, shape: list[z3.ArithRef]) -> Tensor:
        added = len(shape) - len(x.shape)
        pairs = [*zip(x.shape, shape[added:], strict=True)]
        self._theory.conditions += [z3.Or(own == wide, own == 1) for own, wide in pairs]

        def at(index: Index) -> z3.ExprRef:
            places = zip(pairs, index[added:], strict=True)
            return x.at([i if own.eq(wide) else z3.If(own == 1, 0, i) for (own, wide), i in places])

        return Tensor(shape, x.dtype, at)

    def _reshaped(self, x: Tensor, shape: list[z3.ArithRef]) -> Tensor:
        one = z3.IntVal(1)
        self._theory.conditions.append(math.prod(shape, start=one) == math.prod(x.shape, start=one))

        def element(offset: z3.ArithRef) -> z3.ExprRef:
            return x.at(_index(offset, x.shape)) if x.at_offset is None else x.at_offset(offset)

        return Tensor(shape, x.dtype, lambda index: element(_offset(index, shape)), element)

    def _sliced(self, is_inbound: bool, x: Tensor, *lists: list[z3.ArithRef]) -> Tensor:
        axes, begins, ends, steps = (*lists, [z3.IntVal(1)] * len(lists[0]))[:4]
        for axis, *bounds, step in zip(_axes(axes, x), begins, ends, steps, strict=True):
            size = x.shape[axis]
            if not z3.is_int_value(step) or step.as_long() < 1:
                raise NotProvable("it has a slice whose step is not positive")
            if is_inbound:
                self._theory.conditions += [
                    bounds[0] >= 0,
                    bounds[0] <= bounds[1],
                    bounds[1] <= size,
                ]
            begin, end = (_clipped(z3.If(each < 0, each + size, each), size) for each in bounds)
            length = z3.If(end > begin, (end - begin + step - 1) / step, 0)
            x = _moved(x, axis, length, lambda at, begin=begin, step=step: begin + at * step)  # type: ignore[misc]
        return x

    def _joined(self, axis: int, left: Tensor, right: Tensor) -> Tensor:
        (axis,) = _axes([axis], left)
        pairs = enumerate(zip(left.shape, right.shape, strict=True))
        self._theory.conditions += [a == b for place, (a, b) in pairs if place != axis]
        first = left.shape[axis]
        rest = _moved(right, axis, first + right.shape[axis], lambda at: at - first)
        return Tensor(
            rest.shape, left.dtype, lambda i: z3.If(i[axis] < first, left.at(i), rest.at(i))
        )


def _extents(ty: tvm.ir.Type) -> list[tvm.ir.Expr]:
    if (sizes := types.extents(ty)) is None:
        raise NotProvable("TVM cannot tell the shape of a reshape")
    return sizes


def _axes(axes: Sequence[Any], x: Tensor) -> list[int]:
    return [(axis.as_long() if z3.is_expr(axis) else int(axis)) % len(x.shape) for axis in axes]


def _moved(
    x: Tensor, axis: int, size: z3.ArithRef, source: Callable[[z3.ArithRef], z3.ArithRef]
) -> Tensor:
    shape = [*x.shape[:axis], size, *x.shape[axis + 1 :]]
    return Tensor(shape, x.dtype, lambda i: x.at([*i[:axis], source(i[axis]), *i[axis + 1 :]]))


def _wider(one: z3.ArithRef, other: z3.ArithRef) -> z3.ArithRef:
    return one if one.eq(other) else z3.simplify(z3.If(other == 1, one, other))


def _clipped(place: z3.ArithRef, size: z3.ArithRef) -> z3.ArithRef:
    return z3.If(place < 0, 0, z3.If(place > size, size, place))


def _offset(index: Index, shape: list[z3.ArithRef]) -> z3.ArithRef:
    offset = z3.IntVal(0)
    for place, size in zip(index, shape, strict=True):
        offset = offset * size + place
    return offset


def _index(offset: z3.ArithRef, shape: list[z3.ArithRef]) -> Index:
    index = []
    for size in shape[:0:-1]:
        offset, place = offset / size, offset % size
        index.append(place)
    return [offset, *index[::-1]][: len(shape)]
