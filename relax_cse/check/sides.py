"""One side of a check: something that can be called, kept in a process of its own."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from relax_cse.check import outcomes
from relax_cse.check.jitter import Jitter
from relax_cse.check.outcomes import Outcome
from relax_cse.support.isolation import ChildError, Remote


class Subject:
    """Compiled functions by name. A source that is no build of ours overrides what it has."""

    name = ""
    unchecked = ""  # what it cannot vouch for, and what to do about that
    has_unstable_sort = False

    def __init__(self, function_named: Callable[[str], Any], device: Any = None) -> None:
        self._function_named, self._device = function_named, device

    def call(self, name: str, arguments: Sequence[Any], jitter: Jitter | None) -> Outcome:
        """The arguments have had the `jitter`, which is still to be applied to any weights."""
        return outcomes.call(self._function_named(name), arguments, self._device)

    def optimized(self, arguments: Sequence[Any]) -> Outcome | None:
        """The outcome with its own optimisations, if it has any."""
        return None

    def trace(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """The value of each node, by the name that the import gives it."""
        return {}


class Failure(Exception):
    """A side could not be made, crashed or ran out of time."""


class _Inherited(NamedTuple):
    """Stands for an argument that the child has from the fork, and that may not pickle."""

    number: int


class Side:
    def __init__(
        self,
        label: str,
        make: Callable[[], Subject],
        timeout: float,
        inherited: Sequence[Any] = (),
        is_quiet: bool = False,
        is_apart: bool = True,
    ) -> None:
        """The subject is being made when this returns, so two sides start at once."""
        self.label = label
        self._numbers = {id(each): number for number, each in enumerate(inherited)}
        self._start = functools.partial(
            Remote[_Held], lambda: (make(), inherited), timeout, is_quiet, is_apart
        )
        self._remote = self._start()

    def __enter__(self) -> "Side":
        return self

    def __exit__(self, *_: object) -> None:
        self._remote.close()

    def restart(self) -> None:
        """With none of the state that earlier calls have left."""
        self._remote.close()
        self._remote = self._start()

    def wait(self) -> None:
        with _failing(f"building {self.label}"):
            self._remote.wait()

    def attribute(self, name: str) -> Any:
        with _failing(self.label):
            return self._remote.apply(_attribute, name)

    def call(self, name: str, arguments: Sequence[Any], jitter: Jitter | None = None) -> Outcome:
        with _failing(self.label):
            return self._remote.apply(_call, name, self._sent(arguments), jitter)

    def optimized(self, arguments: Sequence[Any]) -> Outcome | None:
        with _failing(self.label):
            return self._remote.apply(_optimized, self._sent(arguments))

    def _sent(self, arguments: Sequence[Any]) -> list[Any]:
        return [
            _Inherited(self._numbers[id(x)]) if id(x) in self._numbers else x for x in arguments
        ]


@contextlib.contextmanager
def _failing(subject: str) -> Iterator[None]:
    try:
        yield
    except ChildError as error:
        raise Failure(f"{subject} {error}") from None


# These run in the child.

_Held = tuple[Subject, Sequence[Any]]


def _attribute(held: _Held, name: str) -> Any:
    return getattr(held[0], name)


def _call(held: _Held, name: str, sent: list[Any], jitter: Jitter | None) -> Outcome:
    arguments = _received(held, sent)
    if jitter is not None:
        arguments = [jitter.of_argument(each, position) for position, each in enumerate(arguments)]
    return held[0].call(name, arguments, jitter)


def _optimized(held: _Held, sent: list[Any]) -> Outcome | None:
    return held[0].optimized(_received(held, sent))


def _received(held: _Held, sent: list[Any]) -> list[Any]:
    return [held[1][each.number] if type(each) is _Inherited else each for each in sent]
