"""The passes that the command knows by name."""

import inspect
import runpy
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

import relax_cse
from relax_cse.cli.errors import InputError
from relax_cse.pipeline.manager import PassManager
from relax_cse.pipeline.optimize import Pipeline
from relax_cse.rewrite.rule import Rule
from relax_cse.support.errors import explained

# In the order in which `Optimize` runs them, with when it does so.
OURS: dict[str, tuple[str, str]] = {
    "EliminateDeadCode": ("always", "Removes unused values and private functions"),
    "FoldConstants": ("always", "Evaluates expressions of constants"),
    "EliminateIdentities": ("always", "Removes aliases, and calls that change nothing"),
    "ElideLayouts": ("always", "Joins chains of reshapes, permutes and broadcasts"),
    "MergeDefinitions": ("always", "Merges equal private functions, kernels and constants"),
    "ShareWork": ("always", "Computes each value once, where that is a gain"),
    "RecognizeLayerNorm": ("--fast-math", "Makes one op of a spelled-out layer norm"),
    "Simplify": ("always", "Simplifies branches, slices, layouts, algebra and functions"),
    "FuseEpilogues": ("--fuse", "Fuses elementwise ops into the op before them"),
    "EliminateCommonSubexpr": ("--passes", "Merges duplicates, in place of TVM's pass"),
    "OrderOperands": ("--passes", "Gives commutative ops one order of operands"),
    "LiftTransformParams": ("--passes", "Moves work on weights into a function that runs once"),
    "ApplyRules": ("--rules", "Applies your own rules"),
    "Optimize": ("--passes", "The whole default pipeline"),
}


def make(name: str, fast_math: bool) -> tvm.transform.Pass:
    """One of ours, or one of TVM's that needs no arguments. "tvm." picks TVM's of two namesakes."""
    own = name.removeprefix("relax_cse.")
    if own == "ApplyRules":
        raise InputError("give your rules with --rules, in place of --passes")
    if own in OURS:
        factory: Callable[..., Any] = getattr(relax_cse, own)
        takes_flag = "fast_math" in inspect.signature(factory).parameters
        return factory(fast_math=fast_math) if takes_flag else factory()
    theirs = getattr(relax.transform, name.removeprefix("tvm."), None)
    try:
        made = theirs() if callable(theirs) else None
    except TypeError:
        raise InputError(f"TVM's pass `{name}` needs arguments, so run it from Python") from None
    if not isinstance(made, tvm.transform.Pass):
        known = ", ".join(OURS)
        raise InputError(f"unknown pass `{name}`; the passes are {known}, and TVM's own")
    return made


def pipeline_options(options: Namespace) -> dict[str, Any]:
    shared = {name: getattr(options, name) for name in ("fast_math", "fuse", "rewrite_limit")}
    rules = [rule for file in options.rules for rule in rules_in(file)]
    return shared | {"disable": options.disable_pass + options.disable_rule, "rules": rules}


def manager(options: Namespace) -> PassManager:
    if options.passes is None:
        return Pipeline(**pipeline_options(options), dump_dir=options.dump_dir)
    if options.rules or options.disable_rule or options.rewrite_limit is not None:
        raise InputError("--rules, --disable-rule and --rewrite-limit do not go with --passes")
    names = options.passes + ["FuseEpilogues"] * options.fuse
    passes = [make(name, options.fast_math) for name in names]
    return PassManager(passes, disable=options.disable_pass, dump_dir=options.dump_dir)


def rules_in(file: str) -> list[Rule]:
    with explained(f"cannot read {file}"):
        rules = [each for each in runpy.run_path(file).values() if isinstance(each, Rule)]
    if not rules:
        raise InputError(f"{file} defines no @relax_cse.rule")
    return rules
