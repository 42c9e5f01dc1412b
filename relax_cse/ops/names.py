"""Checks the names that users give for ops."""

import difflib
from collections.abc import Iterable

import tvm
import tvm_ffi

from relax_cse.ops.table import BUILT_IN
from relax_cse.support.arguments import names


def op_names() -> set[str]:
    return {*map(str, tvm.ir.Op.list_op_names())}


def check_op(name: str) -> None:
    try:
        tvm.ir.Op.get(name)
    except (AttributeError, RuntimeError):
        raise _no_such_op(name, op_names()) from None


def check_callee(name: str) -> None:
    """A packed function need not be registered yet, so only Relax's own namespace is checked."""
    is_function = name in BUILT_IN or tvm_ffi.get_global_func(name, allow_missing=True) is not None
    if name.startswith("relax.") and not is_function:
        check_op(name)


def exempt_names(given: Iterable[str]) -> frozenset[str]:
    exempt = names("exempt", given)
    for name in sorted(exempt):
        check_callee(name)
    return exempt


def _no_such_op(name: str, known: set[str]) -> ValueError:
    ops = sorted(op for op in known if op.startswith("relax."))
    last_part = name.rpartition(".")[2]
    near = [op for op in ops if op.rpartition(".")[2] == last_part]
    near = near or difflib.get_close_matches(f"relax.{name.removeprefix('relax.')}", ops, 1, 0.8)
    hint = f"; did you mean `{near[0]}`?" if near else ""
    return ValueError(f"there is no op `{name}`{hint}")
