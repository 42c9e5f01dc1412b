"""The largest, deepest and most shared inputs, each with the calls that should be left of it.

They are made by constructors, since the block builder is slow on some and never ends on others.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relax

from benchmarks.synthetic import TENSOR, increment
from relax_cse.ir import ffi

FLAG = relax.TensorType([], "bool")


class Input(NamedTuple):
    mod: tvm.IRModule
    after_cse: int
    after_optimize: int


class Body:
    """The bindings of a function or a branch."""

    def __init__(self) -> None:
        self._bindings: list[relax.VarBinding] = []

    def bind(self, value: relax.Expr, var: relax.Var | None = None) -> relax.Var:
        var = relax.Var(f"v{len(self._bindings)}", value.ty) if var is None else var
        self._bindings.append(ffi.make_binding(var, value, None))
        return var

    def op(self, name: str, *args: relax.Expr) -> relax.Var:
        return self.bind(ffi.call_of(f"relax.{name}")(TENSOR, *args))

    def twice(self, name: str, *args: relax.Expr) -> relax.Var:
        """Three calls, of which one is redundant."""
        return self.op("add", self.op(name, *args), self.op(name, *args))

    def call(self, callee: relax.Expr, *args: relax.Expr) -> relax.Var:
        return self.bind(ffi.make_call(callee.ty.ret, callee, args, None, [], None))

    def branch(self, flag: relax.Var, true: relax.Expr, false: relax.Expr) -> relax.Var:
        return self.bind(_typed(relax.If(flag, true, false), true.ty))

    def giving(self, result: relax.Expr) -> relax.SeqExpr:
        return _typed(self._sequence(result), result.ty)

    def function(self, params: Sequence[relax.Var], result: relax.Expr) -> relax.Function:
        body = self._sequence(result)
        function = relax.Function(params, body, result.ty)
        _typed(body, result.ty)  # only now, or the constructor would walk each path in the type
        return function

    def _sequence(self, result: relax.Expr) -> relax.SeqExpr:
        return relax.SeqExpr([relax.BindingBlock(self._bindings)] if self._bindings else [], result)


def _typed(expr: relax.Expr, ty: tvm.ir.Type) -> relax.Expr:
    ffi.set_type(expr, ty)
    return expr


def _start() -> tuple[Body, relax.Var, relax.Var]:
    return Body(), relax.Var("x", TENSOR), relax.Var("flag", FLAG)


def _global(name: str, *params: tvm.ir.Type, result: tvm.ir.Type = TENSOR) -> tvm.ir.GlobalVar:
    return _typed(tvm.ir.GlobalVar(name), relax.FuncType(params, result))


def _main(body: Body, params: Sequence[relax.Var], result: relax.Expr) -> tvm.IRModule:
    return tvm.IRModule({"main": body.function(params, result)})


def bindings(size: int) -> Input:
    """One chain, in which one binding in ten repeats the one before it."""
    body, x, _ = _start()
    value = x
    for _ in range(size // 10):
        value = body.twice("exp", value)
        for _ in range(7):
            value = body.op("sin", value)
    return Input(_main(body, [x], value), size // 10 * 9, size // 10 * 9)


def call_graph(
    size: int, callees: Callable[[int, int], Sequence[int]], writes: bool = False
) -> Input:
    """Distinct functions, each of which passes its argument on to `callees(index, size)`.

    With `writes`, the middle one overwrites it, so `main` has to compute its twins again.
    """
    names = [_global(f"f{index}", TENSOR, FLAG) for index in range(size)]
    kernel = _typed(tvm.ir.GlobalVar("increment"), increment.ty)
    functions, left = {kernel: increment} if writes else {}, 0
    for index, name in enumerate(names):
        body, x, flag = _start()
        total, inner = body.twice("multiply", x, relax.const(index + 2.0)), Body()
        value = total
        for callee in callees(index, size):
            value = inner.op("add", value, inner.call(names[callee], x, flag))
        if writes and index == size // 2:
            inner.bind(_typed(relax.call_tir_inplace(kernel, (x,), [0], TENSOR), TENSOR))
        value = body.branch(flag, inner.giving(inner.op("sin", value)), Body().giving(total))
        functions[name] = body.function([x, flag], value)
        left += 3 + 2 * len(callees(index, size))
    body, x, flag = _start()
    before, between, after = body.op("exp", x), body.call(names[0], x, flag), body.op("exp", x)
    functions["main"] = body.function([x, flag], body.op("ewise_fma", before, between, after))
    left += 5 if writes else 3
    return Input(tvm.IRModule(functions), left, left)


def chain(index: int, size: int) -> list[int]:
    return [index + 1] if index + 1 < size else []


def cycle(index: int, size: int) -> list[int]:
    return [(index + 1) % size]


def neighbours(index: int, size: int) -> list[int]:
    return [each for each in (index - 1, index + 1) if 0 <= each < size]


def hub(index: int, size: int) -> list[int]:
    """The first calls all the others, which call it and the next."""
    return [0, *chain(index, size)] if index else [*range(1, size)]


def scattered(index: int, size: int) -> list[int]:
    return [*{(index + 1) % size: 0, (index * index * 31 + 7) % size: 0}]


def equal_functions(size: int, towers: int) -> Input:
    """Equal towers of functions, each of which calls the one below. `main` calls the tops."""
    functions, tops, height = {}, [], size // towers
    for number in range(towers):
        below = None
        for level in range(height):
            body, x, _ = _start()
            value = body.twice("exp", x if below is None else body.call(below, x))
            below = _global(f"f{number}_{level}", TENSOR)
            functions[below] = body.function([x], value)
        tops.append(below)
    body, x, _ = _start()
    value = x
    for top in tops:
        value = body.op("add", value, body.call(top, x))
    functions["main"] = body.function([x], value)
    return Input(tvm.IRModule(functions), towers * (3 * height + 1), 3 * height + towers)


def _flags(count: int) -> list[relax.Var]:
    """One for each level, since a branch knows the value of its own."""
    return [relax.Var(f"flag{level}", FLAG) for level in range(count)]


def tower(x: relax.Var, flags: list[relax.Var], body: Body) -> relax.Var:
    """Nested ifs, with a duplicate in both branches at each level."""
    inner, value, depth = Body(), x, len(flags)
    for level, flag in enumerate(flags):
        other, outer, factor = Body(), body if level == depth - 1 else Body(), level + 2.0
        true = inner.giving(inner.op("add", value, inner.twice("multiply", x, relax.const(factor))))
        false = other.giving(other.twice("divide", x, relax.const(factor)))
        inner, value = outer, outer.branch(flag, true, false)
    return value


def nested_ifs(depth: int) -> Input:
    """Two equal towers."""
    (body, x, _), flags = _start(), _flags(depth)
    value = body.op("add", tower(x, flags, body), tower(x, flags, body))
    return Input(_main(body, [x, *flags], value), 5 * depth + 1, 5 * depth + 1)


def common_work(depth: int, side: int) -> Input:
    """Nested ifs, all of whose leaves start alike. The next level is in branch number `side`."""
    (body, x, _), flags = _start(), _flags(depth)

    def leaf(level: int) -> relax.SeqExpr:
        inner = Body()
        common = inner.op("sin", inner.op("exp", x))
        return inner.giving(inner.op("multiply", common, relax.const(level + 2.0)))

    nested = leaf(depth)
    for level, flag in enumerate(flags):
        outer = body if level == depth - 1 else Body()
        value = outer.branch(flag, *[nested, leaf(level)][:: -1 if side else 1])
        nested = outer.giving(value)
    return Input(_main(body, [x, *flags], value), 3 * (depth + 1), depth + 3)


def writing_ifs(depth: int) -> Input:
    """A chain of `elif`s. Each case overwrites `x`, and each `else` first repeats a read of it."""
    body, x, flag = _start()
    first, nested = body.op("exp", x), Body().giving(x)
    kernel = _typed(tvm.ir.GlobalVar("increment"), increment.ty)
    for level in range(depth):
        case, outer = Body(), body if level == depth - 1 else Body()
        read = outer.op("exp", x)
        written = case.bind(_typed(relax.call_tir_inplace(kernel, (x,), [0], TENSOR), TENSOR))
        value = outer.op("add", read, outer.branch(flag, case.giving(written), nested))
        nested = outer.giving(value)
    main = body.function([x, flag], body.op("add", first, value))
    return Input(tvm.IRModule({"main": main, kernel: increment}), 2 * depth + 2, 2 * depth + 2)


def idle_ifs(depth: int) -> Input:
    """Nested ifs that all give one value, and which go once the level within has."""
    body, x, flag = _start()
    value = first = body.twice("exp", x)
    inner = Body()
    for level in range(depth):
        outer = body if level == depth - 1 else Body()
        inner, value = outer, outer.branch(flag, inner.giving(value), Body().giving(first))
    return Input(_main(body, [x, flag], body.op("sin", value)), 3, 3)


def nested_closures(depth: int) -> Input:
    """Two equal towers of local functions. Each level has a duplicate, and captures `x`."""
    body, x, _ = _start()

    def closures() -> relax.Var:
        function = None
        for _ in range(depth):
            inner, y = Body(), relax.Var("y", TENSOR)
            value = inner.twice("multiply", x, y)
            value = value if function is None else inner.call(inner.bind(function), value)
            function = inner.function([y], value)
        return body.call(body.bind(function), x)

    return Input(
        _main(body, [x], body.op("add", closures(), closures())), 3 * depth + 1, 3 * depth + 1
    )


def tuples(depth: int, width: int, inline: bool, use: str = "read") -> Input:
    """Two equal towers of tuples, each of which holds the one below `width` times.

    They are "read" down to a tensor, "returned", or "passed" to two equal functions that read them.
    """
    body, x, _ = _start()

    def build() -> relax.Var:
        value = body.op("exp", x)
        for level in range(depth):
            value = relax.Tuple([value] * width)
            value = value if inline and level < depth - 1 else body.bind(value)
        return value

    def read(body: Body, value: relax.Var) -> relax.Var:
        for level in range(depth):
            value = body.bind(relax.TupleGetItem(value, level % width))
        return body.op("sin", value)

    towers, functions = [build(), build()], {}
    if use == "returned":
        result = body.bind(relax.Tuple([towers[0], body.twice("sin", x)]))
        return Input(_main(body, [x], result), 3, 3)
    for index, each in enumerate(towers if use == "passed" else ()):
        inner, whole = Body(), relax.Var("whole", each.ty)
        functions[_global(f"read{index}", each.ty)] = inner.function([whole], read(inner, whole))
    values = [*map(body.call, functions, towers)] or [read(body, each) for each in towers]
    functions["main"] = body.function([x], body.op("add", *values))
    return Input(tvm.IRModule(functions), *((6, 6) if use == "passed" else (3, 3)))


def constants(size: int, differing: slice | None, count: int = 16) -> Input:
    """`size` bytes of constants, each of which has its own number in the `differing` bytes."""
    ty = relax.TensorType([size // count], "uint8")
    body, x = Body(), relax.Var("x", ty)
    value = x
    for index in range(count):
        tensor = tvm.runtime.empty([size // count], "uint8")
        data = np.ctypeslib.as_array(_bytes(tensor.data_ptr(), size // count))
        data[:] = 200
        data[differing or slice(0)] = index + 2
        product = body.bind(ffi.call_of("relax.multiply")(ty, x, relax.const(tensor)))
        value = body.bind(ffi.call_of("relax.add")(ty, value, product))
    left = count + (1 if differing is None else count)
    return Input(_main(body, [x], value), left, left)


def _bytes(address: int, size: int) -> ctypes.Array:
    return (ctypes.c_uint8 * size).from_address(address)
