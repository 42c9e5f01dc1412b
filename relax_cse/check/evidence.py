"""Whether calls that showed no difference have shown anything at all."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from relax_cse.check.compare import Tolerance
from relax_cse.check.inputs.generation import Plan
from relax_cse.check.outcomes import Opaque, Outcome, Path, is_float
from relax_cse.ir import ffi
from relax_cse.ir.ffi import handle, op_name, type_leaves
from relax_cse.ops.facts import facts_of


def doubt(
    plan: Plan, outcomes: Sequence[Outcome], tolerance: Tolerance, mods: Sequence[tvm.IRModule]
) -> tuple[int, str] | None:
    """The place in `plan` of a call, and why the calls of its function prove too little."""
    by_flags, by_function = defaultdict(list), defaultdict(list)
    for index, (name, case) in enumerate(plan):
        if case.is_defined:
            by_flags[name, case.flags].append(index)
            by_function[name].append(index)
    for indices in by_flags.values():
        returned = [outcomes[index] for index in indices if outcomes[index].error is None]
        if not returned:
            error = outcomes[indices[0]].error
            return indices[0], f"no call could be compared: the first gave {error}"
        first, *others = map(_unreadable, returned)
        for path, reason in first.items():
            if all(path in spots for spots in others):
                return indices[0], reason
    for name, indices in by_function.items():
        returned = [outcomes[index] for index in indices if outcomes[index].error is None]
        fixed = set.intersection(*(_fixed_results(mod[name]) for mod in mods))
        given = [x for index in indices for x in plan[index][1].arguments]
        is_flat = all(
            isinstance(x, np.ndarray) and x.size and np.all(x == x.flat[0]) for x in given
        )
        if idle := _idle(returned, tolerance, fixed, is_flat and len(indices) == 1):
            return indices[0], f"{idle} in every call, which proves nothing"
    return None


def _unreadable(outcome: Outcome) -> dict[Path, str]:
    spots = {}
    for path, value in outcome.values.items():
        if isinstance(value, Opaque):
            spots[path] = (
                f"{path} is a {value.kind}, which cannot be compared, but `calls` can pass it on"
            )
        elif is_float(value) and value.size and np.isnan(value.astype(np.float64)).all():
            spots[path] = f"{path} is all NaN, which proves nothing"
    return spots


def _idle(
    outcomes: list[Outcome], tolerance: Tolerance, fixed: Collection[int], is_flat: bool
) -> str | None:
    """A result that should follow the inputs, and never did so visibly.

    If each input is one value throughout, as `is_flat` says, so may any result but zeros be.
    """
    for position, path in enumerate(outcomes[0].results):
        values: list[Any] = [each.results.get(path) for each in outcomes]
        is_fixed = position in fixed or path.root == "state"  # which a call may leave alone
        if is_fixed or not all(isinstance(each, np.ndarray) for each in values):
            continue
        numbers = [_numbers(each) for each in values]
        shown = [each for each in numbers if each.size]
        if not shown:
            return (
                f"{path} was empty" if not any(map(np.size, values)) else f"{path} was not finite"
            )
        limit = 0 if tolerance.follows_scale or not is_float(values[0]) else tolerance.atol
        if limit and all(np.abs(each).max() <= limit for each in shown):
            return f"{path} was below the tolerance"
        is_uniform = len(np.unique(np.concatenate(shown))) == 1 and sum(map(len, shown)) > 1
        repeats = len(shown) > 1 and all(np.array_equal(each, shown[0]) for each in shown)
        if (is_uniform and not (is_flat and shown[0][0])) or repeats:
            return f"{path} was constant"
    return None


def _numbers(value: Any) -> Any:
    flat = value.ravel().astype(np.float64) if is_float(value) else value.ravel()
    return flat[np.isfinite(flat)]


def _fixed_results(function: relax.Function) -> set[int]:
    """The positions of the results that are not computed from the elements of any argument."""
    varying = {*map(handle, function.params)}
    tuples: dict[int, Any] = {}
    for binding in ffi.bindings(function.body):
        value = binding.value
        tuples[handle(binding.var)] = tuples.get(handle(value), value)
        facts = facts_of(op_name(value))
        read = value.args[1:] if not facts.reads_first else value
        if facts.reads_elements and not varying.isdisjoint(ffi.variables(read)):
            varying.add(handle(binding.var))

    def leaves(expr: Any) -> list[bool]:
        whole = tuples.get(handle(expr), expr)
        if isinstance(whole, relax.Tuple):
            return [leaf for field in whole.fields for leaf in leaves(field)]
        return [handle(expr) not in varying] * len([*type_leaves(expr.ty)])

    return {position for position, is_fixed in enumerate(leaves(function.body.body)) if is_fixed}
