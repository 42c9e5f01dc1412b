"""An interpreter of Relax in NumPy. An op that it lacks is built by TVM, alone."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_cse.check.rules import elementwise
from relax_cse.check.rules.elementwise import Array, is_float, require
from relax_cse.ir import ffi
from relax_cse.ir.ffi import handle
from relax_cse.support.tvm_lock import building

Values = dict[int, Any]  # by the handle of each variable


class NoReference(Exception):
    """The call has a meaning, but nothing here can be trusted to give it."""


class Reference:
    """If it `is_lowered`, NaNs fare as in TVM's kernels, and otherwise as in NumPy."""

    def __init__(self) -> None:
        self.is_lowered = False
        self.functions: dict[str, Any] = {}  # of the module at hand
        self.builds = 0
        self._built: dict[Any, Callable[..., Any]] = {}

    def call(self, function: relax.Function, args: Sequence[Any], values: Values) -> Any:
        values.update(zip(map(handle, function.params), args, strict=True))
        return self.value(function.body, values)

    def value(self, expr: relax.Expr, values: Values) -> Any:
        if handle(expr) in values:
            return values[handle(expr)]
        if isinstance(expr, relax.Call):
            with np.errstate(all="ignore"):
                return self._called(expr, [self.value(arg, values) for arg in expr.args])
        if isinstance(expr, relax.SeqExpr):
            for binding in ffi.bindings(expr):
                values[handle(binding.var)] = self.value(binding.value, values)
            return self.value(expr.body, values)
        if isinstance(expr, relax.If):
            return self.value(ffi.branches(expr)[not self.value(expr.cond, values)], values)
        if isinstance(expr, relax.TupleGetItem):
            return self.value(ffi.whole_of(expr), values)[expr.index]
        if isinstance(expr, relax.Tuple):
            return tuple(self.value(field, values) for field in expr.fields)
        if isinstance(expr, relax.ShapeExpr):
            return tvm_ffi.Shape([*map(int, expr.values)])
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return expr.value
        is_tensor = isinstance(getattr(expr, "value", None), tvm.runtime.Tensor)
        return expr.value.numpy() if is_tensor else expr

    def _called(self, call: relax.Call, args: list[Any]) -> Any:
        name = ffi.op_name(call).removeprefix("relax.")
        if isinstance(call.op, tvm.ir.GlobalVar):
            return self.call(self.functions[call.op.name_hint], args, {})
        if name in ("add", "subtract") and (kept := _beside_inline_zero(call, args)) is not None:
            return kept
        if name in elementwise.AS_SPECIFIED:
            require(not name.startswith("logical") or all(x.dtype == bool for x in args))
            own = elementwise.AS_LOWERED.get(name) if self.is_lowered else None
            dtype = next((x.dtype for x in reversed(args) if isinstance(x, np.ndarray)), None)
            arrays = (x if isinstance(x, np.ndarray) else np.asarray(x, dtype) for x in args)
            return np.asarray((own or elementwise.AS_SPECIFIED[name])(*arrays))
        if name in _OTHERS:
            result = _OTHERS[name](call.attrs, *args)
            return result if isinstance(result, tuple) else np.asarray(result)
        return self._by_tvm(call, args)

    def _by_tvm(self, call: relax.Call, args: list[Any]) -> Any:
        params: list[relax.Var] = []
        arrays: list[Array] = []

        def stand_in(expr: relax.Expr, value: Any) -> relax.Expr:
            if isinstance(value, tuple) and isinstance(expr, relax.Tuple):
                return relax.Tuple([*map(stand_in, expr.fields, value)])
            if not isinstance(value, np.ndarray):
                return expr
            params.append(relax.Var("x", relax.TensorType(value.shape, value.dtype.name)))
            if not value.size:  # some kernels then leave their result unwritten
                raise NoReference
            arrays.append(value)
            return params[-1]

        alone = relax.Call(call.op, [*map(stand_in, call.args, args)], call.attrs, call.ty_args)
        builder = relax.BlockBuilder()
        with builder.function("main", params):
            builder.emit_func_output(alone)
        mod = builder.get()
        for var in ffi.collect(alone, tvm.ir.GlobalVar):
            mod[var] = self.functions[var.name_hint]
        if (key := tvm_ffi.StructuralKey(mod)) not in self._built:
            self.builds += 1
            with building(), tvm.transform.PassContext():
                machine = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())
            self._built[key] = machine["main"]
        return _arrays(self._built[key](*(tvm.runtime.tensor(x.copy()) for x in arrays)))


