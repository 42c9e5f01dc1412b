"""Takes one file to a library in a child process, runs it, and says how that went."""

import pathlib
import tempfile
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relax

import relax_cse
from relax_cse.check import outcomes
from relax_cse.check.compare import Tolerance, Words, compare, in_words
from relax_cse.check.outcomes import Outcome
from relax_cse.support.isolation import ChildError, isolated

RIGHT, REFUSED, WRONG, CRASHED = "right", "refused", "wrong", "crashed"
FAILED = "failed"  # it was imported, and then the build or the run gave an error
SKIPPED = "skipped"  # there is no file, or no answer to compare with


class Verdict(NamedTuple):
    kind: str
    detail: str = ""


def leaves(value):
    return [value.numpy()] if hasattr(value, "numpy") else [x for v in value for x in leaves(v)]


def runner(mod, **options):
    main = relax.VirtualMachine(relax_cse.build(mod, **options), tvm.cpu())["main"]
    return lambda *inputs: leaves(
        main(*(tvm.runtime.tensor(np.array(x, order="C")) for x in inputs))
    )


def difference(found, wanted, rtol, atol):
    old, new = (Outcome(outcomes.leaves([*map(np.asarray, x)]), {}) for x in (wanted, found))
    words = Words("the source", "ours", "in the source", "in ours")
    return next((in_words(x, words) for x in compare(old, new, Tolerance(rtol, atol))), None)


def judge_file(path, calls, rtol, atol):
    """`calls` has the inputs and the expected outputs of each call."""
    try:
        mod = relax_cse.load(path)
    except ValueError as error:
        return Verdict(REFUSED, str(error).replace(f"cannot import {path}: ", ""))
    try:
        run = runner(mod)
        found = [run(*inputs) for inputs, _ in calls]
    except Exception as error:
        return Verdict(FAILED, f"{type(error).__name__}: {error}")
    for got, (_, wanted) in zip(found, calls, strict=True):
        if problem := difference(got, wanted, rtol, atol):
            return Verdict(WRONG, problem)
    return Verdict(RIGHT)


def in_child(job, timeout=300):
    """`job` is given a scratch folder."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            (verdict,) = isolated(lambda: [job(pathlib.Path(folder))], timeout)
        except ChildError as error:
            return Verdict(CRASHED, str(error))
    return verdict
