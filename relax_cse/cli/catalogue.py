"""The passes that the command knows by name."""

import inspect
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

import relax_cse
from relax_cse.cli.errors import InputError
from relax_cse.pipeline.manager import PassManager
from relax_cse.pipeline.optimize import Pipeline

# In the order in which `Optimize` runs them, with when it does so.
OURS: dict[str, tuple[str, str]] = {
    "EliminateDeadCode": ("always", "Removes unused values and private functions"),
    "FoldConstants": ("always", "Evaluates expressions of constants"),
    "EliminateIdentities": ("always", "Removes aliases, and calls that change nothing"),
    "ElideLayouts": ("always", "Joins chains of reshapes, permutes and broadcasts"),
    "OrderOperands": ("always", "Gives commutative ops one order of operands"),
    "MergeDefinitions": ("always", "Merges equal private functions, kernels and constants"),
    "ShareWork": ("always", "Computes each value once, where that is a gain"),
    "RecognizeLayerNorm": ("--fast-math", "Makes one op of a spelled-out layer norm"),
    "FuseEpilogues": ("--fuse", "Fuses elementwise ops into the op before them"),
    "EliminateCommonSubexpr": ("--passes", "Merges duplicates, in place of TVM's pass"),
    "Optimize": ("--passes", "The whole default pipeline"),
}


def make(name: str, fast_math: bool) -> tvm.transform.Pass:
    """One of ours, or one of TVM's that needs no arguments. "tvm." picks TVM's of two namesakes."""
    own = name.removeprefix("relax_cse.")
    if own in OURS:
        factory: Callable[..., Any] = getattr(relax_cse, own)
        takes_flag = own == "Optimize" or "fast_math" in inspect.signature(factory).parameters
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


def manager(options: Namespace) -> PassManager:
    shared = {"disable": options.disable_pass, "dump_dir": options.dump_dir}
    if options.passes is None:
        return Pipeline(fast_math=options.fast_math, fuse=options.fuse, **shared)
    names = options.passes + ["FuseEpilogues"] * options.fuse
    return PassManager([make(name, options.fast_math) for name in names], **shared)
