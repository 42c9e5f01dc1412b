"""Collects the bindings of an imported function, and spells its sizes in TVM's terms."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import keyword
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, te, tirx

from relax_cse.frontend.tensors import sizes
from relax_cse.frontend.tensors.sizes import Atom, Dim, Size
from relax_cse.ir import ffi
from relax_cse.ir.ffi import handle, op_name
from relax_cse.ir.program import STATED_LIMIT
from relax_cse.support.errors import Impossible, Refusal

INT64 = tvm.ir.PrimType("int64")

_READINGS: dict[type, Callable[[Dim, Dim], Dim]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: sizes.minimum,
    tirx.Max: sizes.maximum,
}
_SPELLINGS: dict[str, Callable[..., Any]] = {
    "div": lambda a, b: a // (b if isinstance(b, tirx.IntImm) else tirx.Select(b == 0, b + 1, b)),
    "min": tirx.min,
    "max": tirx.max,
    "natural": lambda a: (a >= 0).astype("int64"),
    "zero": lambda a: tirx.EQ(a, _number(0)).astype("int64"),
    # In an arm of a `Select`, TVM would simplify away the guard of a quotient, yet run both arms.
    "select": lambda condition, a, b: condition * a + (1 - condition) * b,
    "broadcast": lambda *all_: functools.reduce(lambda a, b: tirx.Select(a == 1, b, a), all_),
}

_current: contextvars.ContextVar["Builder"] = contextvars.ContextVar("builder")
current = _current.get


@dataclasses.dataclass
class Scope:
    """A function's body or a branch, and what may be named in it."""

    bindings: list[Any] = dataclasses.field(default_factory=list)
    spellings: dict[Dim, Any] = dataclasses.field(default_factory=dict)
    symbols: dict[Dim, Any] = dataclasses.field(default_factory=dict)  # those that TVM has
    values: dict[Any, Any] = dataclasses.field(default_factory=dict)  # made on demand, once


