"""A value of the model being imported, and the three ways to make one: fold, emit and compute."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import tvm
from tvm import relax, te, tirx

from relax_cse.analysis import constants
from relax_cse.frontend import limits
from relax_cse.frontend.tensors import broadcasting, sizes
from relax_cse.frontend.tensors.builder import INT64, current
from relax_cse.frontend.tensors.sizes import Dim, Size
from relax_cse.ir import ffi
from relax_cse.ir.ffi import collect, handle
from relax_cse.support.errors import NeedsNumber, Refusal

FOLDED = 256  # elements. Larger constant expressions are left to `FoldConstants`.
FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_FOLLOWED = ("int64", "int32", "bool")  # the dtypes whose elements may be sizes

Operand: TypeAlias = "Tensor | Size | int | float"
Shape: TypeAlias = tuple[Dim, ...]


@dataclasses.dataclass(eq=False, frozen=True)
class Tensor:
    """Its rank, dtype and sizes are always known. Operators broadcast, as NumPy's do."""

    shape: Shape
    dtype: str
    var: Any = None
    # In place of `var`: the elements, as numbers, or as objects if any of them is a `Size`.
    known: Any = None

    def __post_init__(self) -> None:
        if problem := limits.tensor_excess(self.shape, numpy_dtype(self.dtype).itemsize):
            raise Refusal(f"a tensor {problem}")

    @property
    def expr(self) -> Any:
        """A variable or a constant. Arithmetic on sizes reaches the program only through here."""
        if self.var is not None:
            return current().with_shape(self.var, self.shape)
        made = current().scope.values
        if self not in made:
            if 0 in self.shape:  # TVM cannot load a library that has an empty constant
                made[self] = current().bind(relax.op.zeros(self.shape, self.dtype))
            elif self.is_constant:
                made[self] = relax.const(self.known, self.dtype)
                if (view := constants.as_array(made[self].value)) is not None:
                    object.__setattr__(self, "known", view)  # so that a weight is held once
            else:
                made[self] = _listed(self)
        return made[self]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return sizes.product(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def is_constant(self) -> bool:
        return self.known is not None and self.known.dtype != object

    def axis(self, axis: int) -> int:
        return axis_of(axis, self.ndim)

    def numbers(self) -> list[Any]:
        if not self.is_constant:
            raise NeedsNumber("it needs a constant where the model computes a value")
        return list(self.known.ravel().tolist())

    def astype(self, dtype: str, is_in_range: bool = False) -> "Tensor":
        """A float that `is_in_range` of an integer dtype needs no test."""
        if numpy_dtype(dtype) == numpy_dtype(self.dtype):
            return self
        if self.is_float and dtype in _INTEGERS and not is_in_range:
            return _truncated(self, dtype)
        if self.known is not None and not self.is_constant and dtype == "bool":
            return ~equal(self, 0)
        if is_foldable(self.shape, self) and (self.is_constant or dtype in _FOLLOWED):
            with np.errstate(all="ignore"):
                return constant(self.known, dtype)
        return emit(relax.op.astype(self.expr, dtype))

    def __add__(self, other: Operand) -> "Tensor":
        return pointwise(relax.op.add, np.add, operator.add)(self, other)

    def __sub__(self, other: Operand) -> "Tensor":
        return pointwise(relax.op.subtract, np.subtract, operator.sub)(self, other)

    def __rsub__(self, other: Operand) -> "Tensor":
        return like(other, self) - self

    def __mul__(self, other: Operand) -> "Tensor":
        return pointwise(relax.op.multiply, np.multiply, operator.mul)(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> "Tensor":
        if not self.is_float:
            raise Refusal(f"it is not defined for {self.dtype}")
        return pointwise(relax.op.divide, np.divide)(self, other)

    def __rtruediv__(self, other: Operand) -> "Tensor":
        return like(other, self) / self

    def __neg__(self) -> "Tensor":
        if self.dtype.startswith("u"):  # which TVM would multiply by -1, and refuse
            return 0 - self
        return pointwise(relax.op.negative, np.negative, operator.neg)(self)

    def __lt__(self, other: Operand) -> "Tensor":
        return _comparison(relax.op.less, np.less, sizes.less)(self, other)

    def __le__(self, other: Operand) -> "Tensor":
        return _comparison(relax.op.less_equal, np.less_equal, sizes.less_equal)(self, other)

    def __gt__(self, other: Operand) -> "Tensor":
        return like(other, self) < self

    def __ge__(self, other: Operand) -> "Tensor":
        return like(other, self) <= self

    def __and__(self, other: Operand) -> "Tensor":
        if self.dtype == "bool":
            return pointwise(relax.op.logical_and, np.logical_and, operator.mul)(self, other)
        return pointwise(relax.op.bitwise_and, np.bitwise_and)(self, other)

    def __or__(self, other: Operand) -> "Tensor":
        if self.dtype == "bool":
            return pointwise(relax.op.logical_or, np.logical_or, sizes.either)(self, other)
        return pointwise(relax.op.bitwise_or, np.bitwise_or)(self, other)

    def __xor__(self, other: Operand) -> "Tensor":
        if self.dtype == "bool":
            return (self | other) & ~(self & other)
        return pointwise(relax.op.bitwise_xor, np.bitwise_xor)(self, other)

    def __invert__(self) -> "Tensor":
        if self.dtype == "bool":
            return pointwise(relax.op.logical_not, np.logical_not, lambda a: 1 - a)(self)
        return pointwise(relax.op.bitwise_not, np.invert)(self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value while the model is being read")


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Refusal(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def numpy_dtype(dtype: str) -> Any:
    """This is where other types are refused."""
    if dtype not in (*FLOATS, *_INTEGERS, "bool"):
        raise Refusal(f"tensors of {dtype} are not supported")
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def constant(values: Any, dtype: str | None = None) -> Tensor:
    """`values` is an array, a number, a size, or a list of those."""
    array = np.asarray(values)
    dtype = dtype or ("int64" if array.dtype == object else array.dtype.name)
    if array.dtype != object or not any(isinstance(each, Size) for each in array.flat):
        return Tensor(array.shape, dtype, known=array.astype(numpy_dtype(dtype), copy=False))
    if dtype not in _FOLLOWED:
        return constant(array).astype(dtype)
    for each in array.flat if dtype == "int32" else ():
        fits = sizes.less_equal(sizes.maximum(each, -each), 2**31 - 1)
        current().require(fits, "a size does not fit in int32")
    return Tensor(array.shape, dtype, known=array)


def like(value: Operand, other: Tensor) -> Tensor:
    """A number takes the dtype of the tensor beside it."""
    with np.errstate(all="ignore"):
        return value if isinstance(value, Tensor) else constant(value, other.dtype)


def elements(x: Tensor) -> Any:
    """The known elements of a tensor of integers or booleans, as Python's integers and sizes."""
    return (x.known.astype("int64") if x.dtype == "bool" and x.is_constant else x.known).astype(
        object
    )


def is_foldable(shape: Sequence[Dim], *operands: Tensor) -> bool:
    """Whether a result of this shape is worked out now."""
    is_small = all(isinstance(size, int) for size in shape) and int(sizes.product(shape)) <= FOLDED
    return is_small and all(each.known is not None for each in operands)


def emit(value: Any) -> Tensor:
    """The result of a Relax expression, with the shape that TVM infers."""
    builder = current()
    var = builder.bind(value)
    if not isinstance(getattr(var.ty, "shape", None), relax.ShapeExpr):
        raise NeedsNumber("TVM cannot tell the shape of its result")
    extents = var.ty.shape.values
    shape = tuple(map(builder.read, extents))
    for size, extent in zip(shape, extents, strict=True):
        if isinstance(size, Size):
            sizes.assume_natural(size)
            is_simple = len(collect(extent, tvm.ir.Var)) == sum(map(len, size.terms))
            if is_simple and sizes.is_polynomial(size) and not collect(extent, tirx.FloorDiv):
                builder.scope.spellings.setdefault(size, extent)  # which saves a cast
    return Tensor(shape, str(var.ty.dtype.dtype), builder.with_shape(var, shape))


def compute(name: str, shape: Sequence[Dim], element: Callable[..., Any], *operands: Any) -> Tensor:
    """A kernel, for what no op of Relax does rightly.

    `element` is given an index and the operands, which are tensors and sizes, and gives a value.
    """
    builder = current()
    given = [each.expr if isinstance(each, Tensor) else builder.spell(each) for each in operands]
    tensors = [each for each in given if isinstance(each.ty, relax.TensorType)]
    shapes = [*(each.ty.shape for each in tensors), builder.shape(shape)]
    scalars = [each for each in given if isinstance(each.ty, tvm.ir.PrimType)]
    outer = {handle(var): var for var in collect([*shapes, *scalars], tvm.ir.Var)}
    own = {key: tvm.ir.Var(var.name, INT64) for key, var in outer.items()}
    in_shapes = {handle(extent) for each in shapes for extent in each.values}
    passed = [key for key in outer if key not in in_shapes]

    def inner(value: Any) -> Any:
        if isinstance(value.ty, tvm.ir.PrimType):
            return ffi.substitute(value, own)
        extents = [*map(inner, value.ty.shape.values)]
        return te.placeholder(extents, str(value.ty.dtype.dtype), "operand")

    args = [*map(inner, given)]
    result = te.compute([*map(inner, shapes[-1].values)], lambda *at: element(at, *args), name)
    params = [*(each for each in args if isinstance(each, te.Tensor)), *map(own.get, passed)]
    kernel = te.create_prim_func([*params, result], "int64").without_attr("global_symbol")
    ty = relax.TensorType(shapes[-1], result.dtype)
    callee = builder.tvm.add_func(kernel, name)
    call = relax.call_tir(callee, [*tensors, *map(outer.get, passed)], ty)
    return Tensor(tuple(shape), str(result.dtype), builder.bind(call))


def pointwise(
    op: Callable[..., Any],
    on_arrays: Callable[..., Any] | None = None,
    on_sizes: Callable[..., Dim] | None = None,
    dtype: str | None = None,
) -> Callable[..., Tensor]:
    """An elementwise function, from its op of Relax and the functions that fold known operands."""

    def apply(*given: Operand) -> Tensor:
        last = [each for each in given if isinstance(each, Tensor)][-1]
        operands = [like(each, last) for each in given]
        if len(dtypes := {each.dtype for each in operands[-2:]}) > 1:
            raise Refusal(f"its operands differ in type: {' and '.join(sorted(dtypes))}")
        shape = broadcasting.common_shape(*(each.shape for each in operands))
        if is_foldable(shape, *operands):
            if on_arrays and all(each.is_constant for each in operands):
                with np.errstate(all="ignore"):
                    values = on_arrays(*(each.known for each in operands))
                return constant(values, dtype or last.dtype)
            if on_sizes and last.dtype in _FOLLOWED:
                values = np.frompyfunc(on_sizes, len(operands), 1)(*map(elements, operands))
                return constant(values, dtype or last.dtype)
        operands = [stretched(each, shape) for each in operands]
        return emit(op(*(_operand(each, op) for each in operands)))

    return apply


def stretched(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """`x` with each size either 1 or that of `shape`, to which it has been found to broadcast."""
    wanted = tuple(
        1 if size == 1 else goal
        for size, goal in zip(x.shape, shape[len(shape) - x.ndim :], strict=True)
    )
    repeats = [broadcasting.may_repeat(*pair) for pair in zip(x.shape, wanted, strict=True)]
    if not any(repeats):
        return held(x, wanted)

    def element(at: Any, data: Any) -> Any:
        ends = zip(at, data.shape, repeats, strict=True)
        return data(*(tirx.Select(size == 1, 0 * i, i) if r else i for i, size, r in ends))

    return compute("stretch", wanted, element, x)


def held(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """`x` with another spelling of its shape. A difference is refused, now or when it is run."""
    if x.shape == tuple(shape):
        return x
    if x.ndim != len(shape):
        raise Refusal(f"a tensor of shape {[*x.shape]} is used as one of {[*shape]}")
    for have, want in zip(x.shape, shape, strict=True):
        current().require(sizes.equal(have, want), f"the sizes {have} and {want} must be equal")
    return Tensor(tuple(shape), x.dtype, current().with_shape(x.expr, shape))


def equal(a: Tensor, b: Operand) -> Tensor:
    if a.dtype == "bool":  # TVM generates invalid code to compare two booleans
        return ~(a ^ b)
    return _comparison(relax.op.equal, np.equal, sizes.equal)(a, b)


def _truncated(x: Tensor, dtype: str) -> Tensor:
    """A float as an integer. C and LLVM leave open one that is out of range.

    This is what ONNX Runtime and torch make of it on x86: a signed integer of 32 or 64 bits, which
    is the least one if it cannot hold the float, and then wraps around to `dtype`.
    """
    x = x if x.dtype == "float64" else x.astype("float32")
    bits = 64 if dtype in ("int64", "uint32", "uint64") else 32
    least, where = -(2.0 ** (bits - 1)), pointwise(relax.op.where, np.where)
    if dtype == "uint64":
        x = where(x >= -least, x + 2 * least, x)
    fits = (x >= least) & (x < -least)
    return where(fits, x, least).astype(f"int{bits}", is_in_range=True).astype(dtype)


def _comparison(op: Any, on_arrays: Any, on_sizes: Any) -> Callable[..., Tensor]:
    return pointwise(op, on_arrays, on_sizes, "bool")


def _operand(x: Tensor, op: Any) -> Any:
    """TVM simplifies `x * 0` and `x + 0`, and refuses `x / 0`, if the zero is written inline."""
    is_zero = x.is_constant and x.shape == () and x.known == 0
    is_arithmetic = op in (relax.op.multiply, relax.op.divide, relax.op.mod)
    is_arithmetic |= op in (relax.op.add, relax.op.subtract) and "float" in x.dtype
    return current().bind(x.expr) if is_zero and is_arithmetic else x.expr


def _listed(x: Tensor) -> Any:
    """A tensor that holds these sizes."""

    def element(at: Any, *values: Any) -> Any:
        position = tirx.IntImm("int64", 0)
        for index, size in zip(at, x.shape, strict=True):
            position = position * size + index
        result = values[-1]
        for index, value in enumerate(values[:-1]):
            result = tirx.Select(position == index, value, result)
        return result.astype(x.dtype)

    return compute("sizes", x.shape, element, *x.known.flat).var
