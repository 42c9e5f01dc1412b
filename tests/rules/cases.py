"""For each pattern of `Simplify`: what it makes of an expression, and near misses that it leaves.

In a case, `a => b` fires. Anything else must not. `const[2x3]` is a seeded float constant.
"""

EXACT = {
    "slice_of_slice": [
        "cut(cut(x, 1, 1, 7), 1, 1, 3) => cut(x, 1, 2, 4)",
        "cut(cut(x, 1, 1, 8, 2), -1, -2, 99) => R.strided_slice(x, [1], [5], [8], [2])",
        "cut(cut(x, 1, 1, 7), 0, 1, 3) => R.strided_slice(x, [0, 1], [1, 1], [3, 7])",
        "cut(R.split(x, 2, 1)[1], 1, 1, 3) => cut(x, 1, 5, 7)",
        "cut(cut(s, 1, 1, 7), 1, 1, 3) => cut(s, 1, 2, 4)",
        "cut(cut(x, 1, 7, 1, -1), 1, 1, 3)",
        "cut(cut(s, 0, 1, 7), 0, 1, 3)",
        "R.strided_slice(cut(x, 1, 1, 7), [1], [1], [99], assume_inbound=True)",
    ],
    "slice_of_concat": [
        "cut(R.concat((x, y), 1), 1, 0, 8) => x",
        "cut(R.concat((x, y), 1), 1, 9, 11) => cut(y, 1, 1, 3)",
        "cut(R.concat((x, y, x), 1), 1, 8, 24) => R.concat((y, x), 1)",
        "R.split(R.concat((x, y), 1), 2, 1)[1] => y",
        "cut(R.concat((s, t), 0), 0, 0, n) => s",
        "cut(R.concat((s, t), 0), 0, n, n + m) => t",
        "cut(R.concat((x, y), 1), 1, 7, 9)",
        "cut(R.concat((x, y), 0), 1, 0, 4)",
        "cut(R.concat((s, t), 0), 0, 0, m)",
    ],
    "slice_of_pad": [
        "cut(R.nn.pad(x, [0, 0, 2, 1]), 1, 2, 10) => x",
        "cut(R.nn.pad(x, [0, 0, 2, 1]), 1, 1, 9)",
        "cut(R.nn.pad(x, [1, 0, 2, 1]), 1, 2, 10)",
    ],
    "empty_parts": [
        "R.concat((cut(x, 0, 0, 0), y), 0) => y",
        "R.concat((s, cut(x, 0, 0, 0), t), 0) => R.concat((s, t), 0)",
        "R.concat((s, y), 0)",
    ],
    "concat_of_concat": [
        "R.concat((R.concat((x, y), -1), x), 1) => R.concat((x, y, x), 1)",
        "R.concat((R.concat((x, y), 0), R.concat((y, x), 0)), 1)",
    ],
    "adjacent_parts": [
        "R.concat((cut(x, 1, 0, 3), cut(x, 1, 3, 8)), 1) => x",
        "R.concat((cut(x, 1, 1, 3), cut(x, 1, 3, 5), y), 1) => R.concat((cut(x, 1, 1, 5), y), 1)",
        "R.concat((R.split(x, [3], 1)[0], R.split(x, [3], 1)[1]), 1) => x",
        "R.concat((cut(x, 1, 3, 8), cut(x, 1, 0, 3)), 1)",
        "R.concat((cut(x, 1, 0, 4), cut(y, 1, 4, 8)), 1)",
        "R.concat((cut(x, 1, 0, 4), cut(x, 1, 4, 8)), 0)",
    ],
    "pad_of_pad": [
        "R.nn.pad(R.nn.pad(x, [1, 0, 0, 2]), [0, 1, 0, 1]) => R.nn.pad(x, [1, 1, 0, 3])",
        "R.nn.pad(R.nn.pad(x, [1, 0, 0, 2], pad_value=1.0), [0, 1, 0, 1])",
        "R.nn.pad(R.nn.pad(x, [1, 0, 0, 2], 'reflect'), [0, 1, 0, 1], 'reflect')",
    ],
    "flip_of_flip": ["R.flip(R.flip(x, 1), -1) => x", "R.flip(R.flip(x, 1), 0)"],
    "work_before_repeat": [
        "R.cos(R.concat((x, x), 1)) => R.concat(((e := R.cos(x)), e), 1)",
        "R.reshape(R.broadcast_to(x, (2, 4, 8)), (8, 8)) * R.const(3.0) => R.reshape(R.broadcast_to(x * R.const(3.0), (2, 4, 8)), (8, 8))",
        "R.exp(R.repeat(s, 2, 1)) => R.repeat(R.exp(s), 2, 1)",
        "R.cos(R.concat((x, y), 1))",
        "R.concat((x, x), 0) * w",
        "R.exp(R.repeat(x, 1, 1))",
    ],
    "take_of_range": [
        "R.take(x, R.const([0, 1, 2, 3]), 0) => x",
        "R.take(cut(x, 1, 0, 6), R.const([1, 3]), 1) => R.strided_slice(cut(x, 1, 0, 6), [1], [1], [4], [2])",
        "R.take(x, R.const([1, 3]), 1)",
        "R.take(s, R.arange(0, n, 1, 'int64'), 0) => s",
        "R.take(x, R.const([0, 1, 3]), 0)",
        "R.take(x, R.const([2, 3, 4]), 0, 'clip')",
        "R.take(x, R.const([1, 1]), 0)",
    ],
    "take_of_take": [
        "R.take(R.take(x, R.const([3, 0, 1]), 0), R.const([2, 0]), 0) => R.take(x, R.const([1, 3]), 0)",
        "R.take(R.take(x, R.const([3, 0, 1]), 0), R.const([2, 0]), 1)",
        "R.take(R.take(x, R.const([3, 0, 1]), 0), R.const([5, 0]), 0, 'clip')",
    ],
    "slice_first": [
        "cut(R.matmul(x, w), 0, 3, 4) => R.matmul(cut(x, 0, 3, 4), w)",
        "cut(R.matmul(s, w), 0, -1, 2**63 - 1) => R.matmul(cut(s, 0, -1, 2**63 - 1), w)",
        "cut(R.matmul(x, w), 1, 0, 2) => R.matmul(x, cut(w, 1, 0, 2))",
        "cut(R.exp(x + b), 0, 0, 1) => R.exp(cut(x, 0, 0, 1) + b)",
        "cut(R.nn.softmax(x), 0, 0, 1) => R.nn.softmax(cut(x, 0, 0, 1))",
        "cut(R.sum(q, 0), 0, 0, 1) => R.sum(cut(q, 1, 0, 1), 0)",
        "cut(R.nn.softmax(x), 1, 0, 1)",
        "cut(R.exp(x), 1, 0, 7)",
        "cut(R.reshape(x, (8, 4)), 0, 0, 1)",
    ],
    "take_first": [
        "R.take(R.astype(i, 'float32') * b, R.const([2]), 0) => R.astype(R.take(i, R.const([2]), 0), 'float32') * b",
        "R.take(R.matmul(x, w), R.const([2]), 0) => R.matmul(R.take(x, R.const([2]), 0), w)",
        "R.take(R.nn.layer_norm(x, b, b, [-1]), R.const([2]), 1)",
        "R.take(R.exp(x), R.const([2]), 0, 'nan')",
    ],
    "cancel_permutes": [
        "turn(R.nn.relu(turn(x))) => R.nn.relu(x)",
        "turn(turn(x) * turn(y) + R.const(2.0)) => x * y + R.const(2.0)",
        "turn(R.nn.softmax(turn(s))) => R.nn.softmax(s, 0)",
        "turn(turn(w) + b)",
        "turn(R.nn.layer_norm(turn(w), w, w, [1, 0]))",
        "turn(R.exp(w + w))",
    ],
    "share_permute": ["turn(x) + turn(y) => R.permute_dims(x + y, [1, 0])", "turn(w) + w"],
    "reduce_before_permute": [
        "R.sum(R.exp(turn(x)), [0]) => R.sum(R.exp(x), [1])",
        "R.sum(turn(i)) => R.sum(i, [0, 1])",
        "R.max(R.permute_dims(q, [2, 1, 0]), [1]) => R.permute_dims(R.max(q, [1]), [1, 0])",
        "R.sum(turn(x))",
    ],
    "cancel_reshapes": [
        "R.reshape(R.nn.relu(R.flatten(x)), (4, 8)) => R.nn.relu(x)",
        "R.reshape(R.matmul(R.reshape(q, (8, 8)), w) + b, (2, 4, 8)) => R.matmul(q, w) + b",
        "R.reshape(R.matmul(R.expand_dims(s, 0), w), (n, 8)) => R.matmul(s, w)",
        "R.reshape(R.nn.softmax(R.reshape(q, (8, 8))), (2, 4, 8)) => R.nn.softmax(q)",
        "R.reshape(R.nn.softmax(R.reshape(q, (8, 8)), 0), (2, 4, 8))",
        "R.reshape(R.reshape(x, (8, 4)) + cut(b, 0, 0, 4), (4, 8))",
        "R.reshape(R.matmul(w, R.reshape(q, (8, 8))), (2, 4, 8))",
    ],
    "matmul_before_reshape": [
        "R.reshape(R.matmul(R.reshape(q, (8, 8)), w), (2, 4, 2, 4)) => R.reshape(R.matmul(q, w), (2, 4, 2, 4))",
        "R.reshape(R.matmul(R.reshape(x, (8, 4)), y), (2, 4, 2, 4))",
    ],
    "reduce_all_of_reshape": ["R.sum(R.flatten(x)) => R.sum(x)", "R.sum(R.reshape(x, (8, 4)), 0)"],
    "implicit_broadcast": [
        "x + R.broadcast_to(b, (4, 8)) => x + b",
        "R.sin(R.broadcast_to(b, (n, 8))) => R.broadcast_to(R.sin(b), (n, 8))",
        "R.matmul(q, R.broadcast_to(w, (2, 8, 8))) => R.matmul(q, w)",
        "R.matmul(x, R.broadcast_to(b, (8, 8)))",
        "R.astype(R.broadcast_to(R.const(300), (n, 8)), 'int8')",
        "R.left_shift(i, R.broadcast_to(R.const(32), (4, 8)))",
        "R.floor_mod(i, R.broadcast_to(R.const(0), (4, 8)))",
        "i + R.broadcast_to(R.const(-(2**31)), (4, 8))",
        "R.astype(i, 'uint32') + R.broadcast_to(R.const(2**32 - 1, 'uint32'), (4, 8))",
        "x * R.broadcast_to(R.const(0.0), (4, 8))",
    ],
    "reduce_before_broadcast": [
        "R.sum(R.broadcast_to(x, (2, 4, 8)), [2]) => R.broadcast_to(R.sum(x, [-1]), (2, 4))",
        "R.sum(R.broadcast_to(x, (2, 4, 8)), [0])",
    ],
    "pad_in_convolution": [
        "R.nn.conv1d(R.nn.pad(q, [0, 0, 0, 0, 1, 2]), q, padding=1) => R.nn.conv1d(q, q, padding=[2, 3])",
        "R.nn.conv1d(R.nn.pad(q, [0, 0, 1, 2, 0, 0]), q, data_layout='NWC', kernel_layout='OWI')"
        " => R.nn.conv1d(q, q, padding=[1, 2], data_layout='NWC', kernel_layout='OWI')",
        "R.nn.conv1d(R.nn.pad(q, [0, 0, 0, 0, 1, 2], pad_value=1.0), q)",
        "R.nn.conv1d(R.nn.pad(q, [0, 0, 0, 0, 1, 2], 'reflect'), q)",
        "R.nn.conv1d(R.nn.pad(q, [1, 0, 0, 0, 1, 2]), q)",
        "R.nn.conv2d(R.nn.pad(h, [0, 0, 0, 0, 1, 1, 0, 0]), k, data_layout='NCWH', kernel_layout='OIWH')",
    ],
    "where_not": [
        "R.where(R.logical_not(c), x, y) => R.where(c, y, x)",
        "R.where(R.logical_xor(c, d), x, y)",
    ],
    "where_in_where": [
        "R.where(c, R.where(c, x, y), b) => R.where(c, x, b)",
        "R.where(c, b, R.where(c, x, y)) => R.where(c, b, y)",
        "R.where(c, R.where(d, x, y), b)",
    ],
    "two_valued": [
        "R.equal(R.where(c, R.const(0.0), R.const(-1e9)), R.const(0.0)) => c",
        "R.astype(R.astype(c, 'float32'), 'bool') => c",
        "R.where(c, R.const(False), R.const(True)) => R.logical_not(c)",
        "R.not_equal(R.where(c, R.const(0.0), R.const(float('nan'))), R.const(0.0))",
        "R.equal(R.where(c, R.const(0.0), y), R.const(0.0))",
    ],
    "opposite_comparison": [
        "R.logical_not(R.less(i, j)) => R.greater_equal(i, j)",
        "R.logical_not(R.less(x, y))",
    ],
    "compared_with_itself": ["R.less(i, i) => R.full((4, 8), R.const(False))", "R.equal(x, x)"],
    "absorption": [
        "R.logical_and(c, R.logical_or(d, c)) => c",
        "R.logical_or(R.logical_or(c, d), c) => R.logical_or(c, d)",
        "R.logical_and(c, R.logical_not(c)) => R.full((4, 8), R.const(False))",
        "R.logical_and(c, R.logical_not(d))",
        "R.logical_and(c, R.logical_xor(d, c))",
    ],
    "de_morgan": [
        "R.logical_and(R.logical_not(c), R.logical_not(d)) => R.logical_not(R.logical_or(c, d))",
        "R.logical_and(R.logical_not(c), d)",
    ],
    "cast_of_cast": [
        "R.astype(R.astype(i, 'int64'), 'float32') => R.astype(i, 'float32')",
        "R.astype(R.astype(x, 'float16'), 'float64')",
        "R.astype(R.astype(i, 'float64'), 'int8')",
        "R.astype(R.astype(R.const(300), 'int64'), 'int8')",
    ],
    "all_for_any": [
        "R.astype(R.max(R.astype(R.logical_not(c), 'int8'), [1]), 'bool')"
        " => R.logical_not(R.astype(R.min(R.astype(c, 'int8'), [1]), 'bool'))",
        "R.astype(R.max(R.astype(R.logical_not(R.isnan(s)), 'int8'), [0]), 'bool')",
    ],
    "gather_integers": [
        "i + R.const(1) + R.const(2) => i + R.const(3)",
        "R.const(5) - (i - R.const(2)) => R.const(7) - i",
        "R.const(3) * (i * R.const(2)) => i * R.const(6)",
        "(i + R.const(1)) * R.const(2)",
        "i + R.const(2**30) + R.const(2**30)",
        "i - R.const(2**30) - R.const(2**30)",
        "i * R.const(2**16) * R.const(2**15)",
        "i - R.const(-(2**31)) + R.const(5)",
        "R.astype(i, 'uint32') + R.const(1, 'uint32') - R.const(2, 'uint32')",
        "x + R.const(1.0) + R.const(2.0)",
    ],
    "cancel_integers": ["i + j - j => i", "j + (i - j) => i", "x + y - y", "j - (i + j)"],
    "integer_less_itself": ["i - i => R.full((4, 8), R.const(0))", "x - x"],
    "integer_times_zero": ["i * R.const(0) => R.full((4, 8), R.const(0))", "x * R.zeros_like(x)"],
    "absorb_negation": [
        "R.negative(y) + x => x - y",
        "R.negative(x) * R.negative(y) => x * y",
        "R.negative(x) - y",
        "x + R.negative(x)",
    ],
    "even_function": ["R.abs(R.negative(x)) => R.abs(x)", "R.sin(R.negative(x))"],
    "other_spelling": [
        "(e := R.square(x)) + x * x => (e := R.square(x)) + e",
        "(e := x * R.const(0.25)) + x / R.const(4.0) => (e := x * R.const(0.25)) + e",
        "(e := R.nn.relu(x)) * R.maximum(x, R.const(0.0)) => (e := R.nn.relu(x)) * e",
        "R.nn.relu(x) * R.maximum(R.const(0.0), x)",
        "x * R.const(0.1) + x / R.const(10.0)",
    ],
    "other_reshape": [
        "(e := R.flatten(x)) + R.reshape(x, (32,)) => (e := R.flatten(x)) + e",
        "turn(x) + R.reshape(x, (8, 4))",
    ],
}

