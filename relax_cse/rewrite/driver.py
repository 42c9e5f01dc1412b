"""The one driver: it tries pattern rules on each binding, and hands results to `Replacer`."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tvm import relax

from relax_cse.ir.graph import Boundary, Node, form
from relax_cse.ops.reasons import Reason
from relax_cse.rewrite.context import Context
from relax_cse.rewrite.graph import NoMatch, RuleGraph
from relax_cse.rewrite.names import owner_of
from relax_cse.rewrite.replacement import Outcome, Refusal, Replacer
from relax_cse.rewrite.rewriter import Rewriter
from relax_cse.rewrite.rule import Rule
from relax_cse.support import trampoline
from relax_cse.support.trampoline import Recursive

# A chain of rewrites may run through a whole function. One that is longer by this much never ends.
PATIENCE = 64


class RuleError(Exception):
    """`Recipe` makes a `PassError` of it, so the message reads on from the name of a pass."""


class Matcher:
    """Tries patterns on the bindings of one function, and at once on all that they make."""

    def __init__(self, rewriter: Rewriter, rules: Iterable[Rule]) -> None:
        self._rewriter = rewriter
        self._rules: dict[str | None, list[Rule]] = defaultdict(list)
        for case in (case for rule in rules for case in rule.cases):
            for op in case.ops:
                self._rules[op].append(case)
        self._chosen: dict[Any, list[Rule]] = {}  # by op, and those of its operands
        self._context = Context(rewriter)
        self.graph = RuleGraph(self._context)
        self._replacer = Replacer(self._context)

    def run(self) -> None:
        rules = self._rules
        for step in self._rewriter.graph.steps:
            if type(step) is Boundary:
                self._context.conditions.cross(step)
            elif form(step) in rules:  # type: ignore[arg-type]
                self.visit(step)  # type: ignore[arg-type]

    def visit(self, node: Node) -> None:
        if new := self._match(node):
            inserted = self._rewriter.edits.inserted.setdefault(node, [])
            trampoline.run(self._follow(node, new, inserted, 0))

    def _follow(
        self, site: Node, new: list[Node], inserted: list[Node], depth: int
    ) -> Recursive[None]:
        if depth > PATIENCE + self._rewriter.graph.size:
            recent = (each for each in self._rewriter.verdicts[-PATIENCE:] if not each.obstacle)
            raise never_settling(each.rule for each in recent)
        for node in new:
            if more := self._match(node):
                yield self._follow(node, more, inserted, depth + 1)
            if node is not site:
                inserted.append(node)

    def _match(self, node: Node) -> list[Node] | None:
        """The nodes that have come of the first rule to apply. Of refusals, the first is kept."""
        context, rewriter = self._context, self._rewriter
        if (op := form(context.draft.value(node))) not in self._rules or node.origin:
            return None
        key = op, frozenset(context.draft.operand_forms(node))
        if (rules := self._chosen.get(key)) is None:
            rules = self._chosen[key] = [r for r in self._rules[op] if not r.of or r.of & key[1]]
        if not rules or not rewriter.is_open(node):
            return None
        context.site, expr = node, context.draft.expr(node)
        first: tuple[Rule, Refusal] | None = None
        for rule in rules:
            # A rule is first shown all, to find what a write holds back, and then only the rest.
            for hides_clobbered in False, True:
                context.hides_clobbered = hides_clobbered
                found = self._try(rule, node, expr)
                if found is None:
                    break
                if not isinstance(found, Refusal):
                    return found
                first = first or (rule, found)
                if found.obstacle.reason not in (Reason.OPERAND_WRITTEN, Reason.KILLED):
                    break
        if first:
            rule, refusal = first
            rewriter.rule = rule.name
            rewriter.refuse(node, refusal.earlier, refusal.obstacle)
        return None

    def _try(self, rule: Rule, node: Node, expr: relax.Expr) -> Outcome:
        self._context.seen.clear()
        try:
            result = rule.function(expr, self.graph)
            self._rewriter.rule = rule.name
            return None if result is None else self._replacer.replace(node, result)
        except NoMatch:
            return None
        except Exception as error:
            place = f"`{owner_of(node.var.name)}` in `{self._rewriter.graph.name}`"
            problem = f"{type(error).__name__}: {str(error).strip()}"
            raise RuleError(f"failed: rule `{rule.name}`, on {place}: {problem}") from error


def never_settling(rules: Iterable[str]) -> RuleError:
    names = ", ".join(f"`{name}`" for name in sorted({*rules}))
    return RuleError(f"never settles: these rules go on matching what they have made: {names}")
