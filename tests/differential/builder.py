"""Assembles a module binding by binding, and knows which variables the next one may name."""

import contextlib
import itertools
from dataclasses import dataclass, field

import tvm
import tvm_ffi
from tvm import relax


class Impossible(Exception):
    """Nothing in scope suits a move, so the rest of it is left out."""


class Dice:
    """Makes the choices of one step from its bytes. Zeros choose the first of everything."""

    def __init__(self, data):
        self._bytes = itertools.cycle(data)

    def choose(self, options):
        if not options:
            raise Impossible
        return options[next(self._bytes) % len(options)]

    def chance(self, probability):
        return next(self._bytes) >= 256 * (1 - probability)


class Value:
    """A variable, with its type in a form that is cheap to compare."""

    def __init__(self, var, same=None):
        self.var, self.ty = var, var.ty
        self.root = same.root if same else self  # aliases share a register, and die together
        self.twin = None  # its latest repetition
        self.is_used = self.is_computed = False
        self.is_tensor = isinstance(self.ty, relax.TensorType)
        self.dtype = str(self.ty.dtype.dtype) if self.is_tensor else None
        self.shape = self.sizes = None
        if self.is_tensor and isinstance(self.ty.shape, relax.ShapeExpr):
            self.shape = [int(s) if isinstance(s, tvm.tirx.IntImm) else s for s in self.ty.shape]
            self.sizes = [s if type(s) is int else ~abs(hash_of(s)) for s in self.shape]

    @property
    def is_local(self):
        return isinstance(self.var, relax.DataflowVar)

    @property
    def is_static(self):
        return self.shape is not None and all(type(size) is int for size in self.shape)

    def is_like(self, other):
        return self.sizes is not None and (self.dtype, self.sizes) == (other.dtype, other.sizes)


def hash_of(size):
    return hash(size) if isinstance(size, relax.Var) else tvm_ffi.structural_hash(size)


@dataclass
class _Body:
    blocks: list = field(default_factory=list)  # of pairs: whether it is dataflow, and its bindings
    values: list = field(default_factory=list)
    in_dataflow: bool = False


class Builder:
    def __init__(self):
        self.functions = {}
        self._normalize = relax.BlockBuilder().normalize
        self.pool = []  # what operands are drawn from, the latest last. Some have left scope.
        self.visible = set()
        self.bound = []  # every value, in order
        self.depth = 0
        self.has_effects = False  # whether a move may add a write of its own
        self.is_impure = False  # of the function under construction
        self._values = {}  # by variable
        self._body = _Body()
        self._numbers = itertools.count()

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def symbol(self):
        return tvm.ir.Var(self.name("s"), "int64")

    def param(self, ty):
        return self._add(Value(relax.Var(self.name("p"), ty)))

    def pick(self, dice, suits=lambda value: value.shape is not None):
        """Mostly one of the last few. For one that has left scope, its twin or a neighbour."""
        found = [value for value in reversed(self.pool) if suits(value)]
        start = dice.choose(range(len(found) if dice.chance(0.4) else min(len(found), 2)))
        for value in found[start:] + found[:start]:
            for each in value, value.twin:
                if each in self.visible and suits(each):
                    each.is_used = True
                    return each
        raise Impossible

    def define(self, name, function):
        """Add a global function, unless one has this name already."""
        var = next((each for each in self.functions if each.name_hint == name), None)
        if var is None:
            var = typed(tvm.ir.GlobalVar(name), function.ty)
            self.functions[var] = function
        return var

    def emit(self, dice, expr, same=None, var=None):
        if not isinstance(expr, relax.If | relax.Function):
            expr = self._normalize(expr)
        var = self._variable(dice, expr.ty) if var is None else var
        value = self._bind(relax.VarBinding(var, expr), same)
        value.is_computed = isinstance(expr, relax.Call)
        for operand in expr.args if value.is_computed else ():
            if operand in self._values:
                self._values[operand].is_used = True
        return value

    def cast(self, dice, value, ty):
        return self._bind(relax.MatchCast(self._variable(dice, ty), value.var, ty), value)

    def effect(self, dice, expr):
        self.set_dataflow(False)
        self.is_impure = True
        return self.emit(dice, expr)

    def forget(self, dead):
        self.visible -= {value for value in self.visible if value.root is dead.root}

    def is_own(self, value):
        """Whether the current body, and not one around it, has computed `value`."""
        return value.root in self._body.values

    @property
    def in_dataflow(self):
        return self._body.in_dataflow

    def set_dataflow(self, is_on):
        """A block that ends outputs what it has not used, or most of its work would be dead."""
        if self.in_dataflow and not is_on:
            local = [each for each in self._body.values if each.is_local and each in self.visible]
            for value in local:
                if not value.is_used:
                    value.is_used = True
                    self.emit(Dice(b"\0"), value.var, value)
            self.visible -= {*local}
        self._body.in_dataflow = is_on

    @contextlib.contextmanager
    def scope(self, sees=lambda value: True):
        """A branch or a function body, which may name the outer values that `sees` admits."""
        outer, pool = self._body, self.pool
        hidden = {value for value in self.visible if not sees(value)}
        start = len(self.bound)
        self._body, self.pool = _Body(), list(pool)
        self.visible -= hidden
        self.depth += 1
        try:
            yield
        finally:
            self.visible = (self.visible | hidden) - {*self.bound[start:]}
            self._body, self.pool = outer, pool
            self.depth -= 1

    def sequence(self, result):
        """The current body, whose last block must have ended."""
        blocks = [
            (relax.DataflowBlock if is_dataflow else relax.BindingBlock)(bindings)
            for is_dataflow, bindings in self._body.blocks
        ]
        return typed(relax.SeqExpr(blocks, result), result.ty)

    def _variable(self, dice, ty):
        is_local = dice.chance(0.7) and self.in_dataflow
        return (relax.DataflowVar if is_local else relax.Var)(self.name("v"), ty)

    def _bind(self, binding, same):
        body = self._body
        if not body.blocks or body.blocks[-1][0] != body.in_dataflow:
            body.blocks.append((body.in_dataflow, []))
        body.blocks[-1][1].append(binding)
        body.values.append(self._add(Value(binding.var, same)))
        return body.values[-1]

    def _add(self, value):
        self._values[value.var] = value
        if 0 not in (value.sizes or ()):  # a move that makes an empty tensor keeps it to itself
            self.pool.append(value)
        self.bound.append(value)
        self.visible.add(value)
        return value


def typed(expr, ty):
    relax.expr._update_type(expr, ty)
    return expr
