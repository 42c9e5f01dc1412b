"""A rule says what equals what. Whether it is safe to use that is not its concern."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from relax_cse.ir.graph import CALL, FIELD, IF, LITERAL, TUPLE, Node
from relax_cse.ops.names import check_op
from relax_cse.support.arguments import flag

# What stands for the name of an op, where a value is no call of one.
_FORMS = {IF: "if", FIELD: "field", TUPLE: "tuple", CALL: "call", LITERAL: "literal"}


def form(node: Node) -> str | None:
    return node.op or _FORMS.get(node.kind)


@dataclass(frozen=True, eq=False)
class Rule:
    """What `rule` makes of a function. One with no `ops` is a step over a whole module."""

    name: str
    equation: str
    ops: frozenset[str]
    of: frozenset[str]
    fast_math: bool
    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def rule(
    *ops: str, of: str | Iterable[str] = (), fast_math: bool = False
) -> Callable[[Callable[..., Any]], Rule]:
    """Make a rule of `function(call, graph)`, which returns what `call` equals, or None.

    Args:
        ops: The names of the ops whose calls it is shown.
        of: Show it only those with an operand that one of these ops makes, which saves time.
        fast_math: Whether it may change the bits of floats, and so must be asked for.
    """
    if not ops or not all(isinstance(op, str) for op in ops):
        raise TypeError('a rule needs the names of ops, as in @rule("relax.abs")')
    inner = frozenset([of] if isinstance(of, str) else of)
    for name in sorted({*ops, *inner} - {*_FORMS.values()}):
        check_op(name)
    flag("fast_math", fast_math)
    return functools.partial(_made, frozenset(ops), inner, fast_math)


def step(function: Callable[..., None], fast_math: bool = False) -> Rule:
    """A rule that is no pattern, such as merging duplicates. It is given the whole `Sweep`."""
    return _made(frozenset(), frozenset(), fast_math, function)


def checked(given: Iterable[Rule]) -> list[Rule]:
    rules = [*given] if isinstance(given, Iterable) else [None]
    if not all(isinstance(each, Rule) for each in rules):
        raise TypeError(f"rules must be a list of what @relax_cse.rule(...) makes, not {given!r}")
    return rules


def _made(
    ops: frozenset[str], of: frozenset[str], fast_math: bool, function: Callable[..., Any]
) -> Rule:
    equation = " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
    return Rule(
        getattr(function, "__name__", repr(function)), equation, ops, of, fast_math, function
    )
