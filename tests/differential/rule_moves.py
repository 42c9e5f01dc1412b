"""The moves that lead to the rules of `Simplify`. Each is a pattern, or one choice short of it.

A value in the middle of a pattern stays in the pool, so that a later move may use it or write to
it.
"""

import math

import numpy as np
from tvm import relax
from tvm.relax import op

from tests.differential.builder import Impossible
from tests.differential.other_moves import write
from tests.differential.tensor_moves import _constant, _partner, family, is_float, is_number


def _chain(b, dice, x, *makes):
    """Apply each in turn, and now and then write to something in between."""
    for make in makes:
        x = b.emit(dice, make(x.var))
        if b.has_effects and dice.chance(0.08) and b.in_dataflow == x.is_local:
            write(b, dice, may_leave_block=False)
    return x


def _small(b, dice, suits=is_number, rank=1):
    def fits(x):
        sizes = [size if type(size) is int else 3 for size in x.shape or ()]
        return suits(x) and rank <= len(sizes) <= 3 and 0 < math.prod(sizes) < 200

    return b.pick(dice, fits)


def _weights(dice, shape, dtype="float32"):
    values = np.random.default_rng(dice.choose(range(4))).integers(1, 5, shape) / 2
    return relax.const(values.astype(dtype), dtype)


def _elementwise(b, dice, x):
    other = _constant(dice, x.dtype)
    return dice.choose([op.abs, lambda y: op.add(y, y), lambda y: op.multiply(y, other)])


def cut(b, dice):
    x = _small(b, dice)
    axis = dice.choose(range(len(x.shape)))
    n, y, other = x.shape[axis], b.pick(dice, x.is_like).var, dice.choose([axis, axis, 0])

    def part(begin, end, axis=axis, step=1):
        return lambda z: op.strided_slice(z, [axis], [begin], [end], [step])

    def join(*more, axis=axis):
        return lambda z: op.concat([z, *more], axis)

    def pad(before, value=0.0):
        return lambda z: op.nn.pad(
            z, [0, 0] * axis + [before, 1] + [0, 0] * (len(x.shape) - axis - 1), "constant", value
        )

    def take(*indices):
        return lambda z: op.take(z, relax.const([*indices], "int64"), axis, "clip")

    choices = [
        [join(y), part(*dice.choose([(0, n), (n, 2 * n), (0, 2 * n)]))],
        [
            join(y),
            lambda z: op.concat([z, z][: 1 + (other != axis)] + [y] * (other == axis), other),
        ],
        [lambda z: op.flip(z, axis), lambda z: op.flip(z, other)],
        [lambda z: op.take(z, b.emit(dice, op.arange(0, n, 1, "int64")).var, axis, "clip")],
        [
            lambda z: op.concat(
                [
                    b.emit(dice, op.zeros([*x.shape[:axis], 0, *x.shape[axis + 1 :]], x.dtype)).var,
                    z,
                ],
                axis,
            )
        ],
    ]
    if is_float(x):
        choices += [
            [pad(1), part(dice.choose([1, 0]), n + 1)],
            [pad(1), pad(0, dice.choose([0.0, 1.0]))],
        ]
    if type(n) is int and n:
        middle, both = dice.choose([n, n + 1]), lambda z: op.abs(b.emit(dice, join(y)(z)).var)
        choices += [
            [
                join(y, y),
                part(1, 3 * n, step=dice.choose([1, 2])),
                part(dice.choose([0, -1]), 2**63 - 1),
            ],
            [
                both,
                lambda z: op.concat(
                    [b.emit(dice, part(*ends)(z)).var for ends in ((0, n), (middle, 2 * n + 1))],
                    axis,
                ),
            ],
            [
                both,
                lambda z: op.split(z, 2, axis),
                lambda z: op.concat(
                    [b.emit(dice, z[i]).var for i in dice.choose([(0, 1), (1, 0)])], axis
                ),
            ],
            [take(n - 1, 0, 0), take(*dice.choose([(2, 0), (0, 1)]))],
        ]
    _chain(b, dice, x, *dice.choose(choices))


