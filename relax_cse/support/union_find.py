"""A union-find forest, held in a dictionary from each member to its parent."""

from typing import TypeVar

T = TypeVar("T")


def find(parent: dict[T, T], member: T) -> T:
    """The root of the tree that holds `member`. A root is its own parent."""
    while parent[member] is not member:
        parent[member] = parent[parent[member]]
        member = parent[member]
    return member
