"""`check_rule`, and what it finds."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import tvm
from tvm import relax

from relax_cse.check.rules.elementwise import Array
from relax_cse.check.rules.search import Counterexample, RuleFailure, Search
from relax_cse.ir import ffi, script
from relax_cse.rewrite.rule import Rule, checked
from relax_cse.support.arguments import count, flag
from relax_cse.support.isolation import ChildError, isolated

_TIMEOUT = 600.0


@dataclass(frozen=True)
class RuleCheck:
    """It is true only if the verdict is "equal"."""

    verdict: Literal["equal", "different", "inconclusive", "failed"]
    explanation: str
    proved: bool = False
    over: str = ""
    """What a proof is over: "IEEE floats and bit-vectors", or for `fast_math`, "the reals"."""
    counterexample: str = ""
    """TVMScript of a module whose `main` is an instance, and whose `rewritten` is the result."""
    inputs: dict[str, Array] = field(default_factory=dict, compare=False)

    def __bool__(self) -> bool:
        return self.verdict == "equal"

    def __str__(self) -> str:
        return f"{self.verdict}: {self.explanation}\n\n{self.counterexample}".strip()


def check_rule(rule: Rule, *, seed: int = 0, prove: bool = True) -> RuleCheck:
    """Tests a rule on instances of its own making, and proves it if it can and z3 is installed."""
    checked([rule])
    count("seed", seed)
    flag("prove", prove)

    def job() -> Iterator[RuleCheck]:
        yield (tested := _tested(rule, seed))
        if tested and prove:
            yield _proved(rule, tested)

    found: list[RuleCheck] = []
    try:
        found += isolated(job, _TIMEOUT)
    except ChildError as error:
        if not found:
            return RuleCheck("failed", f"the check of `{rule.name}` {error}")
        return replace(found[0], explanation=f"{found[0].explanation}. Its proof {error}")
    return found[-1]


def _tested(rule: Rule, seed: int) -> RuleCheck:
    search = Search(rule, seed)
    try:
        found = search.run()
    except RuleFailure as failure:
        cause, mod = failure.args
        return RuleCheck(
            "failed", f"`{rule.name}` raises {cause}", counterexample=script.write(mod)[0]
        )
    if found is not None:
        given = "".join(f"# {name} = {x.tolist()}\n" for name, x in found.inputs.items())
        text = f"{script.write(_both_sides(found))[0]}\n# They differ for:\n{given}"
        problem = f"`{rule.name}` is false: {found.problem}"
        return RuleCheck("different", problem, counterexample=text, inputs=found.inputs)
    if not search.rewrites:
        words = f"`{rule.name}` rewrote no instance. Give it a pattern in examples="
        return RuleCheck("inconclusive", words)
    return RuleCheck("equal", f"`{rule.name}` is tested on {search.rewrites} instances")


def _proved(rule: Rule, tested: RuleCheck) -> RuleCheck:
    if importlib.util.find_spec("z3") is None:
        hint = "To prove it too, install relax-cse[prove]"
        return replace(tested, explanation=f"{tested.explanation}. {hint}")
    from relax_cse.check.rules import proof, theories

    try:
        proof.Prover(rule).prove()
    except theories.NotProvable as cause:
        return replace(tested, explanation=f"{tested.explanation}, and not proved: {cause}")
    over = "the reals" if rule.fast_math else "IEEE floats and bit-vectors"
    return RuleCheck("equal", f"{tested.explanation}, and proved over {over}", True, over)


def _both_sides(found: Counterexample) -> tvm.IRModule:
    """Each side has only the bindings that it needs. One that is ill-typed is left out."""
    if found.site is None:
        return found.mod
    original, builder = found.mod["main"], relax.BlockBuilder()
    for name, result in ("main", found.site), ("rewritten", found.result):
        if ffi.is_missing(result.ty):
            continue
        with builder.function(name, [*original.params]):
            for binding in ffi.bindings(original.body):
                builder.emit_normalized(binding)
            builder.emit_func_output(result)
    sides = builder.get().functions_items()
    trimmed = {var: relax.analysis.remove_all_unused(function) for var, function in sides}
    return tvm.IRModule({var: relax.utils.copy_with_new_vars(x) for var, x in trimmed.items()})