def _arrays(value: Any) -> Any:
    return value.numpy() if hasattr(value, "numpy") else tuple(map(_arrays, value))


def _beside_inline_zero(call: relax.Call, args: list[Any]) -> Array | None:
    """Lowering drops a sum with a scalar zero that is written in the call, whatever its sign."""
    for place in (1, 0) if ffi.op_name(call) == "relax.add" else (1,):
        is_inline = isinstance(call.args[place], tvm.ir.GenericConst) and args[place].ndim == 0
        if is_inline and args[place] == 0:
            return args[1 - place]  # type: ignore[no-any-return]
    return None


def _axes(axis: Any, x: Array) -> list[int]:
    listed = range(x.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    return sorted(int(each) % max(x.ndim, 1) for each in listed)


def _folded(step: Any, x: Array, axis: Any, keepdims: bool = True) -> Array:
    """The terms are taken in order, as TVM's plain loops take them."""
    axes = _axes(axis, x)
    kept = [size for place, size in enumerate(x.shape) if place not in axes]
    count = math.prod(x.shape[place] for place in axes)
    rows = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim)).reshape(*kept, count)
    require(count > 0 or step.identity is not None)
    if step.identity is not None:
        rows = np.concatenate([np.full((*kept, 1), step.identity, x.dtype), rows], -1)
    result = step.accumulate(rows, -1, x.dtype)[..., -1]
    return np.expand_dims(result, axes) if keepdims else np.asarray(result)


def _reduction(step: Any) -> Callable[..., Array]:
    return lambda attrs, x: _folded(step, x, attrs.axis, attrs.keepdims)


def _mean(x: Array, axis: Any, keepdims: bool = True) -> Any:
    count = np.asarray(math.prod(x.shape[place] for place in _axes(axis, x))).astype(x.dtype)
    return elementwise.AS_SPECIFIED["divide"](_folded(np.add, x, axis, keepdims), count)


def _variance(attrs: Any, x: Array) -> Any:
    return _mean(np.square(x - _mean(x, attrs.axis)), attrs.axis, attrs.keepdims)


def _softmax(attrs: Any, x: Array) -> Any:
    powers = elementwise.AS_SPECIFIED["exp"](x - _folded(np.maximum, x, attrs.axis))
    return powers / _folded(np.add, powers, attrs.axis)


def _rms_norm(attrs: Any, x: Array, gamma: Array) -> Any:
    spread = _mean(x * x, attrs.axes) + np.asarray(attrs.epsilon, x.dtype)
    return x / np.sqrt(spread) * _along(attrs.axes, x, gamma)


def _layer_norm(attrs: Any, x: Array, gamma: Array, beta: Array) -> Any:
    return _rms_norm(attrs, x - _mean(x, attrs.axes), gamma) + _along(attrs.axes, x, beta)


def _along(axes: Any, x: Array, weight: Array) -> Array:
    require(weight.shape == tuple(x.shape[axis] for axis in _axes(axes, x)))
    return np.expand_dims(weight, [axis for axis in range(x.ndim) if axis not in _axes(axes, x)])


def _matmul(attrs: Any, x: Array, y: Array) -> Array:
    dtype = str(attrs.out_dtype or x.dtype)
    left, right = x.reshape(1, -1) if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y
    terms = left[..., None].astype(dtype) * right[..., None, :, :].astype(dtype)
    added = [axis for axis, side in ((-2, x), (-1, y)) if side.ndim == 1]
    return _folded(np.add, terms, -2, keepdims=False).squeeze(tuple(added))


def _strided_slice(attrs: Any, x: Array, axes: Any, begins: Any, ends: Any, steps: Any = ()) -> Any:
    cuts = [slice(None)] * x.ndim
    for axis, begin, end, step in zip(axes, begins, ends, steps or [1] * len(axes), strict=True):
        require(not attrs.assume_inbound or 0 <= begin <= end <= x.shape[axis])
        cuts[axis] = slice(begin, end, step)
    return x[tuple(cuts)]


