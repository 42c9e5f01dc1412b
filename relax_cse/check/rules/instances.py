"""Makes a small, well-typed function of a pattern. A `Source` makes each choice on the way."""

import abc
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tvm
from tvm import relax, tirx

from relax_cse.analysis import types
from relax_cse.check.rules import domains
from relax_cse.check.rules.domains import Unbounded
from relax_cse.check.rules.elementwise import Array
from relax_cse.ir import ffi
from relax_cse.ops.facts import facts_of
from relax_cse.rewrite.patterns.attributes import plain
from relax_cse.rewrite.patterns.terms import Apply, Field, Group, Literal, Number, Term, Variable
from relax_cse.sizes.arithmetic import Size, simplified

T = TypeVar("T")

_SLICE = "relax.strided_slice"


class IllTyped(Exception):
    """The choices so far make no program."""


class Place(NamedTuple):
    """Where an operand goes."""

    op: str
    position: int
    role: str  # TVM's name for it, such as "shape" or "indices"
    beside: tvm.ir.Type | None  # the type of an operand of the same call, if there is one yet

    @property
    def shape(self) -> list[Size] | None:
        sizes = None if self.beside is None else types.extents(self.beside)
        return None if sizes is None else [*map(simplified, sizes)]


class Source(abc.ABC):
    @abc.abstractmethod
    def choose(self, options: Sequence[T]) -> T:
        """Raises `IllTyped` if there are none."""

    @abc.abstractmethod
    def dtype(self, place: Place) -> str: ...

    @abc.abstractmethod
    def shape(self, place: Place) -> list[Size]:
        """That of a tensor, or if the operand is a shape, its value."""

    def constant(self, name: str, place: Place, shape: list[Size], dtype: str) -> Array | None:
        """The value of a variable, if it is to be no parameter."""
        return None


class Instance(NamedTuple):
    mod: tvm.IRModule
    names: dict[int, str]  # by the handle of each tensor, the pattern's variable for it
    index_limits: dict[str, int]  # for the parameters that are indices


def instance(roots: Sequence[Term], source: Source) -> Instance:
    return _Maker(source).made(roots)


