"""Says, for each binding that a rule is about, what keeps the rule from rewriting it."""

import linecache
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import tvm

from relax_cse.analysis.module import analyse
from relax_cse.ir.graph import Boundary, Node, form
from relax_cse.ops.reasons import Reason
from relax_cse.rewrite.context import Context
from relax_cse.rewrite.decisions import Decision, Verdict, decision_of
from relax_cse.rewrite.graph import NoMatch
from relax_cse.rewrite.names import described
from relax_cse.rewrite.replacement import Refusal, Replacer
from relax_cse.rewrite.rewriter import Options, Rewriter, limited
from relax_cse.rewrite.rule import Rule, checked
from relax_cse.rewrite.watching import WatchedGraph

_MOST_REASONS = 3


class Refusals(list[Decision]):
    def __str__(self) -> str:
        return "\n".join(f"{each.function}: {each}" for each in self)


def why_not(rule: Rule, mod: tvm.IRModule, *, separate_outputs: bool = True) -> Refusals:
    """A `Decision` for each call of the rule's root op that it would not rewrite as `mod` stands.

    Its `reason` is `Reason.NO_MATCH`, or the one for which the engine holds the rewrite back.
    """
    checked([rule])
    if not isinstance(mod, tvm.IRModule):
        raise TypeError(f"expected a tvm.IRModule, not {type(mod).__name__}")
    if not rule.ops:
        raise ValueError(f"`{rule.name}` is a step over a whole module. `explain` has its reasons")
    analysis, found = analyse(mod, frozenset()), Refusals()
    options = Options(separate_outputs=separate_outputs, fast_math=rule.fast_math)
    for _, graph in sorted(analysis.program.graphs.items()):
        context = Context(Rewriter(graph, analysis, options, rule.name))
        for site in sites(context, rule):
            with limited(0):  # so the rewrite is checked, and not made
                found += filter(None, [_refusal(rule, context, site)])
    return found


def sites(context: Context, rule: Rule) -> Iterator[Node]:
    """Takes `context` to each binding of one of the rule's ops in turn."""
    for step in context.rewriter.graph.steps:
        if isinstance(step, Boundary):
            context.conditions.cross(step)
        elif form(step) in rule.ops and step.binding is not None:
            context.site = step
            context.seen.clear()
            yield step


def _refusal(rule: Rule, context: Context, site: Node) -> Decision | None:
    function, graph = context.rewriter.graph.name, WatchedGraph(context)

    def no_match(why: str) -> Decision:
        decision = decision_of("", function, Verdict(site, rule=rule.name))
        words = f"{described(site.var)} does not match the rule `{rule.name}`: {why}"
        return replace(decision, reason=Reason.NO_MATCH, explanation=words)

    if site.scope.sealed:
        return no_match("its function is Primitive, Composite, Codegen or exempt")
    if not context.rewriter.is_open(site):
        return no_match("it has an effect, or joins a boolean to a number")
    try:
        result, last_line = _traced(lambda: rule(site.expr, graph), rule)
    except NoMatch as error:
        return no_match(str(error))
    if result is None:
        return no_match(_furthest(graph.notes) + last_line)
    outcome = Replacer(context).replace(site, result)
    if isinstance(outcome, Refusal):
        return decision_of("", function, Verdict(site, None, outcome.obstacle, rule.name))
    is_unchanged = isinstance(result, tvm.ir.Expr) and result.same_as(site.expr)
    return no_match("it returns the call as it is") if is_unchanged else None


def _furthest(notes: list[tuple[int, str]]) -> str:
    best = max((progress for progress, _ in notes), default=0)
    reasons = [*dict.fromkeys(text for progress, text in notes if progress == best)]
    return "; ".join(reasons[-_MOST_REASONS:]) or "a test of its own fails"


def _traced(attempt: Callable[[], Any], rule: Rule) -> tuple[Any, str]:
    """The result, and the last test in a rule's own function, if that is where it gives up."""
    code, lines = getattr(rule.function, "__code__", None), list[int]()
    if code is None or rule.equations:
        return attempt(), ""

    def on_line(frame: types.FrameType, event: str, _: object) -> Any:
        if event == "line":
            lines.append(frame.f_lineno)
        return on_line if frame.f_code is code else None

    outer = sys.gettrace()  # of this thread alone
    sys.settrace(on_line)
    try:
        result = attempt()
    finally:
        sys.settrace(outer)
    texts = ((line, linecache.getline(code.co_filename, line).strip()) for line in reversed(lines))
    line, text = next((each for each in texts if "if " in each[1] or "for " in each[1]), (0, ""))
    return result, f" (line {line}: {text})" if text else ""