_MEAN = "R.mean(x * x, [-1], keepdims=True) + R.const(0.25)"
_ERF = "R.erf(x / R.const(1.4142135)) + R.const(1.0)"
_CUBIC = "(x + R.power(x, R.const(3.0)) * R.const(0.044715)) * R.const(0.7978846)"
_SCORES = "R.matmul(h, R.permute_dims(k, [0, 1, 3, 2])) * R.const(0.5)"
_HEADS = "R.permute_dims(h, [0, 2, 1, 3]), R.permute_dims(R.permute_dims(k, [0, 1, 3, 2]), [0, 3, 1, 2]), R.permute_dims(k, [0, 2, 1, 3])"
_NORM = "const[2], const[2], R.const([1.0, -1.0]), R.const([0.75, 3.75]), 1, 0.25"

FAST = {
    "rms_norm": [
        f"x * R.rsqrt({_MEAN}) => R.nn.rms_norm(x, R.const([1.0] * 8), [1], 0.25)",
        f"y * R.rsqrt({_MEAN})",
        f"x * R.rsqrt({_MEAN.replace('-1', '0')})",
        "w * R.rsqrt(R.mean(w * w, [-1]) + R.const(0.25))",
    ],
    "scale_of_rms_norm": [
        "b * R.nn.rms_norm(x, R.const([1.0] * 8), [1]) => R.nn.rms_norm(x, b, [1])",
        "y * R.nn.rms_norm(x, R.const([1.0] * 8), [1])",
    ],
    "gelu": [
        f"x * ({_ERF}) * R.const(0.5) => R.nn.gelu(x)",
        f"x * R.const(0.5) * (R.const(1.0) + R.tanh({_CUBIC})) => R.nn.gelu_tanh(x)",
        f"y * ({_ERF}) * R.const(0.5)",
        f"x * ({_ERF.replace('1.4142135', '1.4')}) * R.const(0.5)",
        f"x * ({_ERF}) * R.const(0.6)",
    ],
    "attention": [
        f"R.matmul(R.nn.softmax({_SCORES}), k)"
        f" => R.permute_dims(R.nn.attention({_HEADS}, scale=T.float32(0.5)), [0, 2, 1, 3])",
        f"R.matmul(R.nn.softmax({_SCORES}, 2), k)",
        "R.matmul(R.nn.softmax(R.matmul(h, R.permute_dims(k, [0, 1, 3, 2]), 'float64')), k, 'float32')",
        "R.matmul(R.nn.softmax(R.matmul(h, R.permute_dims(k, [0, 1, 3, 2])) * cut(x, 1, 0, 4)), k)",
    ],
    "swapped_extreme": [
        "R.maximum(x, y) * R.maximum(y, x) => (e := R.maximum(x, y)) * e",
        "R.maximum(x, y) - R.minimum(y, x)",
    ],
    "gather_floats": [
        "x * R.const(3.0) / R.const(2.0) => x * R.const(1.5)",
        "x * R.const(1e-30) * R.const(1e-30)",
    ],
    "scale_after_weights": [
        "(R.matmul(cut(x, 1, 0, 1), R.const([[1.0, 2.0]])) + R.const([3.0, 4.0])) * R.const([2.0, 0.5])"
        " => R.matmul(cut(x, 1, 0, 1), R.const([[2.0, 1.0]])) + R.const([6.0, 2.0])",
        "R.nn.conv1d(q, const[2x4x7]) * const[2x1] => ...",
        "R.nn.conv1d(q, const[2x4x7]) * const[2]",
        "R.matmul(x, const[8x4]) * const[4x1]",
        "R.matmul(x, w) * const[8]",
        "R.nn.conv1d_transpose(q, const[4x1x3], groups=2) * const[2x1]",
    ],
    "batch_norm_after_weights": [
        f"R.nn.batch_norm(R.nn.conv1d(q, const[2x2x7], groups=2), {_NORM}, training=False)[0] => ...",
        f"R.nn.batch_norm(R.nn.conv1d(q, const[2x4x7]), {_NORM}, training=True)[0]",
        f"R.nn.batch_norm(R.nn.conv1d(q, const[2x4x7]), {_NORM.replace(', 1,', ', 2,')}, training=False)[0]",
    ],
    "scale_before_weights": [
        "R.matmul(cut(x, 1, 0, 2) * R.const([2.0, 3.0]), R.const([[1.0], [2.0]]))"
        " => R.matmul(cut(x, 1, 0, 2), R.const([[2.0], [6.0]]))",
        "R.matmul(w * const[8x1], const[8x2])",
        "R.matmul(i * R.const(3), const[8x2], out_dtype='float32')",
        "R.matmul(x * R.const(2.5), const[8x2], out_dtype='int32')",
    ],
}
