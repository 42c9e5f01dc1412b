"""Writes the statements of one kernel. Sizes and indices are Python integers where possible."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from relax_cse.analysis import types
from relax_cse.backend.cpu.kernels.flops import symbols, with_flops
from relax_cse.backend.cpu.vector_math import expanded
from relax_cse.backend.targets import Registers
from relax_cse.backend.tir.fences import held, of_naturals, with_selects_for_casts
from relax_cse.backend.tir.stages import RULE
from relax_cse.ir.ffi import collect, handle, variables
from relax_cse.sizes.arithmetic import nominal

Index = Any  # an integer, or an expression
ZERO = tirx.const(0.0, "float32")
_WORTH_THREADS = 1 << 14  # cycles


def least(a: Index, b: Index) -> Index:
    return min(a, b) if type(a) is type(b) is int else tirx.min(_expr(a), _expr(b))


def most(a: Index, b: Index) -> Index:
    return max(a, b) if type(a) is type(b) is int else tirx.max(_expr(a), _expr(b))


def choice(condition: Any, a: Index, b: Index) -> Index:
    if type(condition) is bool or (type(a) is type(b) is int and a == b):
        return b if condition is False else a
    return tirx.Select(condition, _expr(a), _expr(b))


def ceil_div(total: Index, part: Index) -> Index:
    return (total + (part - 1)) // part


def extent_from(total: Index, each: Index, start: Index) -> Index:
    """How much of a part that begins at `start` lies within `total`."""
    if type(total) is type(each) is int and (total <= each or total % each == 0):
        return min(total, each)
    return most(least(each, total - start), 0)


def _expr(index: Index) -> Any:
    return tirx.IntImm("int64", index) if type(index) is int else index


def _declared(shape: Any, dtype: str) -> Any:
    # `renew_defs` would leave the old symbols in a layout.
    return tirx.decl_buffer([*map(_expr, shape)], dtype, layout=None)


class Code:
    """Every buffer is flat. The tensor None is the kernel's result."""

    def __init__(
        self, registers: Registers, result: relax.TensorType, dtype: str = "float32"
    ) -> None:
        self.registers = registers
        self.dtype = dtype  # that it computes in
        self.lanes = registers.bits // max(int(tvm.DataType(dtype).bits), 32)
        self.flops: Index = 0
        self._result = result
        self._blocks: list[list[Any]] = [[]]
        self._params: dict[int, tuple[Any, Any]] = {}  # each after its tensor
        self._flat: dict[tuple[int, str], Any] = {}

    def buffer(self, tensor: Any, dtype: str | None = None) -> Any:
        """With a `dtype`, it has the tensor's bytes as elements of that."""
        ty, key = (self._result, 0) if tensor is None else (tensor.ty, handle(tensor))
        shape, own = types.extents(ty) or [], types.dtype_of(ty)
        if key not in self._params:
            self._params[key] = tensor, _declared(shape, own)
        if (key, dtype := dtype or own) not in self._flat:
            count = math.prod(shape) // (tvm.DataType(dtype).bits // tvm.DataType(own).bits)
            self._flat[key, dtype] = _declared([count], dtype)
        return self._flat[key, dtype]

    def scratch(self, count: Index, dtype: str | None = None) -> Any:
        """A small one whose indices are all constants ends up in registers.

        Give it no alias: `StorageRewrite` misses accesses through one, and overlays live buffers,
        if the kernel goes through TVM's own pipeline.
        """
        buffer = _declared([count], dtype or self.dtype)
        self.add(tirx.AllocBuffer(buffer))
        return buffer

    def add(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def store(self, buffer: Any, index: Index, value: Any) -> None:
        self.add(tirx.BufferStore(buffer, value, [_expr(index)]))

    def clear(self, buffer: Any, count: Index, start: Index = 0) -> None:
        """Whole vectors."""
        zero = tirx.const(0, str(buffer.dtype))
        self.across(count, lambda at, lane: self.store(buffer, start + at + lane, zero), self.lanes)

    def vector(self, index: Index) -> Any:
        return tirx.Ramp(_expr(index), _expr(1), self.lanes)

    def prefetch(self, buffer: Any, index: Index) -> None:
        """Into the second cache. To ask for what lies outside the buffer does no harm."""
        address = tirx.address_of(buffer[index])
        self.add(tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, 0, 2, 1)))

    def let(self, value: Any) -> Any:
        if type(value) in (int, tirx.IntImm, tvm.ir.Var):
            return int(value) if type(value) is tirx.IntImm and value.ty.dtype == "int64" else value
        if value.ty.dtype == "bool":  # TVM fails on a variable for a vector of them
            return value
        var = tvm.ir.Var("t", value.ty)
        self.add(tirx.Bind(var, held(value)))
        return var

    def computed(self, value: Any) -> Any:
        """A variable for what may call functions. TVM fails on a `Let` in the value of another."""
        known: dict[int, Any] = {}

        def lifted(let: Any) -> Any:
            if handle(let.var) not in known:
                known[handle(let.var)] = self.let(plain(let.value))
            return plain(let.body)

        def plain(part: Any) -> Any:
            rules = [(tirx.Let, lifted), (tvm.ir.Var, lambda var: known.get(handle(var), var))]
            return tvm_ffi.structural_map(part, rules, order="pre")

        whole = expanded(value)  # which keeps the handles valid
        return self.let(plain(whole))

    @contextlib.contextmanager
    def loop(self, count: Index, kind: Any = tirx.ForKind.SERIAL) -> Iterator[Index]:
        var = tvm.ir.Var("i", "int64")
        is_once = type(count) is int and count == 1
        with self._block() as body:
            yield 0 if is_once else var
        if type(count) is not int or count:
            self.add(
                tirx.For(
                    var, _expr(0), _expr(count), tirx.ForKind.SERIAL if is_once else kind, *body
                )
            )

    def tasks(self, count: Index, cycles: Index) -> contextlib.AbstractContextManager[Index]:
        """A loop that threads share, if all of it takes enough `cycles` to wake them for."""
        is_long = type(cycles) is not int or nominal(cycles) >= _WORTH_THREADS
        return self.loop(count, tirx.ForKind.PARALLEL if is_long else tirx.ForKind.SERIAL)

    @contextlib.contextmanager
    def each_lane(self, count: int | None = None) -> Iterator[Index]:
        """For one store. Its variables go inside it, as TVM may put each statement in a loop."""
        with self.loop(count or self.lanes, tirx.ForKind.VECTORIZED) as lane:
            yield lane
            *binds, store = self._blocks[-1]
            value = store.value
            for bind in reversed(binds):
                value = tirx.Let(bind.var, bind.value, value)
            self._blocks[-1][:] = [tirx.BufferStore(store.buffer, value, store.indices)]

    @contextlib.contextmanager
    def when(self, condition: Any) -> Iterator[None]:
        with self._block() as body:
            yield
        if condition is not False:
            self.add(body[0] if condition is True else tirx.IfThenElse(condition, body[0], None))

    def either(self, condition: Any, first: Callable[[], None], other: Callable[[], None]) -> None:
        """Only what can run is written."""
        if type(condition) is bool:
            return first() if condition else other()
        with self._block() as one:
            first()
        with self._block() as two:
            other()
        return self.add(tirx.IfThenElse(condition, *one, *two))

    def across(
        self, count: Index, body: Callable[[Index, Index], None], step: int = 1, vectors: int = 1
    ) -> None:
        """`body(start, lane)` for whole vectors, and then for the rest one by one.

        `count` is known to be a multiple of `step`, and of several `vectors` if those are asked
        for.
        """
        width = self.lanes * vectors
        with self.loop(count // width) as vector, self.each_lane(width) as lane:
            body(vector * width, lane)
        if step % self.lanes and (type(count) is not int or count % self.lanes):
            with self.loop(count % self.lanes) as rest:
                body(count // self.lanes * self.lanes + rest, 0)

    def folded(self, partial: Any, width: int, combine: Any = tirx.Add) -> Any:
        """All of a small buffer in one value. The buffer is spoilt."""
        while width > 1:
            width //= 2
            with self.each_lane(width) as lane:
                self.store(partial, lane, combine(partial[lane], partial[width + lane]))
        return partial[0]

    @contextlib.contextmanager
    def _block(self) -> Iterator[list[Any]]:
        body: list[Any] = []
        self._blocks.append([])
        yield body
        body.append(_sequence(self._blocks.pop()))

    def finish(self, rule: str) -> tuple[tirx.PrimFunc, list[Any]]:
        """The kernel, and its arguments."""
        *inputs, output = sorted(self._params.values(), key=lambda each: each[0] is None)
        views = [
            tirx.DeclBuffer(flat, data=self._params[key][1].data)
            for (key, _), flat in self._flat.items()
        ]
        body = with_selects_for_casts(_sequence(views + self._blocks[0]))
        shapes = [size for _, param in (*inputs, output) for size in param.shape]
        bound = {handle(each.loop_var) for each in collect(body, tirx.For)}
        bound |= {handle(each.var) for each in collect(body, tirx.Bind, tirx.Let)}
        bound |= {handle(size) for size in shapes}
        found = (
            var for var in collect([shapes, body], tvm.ir.Var) if type(var.ty) is tvm.ir.PrimType
        )
        sizes = [*{handle(var): var for var in found if handle(var) not in bound}.values()]
        params = [*(param for _, param in inputs), *sizes, output[1]]
        attrs = {"tirx.noalias": True, "tirx.is_scheduled": True, "s_tir": True, RULE: rule}
        root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
        kernel = tirx.PrimFunc(params, root).with_attr(attrs)
        # Now, since lanes that TVM had narrowed to 32 bits would be gathered one by one.
        kernel = tirx.transform.VectorizeLoop()(tvm.IRModule({"main": kernel}))["main"]
        kernel = with_flops(_with_plain_divisions(kernel), _expr(self.flops))
        return s_tir.renew_defs(kernel), [*(tensor for tensor, _ in inputs), *sizes]


def _with_plain_divisions(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """An index is not negative wherever it is used. A formula of sizes alone may be."""
    sizes = {*map(handle, symbols(kernel))}
    if not sizes:
        return kernel

    def plain(division: Any) -> Any:
        is_index = str(division.ty.dtype).startswith("int64") and variables(division.a) - sizes
        is_cheap = type(division.b) is tirx.IntImm and int(division.b).bit_count() == 1
        return of_naturals(division) if is_index and not is_cheap else division

    rules = [(tirx.FloorDiv, plain), (tirx.FloorMod, plain)]
    return kernel.with_body(tvm_ffi.structural_map(kernel.body, rules))


def _sequence(statements: list[Any]) -> Any:
    if len(statements) == 1:
        return statements[0]
    return tirx.SeqStmt(statements) if statements else tirx.Evaluate(0)
