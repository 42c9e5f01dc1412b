"""Walks over graphs of any kind."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from relax_cse.support import trampoline
from relax_cse.support.trampoline import Recursive

T = TypeVar("T")


def post_order(roots: Iterable[T], successors: Callable[[T], Iterable[T]]) -> list[T]:
    """All that `roots` lead to, each after its successors, cycles aside."""
    seen: set[T] = set()
    order: list[T] = []
    trampoline.run(_visit(roots, successors, seen, order))
    return order


def _visit(
    nodes: Iterable[T], successors: Callable[[T], Iterable[T]], seen: set[T], order: list[T]
) -> Recursive[None]:
    for node in nodes:
        if node not in seen:
            seen.add(node)
            yield _visit(successors(node), successors, seen, order)
            order.append(node)