class _Maker:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._builder = relax.BlockBuilder()
        self._values: dict[str, Any] = {}
        self._params: list[relax.Var] = []
        self._bindings: list[relax.VarBinding] = []
        self._limits: dict[str, int] = {}
        self._made: dict[int, relax.Expr] = {}  # by the identity of each term, which may be shared

    def made(self, roots: Sequence[Term]) -> Instance:
        results = [self._expr(root, Place("", 0, "", None)) for root in roots]
        result = results[0] if len(results) == 1 else self._bound(relax.Tuple(results))
        body = ffi.typed(relax.SeqExpr([relax.BindingBlock(self._bindings)], result), result.ty)
        function = relax.Function(self._params, body, result.ty).with_attr("global_symbol", "main")
        names = {
            ffi.handle(x): name for name, x in self._values.items() if isinstance(x, relax.Expr)
        }
        return Instance(tvm.IRModule({"main": function}), names, self._limits)

    def _expr(self, term: Term, place: Place) -> relax.Expr:
        match term:
            case Variable():
                if term.name not in self._values:
                    self._values[term.name] = self._variable(term.name, place)
                return _as_operand(self._values[term.name])
            case Number():
                return self._number(term.value, place)
            case Literal():
                is_constant = isinstance(term.expr, tvm.ir.GenericConst)
                return self._inline_or_bound(term.expr) if is_constant else term.expr
            case Group():
                parts = self._operands(term.parts, [place] * len(term.parts), is_group=True)
                return relax.ShapeExpr(parts) if term.is_shape else relax.Tuple(parts)
            case Field():
                return self._bound(relax.TupleGetItem(self._expr(term.whole, place), term.index))
        if id(term) not in self._made:
            self._made[id(term)] = self._call(term)
        return self._made[id(term)]

    def _call(self, term: Apply) -> relax.Var:
        op = tvm.ir.Op.get(term.op)
        roles = [str(each.name) for each in op.arguments] + [""] * len(term.operands)
        places = [Place(term.op, at, roles[at], None) for at in range(len(term.operands))]
        args, attrs = self._operands(term.operands, places), term.attrs
        if args and not domains.has_kernel(term.op, types.dtype_of(args[0].ty)):
            raise IllTyped
        if term.open_fields:
            first = args[0].ty.fields[0] if isinstance(args[0].ty, tvm.ir.TupleType) else args[0].ty
            shape = types.extents(first) or [None] * getattr(first, "ndim", 0)
            fields = {name: self._field(term, name, shape) for name in term.open_fields}
            try:
                attrs = ffi.with_fields(attrs, **fields)
            except (TypeError, ValueError, RuntimeError):
                raise IllTyped from None
        return self._bound(relax.Call(op, args, attrs))

    def _operands(
        self, terms: Sequence[Term], places: list[Place], is_group: bool = False
    ) -> list[relax.Expr]:
        """Those whose types are settled come first, so that the others can be made to fit."""

        def freedom(at: int) -> int:
            term = terms[at]
            is_new = isinstance(term, Variable) and term.name not in self._values
            is_settled = not is_new and not isinstance(term, Number | Literal | Group)
            return 0 if is_settled else 2 if isinstance(term, Number) else 1

        made: dict[int, relax.Expr] = {}
        beside = places[0].beside if places else None
        for at in sorted(range(len(terms)), key=freedom):
            place = places[at]._replace(beside=beside)
            made[at] = self._expr(
                terms[at],
                place._replace(role="size") if is_group and self._holds_sizes(place) else place,
            )
            is_data = isinstance(made[at].ty, relax.TensorType) and place.role != "condition"
            beside = made[at].ty if beside is None and is_data else beside
        return [made[at] for at in range(len(terms))]

    def _holds_sizes(self, place: Place) -> bool:
        return place.role == "shape" or (place.op == _SLICE and place.position > 0)

    def _variable(self, name: str, place: Place) -> Any:
        source = self._source
        if self._holds_sizes(place) and place.role != "size":
            return (
                relax.ShapeExpr(source.shape(place))
                if place.role == "shape"
                else [self._size(place)]
            )
        if place.role == "size":
            return self._size(place)
        if place.role in ("min", "max"):
            return source.choose(Unbounded([0.0, 1.0, -1.0, 6.0]))
        if place.role == "tensors" and place.position == 0 and name.endswith("tensors"):
            parts = [Variable(f"{name}_{at}") for at in range(source.choose(Unbounded([2, 1, 3])))]
            return self._expr(Group(tuple(parts)), place._replace(role=""))
        dtype = {"condition": "bool", "indices": "int64"}.get(place.role) or source.dtype(place)
        shape = source.shape(place)
        if place.role == "indices":
            self._limits[name] = min(
                [x for x in place.shape or () if isinstance(x, int)], default=1
            )
        if (array := source.constant(name, place, shape, dtype)) is not None:
            return self._inline_or_bound(relax.const(tvm.runtime.tensor(array)))
        self._params.append(relax.Var(name, relax.TensorType(shape, dtype)))
        return self._params[-1]

    def _size(self, place: Place) -> Size:
        if place.op != _SLICE:
            return self._source.choose(Unbounded([1, 2, 3, 4, 6]))
        if place.position == 1:
            return self._source.choose(range(getattr(place.beside, "ndim", 0)))
        options = {2: [0, 0, 1, 2, -1], 3: [1, 2, 3, 9, -1], 4: [1, 1, 1, 2]}[place.position]
        return self._source.choose(Unbounded(options))

    def _number(self, value: float, place: Place) -> relax.Expr:
        if place.role in ("size", "min", "max") or self._holds_sizes(place):
            return relax.prim_value(value)
        dtype = "bool" if place.role == "condition" else self._source.dtype(place)
        if "float" not in dtype and not (math.isfinite(value) and value == int(value)):
            raise IllTyped
        shape = self._source.shape(place) if facts_of(place.op).mixes_rows else []
        if not all(isinstance(size, int) for size in shape):
            raise IllTyped
        array = np.full(shape, value).astype(dtype)
        return self._inline_or_bound(relax.const(tvm.runtime.tensor(array)))

    def _field(self, term: Apply, field: str, shape: list[Any]) -> Any:
        usual = plain(getattr(term.attrs, field))

        def filled(part: Any, is_item: bool) -> Any:
            if isinstance(part, list):
                return [filled(item, True) for item in part]
            if not isinstance(part, Variable):
                return part
            if part.name not in self._values:
                whole = domains.attribute_values(term.op, field, usual, shape)
                items = range(len(shape)) if field in ("axis", "axes") else Unbounded([0, 1, 2])
                self._values[part.name] = self._source.choose(items if is_item else whole)
            return self._values[part.name]

        value = filled(term.open_fields[field], False)
        if field == "indices_or_sections":
            boxed = [tirx.IntImm("int64", each) for each in np.ravel(value).tolist()]
            return boxed if isinstance(value, list) else boxed[0]
        return value

    def _inline_or_bound(self, constant: relax.Expr) -> relax.Expr:
        """Lowering treats the two differently."""
        return self._bound(constant) if self._source.choose([True, False]) else constant

    def _bound(self, value: relax.Expr) -> relax.Var:
        try:
            value = self._builder.normalize(value)
        except Exception:  # TVM raises errors of many classes
            raise IllTyped from None
        var = relax.Var(f"v{len(self._bindings)}", value.ty)
        self._bindings.append(relax.VarBinding(var, value))
        return var


def _as_operand(value: Any) -> relax.Expr:
    if isinstance(value, list):
        return relax.Tuple([*map(relax.prim_value, value)])
    return value if isinstance(value, relax.Expr) else relax.prim_value(value)
