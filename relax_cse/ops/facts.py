"""What ops and packed functions do. A name that is not in the table gets the cautious answer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from relax_cse.ops.names import check_callee
from relax_cse.ops.reasons import Reason
from relax_cse.ops.schema import Axes as Axes
from relax_cse.ops.schema import Convention as Convention
from relax_cse.ops.schema import Facts as Facts
from relax_cse.ops.schema import Work as Work
from relax_cse.ops.table import BUILT_IN
from relax_cse.ops.table import CONVENTIONS as CONVENTIONS
from relax_cse.ops.table import OFFLOADED as OFFLOADED

T = TypeVar("T")

_TABLE = dict(BUILT_IN)  # with what has been declared
_UNKNOWN = Facts(Reason.UNKNOWN)


def lookup(name: str | None) -> Facts | None:
    """None if `name` could do anything."""
    return _TABLE.get(name or "")


def facts_of(name: str | None) -> Facts:
    """For what a call is known to be. To rule out a write or an alias, use `lookup`."""
    return _TABLE.get(name or "", _UNKNOWN)


def ops_where(holds: Callable[[Facts], object]) -> list[str]:
    return [name for name, facts in _TABLE.items() if holds(facts)]


def pick(args: Sequence[T], positions: Iterable[int]) -> list[T]:
    """The arguments at `positions`, of those that this call has."""
    return [args[position] for position in positions if -len(args) <= position < len(args)]


def declare(
    name: str,
    *,
    deterministic: bool,
    writes: Iterable[int] = (),
    aliases: Iterable[int] = (),
    commutative: bool = False,
    writes_inside: Iterable[int] = (),
) -> None:
    """Describe an op or a packed function, for every later run of a pass in this process.

    A declaration replaces any earlier one, and is trusted: it also promises that the callee
    keeps no reference to an argument once it has returned.

    Args:
        name: The name of the op, or of the packed function.
        deterministic: Whether the result depends on the arguments alone, and the call changes
            no hidden state. Only such calls merge.
        writes: The arguments that it modifies, counted as the callee receives them, so with
            any destination buffers. Negative positions count from the end.
        aliases: The arguments whose storage the result may share.
        commutative: Whether swapping its two arguments keeps every bit of the result. This
            is used for ops, and for functions called by `call_pure_packed`.
        writes_inside: The arguments that are objects, such as caches, whose insides it changes.
            Unlike `writes`, that leaves alone the tensors that the host passes in.

    Raises:
        ValueError: `name` starts with "relax.", and there is no such op.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be that of an op or a packed function, not {name!r}")
    check_callee(name)
    for label, flag in ("deterministic", deterministic), ("commutative", commutative):
        if not isinstance(flag, bool):
            raise TypeError(f"{label} must be True or False, not {flag!r}")
    _TABLE[name] = replace(
        facts_of(name),  # one of TVM's ops still computes what it did
        barrier=None if deterministic else Reason.STATEFUL,
        has_state=not deterministic,
        writes=_positions("writes", writes),
        aliases=_positions("aliases", aliases),
        kills=False,
        writes_inside=_positions("writes_inside", writes_inside),
        mirror=name if commutative else None,
        mirror_needs_integers=False,
    )


def _positions(label: str, given: Iterable[int]) -> tuple[int, ...]:
    positions = tuple(given) if isinstance(given, Iterable) else None
    if positions is None or any(type(position) is not int for position in positions):
        raise TypeError(f"{label} must be a list of argument positions, not {given!r}")
    return positions