def _take(attrs: Any, x: Array, indices: Any) -> Any:
    size = x.size if attrs.axis is None else x.shape[attrs.axis]
    require(size > 0 and np.all((np.asarray(indices) >= 0) & (np.asarray(indices) < size)))
    return np.take(x, indices, attrs.axis)


def _pad(attrs: Any, x: Array) -> Any:
    widths = np.reshape([*map(int, attrs.pad_width)], (-1, 2))
    require(len(widths) == x.ndim > 0 and widths.min() >= 0 and attrs.pad_mode == "constant")
    return np.pad(x, widths, constant_values=np.asarray(attrs.pad_value).astype(x.dtype))


def _split(attrs: Any, x: Array) -> tuple[Array, ...]:
    places = attrs.indices_or_sections
    if not isinstance(places, Sequence):  # TVM makes all but the last as long as can be
        length = -(-x.shape[attrs.axis] // int(places))
        places = [length * count for count in range(1, int(places))]
    require(all(0 <= int(place) <= x.shape[attrs.axis] for place in places))
    return tuple(np.split(x, [*map(int, places)], attrs.axis))


def _squeeze(attrs: Any, x: Array) -> Array:
    return x.squeeze(tuple(axis for axis in _axes(attrs.axis, x) if x.shape[axis] == 1))


def _numbers(values: Any) -> Any:
    return None if values is None else [*map(int, values)]


def _filled(value: Any, attrs: Any, shape: Any, dtype: Any = None) -> Array:
    return np.full(tuple(shape), value).astype(str(attrs.dtype or dtype))


def _clip(_: Any, x: Array, low: float, high: float) -> Any:
    return np.maximum(
        np.minimum(x, np.asarray(high).astype(x.dtype)), np.asarray(low).astype(x.dtype)
    )


# Each takes the attributes, and then the operands.
_OTHERS: dict[str, Callable[..., Any]] = {
    "astype": lambda attrs, x: elementwise.cast(x, str(attrs.dtype)),
    "clip": _clip,
    "nn.leakyrelu": lambda attrs, x: np.where(x > 0, x, x * np.asarray(attrs.alpha, x.dtype)),
    "reshape": lambda _, x, shape: x.reshape(tuple(shape)),
    "flatten": lambda _, x: x.reshape(x.size),
    "nn.batch_flatten": lambda _, x: x.reshape(x.shape[0], math.prod(x.shape[1:])),
    "expand_dims": lambda attrs, x: np.expand_dims(x, _numbers(attrs.axis)),
    "squeeze": _squeeze,
    "permute_dims": lambda attrs, x: x.transpose(_numbers(attrs.axes)),
    "broadcast_to": lambda _, x, shape: np.broadcast_to(x, tuple(shape)),
    "flip": lambda attrs, x: np.flip(x, attrs.axis),
    "repeat": lambda attrs, x: np.repeat(x, attrs.repeats, attrs.axis),
    "tile": lambda attrs, x: np.tile(x, _numbers(attrs.repeats)),
    "concat": lambda attrs, parts: np.concatenate(parts, attrs.axis),
    "stack": lambda attrs, parts: np.stack(parts, attrs.axis or 0),
    "split": _split,
    "strided_slice": _strided_slice,
    "take": _take,
    "nn.pad": _pad,
    "to_vdevice": lambda _, x: x,
    "full": lambda attrs, shape, value: _filled(value, attrs, shape, value.dtype),
    "full_like": lambda attrs, x, value: _filled(value, attrs, x.shape, x.dtype),
    "zeros": functools.partial(_filled, 0),
    "ones": functools.partial(_filled, 1),
    "zeros_like": lambda attrs, x: _filled(0, attrs, x.shape, x.dtype),
    "ones_like": lambda attrs, x: _filled(1, attrs, x.shape, x.dtype),
    "sum": _reduction(np.add),
    "prod": _reduction(np.multiply),
    "max": _reduction(np.maximum),
    "min": _reduction(np.minimum),
    "mean": lambda attrs, x: _mean(x, attrs.axis, attrs.keepdims),
    "variance": _variance,
    "std": lambda attrs, x: np.sqrt(_variance(attrs, x)) if is_float(x) else require(False),
    "matmul": _matmul,
    "nn.softmax": _softmax,
    "nn.log_softmax": lambda attrs, x: np.log(_softmax(attrs, x)),
    "nn.layer_norm": _layer_norm,
    "nn.rms_norm": _rms_norm,
}
