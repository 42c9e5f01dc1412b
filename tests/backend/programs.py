"""Small programs with their arguments, which the CPU's and the GPU's tests share."""

import re

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from tests.support.script import module


def expression(source, *types):
    """A `main` that returns `source` of `a`, `b` and so on, whose types read like `"3 n int32"`."""
    params = []
    for name, words in zip("abcde", map(str.split, types), strict=False):
        dtype = words.pop() if words and re.match("[a-z]{3}", words[-1]) else "float32"
        params.append(f'{name}: R.Tensor([{", ".join(words)}], "{dtype}")')
    return module(f"""
        def main({", ".join(params)}):
            with R.dataflow():
                result = {source}
                R.output(result)
            return result
    """)


def arguments(mod, flag=True, **sizes):
    """Seeded arrays for `main`. `flag` is the value of its boolean scalars."""
    rng, arrays = np.random.default_rng(0), []
    for ty in (param.ty for param in mod["main"].params):
        dims = [5] * ty.ndim if ty.shape is None else ty.shape.values
        shape = [sizes.get(dim.name, 5) if isinstance(dim, relax.Var) else int(dim) for dim in dims]
        dtype = str(ty.dtype.dtype)
        if dtype == "bool":
            arrays.append(rng.random(shape) < 0.5 if shape else np.array(flag))
        elif "int" in dtype:
            arrays.append(np.array(rng.integers(0, 4, shape), dtype))
        else:
            arrays.append(np.array(rng.standard_normal(shape), dtype))
    return arrays


def run(executable, arrays, device=None):
    """The outputs of `main` followed by its arguments, which it may have written."""
    device = device or tvm.cpu()
    tensors = [tvm.runtime.tensor(array, device) for array in arrays]
    return _arrays([relax.VirtualMachine(executable, device)["main"](*tensors), *tensors])


def _arrays(value):
    if isinstance(value, list | tvm_ffi.Array):
        return [array for item in value for array in _arrays(item)]
    return [value.numpy() if isinstance(value, tvm.runtime.Tensor) else np.array(value)]


