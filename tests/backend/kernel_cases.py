"""Random programs for the generated kernels, each beside the same work in torch, in float64.

python -m tests.backend.kernel_cases FIRST_SEED COUNT
"""

import math
import random
import sys
from unittest import mock

import numpy as np
import torch
import tvm
from torch.nn import functional
from tvm import relax
from tvm.relax import op

from relax_cse import build
from relax_cse.backend import targets
from relax_cse.backend.cpu.sites import weights as stored_weights
from tests.backend.programs import run

# AVX2, SSE, AVX-512 and Neon. LLVM splits vectors that are wider than this machine's.
REGISTERS = [
    targets.Registers(*each, widens_float16=True)
    for each in [(256, 16), (128, 16), (512, 32), (128, 32)]
]
SIZES = [1, 2, 3, 5, 8, 13, 16, 24, 33, 64, 100]
UNARY = [
    (op.nn.relu, torch.relu),
    (op.nn.gelu, functional.gelu),
    (op.nn.silu, functional.silu),
    (op.tanh, torch.tanh),
    (lambda x: op.clip(x, -1.0, 2.0), lambda x: x.clip(-1, 2)),
    (lambda x: op.where(x < relax.const(0.0), relax.const(0.0), x), torch.relu),
]


class Case:
    """A value pairs an expression with a tensor, and a size pairs a symbol with a number."""

    def __init__(self, seed, is_finite=True):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.params, self.arrays, self.builder = [], [], relax.BlockBuilder()
        self.is_finite = is_finite
        self.is_symbolic = self.random.random() < 0.4

    def size(self, choices=SIZES, may_vary=True):
        number = self.random.choice(choices)
        varies = may_vary and self.is_symbolic and self.random.random() < 0.5
        return tvm.ir.Var("n", "int64") if varies else number, number

    def tensor(self, sizes, may_be_known=False, array=None):
        """It may be stored with its axes in another order."""
        shape, numbers = ([each[side] for each in sizes] for side in (0, 1))
        if array is None:
            array = self.rng.standard_normal(numbers).astype("float32")
            if may_be_known:  # a weight that is exact in 16 bits is stored so
                array = array.astype(self.rng.choice(["float32", "float16", "bfloat16"])).astype(
                    "float32"
                )
            if not self.is_finite and may_be_known:  # a pruned weight makes a NaN of an infinity
                array[self.rng.random(numbers) < 0.1] = 0
            elif not self.is_finite and self.rng.random() < 0.6:
                places = self.rng.integers(array.size, size=2)
                array.flat[places] = self.rng.choice([np.inf, np.inf, -np.inf, np.nan], 2)
        order = [*range(len(shape))]
        if self.random.random() < 0.3:
            self.random.shuffle(order)
        stored = np.array(array.transpose(order), order="C")
        if may_be_known and {*map(type, shape)} <= {int} and self.random.random() < 0.6:
            expr = relax.const(stored)
        else:
            expr = relax.Var("x", relax.TensorType([shape[i] for i in order], str(array.dtype)))
            self.params.append(expr)
            self.arrays.append(stored)
        if order != sorted(order):
            expr = op.permute_dims(expr, [*map(int, np.argsort(order))])
        return expr, torch.from_numpy(array.astype("float64" if array.dtype != bool else bool))

    def finished(self, expr, tensor, sizes):
        """With some elementwise ops and layouts after it. A size of None has no symbol."""
        for kind in self.random.choices("uubbpr", k=self.random.randint(0, 4)):
            if kind == "u":
                ours, theirs = self.random.choice(UNARY)
                expr, tensor = ours(expr), theirs(tensor)
            elif kind == "b":
                own = [n if n and self.random.random() < 0.6 else (1, 1) for n in sizes]
                other, values = self.tensor(own, True)
                expr, tensor = expr + other, tensor + values
            elif kind == "p":
                order = self.random.sample(range(len(sizes)), len(sizes))
                expr, tensor = op.permute_dims(expr, order), tensor.permute(order)
                sizes = [sizes[axis] for axis in order]
            elif len(sizes) > 1 and all(sizes):
                sizes = [*sizes[:-2], tuple(a * b for a, b in zip(*sizes[-2:], strict=True))]
                expr, tensor = op.reshape(expr, [n for n, _ in sizes]), tensor.flatten(-2)
                if type(sizes[-1][0]) is not int:
                    sizes[-1] = None
        return expr, tensor

    def matmul(self):
        batch = [self.size([1, 2, 3]) for _ in range(self.random.randint(0, 2))]
        rows, depth, columns = (self.size([*SIZES, most]) for most in (301, 803, 531))
        own = [n if self.random.random() < 0.5 else (1, 1) for n in batch]
        a = self.tensor([*batch, rows, depth])
        b = self.tensor([*own[self.random.randint(0, len(own)) :], depth, columns], True)
        scale = depth[1] ** -0.5
        result = op.matmul(a[0], b[0]) * relax.const(scale), a[1] @ b[1] * scale
        return *result, [*batch, rows, columns]

    def contraction(self):
        """An einsum, whose kernel is known only by its body."""
        sizes = {letter: self.size(SIZES[:7]) for letter in "abcdef"}
        roles = {letter: self.random.choice(["012", "02", "12", "01"]) for letter in "def"}
        roles |= {"a": "02", "b": "12", "c": "01"}
        terms = [
            "".join(x for x in self.random.sample("abcdef", 6) if side in roles[x])
            for side in "012"
        ]
        a, b = (self.tensor([sizes[x] for x in term], True) for term in terms[:2])
        formula, dtype = "{},{}->{}".format(*terms), self.random.choice(["float32", "float64"])
        expr = op.einsum([op.astype(x[0], dtype) for x in (a, b)], formula)
        scale = math.prod(sizes[x][1] for x in roles if roles[x] == "01") ** -0.5
        result = (
            op.astype(expr, "float32") * relax.const(scale),
            torch.einsum(formula, a[1], b[1]) * scale,
        )
        return *result, [None] * len(terms[2])

    def winograd(self):
        return self.convolution(is_winograd=True)

    def convolution(self, is_winograd=False):
        pick = self.random.choice
        rank = 2 if is_winograd else pick([1, 2, 2, 2, 3])
        plain, depthwise = (1, pick(SIZES), pick(SIZES)), (pick(SIZES), 1, 1)
        grouped = pick([2, 4]), pick([1, 3, 8]), pick([2, 5, 16])
        small = pick([2, 3, 9]), *[pick([2, 4, 8])] * 2
        groups, inputs, outputs = pick([plain, grouped, depthwise, small])
        taps, strides, dilations, before, after = (
            [pick(choices) for _ in range(rank)]
            for choices in ([1, 3, 3, 2, 5], [1, 1, 2, 3], [1, 1, 2], [0, 1, 3], [0, 1, 2])
        )
        if is_winograd:
            groups, inputs, outputs = 1, pick([32, 37, 64]), pick([32, 43, 272])
            taps, strides, dilations = [3, 3], [1, 1], [1, 1]
        elif self.random.random() < 0.25:
            taps, strides, before, after = [1] * rank, [1] * rank, [0] * rank, [0] * rank
        elif self.random.random() < 0.3:
            taps, strides, dilations = [3] * rank, [1] * rank, [1] * rank
        images, lengths = self.size([1, 2]), [self.size([9, 14, 37][: 5 - rank]) for _ in taps]
        x = self.tensor([images, (groups * inputs,) * 2, *lengths])
        w = self.tensor([(n, n) for n in (groups * outputs, inputs, *taps)], True)
        ours, theirs = (getattr(each, f"conv{rank}d") for each in (op.nn, functional))
        sides = [n for pair in [*zip(before, after, strict=True)][::-1] for n in pair]
        scale = (inputs * math.prod(taps)) ** -0.5
        tensor = theirs(functional.pad(x[1], sides), w[1], None, strides, 0, dilations, groups)
        expr = ours(x[0], w[0], strides, before + after, dilations, groups) * relax.const(scale)
        counts = zip(lengths, tensor.shape[2:], strict=True)
        sizes = [(n, n) if type(length) is int else None for (length, _), n in counts]
        return expr, tensor * scale, [images, (groups * outputs,) * 2, *sizes]

    def attention(self):
        batch, heads = self.size([1, 2]), self.size([1, 3], False)
        count, length = (self.size([*SIZES, 211, 290]) for _ in range(2))
        depth, width = self.size(SIZES[:-1], False), self.size()
        q, k = (self.tensor([batch, heads, n, depth]) for n in (count, length))
        v, scale = self.tensor([batch, heads, length, width]), depth[1] ** -0.5
        scores, kind = q[1] @ k[1].mT * scale, self.random.choice(["op", "add", "where", None])
        is_seen = np.tri(count[1], length[1], dtype=bool)
        if kind == "op":
            given = (op.permute_dims(each[0], [0, 2, 1, 3]) for each in (q, k, v))
            expr = op.permute_dims(op.nn.attention(*given, causal_mask="TopLeft"), [0, 2, 1, 3])
            weights = scores.masked_fill(~torch.from_numpy(is_seen), -math.inf).softmax(-1)
            return expr, weights @ v[1], [batch, heads, count, width]
        expr = op.matmul(q[0], op.permute_dims(k[0], [0, 1, 3, 2])) * relax.const(scale)
        # Some rows see nothing, and some nothing at first.
        is_seen = self.random.choice([is_seen, ~is_seen, self.rng.random(is_seen.shape) < 0.7])
        is_seen = np.array(self.random.choice([is_seen, is_seen[-1:]]))
        sizes = [count if len(is_seen) > 1 else (1, 1), length]
        low = self.random.choice([-math.inf, float(np.finfo("float32").min)])
        if kind == "add":
            mask = self.tensor(sizes, True, np.where(is_seen, 0, low).astype("float32"))
            expr, scores = expr + mask[0], scores + mask[1]
        elif kind == "where":
            mask = self.tensor(sizes, True, is_seen)
            expr, scores = op.where(mask[0], expr, relax.const(low)), scores.where(mask[1], low)
        expr, weights = self.builder.normalize(op.nn.softmax(expr)), scores.softmax(-1)
        if self.random.random() < 0.5:
            expr, weights = op.where(op.isnan(expr), relax.const(0.0), expr), weights.nan_to_num()
        return op.matmul(expr, v[0]), weights @ v[1], [batch, heads, count, width]

    def rows(self):
        kind = self.random.choice(["layer", "rms", "softmax"])
        last = self.size([*SIZES[2:], 777], kind == "softmax")
        sizes = [self.size(), self.size([1, 3]), last]
        x = self.tensor(sizes)
        if kind == "softmax":
            return op.nn.softmax(x[0]), x[1].softmax(-1), sizes
        a, b = self.tensor([last], True), self.tensor([last], True)
        if kind == "rms":
            tensor = functional.rms_norm(x[1], last[1:], a[1], 1e-5)
            return op.nn.rms_norm(x[0], a[0], -1, 1e-5), tensor, sizes
        tensor = functional.layer_norm(x[1], last[1:], a[1], b[1])
        return op.nn.layer_norm(x[0], a[0], b[0], -1), tensor, sizes

    def concat(self):
        sizes = [self.size(SIZES[:-2]) for _ in range(self.random.randint(1, 4))]
        axis = self.random.randrange(len(sizes))
        lengths = [self.size() for _ in range(self.random.choice([2, 3, 7]))]
        parts = [self.tensor([*sizes[:axis], n, *sizes[axis + 1 :]], True) for n in lengths]
        exprs, tensors = zip(*parts, strict=True)
        sizes[axis] = None
        return op.concat(exprs, axis), torch.cat(tensors, axis), sizes

    def reduction(self):
        sizes = [self.size([1, 3, 17, 300][: self.random.randint(2, 4)]) for _ in range(2)]
        sizes.insert(axis := self.random.randrange(3), self.size([5, 600, 5003]))
        x, over = self.tensor(sizes), [*range(axis, self.random.randint(axis + 1, 3))]
        pairs = [(op.mean, torch.mean), (op.max, torch.amax), (op.min, torch.amin)]
        ours, theirs = self.random.choice([*pairs, (op.sum, torch.sum)])
        kept = [(1, 1) if at in over else n for at, n in enumerate(sizes)]
        if ours in (op.max, op.min) and x[1].isnan().any():  # Relax leaves that result open
            ours, theirs = op.sum, torch.sum
        return ours(op.abs(x[0]), over, True), theirs(x[1].abs(), over, True), kept


KINDS = [Case.matmul, Case.convolution, Case.attention, Case.rows, Case.convolution, Case.winograd]
KINDS += [Case.concat, Case.reduction, Case.contraction]


def check(seed, is_finite=True):
    """Returns the rules of the kernels."""
    case = Case(seed, is_finite)
    with case.builder.function("main"):
        with case.builder.dataflow():
            expr, tensor, sizes = KINDS[seed % len(KINDS)](case)
            if tensor.isfinite().all():  # TVM's relu and clip drop NaNs
                expr, tensor = case.finished(expr, tensor, sizes)
            result = case.builder.emit_output(expr)
        case.builder.emit_func_output(result, case.params)
    registers = REGISTERS[seed // len(KINDS) % len(REGISTERS)]
    with (
        mock.patch.object(targets, "registers", lambda _: registers),
        mock.patch.object(stored_weights, "_WORTH_NARROWING", 0),
    ):
        built = build(case.builder.get())
    np.testing.assert_allclose(run(built, case.arrays)[0], tensor.numpy(), rtol=2e-5, atol=2e-5)
    return {rule for kernel in built.report.kernels for rule in kernel.rules}


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        print(seed, *sorted(check(seed) | check(seed, is_finite=False)), flush=True)
