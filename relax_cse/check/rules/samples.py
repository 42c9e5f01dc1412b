"""Whole programs, for the rules that are about branches, functions or all of a module."""

import functools

import tvm

from relax_cse.ir import script

_TEXT = """
V = R.Tensor((2, 2), "float32")
FLAG = R.Tensor((), "bool")


@I.ir_module
class Module:
    @R.function(private=True)
    def helper(a: V, unused: V):
        return R.floor(R.square(a))

    @R.function(private=True)
    def twin(a: V, unused: V):
        return R.floor(R.square(a))

    @R.function(private=True)
    def never_called(a: V):
        return R.ceil(a)

    @R.function
    def main(x: V, y: V, c: FLAG):
        with R.dataflow():
            first = R.square(x)
            again = R.square(x)
            alias = again
            dead = R.ceil(y)
            inner = R.add(first, alias)
            folded = R.multiply(R.const([[1.0, 2.0], [3.0, 4.0]]), R.const(2.0))
            left = R.matmul(y, R.const([[1.0, 2.0], [3.0, 4.0]]))
            right = R.matmul(y, R.const([[0.5, 2.0], [1.0, -4.0]]))
            total = R.subtract(R.add(left, inner), R.multiply(right, folded))
            R.output(inner, total)
        if c:
            one = R.add(R.round(y), R.sqrt(y))
        else:
            one = R.subtract(R.round(y), x)
        if c:
            other = R.negative(one)
        else:
            other = R.abs(one)
        root = R.add(R.sqrt(y), Module.helper(x, y))
        negated = R.logical_not(c)
        if negated:
            third = Module.helper(x, y)
        else:
            third = Module.twin(x, y)
        if R.const(True):
            last = R.add(third, root)
        else:
            last = x
        return (total, other, last)
"""


@functools.cache
def sample() -> tvm.IRModule:
    return script.read(_TEXT, "<sample>")
