"""Makes a pattern of a function, by calling it on placeholders.

TVM's ops take a placeholder as an operand, but not as an attribute. So the function is called as a
copy whose names lead to wrapped ops, which note such an attribute and pass a dummy in its place.
"""

import functools
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, tirx

from relax_cse.ir import ffi
from relax_cse.ir.ffi import handle
from relax_cse.rewrite.patterns import terms
from relax_cse.rewrite.patterns.terms import Apply, Field, Group, Literal, Number, Term, Variable

_DUMMIES: list[Any] = [0, [0], [0, 0], 1, 1.0, "float32", False]
_MAX_HELPERS = 4  # levels of the user's own functions that a pattern may call


def traced(pattern: Callable[..., Any]) -> tuple[Term, ...]:
    """One term for each of its results. Raises ValueError if it is no pattern."""
    parameters = inspect.signature(pattern).parameters.values()
    tracer = _Tracer([each.name for each in parameters if each.default is each.empty])
    try:
        result = tracer.wrapped(pattern)(**tracer.placeholders)
    except Exception as error:
        raise ValueError(f"the pattern cannot be called on variables: {error}") from error
    roots = tuple(map(tracer.term, result if isinstance(result, tuple | list) else [result]))
    if not roots or not all(isinstance(root, Apply | Field) for root in roots):
        raise ValueError("a pattern must return a call of an op, or a tuple of such calls")
    if unused := [*tracer.placeholders.keys() - terms.variable_names(*roots)]:
        raise ValueError(f"the pattern does not use its variable `{min(unused)}`")
    return roots


def traced_call(op: Callable[..., Any], names: dict[str, str]) -> Term:
    """A call of a function of `relax.op`, with the variable of a name for each parameter."""
    tracer = _Tracer([*names.values()])
    return tracer.term(tracer.wrapped(op)(**{x: tracer.placeholders[names[x]] for x in names}))


def traced_result(replacement: Callable[..., Any], names: list[str]) -> str:
    """The text of what a replacement makes of these variables."""
    tracer, taken = _Tracer(names), inspect.signature(replacement).parameters
    given = {name: var for name, var in tracer.placeholders.items() if name in taken}
    result = tracer.wrapped(replacement)(**given)
    results = result if isinstance(result, tuple | list) else [result]
    return ", ".join(terms.text(tracer.term(each)) for each in results)


class _Tracer:
    def __init__(self, names: list[str]) -> None:
        self.placeholders = {name: relax.Var(name, relax.TensorType()) for name in names}
        self._scalars = {name: tvm.ir.Var(name, tvm.ir.PrimType("int64")) for name in names}
        both = (*self.placeholders.items(), *self._scalars.items())
        self._names = {handle(var): name for name, var in both}
        self._open: dict[int, tuple[relax.Call, dict[str, Any]]] = {}  # by the call's handle

    def term(self, expr: Any) -> Term:
        if not isinstance(expr, tvm.ir.Expr):
            raise ValueError(f"a pattern is made of Relax expressions, not of {expr!r}")
        if name := self._names.get(handle(expr)):
            return Variable(name)
        if op := ffi.op_name(expr):
            fields = self._open.get(handle(expr), (expr, {}))[1]
            return Apply(op, tuple(map(self.term, expr.args)), expr.attrs, fields)
        if isinstance(expr, relax.TupleGetItem):
            return Field(self.term(ffi.whole_of(expr)), expr.index)
        if isinstance(expr, relax.Tuple):
            return Group(tuple(map(self.term, expr.fields)))
        if isinstance(expr, relax.ShapeExpr):
            return Group(tuple(map(self.term, expr.values)), is_shape=True)
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return Number(bool(expr.value) if expr.ty.dtype == "bool" else expr.value)
        if self._names.keys() & ffi.variables(expr):
            raise ValueError(f"a pattern cannot hold a formula, as `{expr}` is. Test it in where=")
        return Literal(expr)

    def wrapped(self, value: Any, depth: int = _MAX_HELPERS) -> Any:
        home = value.__name__ if isinstance(value, types.ModuleType) else ""
        if home.partition(".")[0] == "tvm":
            return _Module(value, self)
        if not isinstance(value, types.FunctionType):
            return value
        if (value.__module__ or "").startswith("tvm.relax.op"):
            return functools.partial(self._call, value)
        if not depth or (value.__module__ or "").startswith("tvm."):
            return value
        return _rebound(value, functools.partial(self.wrapped, depth=depth - 1))

    def _call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Tries each way to pass the placeholders, until the call accounts for them all."""
        signature = _signature(op)
        given = signature.bind(*args, **kwargs)
        written = {name: self._attribute(value) for name, value in given.arguments.items()}
        written = {name: x for name, x in written.items() if any(terms.variables_in(x))}
        options = [self._spellings(given.arguments[x], signature.parameters[x]) for x in written]
        failure: Exception = TypeError(f"`{op.__name__}` cannot take a variable there")
        for values in itertools.islice(itertools.product(*options), 1000):
            given.arguments.update(zip(written, values, strict=True))
            try:
                call = op(*given.args, **given.kwargs)
            except Exception as error:  # TVM raises errors of many classes
                failure = error
                continue
            attrs = getattr(call, "attrs", None)
            fields = () if attrs is None else ffi.field_names(attrs)
            in_operands = set(terms.variable_names(self.term(call)))
            others = (
                x
                for name in written
                if name not in fields
                for x in terms.variables_in(written[name])
            )
            if all(variable.name in in_operands for variable in others):
                if own := {name: written[name] for name in written if name in fields}:
                    self._open[handle(call)] = call, own
                return call
        raise failure

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(self._attribute, value)]
        name = self._names.get(handle(value)) if isinstance(value, tvm.ir.Expr) else None
        return Variable(name) if name else value

    def _spellings(self, value: Any, parameter: inspect.Parameter) -> list[Any]:
        def spelled(part: Any, stand_in: Callable[[str], Any]) -> Any:
            if isinstance(part, list | tuple):
                return [spelled(item, stand_in) for item in part]
            variable = self._attribute(part)
            return stand_in(variable.name) if isinstance(variable, Variable) else part

        as_operand = [value, spelled(value, self._scalars.__getitem__)]
        if parameter.annotation is relax.Expr:
            return as_operand
        has_default = parameter.default is not parameter.empty and parameter.default is not None
        dummies = [parameter.default] * has_default + _DUMMIES
        return as_operand + [spelled(value, lambda _, x=dummy: x) for dummy in dummies]  # type: ignore[misc]


class _Module:
    def __init__(self, module: types.ModuleType, tracer: _Tracer) -> None:
        self.__module, self.__tracer = module, tracer

    def __getattr__(self, name: str) -> Any:
        return self.__tracer.wrapped(getattr(self.__module, name))


_signature = functools.cache(inspect.signature)


def _rebound(function: types.FunctionType, wrap: Callable[[Any], Any]) -> types.FunctionType:
    """A copy, in which each global, captured variable and default is wrapped."""
    own, codes = function.__globals__, [function.__code__]
    for code in codes:  # which grows
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    scope = {name: wrap(own[name]) for code in codes for name in code.co_names if name in own}
    cells = tuple(types.CellType(wrap(cell.cell_contents)) for cell in function.__closure__ or ())
    defaults = tuple(map(wrap, function.__defaults__ or ()))
    copy = types.FunctionType(function.__code__, scope, function.__name__, defaults, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
