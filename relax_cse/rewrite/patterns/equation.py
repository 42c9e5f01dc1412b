"""A pattern, its side condition and its replacement, as a function that the driver can try."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tvm import relax

from relax_cse.ir import ffi
from relax_cse.ir.graph import Node, form
from relax_cse.ops.facts import ops_where
from relax_cse.rewrite.graph import NoMatch, RuleGraph
from relax_cse.rewrite.patterns import terms
from relax_cse.rewrite.patterns.matching import Bindings, match_value, spellings
from relax_cse.rewrite.patterns.terms import Apply, Field, Group, Number, Term
from relax_cse.rewrite.patterns.tracing import traced, traced_result
from relax_cse.sizes.arithmetic import equal

# What may hold one value throughout.
UNIFORM = ["literal", *ops_where(lambda facts: facts.spreads is not None or facts.fill is not None)]

_MAX_USERS = 16  # of each value, in the search for further results, which keeps the cost linear
_MAX_PULLED = 4  # levels of calls that are made earlier for the sake of a later result
_CONDITION = 10  # how far a match has got when only its condition fails


class Several(NamedTuple):
    """New values for several bindings at once, in program order. The first is the site."""

    values: dict[Node, relax.Expr]


class Equation:
    def __init__(
        self,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        where: Callable[..., object] | None,
    ) -> None:
        self.roots: tuple[Apply | Field, ...] = traced(pattern)  # type: ignore[assignment]
        names = terms.variable_names(*self.roots)
        self._replacement = _ByName(replacement, "the replacement", names)
        self._where = None if where is None else _ByName(where, "where=", names)
        self.ops = frozenset(op for root in self.roots for op in spellings(root))
        self.of = _operand_ops(self.roots[0]) if len(self.roots) == 1 else frozenset()

    def __call__(self, call: relax.Expr, graph: RuleGraph) -> "relax.Expr | Several | None":
        results = (self.result(*match, call, graph) for match in self.matches(call, graph))
        return next((result for result in results if result is not None), None)

    def result(
        self, found: Bindings, sites: list[Node], call: relax.Expr, graph: RuleGraph
    ) -> "relax.Expr | Several | None":
        """What the rule's own code makes of one match."""
        if self._where is not None and not self._where(found, call, graph):
            graph.note(lambda: "its condition, where=, is false", _CONDITION)
            return None
        if any(_has_zero(found.get(name)) for name in self._replacement.names):
            graph.note(
                lambda: "a shape has a size of 0, which `op.reshape` would misread", _CONDITION
            )
            return None
        if len(sites) > 1:
            found = {name: _pulled_ahead(graph, value) for name, value in found.items()}
        result = self._replacement(found, call, graph)
        if result is None:
            graph.note(lambda: "its replacement returns None", _CONDITION)
            return None
        return result if len(sites) == 1 else _several(sites, result)

    @functools.cached_property
    def text(self) -> str:
        """The right side shows only if it can be worked out from the variables alone."""
        left = ", ".join(map(terms.text, self.roots))
        names = terms.variable_names(*self.roots)
        try:
            right = traced_result(self._replacement.function, names)
        except Exception:  # it is the user's code, on values that it does not expect
            right = "..."
        return f"{left} = {right}" + (", on a condition" if self._where else "")

    def matches(self, call: relax.Expr, graph: RuleGraph) -> Iterator[tuple[Bindings, list[Node]]]:
        """The site is the first of the results in the program, and may be any in the pattern."""
        if len(self.roots) == 1:
            for found in match_value(graph, self.roots[0], call, {}):
                yield found, [graph.site]
            return
        for place, root in enumerate(self.roots):
            if form(graph.draft.value(graph.site)) in spellings(root):
                for found in match_value(graph, root, call, {}):
                    yield from self._further(graph, found, {place: graph.site})

    def _further(
        self, graph: RuleGraph, found: Bindings, sites: dict[int, Node]
    ) -> Iterator[tuple[Bindings, list[Node]]]:
        left = [place for place in range(len(self.roots)) if place not in sites]
        if not left:
            yield found, [sites[place] for place in sorted(sites)]
            return
        root = self.roots[left[0]]
        for node in _later_users(graph, root, found):
            value = None if node in sites.values() else graph.producer(node.var, *spellings(root))
            for more in () if value is None else match_value(graph, root, value, found):
                yield from self._further(graph, more, sites | {left[0]: node})
        graph.note(lambda: f"no later binding is `{terms.text(root)}`", 3)


