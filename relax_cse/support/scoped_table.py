"""A dictionary with nested scopes."""

from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class ScopedTable(Generic[K, V]):
    """Leaving a scope undoes its assignments, at a cost of one step for each key assigned."""

    def __init__(self) -> None:
        self._visible: dict[K, V | None] = {}
        # For each open scope, the value that each key it assigned had on entry.
        self._shadowed: list[dict[K, V | None]] = [{}]

    def get(self, key: K) -> V | None:
        return self._visible.get(key)

    def set(self, key: K, value: V) -> None:
        self._shadowed[-1].setdefault(key, self._visible.get(key))
        self._visible[key] = value

    def enter(self) -> None:
        self._shadowed.append({})

    def leave(self) -> None:
        self._visible.update(self._shadowed.pop())