class Builder:
    def __init__(self, broadcasts_symbols: bool) -> None:
        self.broadcasts_symbols = broadcasts_symbols  # whether a symbol that is 1 may be repeated
        self.tvm = relax.BlockBuilder()  # infers types, and holds the kernels
        self.scope = self._top = Scope()
        self.name = "lv"  # for the next variables
        self.place = ""  # in the source, for messages that the library gives
        self.trace: dict[str, tuple[str, Any]] = {}  # the place and value of each top-level node
        self.conditions: dict[Dim, bool] = {}  # that are checked, and whether on every call
        self._made: dict[int, Any] = {}  # the call that each variable is bound to
        self._epilogue: list[Any] = []  # outside the dataflow block, where no copy becomes a view
        self._sizes: dict[int, tuple[Any, Dim]] = {}  # by the handle of TVM's symbol
        self._inputs: set[Atom] = set()
        # What depends on the shapes of inputs alone goes first, where it does not hinder fusing.
        self._prologue: list[Any] = []

    @contextlib.contextmanager
    def active(self) -> Iterator["Builder"]:
        token = _current.set(self)
        try:
            with sizes.scope():
                yield self
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def nested(self) -> Iterator[Scope]:
        outer = self.scope
        self.scope = Scope([], dict(outer.spellings), dict(outer.symbols), dict(outer.values))
        try:
            with sizes.scope():
                yield self.scope
        finally:
            self.scope = outer

    def symbol(self, name: str, is_input: bool = False) -> Size:
        """A new size. The caller defines it at once, by a parameter or by a cast."""
        size = sizes.symbol(self.identifier(name))
        (atom,) = sizes.atoms(size)
        self._declare(size, atom.name)
        if is_input:
            self._inputs.add(atom)
        return size

    def identifier(self, name: str) -> str:
        """One that TVMScript can print and parse, and that has not been given out."""
        plain = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[-60:]
        is_usable = plain.isidentifier() and not keyword.iskeyword(plain) and len(plain) > 0
        is_taken = plain in ("I", "R", "T", "cls", "main", "Module", "metadata")
        return str(self.tvm.get_unique_name(plain if is_usable and not is_taken else f"v_{plain}"))

    def is_visible(self, size: Dim) -> bool:
        return all(sizes.of_atom(each) in self.scope.symbols for each in sizes.symbols(size))

    def is_from_inputs(self, size: Dim) -> bool:
        return sizes.symbols(size) <= self._inputs

    def spell(self, size: Dim) -> Any:
        """The same size is always spelt alike, so that TVM need prove nothing about it."""
        if isinstance(size, int):
            return _number(size)
        if size not in self.scope.spellings:
            self.scope.spellings[size] = _sum(size, self._spell_atom)
        return self.scope.spellings[size]

    def shape(self, dims: Sequence[Dim]) -> Any:
        for size in dims:
            spelt, named = self.spell(size), self.scope.symbols
            if size not in named and any(sizes.of_atom(x) not in named for x in sizes.atoms(size)):
                self.scope.spellings[size] = self._named(size, spelt)
        return relax.ShapeExpr([*map(self.spell, dims)])

    def read(self, extent: Any) -> Dim:
        """The size that TVM has inferred."""
        if isinstance(extent, tirx.IntImm):
            return int(extent.value)
        if isinstance(extent, tvm.ir.Var):
            return self._sizes[handle(extent)][1]
        if isinstance(extent, tirx.Cast):
            return self.read(extent.value)
        if type(extent) not in _READINGS:
            raise Refusal(f"TVM gives its result the size {extent}, which cannot be followed")
        return _READINGS[type(extent)](self.read(extent.a), self.read(extent.b))

    def bind(self, value: Any) -> Any:
        """`value` may be nested. Gives the variable that holds it."""
        value = self.borrow(lambda: value)
        if isinstance(value, relax.Var):
            return value
        var = relax.Var(self.identifier(self.name), value.ty)
        self.scope.bindings.append(relax.VarBinding(var, value))
        self._made[handle(var)] = var, value
        return var

    def note(self, name: str, value: Any) -> None:
        """Record the tensor that the source calls `name`."""
        if self.scope is self._top:
            self.trace[name] = self.place, value

    def is_own(self, value: Any) -> bool:
        """Whether a kernel writes it, as opposed to its being a view, an input or a constant."""
        _, call = self._made.get(handle(value), (None, None))
        return op_name(call) not in (None, "", "relax.memory.view") if call is not None else False

    def original(self, value: Any) -> Any:
        """What `value` is a view of, if that only has its sizes in another order of terms."""
        _, call = self._made.get(handle(value), (None, None))
        if op_name(call) != "relax.memory.view" or (old := call.args[0].ty.shape) is None:
            return value
        new = value.ty.shape
        is_same = [*map(self.read, old.values)] == [*map(self.read, new.values)]
        return call.args[0] if is_same and ffi.variables(old) == ffi.variables(new) else value

    def borrow(self, make: Callable[[], Any]) -> Any:
        """Run code that emits through TVM's builder, and keep what it emits."""
        self.tvm._begin_binding_block()
        try:
            return self.tvm.normalize(make())
        finally:
            self.scope.bindings.extend(self.tvm._end_block().bindings)

    def cast(self, value: Any, ty: Any, bindings: list[Any] | None = None) -> Any:
        """`value` as `ty`, which is checked when the program runs."""
        value = self.borrow(lambda: value)
        var = relax.Var(self.identifier(self.name), ty)
        (self.scope.bindings if bindings is None else bindings).append(
            relax.MatchCast(var, value, ty)
        )
        return var

    def with_shape(self, value: Any, shape: Sequence[Dim]) -> Any:
        """A tensor, with its type spelt as `shape` is. If it has a shape, that must be equal."""
        spelt = self.shape(shape)
        if value.ty.shape is not None and _is_alike(value.ty.shape, spelt):
            return value
        if value.ty.shape is None:
            return self.cast(value, relax.TensorType(spelt, value.ty.dtype))
        # From a cast, `CanonicalizeBindings` would learn to put `n` for `m`, then `m` for `n`, and
        # recurse for ever. And memory is planned as if no packed function could return a view.
        return self.bind(relax.op.memory.view(value, spelt))

    def result(self, value: Any, shape: Sequence[Dim]) -> Any:
        """With a type in the inputs' symbols if one is short, since callers see no others."""
        if all(map(sizes.is_polynomial, shape)) or not all(map(_is_short, shape)):
            return value
        if not all(map(self.is_from_inputs, shape)):
            return value
        ty = relax.TensorType([*map(self._written_out, shape)], value.ty.dtype)
        return self.cast(value, ty, self._epilogue)

    def assign(self, target: Any, value: Any) -> None:
        """Overwrite a parameter of fixed shape, once all else has been computed."""
        old = te.placeholder([*target.ty.shape.values], str(target.ty.dtype.dtype), "value")
        new = te.compute(old.shape, lambda *at: old(*at), "assign")
        kernel = te.create_prim_func([old, new], "int64").without_attr("global_symbol")
        call = self.tvm.normalize(relax.Call(self.tvm.add_func(kernel, "assign"), [value, target]))
        self._epilogue.append(relax.VarBinding(relax.Var(self.identifier("done"), call.ty), call))

    def require(self, condition: Dim, message: str, is_stated: bool = False) -> None:
        """Refuse the model if `condition` is false. If that cannot be told, the library checks.

        One that `is_stated` is a limit of the file's, and not a need of an op.
        """
        if condition == 0:
            raise Impossible(message)
        if condition == 1 or (key := ("required", condition)) in self.scope.values:
            return
        self.scope.values[key] = True
        self.conditions[condition] = self.scope is self._top
        text = f"{self.place}: {message}" if self.place else message
        kernel = _checker(text).with_attr(STATED_LIMIT, text) if is_stated else _checker(text)
        check = self.tvm.add_func(kernel, "check")
        self._append(relax.Call(check, [self._inline(condition)]), condition)
        sizes.assume(condition)

    def body(self, scope: Scope, result: Any) -> Any:
        """The bindings of `scope`, with all but control flow in dataflow blocks."""
        bindings = (self._prologue if scope is self._top else []) + scope.bindings
        runs = [(key, [*run]) for key, run in itertools.groupby(bindings, _is_dataflow)]
        if scope is self._top and self._epilogue:
            runs.append((False, self._epilogue))
        needed, local = ffi.variables(result), {}
        for is_dataflow, run in reversed(runs):
            for var in (each.var for each in run if is_dataflow):
                if handle(var) not in needed:
                    local[handle(var)] = relax.DataflowVar(var.name, var.ty)
            needed |= ffi.variables([each.value for each in run])
        made = [(relax.DataflowBlock if key else relax.BindingBlock)(run) for key, run in runs]
        return self.tvm.normalize(ffi.substitute(relax.SeqExpr(made, result), local))

    def _declare(self, size: Dim, name: str) -> Any:
        self.scope.symbols[size] = var = tvm.ir.Var(name, INT64)
        self._sizes[handle(var)] = var, size
        return var

    def _named(self, size: Dim, spelt: Any) -> Any:
        """A symbol for `size`, which must not be negative, since TVM takes no symbol to be.

        So types hold only polynomials. A quotient in a kernel's sizes makes LLVM ten times slower.
        """
        var = self._declare(size, self.identifier("size"))
        # `CanonicalizeBindings` inlines a definition that it can see, and botches a chain of them.
        shape, ty = relax.ShapeExpr([spelt]), relax.ShapeType(ndim=1)
        hidden = self._append(relax.call_pure_packed("vm.builtin.copy", shape, ty_args=ty), size)
        self.cast(hidden, relax.ShapeType([var]), self._home(size))
        return var

    def _spell_atom(self, atom: Atom) -> Any:
        if (size := sizes.of_atom(atom)) in self.scope.symbols:
            return self.scope.symbols[size]
        spelt = _SPELLINGS[atom.name](*map(self.spell, atom.args))
        return spelt if sizes.bounds(size)[0] < 0 else self._named(size, spelt)

    def test(self, condition: Dim) -> Any:
        """What an `if` can branch on."""
        return self.bind(self._inline(condition) != 0)

    def _inline(self, condition: Dim) -> Any:
        """A condition is tested once, so it needs no symbol."""
        atom = sizes.as_atom(condition)
        if atom is None or not atom.args:
            return self.spell(condition)
        return _SPELLINGS[atom.name](*map(self._inline, atom.args))

    def _written_out(self, size: Dim) -> Any:
        def written(atom: Atom) -> Any:
            if not atom.args:
                return self._spell_atom(atom)
            return _SPELLINGS[atom.name](*map(self._written_out, atom.args))

        return _sum(size, written)

    def _append(self, call: Any, about: Dim) -> Any:
        call = self.tvm.normalize(call)
        var = relax.Var(self.identifier("about_sizes"), call.ty)
        self._home(about).append(relax.VarBinding(var, call))
        return var

    def _home(self, size: Dim) -> list[Any]:
        is_early = self.scope is self._top and self.is_from_inputs(size)
        return self._prologue if is_early else self.scope.bindings


