"""Programs of a few lines, for tables of near misses."""

import re
import textwrap

import tvm
import tvm_ffi
from tvm import relax

from tests.support.rewrites import run
from tests.support.script import module

PARAMS = {
    "x": "V",
    "y": "V",
    "w": "M",
    "i": "INTS",
    "c": "FLAG",
    "d": "FLAG",
    "u": "VAGUE",
    "v": "VAGUE",
    "s": 'R.Tensor((n,), "float32")',
    "z": 'R.Tensor((m,), "float32")',
    "pair": "R.Tuple(V, V)",
    "dims": "R.Shape(ndim=1)",
    "anything": "R.Any",
}
DEVICES = 'I.module_global_infos({"vdevice": [I.vdevice("llvm", 0), I.vdevice("llvm", 1)]})'


def program(*lines, beside="", **params):
    """A module whose `main` has these lines, and takes those of `PARAMS` that they name.

    `beside` holds other functions. `write(t)` overwrites `t`, `sized(k)` is the type of a vector,
    and `k` and `j` are symbols for casts to define.
    """
    body = "\n".join(lines)
    named = {name: ty for name, ty in PARAMS.items() if re.search(rf"\b{name}\b", body)} | params
    if re.search(r"\b[kj]\b", body):
        body = f"k, j = T.int64(), T.int64()\n{body}"
    signature = ", ".join(f"{name}: {ty}" for name, ty in named.items())
    source = f"{beside}\n" + function(f"main({signature})", body, pure=False)
    source = re.sub(r"\bsized\((\w+)\)", r'R.Tensor((\1,), "float32")', source)
    return module(source.replace("write(", 'R.call_packed("tvm.contrib.random.random_fill", '))


def function(signature, *lines, **flags):
    options = ", ".join(f"{flag}={value}" for flag, value in flags.items())
    return f"@R.function({options})\n" + _suite(f"def {signature}", *lines)


def private(signature, *lines, pure=False):
    return function(signature, *lines, private=True, pure=pure)


def kernel(name, *lines):
    signature = f'def {name}(A: T.Buffer((4,), "float32"), B: T.Buffer((4,), "float32"))'
    return "@T.prim_func(private=True, s_tir=True)\n" + _suite(signature, *lines)


def branches(true, false, condition="c"):
    return _suite(f"if {condition}", true) + _suite("else", false)


def dataflow(lines, outputs):
    return _suite("with R.dataflow()", lines, f"R.output({outputs})")


def _suite(header, *lines):
    return f"{header}:\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


def with_constants(mod, *tensors):
    """The constants 1, 2 and so on, which have one element, give way to `tensors`."""

    def swap(constant):
        new = tensors[int(constant.value.numpy().ravel()[0]) - 1]
        return new if isinstance(new, relax.Expr) else relax.const(new)

    return tvm.IRModule(
        {
            var: tvm_ffi.structural_map(each, (tvm.ir.GenericConst, swap))
            for var, each in mod.functions_items()
        }
    )


def assert_unchanged(transform, mod):
    result, _ = run(transform, mod)
    assert result.same_as(mod), result.script()


def count_after(transform, mod, text):
    """How often `text` occurs in the result, which `run` has found to be well-formed."""
    return run(transform, mod)[0].script().count(text)
