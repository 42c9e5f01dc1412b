"""The moves that compute tensors. Each adds a few bindings, given a builder and dice.

Every op here is exactly rounded, so NumPy and TVM can agree to the bit.
"""

import math

import numpy as np
from tvm import relax
from tvm.relax import op

from tests.differential.builder import Impossible

FLOATS = ["float32", "float16", "float64"]
INTEGERS = ["int32", "int8", "uint8", "int64"]
_NUMBERS = {
    "float": [2.0, 0.0, -0.0, 1.0, -1.5, math.nan, math.inf, -math.inf],
    "int": [2, 0, 1, -1, 3],
    "uint": [2, 0, 1, 255],
    "bool": [True, False],
}
_UNARY = {
    "float": [op.negative, op.abs, op.nn.relu, op.sqrt, op.floor, op.ceil, op.trunc, op.square],
    "int": [op.negative, op.bitwise_not, op.abs, op.nn.relu, op.round, op.floor],
    "uint": [op.bitwise_not, op.abs],
    "bool": [op.logical_not],
}
_ARITHMETIC = [op.add, op.multiply, op.subtract, op.maximum, op.minimum]
_BITWISE = [op.bitwise_and, op.bitwise_or, op.bitwise_xor]
_BINARY = {
    "float": [*_ARITHMETIC, op.divide, op.add, op.multiply],
    "int": _ARITHMETIC + _BITWISE,
    "uint": _ARITHMETIC + _BITWISE,
    "bool": [op.logical_and, op.logical_or, op.logical_xor],
}
_MIRRORS = [
    (op.less, op.greater),
    (op.less_equal, op.greater_equal),
    (op.equal, op.equal),
    (op.not_equal, op.not_equal),
]
_NEUTRAL = {
    "float": [(op.add, 0.0), (op.add, -0.0), (op.subtract, 0.0), (op.subtract, -0.0),
              (op.multiply, 1.0), (op.divide, 1.0), (op.multiply, 0.0)],
    "int": [(op.add, 0), (op.multiply, 1), (op.bitwise_or, 0), (op.subtract, 0)],
    "uint": [(op.add, 0), (op.multiply, 1), (op.bitwise_xor, 0)],
    "bool": [(op.logical_or, False), (op.logical_and, True), (op.logical_xor, True)],
}  # fmt: skip


def family(dtype):
    return dtype.rstrip("0123456789")


def is_number(value):
    return value.shape is not None and value.dtype != "bool"


def is_float(value):
    return value.shape is not None and value.dtype in FLOATS


def _constant(dice, dtype, shape=()):
    numbers = _NUMBERS[family(dtype)]
    first, step = dice.choose(range(len(numbers))), dice.choose([0, 1, 3])
    data = [numbers[(first + step * index) % len(numbers)] for index in range(math.prod(shape))]
    return relax.const(np.array(data, dtype).reshape(shape), dtype)


def _partner(b, dice, x, inline=0.2):
    """An operand that broadcasts to `x`."""
    if dice.chance(inline):
        return _constant(dice, x.dtype, x.shape if x.is_static and dice.chance(0.5) else ())

    def fits(y):
        has_shape = y.sizes is not None and y.dtype == x.dtype
        return has_shape and y.sizes == x.sizes[len(x.sizes) - len(y.sizes) :]

    return b.pick(dice, fits).var


def unary(b, dice):
    x = b.pick(dice)
    make = dice.choose(_UNARY[family(x.dtype)])
    once = b.emit(dice, make(x.var))
    if dice.chance(0.3):
        b.emit(dice, make(once.var))


def binary(b, dice):
    x = b.pick(dice)
    make, operands = dice.choose(_BINARY[family(x.dtype)]), [x.var, _partner(b, dice, x)]
    b.emit(dice, make(*operands[:: dice.choose([1, -1])]))
    if dice.chance(0.15):
        b.emit(dice, make(*operands[::-1]))


def compare(b, dice):
    x = b.pick(dice, is_number)
    y, (make, mirror) = _partner(b, dice, x), dice.choose(_MIRRORS)
    mask = b.emit(dice, make(x.var, y))
    if dice.chance(0.4):
        mask = b.emit(dice, dice.choose([mirror, mirror, make])(y, x.var))
    if dice.chance(0.2):
        mask = b.emit(dice, _constant(dice, "bool"))
    b.emit(dice, op.where(mask.var, x.var, _partner(b, dice, x)))


def neutral(b, dice):
    """An op with a zero or a one, in each way that one can be written."""
    x = b.pick(dice)
    make, number = dice.choose(_NEUTRAL[family(x.dtype)])
    form = dice.choose(["inline", "scalar", "tensor", "full", "filled", "like"])
    shape = x.shape if x.is_static and form == "tensor" else ()
    operand = relax.const(np.full(shape, number, x.dtype), x.dtype)
    if form == "full":
        operand = op.full(x.shape, operand)
    elif form == "filled":
        operand = (op.ones if number else op.zeros)(x.shape, x.dtype)
    elif form == "like":
        operand = (op.ones_like if number else op.zeros_like)(x.var)
    operands = [x.var, operand if form == "inline" else b.emit(dice, operand).var]
    b.emit(dice, make(*operands[:: dice.choose([1, 1, -1])]))


