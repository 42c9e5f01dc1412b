"""The size of a module, without reading it."""

from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax

from relax_cse.ir.ffi import array_item, array_size, handle, items


def survey(mod: tvm.IRModule) -> Iterator[tuple[int, int]]:
    """Growing counts of the bindings and of the levels of nesting, outer bodies first.

    A block is counted by its length, before any of its bindings is looked at.
    """
    functions = (each for _, each in mod.functions_items() if isinstance(each, relax.Function))
    level, depth, count, seen = [each.body for each in functions], 0, 0, set()
    while level:
        arrays = []
        for body in level:
            if handle(body) not in seen:
                seen.add(handle(body))
                for block in items(body.blocks):
                    arrays.append(block.bindings)
                    count += array_size(block.bindings)
                yield count, depth
        level, depth = [body for array in arrays for body in _bodies(array)], depth + 1


def _bodies(bindings: Any) -> Iterator[Any]:
    for index in range(array_size(bindings)):
        value = array_item(bindings, index).value
        if type(value) is relax.If:
            yield from (value.true_branch, value.false_branch)
        elif type(value) is relax.Function:
            yield value.body
