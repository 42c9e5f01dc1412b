"""The limits that every reader holds a file to, each well above what real models reach.

A reader checks what a file declares before it does the work, so that a refusal is quick. `what`
starts the message, and names the file and the part of it, as in "cannot import m.onnx: `weight`".
"""

import math
from collections.abc import Iterable

from relax_cse.ir.read import MAX_NESTING
from relax_cse.support.errors import InputError

MAX_IMPORTED_NESTING = 100  # subgraphs and calls, in the formats that are imported by recursion
MAX_NODES = 1_000_000  # with each call of a function counted as its body
MAX_RANK = 64  # NumPy's own limit
MAX_TENSOR_BYTES = 1 << 36  # of a tensor whose sizes the file fixes
MAX_EXPANDED_BYTES = 1 << 31  # of the constants that a reader fills in, as it does sparse weights


def check_nesting(depth: int, what: str, limit: int = MAX_NESTING) -> None:
    """The default is the depth to which the passes read a module."""
    if depth > limit:
        raise InputError(f"{what} is nested deeper than the limit of {limit} levels")


def check_node_count(count: int, what: str) -> None:
    if count > MAX_NODES:
        raise InputError(f"{what} has more than the limit of {MAX_NODES:,} nodes")


def check_tensor_size(shape: Iterable[object], item_bytes: int, what: str) -> None:
    if problem := tensor_excess(shape, item_bytes):
        raise InputError(f"{what} {problem}")


def tensor_excess(shape: Iterable[object], item_bytes: int) -> str | None:
    """A size that is not a positive `int`, such as a symbol, counts as 1.

    So an empty tensor cannot hide an axis that a reduction or a loop would then have to walk.
    """
    sizes = [*shape]
    if len(sizes) > MAX_RANK:
        return f"has {len(sizes):,} axes, more than the limit of {MAX_RANK}"
    count = math.prod(size for size in sizes if isinstance(size, int) and size > 0)
    if count * item_bytes > MAX_TENSOR_BYTES:
        return f"has the shape {sizes}, beyond the limit of {MAX_TENSOR_BYTES >> 30} GiB"
    return None


def check_expanded_size(total_bytes: int, what: str) -> None:
    """`total_bytes` is the memory for constants whose elements the file does not hold."""
    if total_bytes > MAX_EXPANDED_BYTES:
        raise InputError(
            f"{what} would expand to {total_bytes:,} bytes, more than the limit of "
            f"{MAX_EXPANDED_BYTES >> 30} GiB"
        )
