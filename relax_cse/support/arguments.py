"""Checks of what users pass in, made at once rather than in the middle of a run."""

from collections.abc import Iterable


def names(label: str, given: Iterable[str]) -> frozenset[str]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        listed = list(given)
        if all(isinstance(name, str) for name in listed):
            return frozenset(listed)
    raise TypeError(f"{label} must be a list of names, not {given!r}")


def flag(label: str, given: bool) -> None:
    if not isinstance(given, bool):
        raise TypeError(f"{label} must be True or False, not {given!r}")


def truth(label: str, given: object) -> bool:
    """For a flag that may be any truth value, such as 1. But "false" would count as true."""
    if isinstance(given, str | bytes):
        raise TypeError(f"{label} must be True or False, not {given!r}")
    return bool(given)


def count(label: str, given: int, least: int = 0) -> int:
    if not isinstance(given, int) or isinstance(given, bool):
        raise TypeError(f"{label} must be an integer, not {given!r}")
    if given < least:
        raise ValueError(f"{label} must be at least {least}, not {given}")
    return given
