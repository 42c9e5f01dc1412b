"""Families of programs, each with a size, that would expose a cost that grows too fast."""

from collections.abc import Callable, Iterable

import numpy as np
import tvm
from tvm import relax
from tvm.script import tirx as T

TENSOR = relax.TensorType([4], "float32")


@T.prim_func(private=True, s_tir=True)
def increment(A: T.Buffer((4,), "float32")):
    for i in range(4):
        A[i] = A[i] + T.float32(1)


def _module(
    fill: Callable[[relax.BlockBuilder, relax.Var], relax.Expr], *more: relax.Var
) -> tvm.IRModule:
    builder, x = relax.BlockBuilder(), relax.Var("x", TENSOR)
    with builder.function("main", [x, *more]):
        builder.emit_func_output(fill(builder, x))
    return builder.get()


def _each(values: Callable[[relax.BlockBuilder, relax.Var], Iterable[relax.Expr]]) -> tvm.IRModule:
    return _module(lambda builder, x: [builder.emit(value) for value in values(builder, x)][-1])


def _step(builder: relax.BlockBuilder, x: relax.Var) -> relax.Expr:
    return relax.op.add(builder.emit(relax.op.exp(x)), builder.emit(relax.op.exp(x)))


def chain(size: int) -> tvm.IRModule:
    """Each link computes one value twice."""

    def fill(builder: relax.BlockBuilder, x: relax.Var) -> relax.Expr:
        for _ in range(size):
            x = builder.emit(_step(builder, x))
        return x

    return _module(fill)


def blocks(size: int) -> tvm.IRModule:
    """A dataflow block for each link. Each also has a local that all the others repeat."""

    def fill(builder: relax.BlockBuilder, first: relax.Var) -> relax.Expr:
        x = first
        for _ in range(size):
            with builder.dataflow():
                builder.emit(relax.op.sin(first))
                x = builder.emit_output(_step(builder, x))
            x = builder.emit(relax.op.negative(x))  # or TVM would join the blocks
        return x

    return _module(fill)


def ifs(size: int) -> tvm.IRModule:
    """Ifs in sequence on one condition, each of which repeats the value before it."""
    flag = relax.Var("flag", relax.TensorType([], "bool"))

    def fill(builder: relax.BlockBuilder, x: relax.Var) -> relax.Expr:
        for _ in range(size):
            before = builder.emit(relax.op.exp(x))
            x = builder.emit(relax.If(flag, relax.op.exp(x), relax.op.negative(before)))
        return x

    return _module(fill, flag)


def tuple_fields(size: int) -> tvm.IRModule:
    """Reads every field of one tuple parameter, as a model with packed weights does."""
    weights = relax.Var("weights", relax.TupleType([TENSOR] * size))

    def fill(builder: relax.BlockBuilder, x: relax.Var) -> relax.Expr:
        for index in range(size):
            x = builder.emit(relax.op.add(x, builder.emit(relax.TupleGetItem(weights, index))))
        return x

    return _module(fill, weights)


def attributes(size: int) -> tvm.IRModule:
    """One op on one operand, each time with another attribute."""
    return _each(lambda _, x: (relax.op.nn.leakyrelu(x, index / size) for index in range(size)))


def constants(size: int) -> tvm.IRModule:
    """One op on 64 KB constants that differ only in their first element."""

    def constant(index: int) -> relax.Expr:
        data = np.zeros((4096, 4), "float32")
        data[0, 0] = index
        return relax.const(data)

    return _each(lambda _, x: (relax.op.add(x, constant(index)) for index in range(size)))


def in_place(size: int) -> tvm.IRModule:
    """One buffer is read and overwritten in turn, beside twins that are each overwritten too."""

    def fill(builder: relax.BlockBuilder, x: relax.Var) -> relax.Expr:
        kernel = builder.add_func(increment, "increment")
        first = buffer = builder.emit(relax.op.negative(x))
        for _ in range(size):
            builder.emit(relax.op.exp(first))
            buffer = builder.emit(relax.call_tir_inplace(kernel, (buffer,), [0], TENSOR))
            twin = builder.emit(relax.op.sin(x))
            builder.emit(relax.call_tir_inplace(kernel, (twin,), [0], TENSOR))
        return buffer

    return _module(fill)


def layouts(size: int) -> tvm.IRModule:
    """One chain of reshapes, permutes and identities, in a dataflow block, up to the output."""

    def fill(builder: relax.BlockBuilder, x: relax.Var) -> relax.Expr:
        with builder.dataflow():
            x = builder.emit(relax.op.exp(x))
            for _ in range(size):
                x = builder.emit(relax.op.permute_dims(relax.op.reshape(x, (2, 2))))
                x = builder.emit(relax.op.flatten(relax.op.permute_dims(x)) * relax.const(1.0))
            return builder.emit_output(x)

    return _module(fill)


def both_branches(size: int) -> tvm.IRModule:
    """Ifs in sequence, whose two branches start with the same work."""
    flag = relax.Var("flag", relax.TensorType([], "bool"))

    def fill(builder: relax.BlockBuilder, x: relax.Var) -> relax.Expr:
        for _ in range(size):
            branches = relax.op.sin(relax.op.exp(x)), relax.op.cos(relax.op.exp(x))
            x = builder.emit(relax.If(flag, *branches))
        return x

    return _module(fill, flag)


def casts(size: int) -> tvm.IRModule:
    """Two equal chains of ops whose sizes depend on data, each link cast to a symbol of its own."""

    def fill(builder: relax.BlockBuilder, x: relax.Var) -> relax.Expr:
        ends = [x, x]
        for index in range(2 * size):
            ty = relax.TensorType([tvm.tirx.Var("k", "int64")], "float32")
            ends[index % 2] = builder.match_cast(builder.emit(relax.op.unique(ends[index % 2])), ty)
        return relax.op.add(*map(relax.op.sum, ends))

    return _module(fill)


def functions(size: int) -> tvm.IRModule:
    """Two equal towers of private functions, each of which calls the one below."""
    builder, tops = relax.BlockBuilder(), []
    for tower in "ab":
        below = relax.op.exp
        for index in range(size):
            x = relax.Var("x", TENSOR)
            with builder.function(f"{tower}{index}", [x], {"level": tower}, private=True):
                below = builder.emit_func_output(relax.op.sin(below(x)))
        tops.append(below)
    x = relax.Var("x", TENSOR)
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.add(tops[0](x), tops[1](x)))
    mod = builder.get()
    # The attribute kept the builder from merging the towers itself.
    return tvm.IRModule({var: each.without_attr("level") for var, each in mod.functions_items()})


def outputs(size: int) -> tvm.IRModule:
    """Every output is the same matmul."""
    return _module(lambda builder, x: [builder.emit(relax.op.matmul(x, x)) for _ in range(size)])


FAMILIES = {
    "chain": chain,
    "dataflow blocks": blocks,
    "ifs": ifs,
    "tuple fields": tuple_fields,
    "one key, differing attributes": attributes,
    "one key, differing constants": constants,
    "in-place calls": in_place,
}

# These give work to the other passes of `Optimize`.
MORE_FAMILIES = {
    "layouts": layouts,
    "work in both branches": both_branches,
    "casts": casts,
    "equal functions": functions,
    "equal outputs": outputs,
}