def assert_close(actual, expected):
    for new, old in zip(actual, expected, strict=True):
        assert (new.shape, new.dtype) == (old.shape, old.dtype)
        if old.dtype.kind == "f":
            tolerance = 100 * np.finfo(old.dtype).eps if old.itemsize > 2 else 0.02
            scale = np.abs(old[np.isfinite(old)]).max(initial=0)
            np.testing.assert_allclose(new, old, rtol=tolerance, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(new, old)


# The rule that must fire on a CPU, then the arguments of `expression`.
KERNELS = {
    "matmul": ("matmul", "R.matmul(a, b)", "24 40", "40 64"),
    "prime sizes": ("matmul", "R.matmul(a, b)", "37 19", "19 67"),
    "many panels": ("matmul", "R.matmul(a, b)", "131 9", "9 331"),
    "batched": ("matmul", "R.matmul(a, b)", "2 1 6 8", "3 8 20"),
    "symbolic rows": ("matmul", "R.matmul(a, R.permute_dims(b)) + c", "1 n 24", "50 24", "50"),
    "all symbolic": ("matmul", "R.matmul(a, b)", "2 n m", "2 m n"),
    "both transposed": (
        "matmul",
        "R.matmul(R.permute_dims(a), R.permute_dims(b))",
        "12 33",
        "18 12",
    ),
    "heads": ("matmul", "R.matmul(a, R.permute_dims(b, [1, -1, 0]))", "3 7 8", "17 3 8"),
    "epilogue": ("matmul", "R.nn.gelu(R.matmul(a, b) + R.sqrt(R.abs(c)))", "10 8", "8 35", "35"),
    "gram": ("matmul", "R.nn.relu(R.matmul(a, R.permute_dims(a)))", "20 9"),
    "vector by matrix": ("matmul", "R.matmul(a, b)", "30", "30 70"),
    "matrix by vector": ("matmul", "R.matmul(a, R.permute_dims(b))", "1 128", "37 128"),
    "integers": ("contraction", "R.matmul(a, b, out_dtype='int32')", "9 16 int8", "16 32 int8"),
    "doubles": ("contraction", "R.matmul(a, b)", "9 7 float64", "7 21 float64"),
    "wide integers": ("contraction", "R.matmul(a, b)", "2 n 5 int32", "5 19 int32"),
    "einsum": ("contraction", "R.einsum((a, b), 'bij,jkb->kib')", "3 5 7", "7 9 3"),
    "convolution of doubles": (
        "contraction",
        "R.nn.conv2d(a, b, padding=1, strides=2)",
        "2 3 n 9 float64",
        "5 3 3 3 float64",
    ),
    "transposed convolution": (
        "contraction",
        "R.nn.conv1d_transpose(a, b, strides=2)",
        "2 3 9",
        "3 5 4",
    ),
    "small groups": (
        "depthwise convolution",
        "R.nn.conv2d(a, b, groups=9, padding=1)",
        "1 18 5 n",
        "18 2 3 3",
    ),
    "stored by columns": ("matmul", "R.permute_dims(R.matmul(a, b) + c)", "147 9", "9 21", "21"),
    "read by columns": ("matmul", "R.matmul(R.permute_dims(a), b)", "9 147", "9 21"),
    "convolution": (
        "convolution",
        "R.nn.relu(R.nn.conv2d(a, b, strides=2, padding=1) + c)",
        "2 3 13 13",
        "20 3 3 3",
        "20 1 1",
    ),
    "channels last": (
        "convolution",
        "R.nn.conv2d(a, b, dilation=2, data_layout='NHWC', kernel_layout='HWIO')",
        "n 9 11 4",
        "3 3 4 16",
    ),
    "depthwise": (
        "depthwise convolution",
        "R.nn.conv2d(a, b, groups=6, padding=1)",
        "1 6 9 19",
        "6 1 3 3",
    ),
    "pooling": ("reduction", "R.nn.max_pool2d(R.exp(a), 3, 2, padding=1)", "1 3 12 17"),
    "softmax": ("softmax", "R.nn.softmax(a)", "7 128"),
    "softmax of doubles": ("reduction", "R.nn.softmax(a)", "7 128 float64"),
    "symbolic norm": ("reduction", "R.nn.layer_norm(a, b, b, axes=[-1])", "n m", "m"),
    "column sums": ("reduction", "R.sum(a * a, axis=0)", "50 41"),
    "mean of all": ("reduction", "R.mean(a)", "3 256"),
    "argmax": ("reduction", "R.argmax(a, axis=1)", "19 23"),
    "norm of one element": ("norm", "R.nn.rms_norm(a, b, epsilon=0.5)", "9 1", "1"),
    "broadcast": ("elementwise", "R.tanh(a) * b", "37 1", "n"),
    "concatenation": ("elementwise", "R.concat([R.exp(a), R.sigmoid(a)], axis=1)", "3 24"),
    "mask": ("elementwise", "R.where(R.logical_not(a), b, R.erf(b))", "4 32 bool", "4 32"),
    "gather": ("elementwise", "R.take(a, b, axis=1, mode='clip')", "6 4", "32 int64"),
}

# Each takes a flag, and both of its values must be run.
CONTROL = {
    "storage in both branches": """
        def main(x: R.Tensor((n, 8), "float32"), y: M, flag: FLAG):
            if flag:
                r = R.sum(R.exp(R.sin(y)))
            else:
                r = R.sum(R.nn.softmax(x) * x) + R.max(R.cos(R.abs(y)))
            return r
    """,
    "a size defined in branches and after them": """
        def main(x: VAGUE, y: V, flag: FLAG):
            k = T.int64()
            if flag:
                a = R.match_cast(y, R.Tensor((k,), "float32"))
                r = R.sum(a)
            else:
                c = R.match_cast(x, R.Tensor((k,), "float32"))
                r = R.max(c)
            b = R.match_cast(x, R.Tensor((k,), "float32"))
            return b + r
    """,
    "a size that each branch names again": """
        def main(x: V, flag: FLAG):
            k, i, j = T.int64(), T.int64(), T.int64()
            z = R.match_cast(x, R.Tensor((k,), "float32"))
            y = R.exp(z)
            if flag:
                a = R.match_cast(y, R.Tensor((i,), "float32"))
                r = R.sum(a)
            else:
                b = R.match_cast(y, R.Tensor((j,), "float32"))
                r = R.max(b)
            return r
    """,
    "an op on a closure's result": """
        def main(x: R.Tensor((n,), "float32"), flag: FLAG):
            s = R.negative(x)
            def f(which: FLAG) -> R.Tensor((n,), "float32"):
                if which:
                    r = R.exp(s)
                else:
                    r = s
                return r
            return f(flag) + x
    """,
    "a closure that captures only a size": """
        def main(x: R.Tensor((n,), "float32"), flag: FLAG):
            def f(which: FLAG) -> R.Tensor((n,), "float32"):
                return R.ones((n,), "float32") + which.astype("float32")
            return f(flag) * x
    """,
    "a closure that calls another": """
        def main(x: R.Tensor((n,), "float32"), flag: FLAG):
            s = R.sin(x)
            def f(which: FLAG) -> R.Tuple(R.Tensor((n,), "float32"), FLAG):
                return (R.exp(s), which)
            def g(which: FLAG) -> R.Tensor((n,), "float32"):
                pair = f(which)
                return pair[0] * x
            return g(flag) + s
    """,
    "a closure chosen by a branch": """
        def main(x: V, flag: FLAG):
            s = R.sin(x)
            def f(y: V) -> R.Tuple(V, V):
                return (y + s, y)
            def g(y: V) -> R.Tuple(V, V):
                return (R.exp(y), y)
            if flag:
                chosen = f
            else:
                chosen = g
            pair = chosen(x)
            return pair[0] * pair[1]
    """,
    "a recursive closure": """
        def main(x: V, count: R.Tensor((), "int32"), flag: FLAG):
            def power(left: R.Tensor((), "int32"), total: V) -> V:
                if R.less(left, R.const(6)):
                    r = power(left + R.const(1), total * x)
                else:
                    r = total
                return r
            return R.sin(power(count, x))
    """,
    "a read on each side of a write": """
        def main(x: V, flag: FLAG):
            with R.dataflow():
                first = R.cos(x)
                a = R.sin(x)
                early = R.exp(a)
                b = bump(a)
                result = (first + b, early * a)
                R.output(result)
            return result
    """,
    "a write whose result is unused": """
        def main(x: V, flag: FLAG):
            with R.dataflow():
                a = R.sin(x)
                unused = bump(a)
                also_unused = bump(x)
                result = R.exp(a)
                R.output(result)
            return result
    """,
    "a write between a transpose and its matmul": """
        def main(x: V, y: R.Tensor((2, 2), "float32"), flag: FLAG):
            with R.dataflow():
                a = R.sin(x)
                transposed = R.permute_dims(R.reshape(a, (2, 2)))
                b = bump(a)
                result = (R.matmul(y, transposed), b)
                R.output(result)
            return result
    """,
    "a row written into a cache": """
        @T.prim_func(private=True, s_tir=True)
        def add_row(A: T.Buffer((5, 300), "float32"), B: T.Buffer((1, 300), "float32")):
            for i, j in T.grid(1, 300):
                with T.sblock("row"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    A[vi + 2, vj] = A[vi + 2, vj] + B[vi, vj]

        def main(cache: R.Tensor((5, 300), "float32"), row: R.Tensor((1, 300), "float32"), _: FLAG):
            return R.call_tir_inplace(
                Module.add_row, (cache, row), [0], out_ty=R.Tensor((5, 300), "float32")
            )
    """,
}
