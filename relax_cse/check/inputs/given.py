"""Checks what the user gives a check, and adds the state to the arguments."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from relax_cse.artifact.description import INITIAL_STATE
from relax_cse.backend import description
from relax_cse.backend.build import build
from relax_cse.check.inputs.sizes import symbols
from relax_cse.check.inputs.values import Case
from relax_cse.passes.dead_code import EliminateDeadCode

Inputs = Sequence[Any] | Mapping[str, Sequence[Any]]


def given_cases(mod: tvm.IRModule, names: list[str], inputs: Inputs | None) -> dict[str, Case]:
    if inputs is None:
        return {}
    by_name = inputs if isinstance(inputs, Mapping) else {"main" if names[1:] else names[0]: inputs}
    cases = {}
    for name, arguments in by_name.items():
        if name not in names:
            raise ValueError(f"inputs are for `{name}`, but the public functions are {names}")
        if not isinstance(arguments, list | tuple):
            raise TypeError(
                f"the inputs of `{name}` must be a list, not {type(arguments).__name__}"
            )
        if len(arguments) + len(description.state(mod[name])) == len(mod[name].params):
            arguments = (*arguments, *initial_state(mod, name))
        if len(arguments) != (count := len(mod[name].params)):
            raise ValueError(f"`{name}` takes {count} arguments, but inputs has {len(arguments)}")
        cases[name] = Case(tuple(arguments))
    return cases


def initial_state(mod: tvm.IRModule, name: str) -> list[Any]:
    if not description.state(mod[name]):
        return []
    alone = mod.clone()
    del alone[name]
    executable = build(alone, Target("llvm"), optimize=EliminateDeadCode(), schedule=False)
    return [each.numpy() for each in relax.VirtualMachine(executable, tvm.cpu())[INITIAL_STATE]()]


def check_sizes(mod: tvm.IRModule, names: list[str], sizes: Mapping[str, int]) -> None:
    if not isinstance(sizes, Mapping) or any(type(n) is not int or n < 0 for n in sizes.values()):
        raise TypeError(f"sizes must map names to integers from 0 up, not {sizes!r}")
    known = sorted({str(symbol.name) for name in names for symbol in symbols(mod[name])})
    if unknown := sorted(sizes.keys() - set(known)):
        raise ValueError(f"sizes has {unknown}, but the symbolic sizes of parameters are {known}")


def check_numbers(**numbers: Any) -> None:
    for label, number in numbers.items():
        kinds = int if label == "seed" else int | float
        if isinstance(number, bool) or not isinstance(number, kinds):
            kind = "an integer" if label == "seed" else "a number"
            raise TypeError(f"{label} must be {kind}, not {number!r}")
        if not 0 <= number < math.inf:
            raise ValueError(f"{label} must be finite and not negative, not {number!r}")
