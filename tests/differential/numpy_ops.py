"""What each op computes, in the order of arithmetic that TVM's plain loops have."""

import functools

import numpy as np


def _sum(x, axis=None, keepdims=False):
    axes = sorted(each % x.ndim for each in (range(x.ndim) if axis is None else axis))
    moved = np.moveaxis(x, axes, range(len(axes)))
    terms = moved.reshape(-1, *moved.shape[len(axes) :])
    total = functools.reduce(np.add, terms, np.zeros(terms.shape[1:], x.dtype))
    return np.expand_dims(total, axes) if keepdims else total


def _mean(x, axis=None, keepdims=False):
    total = _sum(x, axis, keepdims)
    return total / x.dtype.type(x.size // total.size)


def _layer_norm(x, gamma, beta, axes, epsilon, **_):
    centred = x - _mean(x, axes, True)
    return (
        centred / np.sqrt(_mean(centred * centred, axes, True) + np.float32(epsilon)) * gamma + beta
    )


def _slice(x, axes, begin, end, **_):
    index = [slice(None)] * x.ndim
    index[axes[0]] = slice(begin[0], end[0])
    return x[tuple(index)]


def _rounding(function):
    return lambda x: function(x) if x.dtype.kind == "f" else x


def _maximum(a, b):
    return np.where(a > b, a, b)


OPS = {
    name: getattr(np, name)
    for name in """abs add bitwise_and bitwise_not bitwise_or bitwise_xor divide equal greater
    greater_equal less less_equal logical_and logical_not logical_or logical_xor multiply
    negative sqrt square subtract where broadcast_to reshape""".split()
} | {
    **{name: _rounding(getattr(np, name)) for name in ("ceil", "floor", "round", "trunc")},
    "sin": np.sin,  # not to the bit, so no program that is built has it
    "not_equal": lambda a, b: (a < b) | (a > b),
    "maximum": _maximum,
    "minimum": lambda a, b: np.where(a < b, a, b),
    "nn.relu": lambda x: _maximum(x, x.dtype.type(0)),
    "astype": lambda x, dtype: x.astype(dtype),
    "sum": _sum,
    "mean": _mean,
    "nn.layer_norm": _layer_norm,
    "matmul": lambda a, b, **_: _sum(a[:, :, None] * b, [1]),
    "zeros": lambda shape, dtype: np.zeros(shape, dtype),
    "ones": lambda shape, dtype: np.ones(shape, dtype),
    "full": lambda shape, value, **_: np.full(shape, value),
    "zeros_like": lambda x, **_: np.zeros_like(x),
    "ones_like": lambda x, **_: np.ones_like(x),
    "flatten": lambda x: x.reshape(-1),
    "expand_dims": lambda x, axis: np.expand_dims(x, axis),
    "squeeze": lambda x, axis: np.squeeze(x, axis),
    "permute_dims": lambda x, axes: np.transpose(x, axes),
    "strided_slice": _slice,
    "concat": lambda parts, axis: np.concatenate(parts, axis),
    "tile": lambda x, repeats: np.tile(x, repeats),
    "repeat": lambda x, repeats, axis: np.repeat(x, repeats, axis),
    "nn.pad": lambda x, pad_width, **_: np.pad(x, np.reshape(pad_width, (-1, 2))),
    "take": lambda x, indices, axis, **_: np.take(x, indices, axis),
    "split": lambda x, indices_or_sections, axis: tuple(np.split(x, indices_or_sections, axis)),
}

# With an inline scalar, lowering simplifies `(op, position of the scalar, its value)` to the other
# operand, or to the scalar. It does not tell the two zeros apart.
KEEPS_OTHER = {
    ("add", 0, 0), ("add", 1, 0), ("subtract", 1, 0),
    ("multiply", 0, 1), ("multiply", 1, 1), ("divide", 1, 1),
}  # fmt: skip
KEEPS_SCALAR = {("multiply", 0, 0), ("multiply", 1, 0), ("divide", 0, 0)}

# The ops that only move elements. If they leave them in order, the result may be a view.
MOVES = """reshape flatten expand_dims squeeze permute_dims broadcast_to strided_slice concat tile
repeat nn.pad""".split()
