"""Takes one file to a library in a child process, runs it, and says how that went."""

import pathlib
import tempfile
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relax

import relax_cse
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
    if len(found) != len(wanted):
        return f"{len(found)} outputs, not {len(wanted)}"
    for index, (got, want) in enumerate(zip(found, map(np.asarray, wanted), strict=True)):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"output {index} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        if want.dtype.kind in "biu":
            is_close = got == want
        else:
            is_close = np.isclose(got.astype("float64"), want.astype("float64"), rtol, atol, True)
        if not np.all(is_close):
            return f"output {index} has {got[~is_close][:3]}, not {want[~is_close][:3]}"
    return None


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
