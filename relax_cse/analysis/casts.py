"""Which shape checks provably pass, and what their symbols then stand for."""

from collections.abc import Collection, Sequence
from typing import Any

import tvm
from tvm import relax

from relax_cse.analysis import types
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import CALL, FIELD, IF, LITERAL, Node
from relax_cse.ir.symbols import Mentions
from relax_cse.ops.table import CONVENTIONS
from relax_cse.sizes.arithmetic import equal


def match(
    patterns: Sequence[Any], given: Sequence[Any], fresh: Collection[int]
) -> dict[int, Any] | None:
    """The size that each of the `fresh` symbols takes, if values of the `given` types must pass.

    A size is None if the type does not spell it out. The result is None if a check could fail.
    """
    sizes: dict[int, Any] = {}
    passes = len(patterns) == len(given) and all(
        _match(pattern, ty, fresh, sizes) for pattern, ty in zip(patterns, given, strict=True)
    )
    return sizes if passes else None


def loses_type(value: Node) -> bool:
    """Whether `value` may come from a closure, whose result type TVM's lowering forgets.

    No op can take it then, unless a cast has narrowed its type, so one that widens it first stays.
    """
    pending, seen = [value], set()
    while pending:
        if (node := pending.pop().definition) in seen:
            continue
        seen.add(node)
        if node.kind is CALL and node.op is None:
            if node.operands[0].definition.kind is not LITERAL:
                return True
        elif node.op in CONVENTIONS and CONVENTIONS[node.op].runs_closure:
            return True
        elif node.kind is FIELD:
            pending += node.operands
        elif node.kind is IF:
            pending += [body.result.operands[0] for body in node.bodies]
    return False


def _match(
    pattern: tvm.ir.Type, ty: tvm.ir.Type, fresh: Collection[int], sizes: dict[int, Any]
) -> bool:
    def is_fresh_in(part: Any) -> bool:
        return bool(fresh) and not Mentions().within(part).isdisjoint(fresh)

    if not is_fresh_in(pattern):
        return types.can_stand_for(ty, pattern)
    wanted = types.extents(pattern)
    if wanted is None or not types.is_narrower(ty, _without_sizes(pattern)):
        return False
    for want, have in zip(wanted, types.extents(ty) or [None] * len(wanted), strict=True):
        if handle(want) in fresh and handle(want) not in sizes:
            sizes[handle(want)] = have
            continue
        want = sizes.get(handle(want), None if is_fresh_in(want) else want)
        if want is None or have is None or not equal(want, have):
            return False
    return True


def _without_sizes(ty: tvm.ir.Type) -> Any:
    if type(ty) is relax.ShapeType:
        return relax.ShapeType(ndim=ty.ndim)
    return relax.TensorType(None, ty.dtype, ty.vdevice, ty.ndim)
