"""A `RuleGraph` that keeps each question to which a rule got no for an answer."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tvm import relax

from relax_cse.ir.graph import PARAM, form
from relax_cse.rewrite.context import Context
from relax_cse.rewrite.graph import RuleGraph
from relax_cse.rewrite.names import described


class Miss(NamedTuple):
    question: str  # the name of the method
    operands: tuple[relax.Expr, ...]
    ops: tuple[str, ...] = ()


class WatchedGraph(RuleGraph):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.misses: list[Miss] = []
        self.notes: list[tuple[int, str]] = []  # each after how far the rule had got

    def note(self, reason: Callable[[], str], progress: int = 0) -> None:
        self.notes.append((progress, reason()))

    def producer(self, expr: relax.Expr, *ops: str) -> relax.Expr | None:
        if (found := super().producer(expr, *ops)) is None:
            self._missed(Miss("producer", (expr,), ops), self._origin(expr, ops))
        return found

    def siblings(self, expr: relax.Expr, *ops: str) -> Iterator[tuple[relax.Var, relax.Call]]:
        if not (found := [*super().siblings(expr, *ops)]):
            reason = f"{described(expr)} has no earlier user that is {_listed(ops)}"
            self._missed(Miss("siblings", (expr,), ops), reason)
        return iter(found)

    def same(self, left: relax.Expr, right: relax.Expr) -> bool:
        if not (found := super().same(left, right)):
            reason = f"{described(left)} and {described(right)} are not one value"
            self._missed(Miss("same", (left, right)), reason)
        return found

    def constant(self, expr: relax.Expr) -> Any:
        if (found := super().constant(expr)) is None:
            self._missed(Miss("constant", (expr,)), f"{described(expr)} is no constant")
        return found

    def uniform(self, expr: relax.Expr) -> Any:
        if (found := super().uniform(expr)) is None:
            reason = f"{described(expr)} is not known to hold one number"
            self._missed(Miss("uniform", (expr,)), reason)
        return found

    def user_count(self, expr: relax.Expr) -> int:
        if (found := super().user_count(expr)) > 1:
            self._missed(Miss("user_count", (expr,)), f"{described(expr)} has {found} users")
        return found

    def _missed(self, miss: Miss, reason: str) -> None:
        self.misses.append(miss)
        self.notes.append((0, reason))

    def _origin(self, expr: relax.Expr, ops: tuple[str, ...]) -> str:
        subject, node = described(expr), self.draft.node(expr)
        if node is None:
            return f"{subject} is given where {_listed(ops)} is wanted"
        value = self.draft.value(self.draft.definition(node))
        if value.kind is PARAM:
            return f"{subject} is a parameter, and not {_listed(ops)}"
        if form(value) in ops or (not ops and value.op):
            return f"{subject} has an effect, or lies in another function or behind a cast"
        return f"{subject} is made by `{form(value)}`, and is not {_listed(ops)}"


def _listed(ops: tuple[str, ...]) -> str:
    names = [f"`{op}`" for op in sorted(ops)]
    if len(names) > 3:
        return f"a call of one of {len(names)} ops such as {names[0]}"
    return f"a call of {' or '.join(names)}" if names else "a call"
