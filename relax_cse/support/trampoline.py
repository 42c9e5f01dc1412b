"""Recursion on the heap, so that deep input never meets Python's recursion limit."""

from collections.abc import Generator
from typing import Any, TypeVar

T = TypeVar("T")

# A function that returns `Recursive[T]` makes a recursive call as `result = yield f(...)`.
Recursive = Generator[Any, Any, T]


def run(call: Recursive[T]) -> T:
    """Drive `call` to its result. An exception ends the whole run: no caller can catch it."""
    stack: list[Recursive[Any]] = [call]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as finished:
            stack.pop()
            result = finished.value
    return result  # type: ignore[no-any-return]