def shrink(b, dice):
    x = _small(b, dice, lambda value: is_number(value) and value.is_static and 0 not in value.shape)
    x = _chain(b, dice, x, lambda z: op.concat([z] * 4, dice.choose([0, -1])))
    other, rank = _partner(b, dice, x), len(x.shape)
    makes = [op.abs, lambda z: op.add(z, other), op.permute_dims, lambda z: op.expand_dims(z, 0)]
    makes += [lambda z: op.sum(z, [-1], keepdims=rank == 1 or dice.chance(0.5))]
    if is_float(x) and rank > 1:
        makes += [lambda z: op.matmul(z, _weights(dice, [x.shape[-1], 4], x.dtype))]
    x = _chain(b, dice, x, dice.choose(makes))
    axis = dice.choose(range(len(x.shape)))
    index = relax.const(dice.choose([[0], x.shape[axis] - 1, [[0]]]), "int64")
    last = [op.strided_slice(x.var, [axis], [-1], [2**63 - 1]), op.take(x.var, index, axis, "clip")]
    b.emit(dice, dice.choose(last))


def sink(b, dice):
    x = _small(b, dice, rank=2)
    y, work, rank = b.pick(dice, x.is_like), _elementwise(b, dice, x), len(x.shape)
    turn, flat = [*range(1, rank), 0], [math.prod(x.shape[:-1]), x.shape[-1]]

    def turned(z, axes=turn):
        return op.permute_dims(z, axes)

    def total(z):
        return op.sum(z, dice.choose([[0], [-1], None]), keepdims=dice.chance(0.3))

    def wide(z):
        return op.broadcast_to(z, [2, *x.shape])

    choices = [
        [turned, work, lambda z: turned(z, dice.choose([[-1, *range(rank - 1)], turn]))],
        [turned, lambda z: op.add(z, b.emit(dice, turned(y.var)).var)],
        [turned, work, total],
        [op.flatten, work, lambda z: op.reshape(z, x.shape)],
        [op.flatten, op.sum],
        [wide, dice.choose([work, total, lambda z: op.add(b.emit(dice, wide(y.var)).var, z)])],
    ]
    if is_float(x) and type(x.shape[-1]) is int:
        weights = _weights(dice, [x.shape[-1], 4], x.dtype)
        ends = [1, *x.shape[:-1], *dice.choose([[4], [2, 2]])]
        linear = [lambda z: op.reshape(z, flat), lambda z: op.matmul(z, weights), work]
        choices += [
            [lambda z: op.expand_dims(z, 0), op.abs, *linear, lambda z: op.reshape(z, ends)]
        ] * 2
    if is_float(x) and rank == 2 and x.is_static and 0 not in x.shape:
        widths, value = (
            dice.choose([[0, 0, 0, 0, 1, 2], [1, 0, 0, 0, 1, 1]]),
            dice.choose([0.0, 0.0, 1.0]),
        )
        kernel = _weights(dice, [2, x.shape[0], 2], x.dtype)
        padded = [lambda z: op.expand_dims(z, 0), lambda z: op.nn.pad(z, widths, "constant", value)]
        choices += [[*padded, lambda z: op.nn.conv1d(z, kernel, padding=[1, 0])]]
    _chain(b, dice, x, *dice.choose(choices))


def logic(b, dice):
    x = _small(b, dice)
    y = b.pick(dice, x.is_like).var
    c, d = (b.emit(dice, make(x.var, y)) for make in (op.less, dice.choose([op.equal, op.greater])))
    both, other = (dice.choose([op.logical_and, op.logical_or]) for _ in range(2))
    one, two = (_constant(dice, x.dtype) for _ in range(2))
    choices = [
        [op.logical_not, lambda z: op.where(z, x.var, y)],
        [lambda z: op.where(z, x.var, y), lambda z: op.where(dice.choose([c, c, d]).var, z, one)],
        [
            lambda z: op.where(z, one, two),
            lambda z: dice.choose([op.equal, op.not_equal, op.less])(z, one),
        ],
        [op.logical_not],
        [lambda _: op.less_equal(x.var, x.var)],
        [lambda z: both(z, d.var), lambda z: other(c.var, z)],
        [
            op.logical_not,
            lambda z: both(z, dice.choose([c.var, b.emit(dice, op.logical_not(d.var)).var])),
        ],
        [lambda z: op.astype(z, "int8"), lambda z: op.astype(z, dice.choose(["bool", "float32"]))],
    ]
    if 0 not in x.shape:
        extreme = dice.choose([op.max, op.min])
        anywhere = [
            lambda z: op.astype(z, "int8"),
            lambda z: extreme(z, [-1]),
            lambda z: op.astype(z, "bool"),
        ]
        choices += [[lambda z: op.logical_xor(z, d.var), op.logical_not, *anywhere]]
    _chain(b, dice, c, *dice.choose(choices))


