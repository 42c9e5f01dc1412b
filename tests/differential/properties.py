"""What must hold of each pass on any program, judged by the oracle."""

import functools
from itertools import zip_longest

import tvm_ffi
from tvm import relax

import relax_cse
from tests.differential import careless_rules, leeway
from tests.differential.listing import listing
from tests.differential.oracle import Oracle, evaluate
from tests.differential.outcome import TRIALS, arguments, difference, same_bits


def _cut_short(mod):
    limit = tvm_ffi.structural_hash(mod) % 12
    return relax_cse.Optimize(evaluator=evaluate, rewrite_limit=limit)(mod)


CSE = "EliminateCommonSubexpr"
# Each pass, and the share of the programs that it runs on alone, as one in so many. Fusing is dear,
# since it takes LLVM to run the kernels that it makes.
PASSES = {
    CSE: (relax_cse.EliminateCommonSubexpr(), 1),
    "Optimize": (relax_cse.Optimize(evaluator=evaluate), 1),
    "EliminateDeadCode": (relax_cse.EliminateDeadCode(), 4),
    "FoldConstants": (relax_cse.FoldConstants(evaluator=evaluate), 4),
    "EliminateIdentities": (relax_cse.EliminateIdentities(), 4),
    "ElideLayouts": (relax_cse.ElideLayouts(), 4),
    "OrderOperands": (relax_cse.OrderOperands(), 4),
    "MergeDefinitions": (relax_cse.MergeDefinitions(), 4),
    "ShareWork": (relax_cse.ShareWork(), 2),
    "RecognizeLayerNorm": (relax_cse.RecognizeLayerNorm(), 4),
    "Simplify": (relax_cse.Simplify(), 4),
    "ApplyRules": (relax_cse.ApplyRules(careless_rules.RULES), 2),
    "Optimize(limit)": (_cut_short, 8),
    "FuseEpilogues": (relax_cse.FuseEpilogues(), 64),
    f"{CSE}(call_only)": (relax_cse.EliminateCommonSubexpr(call_only=True), 16),
    "Optimize(fast_math)": (relax_cse.Optimize(evaluator=evaluate, fast_math=True), 32),
    "Optimize(shared outputs)": (
        relax_cse.Optimize(evaluator=evaluate, separate_outputs=False),
        32,
    ),
    "Optimize(fuse)": (relax_cse.Optimize(evaluator=evaluate, fuse=True), 128),
}
_FAST_MATH = {"RecognizeLayerNorm", "Optimize(fast_math)"}
_REGROUPING = {rule.name for rule in relax_cse.list_rules()["relax_cse.Simplify"] if rule.fast_math}
_MAY_SHARE_OUTPUTS = {CSE, f"{CSE}(call_only)", "Optimize(shared outputs)"}


class Subject:
    """A module, and what is seen of it before any pass."""

    def __init__(self, mod):
        self.mod = mod
        self.bindings = listing(mod)
        self._arguments = [arguments(mod["main"], trial) for trial in TRIALS]
        self._functions = dict(mod.functions_items())
        self._digest = tvm_ffi.structural_hash(mod)
        self._watches = [leeway.FastMath() for _ in TRIALS]
        self.outcomes = self._run(mod, self._watches)

    def check(self, name):
        """Returns the result of the pass, and its decisions."""
        transform, _ = PASSES[name]
        with relax_cse.record_decisions() as decisions:
            result = transform(self.mod)
        try:
            self._check_input()
            if not result.same_as(self.mod):
                relax.analysis.well_formed(result)
                self._check_interface(result)
                self._check_captures(result)
                self.check_behaviour(name, result, decisions)
                assert transform is _cut_short or transform(result).same_as(result), (
                    "a second run changed the module"
                )
            if name == CSE:
                self._check_against_tvm(result, decisions)
        except Exception as error:
            raise AssertionError(f"{name}: {error!r}\n{result.script()}") from error
        return result, decisions

    def _run(self, mod, watches=()):
        oracle, runs = Oracle(mod), zip_longest(self._arguments, TRIALS, watches)
        return [oracle.run(arrays, trial.calls, watch) for arrays, trial, watch in runs]

    def _check_input(self):
        is_same = dict(self.mod.functions_items()) == self._functions
        assert is_same and tvm_ffi.structural_hash(self.mod) == self._digest, "the input changed"

    def _check_interface(self, result):
        old, new = self.mod["main"], result["main"]
        assert [*old.params] == [*new.params], "the parameters changed"
        assert old.is_pure == new.is_pure, "the purity changed"
        assert tvm_ffi.structural_equal([old.ret_ty, old.attrs], [new.ret_ty, new.attrs]), (
            "the result type or the attributes changed"
        )
        assert not any("global_symbol" in f.attrs for f in result.functions.values() if f != new)

    def _check_captures(self, result):
        before = self._captures
        for closure, (names, carried) in (_captures(listing(result)) if before else {}).items():
            gained = names - carried - set.union(*before[closure])
            assert not gained, f"a closure now captures {gained}"

    @functools.cached_property
    def _captures(self):
        return _captures(self.bindings)

    def check_behaviour(self, name, result, decisions=()):
        """Results, arguments, effects and failing checks are all events, and keep their order."""
        is_regrouped = any(each.merged and each.rule in _REGROUPING for each in decisions)
        for old, new, watch in zip(self.outcomes, self._run(result), self._watches, strict=True):
            agree = (
                (watch.if_regrouped if is_regrouped else watch.agree)
                if name in _FAST_MATH
                else same_bits
            )
            assert (found := difference(old, new, agree)) is None, found
            if name not in _MAY_SHARE_OUTPUTS:
                assert new.shared <= old.shared, f"{new.shared - old.shared} now share storage"

    def _check_against_tvm(self, result, decisions):
        """Each binding that TVM's pass merges, ours merges too, or says why not.

        The reason may be that of an operand, which had to stay apart from its own twin.
        """
        ours, theirs = listing(result), listing(relax.transform.EliminateCommonSubexpr()(self.mod))
        apart = {each.variable for each in decisions if not each.merged}
        for name, entry in ours.items():
            twin = theirs[name].value if name in theirs and theirs[name].label == "alias" else None
            if isinstance(entry.value, relax.Var) and entry.value.name in apart:
                apart.add(name)
            elif twin is not None and entry.label != "alias" and name not in apart:
                pairs = zip_longest(
                    *(_variables(each.value) for each in (entry, ours.get(twin.name, entry)))
                )
                operands = {each for pair in pairs if pair[0] != pair[1] for each in pair}
                assert operands & apart, f"`{name}` stays, with no reason given"
                apart.add(name)


def _variables(expr):
    found = []
    tvm_ffi.structural_walk(expr, [(relax.Var, lambda var: found.append(var.name))])
    return found


def _captures(bindings):
    """What each closure captures, and the symbols that come along in the types of its variables.

    A closure is known by its first parameter.
    """
    found = {}
    for name, entry in bindings.items():
        if isinstance(closure := entry.value, relax.Function):
            free = [var for var in relax.analysis.free_vars(closure) if var.name != name]
            names = {var.name for var in (*free, *relax.analysis.free_symbolic_vars(closure))}
            found[closure.params[0].name] = names, set(_variables([var.ty for var in free]))
    return found