def _number(value: int) -> Any:
    return tirx.IntImm("int64", value)


def _sum(size: Dim, spell_atom: Callable[[Atom], Any]) -> Any:
    total = _number(0)
    for product, factor in sorted(sizes.terms(size).items(), key=lambda t: (not t[0], t[1] < 0)):
        term = functools.reduce(operator.mul, [*map(spell_atom, product), _number(abs(factor))])
        total = total - term if factor < 0 else total + term
    return total


def _is_short(size: Dim) -> bool:
    return all(sizes.is_polynomial(arg) for atom in sizes.atoms(size) for arg in atom.args)


def _is_alike(a: Any, b: Any) -> bool:
    return bool(tvm_ffi.structural_equal(a, b))


def _is_dataflow(binding: Any) -> bool:
    callee = getattr(binding.value, "op", None)
    calls_function = isinstance(callee, tvm.ir.GlobalVar) and binding.var.ty != INT64
    return not (calls_function or isinstance(binding.value, relax.If))


def _checker(message: str) -> Any:
    """A kernel, since `R.assert_op` needs Python where the library runs."""
    holds = tvm.ir.Var("holds", INT64)
    check = tirx.AssertStmt(holds != 0, tvm.ir.StringImm("ValueError"), [tvm.ir.StringImm(message)])
    kernel = tirx.PrimFunc([holds], tirx.SeqStmt([check, tirx.Return(holds)]), INT64)
    return kernel.with_attr({"tirx.is_host_func": True, "s_tir": True})
