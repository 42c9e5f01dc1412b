"""The writes in one function, indexed by the values that each could change."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from relax_cse.analysis.effects.calls import Place
from relax_cse.ir.graph import Node, Scope
from relax_cse.support import trampoline
from relax_cse.support.trampoline import Recursive
from relax_cse.support.union_find import find

# A value that may span more groups than this is taken to span all, which keeps the cost linear.
_MAX_GROUPS = 64


class Write(NamedTuple):
    position: int
    writer: Node | None  # None for a caller, after the function has returned
    kills: bool


class WriteLog:
    """Everything that one write may reach forms a group, and groups that touch are joined.

    Only written storage is ever grouped. So values that merely sit in one tuple stay apart, and
    a function without writes costs nothing. All writes are recorded before the first query.
    """

    def __init__(self, sources: Callable[[Place], Sequence[Place]]) -> None:
        self._sources = sources
        # A union-find forest. With a place, it always holds all of that place's sources.
        self._parent: dict[Place, Place] = {}
        self._writes: list[tuple[Write, Place]] = []
        self._groups_of: dict[Place, frozenset[Place | None]] = {}

    def record(self, write: Write, targets: Sequence[Place]) -> list[Place]:
        """Note a write that may hit any of `targets`. Returns what had not been written yet."""
        reached = []
        pending = list(targets)
        links = [(target, targets[0]) for target in targets]
        while pending:
            place = pending.pop()
            if place not in self._parent:
                self._parent[place] = place
                reached.append(place)
                sources = self._sources(place)
                pending += sources
                links += [(source, place) for source in sources]
        for one, other in links:
            self._parent[find(self._parent, one)] = find(self._parent, other)
        self._writes.append((write, targets[0]))
        return reached

    def reaches(self, place: Place) -> bool:
        return place in self._parent

    def reaches_only(self, place: Place) -> bool:
        return self._parent.keys() <= {place}

    def first_after(self, node: Node, position: int, kills_only: bool = False) -> Write | None:
        """The next write that could change the value of `node`."""
        index = self._kills if kills_only else self._all
        found = [_after(index.get(group, ()), position) for group in self._groups(node)]
        return min(filter(None, found), key=_position, default=None)

    def first_between(self, place: Place | None, start: int, later: Node) -> Write | None:
        """A write that could change `place` on a path from position `start` to `later`."""
        groups = [None] if place is None else self._groups(place)
        found = [_on_path(self._all.get(group, ()), start, later) for group in groups]
        return min(filter(None, found), key=_position, default=None)

    def _groups(self, place: Place) -> frozenset[Place | None]:
        """The groups that `place` may span, where None is the group of all writes."""
        if place not in self._groups_of:
            trampoline.run(self._collect_groups(place))
        return self._groups_of[place]

    def _collect_groups(self, place: Place) -> Recursive[None]:
        groups: frozenset[Place | None] = frozenset()
        if place in self._parent:
            groups = frozenset([find(self._parent, place)])
        else:
            for source in self._sources(place):
                if source not in self._groups_of:
                    yield self._collect_groups(source)
                groups = groups | self._groups_of[source] if groups else self._groups_of[source]
                if len(groups) > _MAX_GROUPS:
                    groups = frozenset([None])
        self._groups_of[place] = groups

    @functools.cached_property
    def _all(self) -> dict[Place | None, list[Write]]:
        return self._index(self._writes)

    @functools.cached_property
    def _kills(self) -> dict[Place | None, list[Write]]:
        return self._index(entry for entry in self._writes if entry[0].kills)

    def _index(self, writes: Iterable[tuple[Write, Place]]) -> dict[Place | None, list[Write]]:
        index: defaultdict[Place | None, list[Write]] = defaultdict(list)
        for write, place in sorted(writes, key=lambda entry: entry[0].position):
            index[find(self._parent, place)].append(write)
            index[None].append(write)
        return index


def _position(write: Write) -> int:
    return write.position


def _after(writes: Sequence[Write], position: int) -> Write | None:
    index = bisect.bisect_right(writes, position, key=_position)
    return writes[index] if index < len(writes) else None


def _on_path(writes: Sequence[Write], start: int, end: Node) -> Write | None:
    write = _after(writes, start)
    if write is None or write.position >= end.start:
        return None
    for opposite in _opposites(end.scope, write.position):
        if write is not None and opposite.start < write.position < opposite.end:
            write = _after(writes, opposite.end)
    return write if write is not None and write.position < end.start else None


def _opposites(scope: Scope | None, position: int) -> list[Scope]:
    """The branches from `position` on that cannot have run if `scope` does, in program order."""
    found = []
    while scope is not None and position < scope.start:
        if scope.opposite is not None:
            found.append(scope.opposite)
        scope = scope.parent
    return found[::-1]
