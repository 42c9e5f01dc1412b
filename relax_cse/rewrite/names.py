"""A variable that a pass makes is named after the user's variable that it is a part of."""

import functools

import tvm
from tvm import relax

from relax_cse.ops.names import op_names

_UNNAMED = "value"


def temporary(op: str | None, owner: str) -> str:
    """It ends as its owner's name does, which may be the mark of a recomputation."""
    return f"{(op or _UNNAMED).rpartition('.')[2]}__{owner_of(owner)}"


def owner_of(name: str) -> str:
    """`name` itself, unless it is that of a temporary."""
    prefix, _, owner = name.partition("__")
    return owner if owner and prefix in _prefixes() else name


@functools.cache
def _prefixes() -> frozenset[str]:
    return frozenset({_UNNAMED, *(name.rpartition(".")[2] for name in op_names())})


def described(value: object) -> str:
    """A variable by its user's name, and anything else as it prints."""
    if not isinstance(value, relax.Var):
        return "a constant" if isinstance(value, tvm.ir.GenericConst) else f"`{value}`"
    owner = owner_of(value.name)
    return f"`{owner}`" if owner == value.name else f"a part of `{owner}`"
