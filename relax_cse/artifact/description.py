"""What a library says of itself: its functions, and the machine that it needs.

It is JSON, which a function of the library returns. That runs no compiled code, so any CPU can ask.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..support.errors import InputError

FUNCTION = "relax_cse_description"
INITIAL_STATE = "initial_state"  # the function that gives the first values of any state
TRANSFORM = "transform_params"  # the one that prepares weights which come with `Model`
# The latest. A library states the lowest that a reader needs: 2 for state or outside weights, and
# 3 for weights that are to be prepared.
FORMAT = 3


class Port(NamedTuple):
    """An input or an output. What is not known, or is not a tensor's, is None."""

    name: str
    dtype: str | None = None
    shape: tuple[int | str | None, ...] | None = None  # a string is a formula of symbols

    def __str__(self) -> str:
        sizes = (
            ""
            if self.shape is None
            else ", ".join("?" if n is None else str(n) for n in self.shape)
        )
        return f"{self.dtype or '?'}{'' if self.shape is None else f'[{sizes}]'}"


class Signature(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...] = ()
    state: tuple[Port, ...] = ()
    is_isolated: bool = False  # whether it neither writes to an input nor keeps an output


class Description(NamedTuple):
    function: str  # the one that is the model
    signatures: Mapping[str, Signature]
    device: str | None = None  # the rest is unknown of a library that `build` did not describe
    target: str | None = None
    instructions: tuple[str, ...] = ()
    manifest: Mapping[str, Any] | None = None  # of any weights that are outside
    tvm: str | None = None  # the version that built it
    is_reentrant: bool = False  # whether calls may overlap, since none writes to a constant
    prepared: tuple[Port, ...] = ()  # the weights that the model must be given


def parsed(text: str, source: str) -> Description:
    facts = json.loads(text)
    if facts["format"] > FORMAT:
        raise InputError(f"{source} was built by a later release of relax_cse. Upgrade this one")
    model = _signature(facts)
    others = {name: _signature(each) for name, each in facts.get("other_functions", {}).items()}
    return Description(
        facts["function"],
        {facts["function"]: model} | others,
        facts["device"],
        facts["target"],
        tuple(facts["instructions"]),
        facts.get("weights"),
        facts.get("tvm"),
        facts.get("reentrant", model.is_isolated and not others),
        _ports(facts.get("prepared", [])),
    )


def _signature(facts: Mapping[str, Any]) -> Signature:
    inputs, outputs, state = (facts.get(key, ()) for key in ("inputs", "outputs", "state"))
    return Signature(_ports(inputs), _ports(outputs), _ports(state), facts.get("isolated", False))


def _ports(listed: list[list[Any]]) -> tuple[Port, ...]:
    return tuple(Port(x[0], x[1], None if x[2] is None else tuple(x[2])) for x in listed)
