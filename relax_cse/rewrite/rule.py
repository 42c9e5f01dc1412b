"""A rule says what equals what. Whether it is safe to use that is not its concern."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from tvm import relax
from tvm.relax import dpl

from relax_cse.ir.graph import FORMS, form
from relax_cse.ops.names import check_op
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.patterns.dataflow import DataflowRewrite
from relax_cse.rewrite.patterns.equation import Equation
from relax_cse.support.arguments import flag

Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Rule:
    """What `rule` makes of a function. One with no `ops` is a step over a whole module."""

    name: str
    summary: str
    ops: frozenset[str]
    of: frozenset[str]
    fast_math: bool
    function: Function
    """It takes a call and a `RuleGraph`, or for a step, a `Sweep`."""
    equations: tuple[Equation, ...] = ()
    examples: tuple[Function, ...] = ()
    """Patterns from which `check_rule` makes instances, where it would find none by itself."""
    is_built_in: bool = False

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    @property
    def equation(self) -> str:
        """The first paragraph of its docstring, or else its equations."""
        return self.summary or "; ".join(each.text for each in self.equations)

    @functools.cached_property
    def cases(self) -> list["Rule"]:
        """What the driver files by op: each equation as a rule of this name."""
        own = [replace(self, ops=x.ops, of=x.of, function=x) for x in self.equations]
        return own or [self]


def rule(
    *patterns: str | Function | dpl.DFPattern,
    where: Function | None = None,
    of: str | Iterable[str] = (),
    fast_math: bool = False,
    examples: Iterable[Function] = (),
) -> Callable[[Function], Rule]:
    """Make a rule of a function that gives what a matched value equals, or None.

    Args:
        patterns: One of three kinds, which says what the function takes.
            Functions of variables, written with `relax.op`: any of those variables by name, and
            `graph` and `call` if it wants them.
            A `relax.dpl` pattern: `(expr, matches)`, as for TVM's `rewrite_call`.
            Names of ops: `(call, graph)`.
        where: For the first kind, a condition, which takes its arguments in the same way.
        of: For the last kind, show it only calls with an operand that one of these ops makes.
        fast_math: Whether it may change the bits of floats, and so must be asked for.
        examples: Functions like the first kind, on instances of which `check_rule` also tries it.
    """
    flag("fast_math", fast_math)
    inner = frozenset([of] if isinstance(of, str) else of)
    is_dataflow = len(patterns) == 1 and isinstance(patterns[0], dpl.DFPattern)
    are_names = all(isinstance(each, str) for each in patterns)
    are_functions = not is_dataflow and all(map(_is_pattern, patterns))
    if not patterns or not (is_dataflow or are_names or are_functions):
        raise TypeError(
            'a rule needs the names of ops, as in @rule("relax.abs"), or a pattern, as in '
            "@rule(lambda x: op.abs(op.abs(x)))"
        )
    if (where is not None and not are_functions) or (inner and not are_names):
        raise TypeError("where= goes with a pattern that is a function, and of= with names of ops")
    for name in sorted({*patterns, *inner} - {*FORMS.values()}) if are_names else ():  # type: ignore[type-var]
        check_op(str(name))

    def decorate(function: Function) -> Rule:
        made = replace(_named_after(function, fast_math), examples=tuple(examples))
        if are_names:
            return replace(made, ops=frozenset(map(str, patterns)), of=inner)
        if is_dataflow:
            rewrite = DataflowRewrite(patterns[0], function)
            return replace(made, ops=rewrite.ops, function=rewrite)
        return _with_equations(made, [Equation(each, function, where) for each in patterns])  # type: ignore[arg-type]

    return decorate


def family(name: str, summary: str, *rules: Rule) -> Rule:
    """One rule of the equations of several, which are tried in order."""
    first = replace(rules[0], name=name, summary=summary)
    return _with_equations(first, [equation for each in rules for equation in each.equations])


def step(function: Callable[..., None], fast_math: bool = False) -> Rule:
    """A rule that is no pattern, such as merging duplicates. It is given the whole `Sweep`."""
    return _named_after(function, fast_math)


def checked(given: Iterable[Rule]) -> list[Rule]:
    rules = [*given] if isinstance(given, Iterable) else [None]
    if not all(isinstance(each, Rule) for each in rules):
        raise TypeError(f"rules must be a list of what @relax_cse.rule(...) makes, not {given!r}")
    return rules


def _is_pattern(given: object) -> bool:
    """One that takes `graph` is a rule's own function, under a decorator with no arguments."""
    return callable(given) and "graph" not in inspect.signature(given).parameters


def _named_after(function: Function, fast_math: bool) -> Rule:
    summary = " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
    name = getattr(function, "__name__", repr(function))
    is_ours = (getattr(function, "__module__", "") or "").startswith("relax_cse.")
    return Rule(name, summary, frozenset(), frozenset(), fast_math, function, is_built_in=is_ours)


def _with_equations(made: Rule, equations: list[Equation]) -> Rule:
    def first_to_apply(call: relax.Expr, graph: RuleGraph) -> Any:
        op = form(graph.draft.value(graph.site))
        results = (equation(call, graph) for equation in equations if op in equation.ops)
        return next((result for result in results if result is not None), None)

    ops = frozenset(op for equation in equations for op in equation.ops)
    return replace(made, ops=ops, function=first_to_apply, equations=tuple(equations))
