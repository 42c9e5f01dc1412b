"""A pattern, as data that the matcher, the checker and the prover all read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import tvm
from tvm import relax


@dataclass(frozen=True)
class Variable:
    """Any operand or attribute. A name that is used twice stands for one value."""

    name: str


@dataclass(frozen=True)
class Number:
    """A scalar, or a tensor of any dtype with this in every element, that broadcasts nothing."""

    value: bool | int | float


@dataclass(frozen=True, eq=False)
class Literal:
    """A constant, or any other inline value, which must be just this."""

    expr: relax.Expr


@dataclass(frozen=True, eq=False)
class Group:
    """A tuple, or a shape."""

    parts: tuple["Term", ...]
    is_shape: bool = False


@dataclass(frozen=True, eq=False)
class Field:
    whole: "Term"
    index: int


@dataclass(frozen=True, eq=False)
class Apply:
    op: str
    operands: tuple["Term", ...]
    attrs: tvm.ir.Attrs | None
    # The fields of `attrs` that hold variables: each is one, or a list of them and of plain values.
    open_fields: Mapping[str, Any]


Term: TypeAlias = Variable | Number | Literal | Group | Field | Apply


def subterms(term: Term) -> Iterator[Term]:
    """`term` and all within it, operands first."""
    match term:
        case Apply():
            for operand in term.operands:
                yield from subterms(operand)
            for value in term.open_fields.values():
                yield from variables_in(value)
        case Group():
            for part in term.parts:
                yield from subterms(part)
        case Field():
            yield from subterms(term.whole)
    yield term


def variables_in(attribute: Any) -> Iterator[Variable]:
    if isinstance(attribute, Variable):
        yield attribute
    elif isinstance(attribute, list):
        for item in attribute:
            yield from variables_in(item)


def variable_names(*terms: Term) -> list[str]:
    found = (each for term in terms for each in subterms(term) if isinstance(each, Variable))
    return [*dict.fromkeys(each.name for each in found)]


def text(term: Any) -> str:
    """As it might be written, without the attributes that are fixed."""
    match term:
        case Variable():
            return term.name
        case Number():
            return str(term.value)
        case Literal():
            tensor: Any = getattr(term.expr, "value", None)
            return str(tensor.numpy().tolist() if hasattr(tensor, "numpy") else term.expr)
        case Group():
            return f"({', '.join(map(text, term.parts))})"
        case Field():
            return f"{text(term.whole)}[{term.index}]"
        case Apply():
            parts = (*term.operands, *term.open_fields.values())
            return f"{term.op.rpartition('.')[2]}({', '.join(map(text, parts))})"
        case list():
            return f"[{', '.join(map(text, term))}]"
    return str(term)
