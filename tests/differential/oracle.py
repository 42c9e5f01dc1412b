"""Runs Relax on NumPy arrays, which share memory where TVM's tensors would.

It imports nothing from the package. A module is translated once into Python closures, each of
which takes the registers of its function: one-element lists by variable, which aliases share.
"""

import functools
import operator

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from tests.differential import machine
from tests.differential.numpy_ops import KEEPS_OTHER, KEEPS_SCALAR, MOVES, OPS
from tests.differential.outcome import CheckFailed, Host, observe

_ARITHMETIC = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.Min: min,
    tirx.Max: max,
    tirx.LT: operator.lt,
}
_KILLED = object()


class Oracle:
    def __init__(self, mod, as_tvm=True):
        """Unlike `build`, TVM makes constants of some calls, and simplifies with a float zero."""
        self._mod, self._as_tvm = mod, as_tvm
        self._functions = {}
        self._constants = {}
        self._in_branch = False  # of what is being translated. TVM makes no views there.
        self._host = self._watch = None
        self._main = self._global("main")

    def run(self, arrays, calls=1, watch=None, keep_constants=False):
        """`watch` is shown the name, the function and the operands of each op that runs."""
        copies = {id(each): each.copy() for each in arrays}
        arrays = [copies[id(each)] for each in arrays]
        self._host, self._watch = Host(), watch
        self._constants = self._constants if keep_constants else {}
        with np.errstate(all="ignore"):
            return observe(lambda: _leaves(self._main(*arrays)), arrays, self._host, calls)

    def _global(self, name):
        if name not in self._functions:
            self._functions[name] = None  # it may call itself
            function = self._mod[name]
            is_relax = isinstance(function, relax.Function)
            self._functions[name] = (
                self._function(function)({}) if is_relax else _kernel(name, function)
            )
        return lambda *args: self._functions[name](*args)

    def _function(self, function):
        params = [(key(each), self._check(each.ty)) for each in function.params]
        body = self._body(function.body, in_branch=False)

        def close(outer):
            captured = {var: list(register) for var, register in outer.items()}

            def call(*args):
                registers = dict(captured)
                for (var, check), arg in zip(params, args, strict=True):
                    registers[var] = [arg]
                    check(registers, arg)
                return body(registers)

            call.captured = captured
            return call

        return close

    def _check(self, ty):
        """A run-time check of a type, which also gives a value to each symbol that has none."""
        sizes = getattr(getattr(ty, "shape", ty), "values", None)  # only sizes can be wrong
        sizes = [(key(size), isinstance(size, relax.Var), self._expr(size)) for size in sizes or ()]

        def check(registers, value):
            actual = getattr(value, "shape", value)
            for (var, is_symbol, size), found in zip(sizes, actual if sizes else (), strict=True):
                if is_symbol and var not in registers:
                    registers[var] = [found]
                elif size(registers) != found:
                    raise CheckFailed

        return check

    def _binding(self, binding):
        var, value = key(binding.var), binding.value
        check = self._check(binding.ty) if isinstance(binding, relax.MatchCast) else None
        source = _register_of(value)
        if isinstance(value, relax.Call):
            compute = self._call(
                value, type(binding.var) is relax.DataflowVar and not self._in_branch
            )
        else:
            compute = self._expr(value)
        is_function = isinstance(value, relax.Function)

        def bind(registers):
            result = compute(registers)
            registers[var] = registers[source] if source else [result]
            if is_function:
                result.captured[var] = [result]
            if check:
                check(registers, result)

        return bind

    def _expr(self, expr):
        cls = type(expr)
        if isinstance(expr, relax.Var):
            var = key(expr)
            return lambda registers: _alive(registers[var][0])
        if cls is tirx.IntImm:
            return lambda _, value=expr.value: value
        if cls is tvm.ir.GenericConst:
            data = np.from_dlpack(expr.value)
            return lambda _: self._pooled(data)
        if cls in (relax.Tuple, relax.ShapeExpr):
            parts = [*map(self._expr, expr.fields if cls is relax.Tuple else expr.values)]
            return lambda registers: tuple([part(registers) for part in parts])
        if cls is relax.TupleGetItem:
            whole, index = self._expr(expr.tuple_value), expr.index
            return lambda registers: whole(registers)[index]
        if cls is relax.If:
            test = self._expr(expr.cond)
            branches = [self._body(each, True) for each in (expr.false_branch, expr.true_branch)]
            return lambda registers: branches[bool(test(registers))](dict(registers))
        if cls is relax.Function:
            return self._function(expr)
        if cls is tvm.ir.GlobalVar:
            function = self._global(expr.name_hint)
            return lambda _: function
        if cls is relax.ExternFunc:
            return lambda _: getattr(self._host, expr.global_symbol.rpartition(".")[2])
        if cls in (tirx.Select, relax.Call):  # here, a call is `if_then_else`
            parts = (
                expr.args
                if cls is relax.Call
                else (expr.condition, expr.true_value, expr.false_value)
            )
            test, *values = map(self._expr, parts)
            return lambda registers: values[not test(registers)](registers)
        combine, a, b = _ARITHMETIC[cls], self._expr(expr.a), self._expr(expr.b)
        return lambda registers: combine(a(registers), b(registers))

    def _pooled(self, data):
        """The executable keeps one of each set of equal constants."""
        return self._constants.setdefault((data.shape, data.dtype, data.tobytes()), data.copy())

    def _body(self, seq, in_branch):
        outer, self._in_branch = self._in_branch, in_branch
        steps = [self._binding(each) for block in seq.blocks for each in block.bindings]
        result, self._in_branch = self._expr(seq.body), outer

        def run(registers):
            for step in steps:
                step(registers)
            return result(registers)

        return run

    def _call(self, call, makes_views):
        args = list(call.args)
        name = call.op.name.removeprefix("relax.") if isinstance(call.op, tvm.ir.Op) else None
        if name == "memory.kill_tensor":
            return functools.partial(_kill, key(args[0]))
        if name in OPS:
            apply = self._op(name, call, args, makes_views)
        elif name == "call_tir":
            apply = functools.partial(_call_kernel, str(call.ty.dtype.dtype))
            args.append(call.ty.shape)
        elif name == "print":
            apply, args = (lambda x: self._host.print(x)), args[1:]
        else:
            apply, count = _SPECIAL[name]
            args = args[:count] if name else [call.op, *args]
        operands = [*map(self._expr, args)]
        return lambda registers: apply(*[each(registers) for each in operands])

    def _op(self, name, call, args, makes_views):
        function, copied = _as_lowered(name, call, args, self._as_tvm)
        is_pooled = name == "arange" and all(type(each) is tirx.IntImm for each in args)
        is_pooled |= name == "astype" and _is_scalar(args[0])

        def apply(*given):
            if self._watch:
                self._watch(name, function, given)
            result = function(*given)
            if is_pooled and self._as_tvm:
                return self._pooled(np.array(result))
            if type(result) is tuple:
                return tuple(np.array(each, order="C") for each in result)
            if makes_views and copied is not None:
                source = given[copied][0] if name == "concat" else given[copied]
                if source.ndim and np.ndim(result):
                    return source.reshape(result.shape)
            return np.array(result, order="C")

        return apply


