"""Makes a TVM pass of a list of rules, by sweeping the module until it stops changing."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi

from relax_cse.analysis.module import analyse, sharing_analyses
from relax_cse.ops.names import exempt_names
from relax_cse.rewrite import decisions
from relax_cse.rewrite.driver import PATIENCE, Matcher, RuleError, never_settling
from relax_cse.rewrite.rewriter import Options, Sweep
from relax_cse.rewrite.rule import Rule
from relax_cse.support import arguments
from relax_cse.support.collector import paused_collector

PREFIX = "relax_cse."


class Recipe(NamedTuple):
    """A pass that applies its rules until none has anything to change, and so is idempotent."""

    name: str
    rules: Sequence[Rule]
    is_foreign: bool = False  # it runs users' code, for which Python's collector must stay on

    def make(
        self, exempt: Iterable[str] = (), separate_outputs: bool = True, fast_math: bool = False
    ) -> tvm.transform.Pass:
        exempted = exempt_names(exempt)
        are_separate = arguments.truth("separate_outputs", separate_outputs)
        return self.under(Options(exempted, are_separate, arguments.truth("fast_math", fast_math)))

    def under(self, options: Options) -> tvm.transform.Pass:
        def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
            return self.apply(mod, options)

        return tvm.transform.module_pass(transform, opt_level=1, name=PREFIX + self.name)

    def apply(self, mod: tvm.IRModule, options: Options) -> tvm.IRModule:
        try:
            with paused_collector(not self.is_foreign), sharing_analyses():
                return self._settle(mod, options)
        except RuleError as error:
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
                    Matcher(rewriter, patterns).run()
            else:
                group[0](sweep)
            before, mod = mod, sweep.finish()
            made = self._publish(sweep, refusals=False)
            count += len(made)
            quiet = [*quiet, sweep] if mod.same_as(before) and len(notes) == known else []
            if len(quiet) == len(groups):
                break
            limit = limit or PATIENCE + sum(each.size for each in sweep.program.graphs.values())
            if made and number > limit * len(groups):
                raise never_settling(made)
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


class PassError(RuntimeError):
    """A pass raised an error, or left a module that fails a check."""

    @property
    def pass_name(self) -> str:
        return str(self).partition("`")[2].partition("`")[0]


# An error that leaves a pass is made anew from its message, and keeps its class only if registered.
tvm_ffi.register_error(PassError)
