"""Runs a user's chain of calls, in which one takes what another gave, and records each call."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from relax_cse.check import outcomes
from relax_cse.check.inputs.values import Case
from relax_cse.check.outcomes import Opaque, Outcome
from relax_cse.support.isolation import describe

Chain = Callable[[Mapping[str, Callable[..., Any]]], object]


class Step(NamedTuple):
    name: str
    case: Case
    outcome: Outcome


class _Ended(Exception):
    """A call has raised, so the chain has nothing to go on with."""


def recorded(chain: Chain, machine: Any, names: Iterable[str]) -> tuple[list[Step], str | None]:
    """The calls, and the error of the chain's own code, if it raised one."""
    steps: list[Step] = []

    def call(name: str, *arguments: Any) -> Any:
        live = outcomes.converted(arguments, copies=False)
        case = Case(tuple(_shown(value) for value in outcomes.leaves(live).values()))
        result, outcome = outcomes.observed(machine[name], live)
        results = {path: _shown(value) for path, value in outcome.results.items()}
        steps.append(Step(name, case, outcome._replace(results=results)))
        if outcome.error is not None:
            raise _Ended
        return result

    try:
        chain({name: functools.partial(call, name) for name in names})
    except _Ended:
        pass
    except Exception as error:
        return steps, describe(error)
    return steps, None


def _shown(value: Any) -> Any:
    """An object is compared by its kind, and through the calls that read it later."""
    return value.kind if isinstance(value, Opaque) else value