class _ByName:
    """A function that is given what it names, of a match's variables, `graph` and `call`."""

    def __init__(self, function: Callable[..., Any], role: str, variables: list[str]) -> None:
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        known = {*variables, "graph", "call"}
        self.names = [each.name for each in parameters if each.name in known]
        for each in parameters:
            if each.kind is each.VAR_KEYWORD:
                self.names += variables
            elif each.name not in known and each.default is each.empty:
                listed = ", ".join(variables)
                raise TypeError(f"{role} takes `{each.name}`, but the variables are {listed}")

    def __call__(self, found: Bindings, call: relax.Expr, graph: RuleGraph) -> Any:
        known = {"graph": graph, "call": call, **found}
        return self.function(**{name: known[name] for name in self.names})


def _has_zero(value: object) -> bool:
    return isinstance(value, relax.ShapeExpr) and any(equal(size, 0) for size in value.values)


def _operand_ops(root: Apply | Field) -> frozenset[str]:
    """Ops of which one must make an operand, so that the driver can skip most calls."""
    operands = (root.whole,) if isinstance(root, Field) else root.operands
    for operand in operands:
        if isinstance(operand, Apply | Field):
            return frozenset(spellings(operand))
    # A branch may know a boolean that is no constant.
    has_number = any(type(x) is Number and type(x.value) is not bool for x in operands)
    return frozenset(UNIFORM if has_number else ())


def _later_users(graph: RuleGraph, root: Term, found: Bindings) -> list[Node]:
    """The bindings that are sure to run after the site, and are near enough to a variable."""
    shared = (found[name] for name in terms.variable_names(root) if name in found)
    level = [node for x in shared if isinstance(x, relax.Var) and (node := graph.draft.node(x))]
    near: dict[Node, None] = {}
    for _ in range(sum(isinstance(x, Apply | Field | Group) for x in terms.subterms(root))):
        users = (itertools.islice(graph.draft.users(node), _MAX_USERS) for node in level)
        level = [*dict.fromkeys(itertools.chain(*users))][: 4 * _MAX_USERS]
        near |= dict.fromkeys(level)
    site = graph.site
    later = (x for x in near if x.position > site.position and x.scope.body is site.scope.body)
    usable = (
        node for node in later if node.binding is not None and graph.draft.definition(node) is node
    )
    return sorted(usable, key=lambda node: node.position)


def _pulled_ahead(graph: RuleGraph, value: Any, depth: int = _MAX_PULLED) -> Any:
    """`value`, or if it is defined after the site, the calls that would make it there."""
    position = graph.position(value) if isinstance(value, relax.Var) else None
    if position is None or position <= graph.site.position:
        return value
    if not depth or (call := graph.producer(value)) is None:
        raise NoMatch(f"`{value.name}` is defined only after the first of the results")
    args = [_pulled_ahead(graph, arg, depth - 1) for arg in call.args]
    return ffi.make_call(call.ty, call.op, args, call.attrs, call.ty_args, call.span)


def _several(sites: list[Node], result: Any) -> Several:
    if isinstance(result, relax.Tuple):
        result = [*result.fields]
    elif isinstance(result, relax.Call):  # such as a split
        result = [relax.TupleGetItem(result, index) for index in range(len(sites))]
    if not isinstance(result, tuple | list) or len(result) != len(sites):
        raise TypeError(f"its pattern has {len(sites)} results, so it must return as many")
    return Several(dict(sorted(zip(sites, result, strict=True), key=lambda x: x[0].position)))
