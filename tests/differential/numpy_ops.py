"""What each op computes, in the order of arithmetic that TVM's plain loops have."""

import functools
import math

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


def _slice(x, axes, begin, end, steps=None, **_):
    index = [slice(None)] * x.ndim
    for at, axis in enumerate(axes):
        index[axis] = slice(begin[at], end[at], steps and steps[at])
    return x[tuple(index)]


def _matmul(a, b, **_):
    return _sum(a[..., None] * b[..., None, :, :], [-2])


def _conv1d(x, w, padding, **_):
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (0, 0), padding]), w.shape[2], 2
    )
    return _sum(windows[:, None] * w[:, :, None], [2, 4])


def _batch_norm(x, gamma, beta, mean, variance, axis, epsilon, **_):
    normal = (np.moveaxis(x, axis, -1) - mean) / np.sqrt(variance + np.float32(epsilon))
    return np.moveaxis(normal * gamma + beta, -1, axis), mean, variance


def _softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / _sum(powers, [axis], True)


def _attention(q, k, v, bias=0, *, scale, **_):
    scores = _matmul(q.transpose(0, 2, 1, 3), k.transpose(0, 2, 3, 1)) * np.float32(scale) + bias
    return _matmul(_softmax(scores, -1), v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)


def _erf(x):
    return np.vectorize(math.erf, [x.dtype])(x)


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
    "matmul": _matmul,
    "nn.conv1d": _conv1d,
    "max": np.max,  # of integers only
    "min": np.min,
    "flip": np.flip,
    "arange": lambda start, end, step, dtype: np.arange(start, end, step, dtype),
    # Like `sin`, these are only in programs that are not built.
    "erf": _erf,
    "nn.gelu": lambda x: x * (1 + _erf(x / np.float32(2**0.5))) / 2,
    "nn.softmax": _softmax,
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    "nn.batch_norm": _batch_norm,
    "nn.rms_norm": lambda x, weight, axes, epsilon: (
        x / np.sqrt(_mean(x * x, axes, True) + np.float32(epsilon)) * weight
    ),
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
    "nn.pad": lambda x, pad_width, pad_value, **_: np.pad(
        x, np.reshape(pad_width, (-1, 2)), constant_values=pad_value
    ),
    "take": lambda x, indices, axis, mode: np.take(
        x, indices, axis, mode=mode if mode in ("clip", "wrap") else "raise"
    ),
    "split": lambda x, indices_or_sections, axis: tuple(np.split(x, indices_or_sections, axis)),
}

# With an inline scalar, lowering simplifies `(op, position of the scalar, its value)` to the other
# operand, or to the scalar. It does not tell the two zeros apart.
KEEPS_OTHER = {
    ("add", 0, 0), ("add", 1, 0), ("subtract", 1, 0),
    ("multiply", 0, 1), ("multiply", 1, 1), ("divide", 1, 1),
    ("logical_or", 0, 0), ("logical_or", 1, 0), ("logical_and", 0, 1), ("logical_and", 1, 1),
}  # fmt: skip
KEEPS_SCALAR = {("multiply", 0, 0), ("multiply", 1, 0), ("divide", 0, 0)}

# The ops that only move elements. If they leave them in order, the result may be a view.
MOVES = """reshape flatten expand_dims squeeze permute_dims broadcast_to strided_slice concat tile
repeat nn.pad""".split()