def arithmetic(b, dice):
    x = _small(b, dice, rank=0)
    if dice.chance(0.4):
        x = _small(b, dice, lambda value: is_number(value) and not is_float(value), rank=0)
    y, two = b.pick(dice, x.is_like).var, relax.const(2, x.dtype)
    ops = [op.add, op.subtract, op.multiply, op.maximum] + [op.bitwise_xor] * (not is_float(x))
    first = dice.choose(ops)
    second = dice.choose([first, first, *ops[:2]])

    def with_constant(make):
        operand, side = _constant(dice, x.dtype), dice.choose([1, 1, -1])
        return lambda z: make(*[z, operand][::side])

    choices = [
        [with_constant(first), with_constant(second)],
        [lambda z: first(z, y), lambda z: second(z, y)],
        [lambda z: op.multiply(z, z), lambda _: op.square(x.var)],
        [lambda z: op.add(z, z), lambda _: op.multiply(x.var, two)],
        [lambda z: op.expand_dims(z, 0), lambda _: op.reshape(x.var, [1, *x.shape])],
    ]
    if family(x.dtype) != "uint":
        choices += [[op.negative, dice.choose([op.abs, lambda z: dice.choose(ops[:2])(y, z)])]]
    if not is_float(x):
        choices += [
            [lambda z: op.subtract(z, z)],
            [lambda z: op.multiply(z, relax.const(0, x.dtype))],
        ]
    _chain(b, dice, x, *dice.choose(choices))


def flag(b, dice):
    """A condition for the next branch: a constant, or the negation of another."""
    known = b.pick(dice, lambda value: value.dtype == "bool" and value.shape == [])
    b.set_dataflow(False)
    if known not in b.visible:
        raise Impossible
    b.emit(dice, _constant(dice, "bool") if dice.chance(0.4) else op.logical_not(known.var))


def formula(b, dice):
    """What only `fast_math` rewrites. TVM's bits for these are not NumPy's."""
    x = _small(b, dice, lambda v: v.dtype == "float32" and v.is_static and 0 not in v.shape, rank=2)
    rows, n = x.shape[-2:]

    def by(make, value):
        operand = (
            relax.const(value, "float32") if isinstance(value, float) else _weights(dice, value)
        )
        return lambda z: make(z, operand)

    def heads(z):
        return op.reshape(z, [1, math.prod(x.shape[:-2]), rows, n])

    def attend(q):
        keys = b.emit(dice, op.permute_dims(q, [0, 1, 3, 2])).var
        axis, bias = dice.choose([-1, -1, -2]), by(op.add, [rows, rows])
        steps = by(op.multiply, 0.001), bias, lambda z: op.nn.softmax(z, axis)
        return op.matmul(_chain(b, dice, b.emit(dice, op.matmul(q, keys)), *steps).var, q)

    def norm(z):
        return op.nn.batch_norm(z, *(_weights(dice, [3]) for _ in range(4)), -1, training=False)

    def twice(z):
        b.emit(dice, by(op.matmul, [n, 2])(z))
        return by(op.matmul, [n, 3])(z)

    def mean(z):
        return op.mean(z, [dice.choose([-1, -1, 0])], keepdims=True)

    linear, root = by(op.matmul, [n, 3]), dice.choose([2**0.5, 2**0.5, 2.0])
    choices = [
        [
            op.square,
            mean,
            by(op.add, 0.25),
            op.sqrt,
            lambda z: op.divide(x.var, z),
            by(op.multiply, [n]),
        ],
        [
            by(op.divide, root),
            op.erf,
            by(op.add, 1.0),
            lambda z: op.multiply(x.var, z),
            by(op.multiply, 0.5),
        ],
        [heads, attend],
        [linear, by(op.add, [3]), by(op.multiply, dice.choose([[3], [rows, 1]]))],
        [by(op.multiply, [n]), linear],
        [linear, norm, lambda z: z[0]],
        [twice],
    ]
    _chain(b, dice, x, *dice.choose(choices))