def _as_lowered(name, call, args, as_tvm):
    """What the kernel of an op computes, and the position of an operand that it merely copies."""
    scalars = [(at, arg.value.numpy()[()]) for at, arg in enumerate(args) if _is_scalar(arg)]
    at, scalar = scalars[-1] if scalars else (None, None)
    if not as_tvm and isinstance(scalar, np.floating) and scalar == 0:
        scalar = None
    if (name, at, scalar) in KEEPS_OTHER:
        return (lambda *given: given[1 - at]), 1 - at
    if (name, at, scalar) in KEEPS_SCALAR:
        return (lambda *given: np.full_like(given[1 - at], scalar)), None
    function = functools.partial(OPS[name], **_attributes(call.attrs))
    return function, 0 if _only_copies(name, call, args) else None


def key(var):
    return var.__chandle__()


def _register_of(value):
    """The variable whose register `value` takes over, so that killing either kills both."""
    if isinstance(value, relax.Call) and getattr(value.op, "name", "") == "relax.call_tir_inplace":
        value = value.args[1].fields[0]
    return key(value) if isinstance(value, relax.Var) else None


def _alive(value):
    assert value is not _KILLED, "a variable is used after it was killed"
    return value


def _leaves(value):
    return [leaf for each in value for leaf in _leaves(each)] if type(value) is tuple else [value]


def _is_scalar(expr):
    return isinstance(expr, tvm.ir.GenericConst) and expr.value.ndim == 0


def _attributes(attrs):
    def plain(value):
        if isinstance(value, tvm_ffi.Array):
            return tuple(map(plain, value))
        return str(value) if isinstance(value, str) else getattr(value, "value", value)

    fields = type(attrs).__tvm_ffi_type_info__.fields if attrs is not None else ()
    return {field.name: plain(getattr(attrs, field.name)) for field in fields}


def _only_copies(name, call, args):
    """Whether the types prove that the result has the elements of the operand, in their order."""
    given = args[0].fields[0] if name == "concat" else args[0]
    if not isinstance(call.ty, relax.TensorType) or not isinstance(given.ty, relax.TensorType):
        return False
    old, new = given.ty, call.ty
    if name in ("ceil", "floor", "round", "trunc"):
        return "float" not in str(old.dtype.dtype)
    if name == "abs":
        return "uint" in str(old.dtype.dtype)
    if name == "astype":
        return old.dtype.dtype == new.dtype.dtype
    if name == "permute_dims":
        order = [int(axis) % old.ndim for axis in call.attrs.axes or range(old.ndim)[::-1]]
        order = [axis for axis in order if getattr(old.shape[axis], "value", 0) != 1]
        return order == sorted(order)
    if name == "take" and call.attrs.mode == "clip":  # every index is then clipped to 0
        is_single = getattr(old.shape[int(call.attrs.axis)], "value", 0) == 1
        return is_single and all(getattr(n, "value", 0) == 1 for n in args[1].ty.shape.values)
    if name in MOVES[:4]:
        return True
    return name in MOVES and tvm_ffi.structural_equal(old.shape, new.shape)


def _kernel(name, function):
    if name.startswith("bump"):
        return lambda x: np.add(x, x.dtype.type(1), out=x)
    if name.startswith("twice"):
        return lambda x, out: np.add(x, x, out=out)
    return lambda *args: machine.call_kernel(function, args)  # what fusion has made


def _call_kernel(dtype, kernel, given, shape):
    kernel(*given, out := np.empty(shape, dtype))
    return out


def _kill(var, registers):
    registers[var][0] = _KILLED


def _assert(condition):
    if not condition:
        raise CheckFailed
    return ()


# For each, how many of its operands count.
_SPECIAL = {
    None: (lambda function, *args: function(*args), None),
    "call_pure_packed": (lambda function, *args: function(*args), None),
    "call_tir_inplace": (lambda kernel, args: kernel(*args), 2),
    "memory.view": (np.reshape, 2),
    "shape_of": (np.shape, 1),
    "assert_op": (_assert, 1),
}


def evaluate(mod):
    """An evaluator for `FoldConstants`, which spares it a build."""
    return [array for label, array in Oracle(mod).run([]).values if label == "result"]