def convert(b, dice):
    """No float becomes an integer, which is undefined for most."""
    x = b.pick(dice)
    others = FLOATS if x.dtype in FLOATS else [*INTEGERS, "float32", "bool"]
    y = b.emit(dice, op.astype(x.var, dice.choose([x.dtype, *others])))
    if dice.chance(0.6) and (x.dtype in FLOATS or y.dtype not in FLOATS):
        b.emit(dice, op.astype(y.var, x.dtype))


def reduce(b, dice):
    x = b.pick(dice, lambda value: is_number(value) and value.shape)
    rank = len(x.shape)
    axis = dice.choose([None, [-1], [rank - 1], [0], [*range(rank)][::-1]])
    b.emit(dice, op.sum(x.var, axis, keepdims=dice.chance(0.3)))


def matmul(b, dice):
    x = b.pick(dice, lambda value: is_float(value) and len(value.shape) == 2)
    y = b.emit(dice, op.permute_dims(b.pick(dice, x.is_like).var))
    b.emit(dice, op.matmul(*[x.var, y.var][:: dice.choose([1, -1])]))


def layer_norm(b, dice):
    x = b.pick(dice, lambda v: v.dtype == "float32" and v.shape and type(v.shape[-1]) is int)
    mean = b.emit(dice, op.mean(x.var, [-1], keepdims=True)).var
    centred = b.emit(dice, op.subtract(x.var, mean)).var
    squares = b.emit(dice, op.multiply(centred, centred)).var
    variance = b.emit(dice, op.mean(squares, dice.choose([[-1], [-1], [0]]), keepdims=True)).var
    total = b.emit(dice, op.add(variance, relax.const(0.25, "float32"))).var
    result = b.emit(dice, op.divide(centred, b.emit(dice, op.sqrt(total)).var))
    for make in [op.multiply, op.add][: dice.choose([0, 1, 2])]:
        result = b.emit(dice, make(result.var, _partner(b, dice, x, inline=0)))


def layout(b, dice):
    """A chain of reshapes, permutes and broadcasts, which may end where it began."""
    x = first = b.pick(dice)
    kind = dice.choose([_reshape, _permute, _reshape, _permute, _broadcast])
    for _ in range(dice.choose([1, 2, 2, 3])):
        x = b.emit(dice, (_reshape if dice.chance(0.15) else kind)(dice, x))
    if kind is _reshape and dice.chance(0.4):
        b.emit(dice, op.reshape(x.var, first.shape))


def _reshape(dice, x):
    units = [axis for axis, size in enumerate(x.sizes) if size == 1]
    choices = [op.flatten(x.var), op.reshape(x.var, x.shape[::-1]), op.reshape(x.var, x.shape)]
    if len(x.shape) < 3:
        choices.append(op.expand_dims(x.var, dice.choose([0, -1, len(x.shape)])))
    return dice.choose(choices + [op.squeeze(x.var, units[:1])] * len(units))


def _permute(dice, x):
    if not x.shape:
        raise Impossible
    axes = [*range(len(x.shape))]
    return op.permute_dims(x.var, dice.choose([None, axes[::-1], axes, [-1, *axes[:-1]]]))


def _broadcast(dice, x):
    return op.broadcast_to(
        x.var, [2, *x.shape] if len(x.shape) < 3 and dice.chance(0.6) else x.shape
    )


def resize(b, dice):
    """An op that gives its operand back unchanged, or nearly does."""
    x = b.pick(dice, lambda value: value.shape)
    extra, rank = dice.choose([0, 0, 1]), len(x.shape)
    is_long = type(x.shape[0]) is int and x.shape[0] > 1
    end = dice.choose([x.shape[0], 2**63 - 1])
    choices = [
        op.strided_slice(x.var, [dice.choose([0, -rank])], [extra * is_long], [end]),
        op.concat([x.var] * (1 + extra), dice.choose([0, -rank])),
        op.tile(x.var, [1 + extra]),
        op.repeat(x.var, 1 + extra, axis=0),
        op.nn.pad(x.var, [extra] + [0] * (2 * rank - 1)),
    ]
    if math.prod(size if type(size) is int else 4 for size in x.shape) > 2000:
        raise Impossible
    b.emit(dice, dice.choose(choices[: 5 if x.dtype in FLOATS else 4]))


def gather(b, dice):
    x = b.pick(dice, lambda value: value.shape and type(value.shape[0]) is int)
    if x.shape[0] % 2 == 0 and dice.chance(0.5):
        b.emit(dice, op.split(x.var, 2))
    else:
        indices = relax.const([x.shape[0] - 1, dice.choose(range(x.shape[0]))], "int64")
        b.emit(dice, op.take(x.var, indices, axis=0, mode="clip"))


def constant(b, dice):
    """A constant that suits some tensor, and perhaps work on constants alone."""
    x = b.pick(dice)
    shape = x.shape if x.is_static and dice.chance(0.7) else ()
    first = b.emit(dice, _constant(dice, x.dtype, shape))
    if dice.chance(0.5):
        make = dice.choose(_BINARY[family(x.dtype)])
        first = b.emit(dice, make(first.var, _constant(dice, x.dtype, shape)))
    if dice.chance(0.5):
        b.emit(dice, dice.choose(_BINARY[family(x.dtype)])(x.var, first.var))


def smooth(b, dice):
    """Something that TVM can differentiate."""
    x = b.pick(dice, is_float)
    y = b.pick(dice, x.is_like)
    if dice.chance(0.3):
        b.emit(dice, dice.choose([op.negative, op.nn.relu, op.abs])(x.var))
    else:
        b.emit(dice, dice.choose([op.add, op.multiply, op.subtract, op.divide])(x.var, y.var))
