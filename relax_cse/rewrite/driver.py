"""The one driver: a walk that tries patterns, and the loop that makes a pass of rules."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi

from relax_cse.analysis.module import analyse, sharing_analyses
from relax_cse.ir.graph import Boundary, Node
from relax_cse.ops.reasons import Reason
from relax_cse.rewrite import decisions
from relax_cse.rewrite.context import Context
from relax_cse.rewrite.graph import NoMatch, RuleGraph
from relax_cse.rewrite.replacement import Replacer
from relax_cse.rewrite.rewriter import Options, Rewriter, Sweep
from relax_cse.rewrite.rule import Rule, form
from relax_cse.support import arguments, trampoline
from relax_cse.support.collector import paused_collector
from relax_cse.support.trampoline import Recursive

PREFIX = "relax_cse."
# A chain of rewrites may run through a whole function. One that is longer by this much never ends.
_PATIENCE = 64


class PassError(RuntimeError):
    """A pass raised an error, or left a module that fails a check."""

    @property
    def pass_name(self) -> str:
        return str(self).partition("`")[2].partition("`")[0]


# An error that leaves a pass is made anew from its message, and keeps its class only if registered.
tvm_ffi.register_error(PassError)


class _RuleError(Exception):
    """The message reads on from the name of a pass."""


class Walk:
    """Tries patterns on the bindings of one function, and at once on all that they make."""

    def __init__(self, rewriter: Rewriter, rules: Iterable[Rule]) -> None:
        self._rewriter = rewriter
        self._rules: dict[str | None, list[Rule]] = defaultdict(list)
        for rule in rules:
            for op in rule.ops:
                self._rules[op].append(rule)
        self._chosen: dict[Any, list[Rule]] = {}  # by op, and those of its operands
        self.context = Context(rewriter)
        self.graph = RuleGraph(self.context)
        self._replacer = Replacer(self.context)

    def run(self) -> None:
        rules = self._rules
        for step in self._rewriter.graph.steps:
            if type(step) is Boundary:
                self.context.conditions.cross(step)
            elif form(step) in rules:  # type: ignore[arg-type]
                self.visit(step)  # type: ignore[arg-type]

    def visit(self, node: Node) -> None:
        if new := self._match(node):
            inserted = self._rewriter.edits.inserted.setdefault(node, [])
            trampoline.run(self._follow(node, new, inserted, 0))

    def _follow(
        self, site: Node, new: list[Node], inserted: list[Node], depth: int
    ) -> Recursive[None]:
        if depth > _PATIENCE + self._rewriter.graph.size:
            recent = (each for each in self._rewriter.verdicts[-_PATIENCE:] if not each.obstacle)
            raise _never_settling(each.rule for each in recent)
        for node in new:
            if more := self._match(node):
                yield self._follow(node, more, inserted, depth + 1)
            if node is not site:
                inserted.append(node)

    def _match(self, node: Node) -> list[Node] | None:
        """The nodes that have come of the first rule to apply. Of refusals, the first is kept."""
        context, rewriter = self.context, self._rewriter
        if (op := form(context.draft.value(node))) not in self._rules or node.origin:
            return None
        key = op, frozenset(context.draft.operand_forms(node))
        if (rules := self._chosen.get(key)) is None:
            rules = self._chosen[key] = [r for r in self._rules[op] if not r.of or r.of & key[1]]
        if not rules or not rewriter.is_open(node):
            return None
        context.site, expr, refusal = node, context.draft.expr(node), None
        for rule in rules:
            # A rule is first shown all, to find what a write holds back, and then only the rest.
            for context.hides_clobbered in False, True:
                found = self._try(rule, node, expr)
                if type(found) is list:
                    return found
                refusal = refusal or (found and (rule, found))
                if not found or found[1].reason not in (Reason.OPERAND_WRITTEN, Reason.KILLED):
                    break
        if refusal:
            rewriter.rule = refusal[0].name
            rewriter.refuse(node, *refusal[1])
        return None

    def _try(self, rule: Rule, node: Node, expr: Any) -> Any:
        self.context.seen.clear()
        try:
            result = rule.function(expr, self.graph)
            self._rewriter.rule = rule.name
            return None if result is None else self._replacer.replace(node, result)
        except NoMatch:
            return None
        except Exception as error:
            place = f"`{node.var.name}` in `{self._rewriter.graph.name}`"
            problem = f"{type(error).__name__}: {str(error).strip()}"
            raise _RuleError(f"failed: rule `{rule.name}`, on {place}: {problem}") from error


def _never_settling(rules: Iterable[str]) -> _RuleError:
    names = ", ".join(f"`{name}`" for name in sorted({*rules}))
    return _RuleError(f"never settles: these rules go on matching what they have made: {names}")


class Recipe(NamedTuple):
    """A pass that applies its rules until none has anything to change, and so is idempotent."""

    name: str
    rules: Sequence[Rule]
    is_foreign: bool = False  # it runs users' code, for which Python's collector must stay on

    def make(
        self, exempt: Iterable[str] = (), separate_outputs: bool = True, fast_math: bool = False
    ) -> tvm.transform.Pass:
        exempted = arguments.names("exempt", exempt)
        return self.under(Options(exempted, bool(separate_outputs), bool(fast_math)))

    def under(self, options: Options) -> tvm.transform.Pass:
        def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
            return self.apply(mod, options)

        return tvm.transform.module_pass(transform, opt_level=1, name=PREFIX + self.name)

    def apply(self, mod: tvm.IRModule, options: Options) -> tvm.IRModule:
        try:
            with paused_collector(not self.is_foreign), sharing_analyses():
                return self._settle(mod, options)
        except _RuleError as error:
            raise PassError(f"pass `{PREFIX}{self.name}` {error}") from error.__cause__

    def _settle(self, mod: tvm.IRModule, options: Options) -> tvm.IRModule:
        wanted = (each for each in self.rules if options.fast_math or not each.fast_math)
        rules = [each for each in wanted if each.name not in options.disabled]
        patterns = [each for each in rules if each.ops]
        groups = [patterns] * bool(patterns) + [[each] for each in rules if not each.ops]
        quiet: list[Sweep] = []  # those that have seen the module as it is now
        notes: set[Any] = set()
        count, limit = 0, None
        for number, group in enumerate(itertools.cycle(groups)):
            sweep = Sweep(analyse(mod, options.exempt), options, group[0].name, notes)
            known = len(notes)
            if group is patterns:
                for rewriter in sweep.rewriters.values():
                    Walk(rewriter, patterns).run()
            else:
                group[0](sweep)
            before, mod = mod, sweep.finish()
            made = self._publish(sweep, refusals=False)
            count += len(made)
            quiet = [*quiet, sweep] if mod.same_as(before) and len(notes) == known else []
            if len(quiet) == len(groups):
                break
            limit = limit or _PATIENCE + sum(each.size for each in sweep.program.graphs.values())
            if made and number > limit * len(groups):
                raise _never_settling(made)
        for sweep in quiet:
            self._publish(sweep, refusals=True)
        decisions.publish_rewrites(count)
        return mod

    def _publish(self, sweep: Sweep, refusals: bool) -> list[str]:
        """Returns the rule behind each decision."""
        rules = []
        for function, verdicts in sweep.verdicts():
            chosen = [each for each in verdicts if (each.obstacle is not None) == refusals]
            if refusals:
                chosen.sort(key=lambda each: each.position)
            decisions.publish(PREFIX + self.name, function, chosen)
            rules += [each.rule for each in chosen]
        return rules
