"""Removes bindings that provably change nothing."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import tvm
from tvm import tirx

from relax_cse.analysis import axes, types
from relax_cse.analysis.uniform import uniform_value
from relax_cse.ir.ffi import items
from relax_cse.ir.graph import Node
from relax_cse.ir.walk import in_same_function, outlasts
from relax_cse.ops.facts import facts_of, ops_where
from relax_cse.passes import references
from relax_cse.rewrite.driver import Rewriter, in_each_function, make_pass


def EliminateIdentities(
    *, fast_math: bool = False, separate_outputs: bool = True, exempt: Iterable[str] = ()
) -> tvm.transform.Pass:
    """A pass that removes aliases, and calls whose result is one of their operands.

    With `fast_math`, it takes either zero to be neutral in sums of floats.
    """

    def rule(rewriter: Rewriter) -> None:
        identities = _Identities(rewriter, fast_math)
        for node in rewriter.graph.nodes:
            if node.op in _RULES:
                identities.visit(node)
            elif node.op is None:
                references.visit(rewriter, node)

    return make_pass("EliminateIdentities", [in_each_function(rule)], exempt, separate_outputs)


# The value that a call equals, and the call that reads it: this one, or the one that it undoes.
Found = tuple[Node, Node] | None
_Rule = Callable[["_Identities", Node], Found]
_RULES: dict[str | None, list[_Rule]] = {}


def _rule(*ops: str) -> Callable[[_Rule], _Rule]:
    """Try the method on each call of `ops`, unless one above it has found a value."""

    def register(rule: _Rule) -> _Rule:
        for op in ops:
            _RULES.setdefault(op, []).append(rule)
        return rule

    return register


# For each dtype, those that hold every one of its values.
_WIDER = {
    "bool": "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64",
    "int8": "int16 int32 int64 float16 float32 float64",
    "int16": "int32 int64 float32 float64",
    "int32": "int64 float64",
    "uint8": "int16 int32 int64 uint16 uint32 uint64 float16 float32 float64",
    "uint16": "int32 int64 uint32 uint64 float32 float64",
    "uint32": "int64 uint64 float64",
    "float16": "float32 float64",
    "float32": "float64",
}


class _Identities:
    """Each rule may assume that the value it finds has the shape and dtype of the call."""

    def __init__(self, rewriter: Rewriter, fast_math: bool) -> None:
        self._rewriter = rewriter
        self._fast_math = fast_math

    def visit(self, node: Node) -> None:
        rewriter = self._rewriter
        answers = (rule(self, node) for rule in _RULES[node.op])
        if not rewriter.is_open(node) or not (found := next(filter(None, answers), None)):
            return
        source, reader = found
        if types.can_stand_for(source.ty, node.ty) or self._is_slice_for_ops(node, source):
            rewriter.forward(node, source, reader)

    def _is_slice_for_ops(self, node: Node, source: Node) -> bool:
        """TVM types a whole slice of `n` as `min(end, n)`, and cannot tell that this is `n`.

        It accepts either type as the operand of an op, but not in a tuple, an alias or a result.
        """
        if node.op != "relax.strided_slice" or outlasts(node, source):
            return False
        users, is_plain = self._rewriter.graph.users, self._rewriter.effects.calls.is_plain
        return all(
            is_plain(call.op) and in_same_function(call, node)
            for user in users.get(node, [])
            for call in (users.get(user, [user]) if user.binding is None else [user])
        )

    def _operand(self, node: Node, index: int = 0) -> Found:
        return self._rewriter.operand(node, index), node

    def _if_same_shape(self, node: Node, index: int = 0) -> Found:
        is_same = types.have_equal_shapes(node.operands[index].ty, node.ty)
        return self._operand(node, index) if is_same else None

    def _uniform(self, node: Node, index: int) -> float | None:
        return uniform_value(self._rewriter.operand(node, index), self._rewriter.effects)

    @_rule(*ops_where(lambda facts: facts.keeps_same_shape))
    def _same_shape(self, node: Node) -> Found:
        return self._if_same_shape(node)

    @_rule("relax.permute_dims")
    def _permute(self, node: Node) -> Found:
        order = axes.named(node)
        if order is not None and [*order] == sorted(order):
            return self._operand(node)
        return self._if_same_shape(node) if axes.only_moves_unit_axes(node) else None

    @_rule("relax.strided_slice")
    def _slice(self, node: Node) -> Found:
        sizes, sliced = types.extents(node.operands[0].ty), axes.sliced(node)
        if sizes is None or sliced is None:
            return None
        begins, ends, *strides = (_scalars(each) for each in node.operands[2:])
        steps = strides[0] if strides else [tirx.IntImm("int64", 1)] * len(sliced)
        if not len(sliced) == len(begins) == len(ends) == len(steps):
            return None
        is_clipped = not node.expr.attrs.assume_inbound
        bounds = zip(sliced, begins, ends, steps, strict=True)
        is_whole = all(_is_whole(is_clipped, sizes[axis], *rest) for axis, *rest in bounds)
        return self._operand(node) if is_whole else None

    @_rule("relax.nn.pad")
    def _pad(self, node: Node) -> Found:
        return None if any(map(int, items(node.expr.attrs.pad_width))) else self._operand(node)

    @_rule("relax.concat")
    def _concat(self, node: Node) -> Found:
        parts = node.operands[0]
        if parts.var is not None or len(parts.operands) != 1:
            return None
        return self._rewriter.operand(parts), node

    @_rule("relax.astype")
    def _astype(self, node: Node) -> Found:
        given, wanted = types.dtype_of(node.operands[0].ty), types.dtype_of(node.ty)
        if given == wanted != "":
            return self._operand(node)
        return self._undone(node) if given in _WIDER.get(wanted, "").split() else None

    @_rule(*ops_where(lambda facts: facts.is_involution))
    def _involution(self, node: Node) -> Found:
        return self._undone(node) if self._is_well_typed(node) else None

    def _undone(self, node: Node) -> Found:
        inner = self._rewriter.producer(node, (node.op,))
        if inner is None or types.dtype_of(inner.operands[0].ty) != types.dtype_of(node.ty):
            return None
        return self._rewriter.operand(inner), inner

    @_rule(*ops_where(lambda facts: facts.keeps_integers))
    def _rounded_integer(self, node: Node) -> Found:
        return self._operand(node) if types.is_integer_tensor(node.ty) else None

    @_rule(*ops_where(lambda facts: facts.is_idempotent))
    def _idempotent(self, node: Node) -> Found:
        return self._operand(node) if self._rewriter.producer(node, (node.op,)) else None

    @_rule(*ops_where(lambda facts: facts.keeps_equals))
    def _with_itself(self, node: Node) -> Found:
        is_same = self._rewriter.operand(node, 0) is self._rewriter.operand(node, 1)
        return self._operand(node) if is_same else None

    @_rule("relax.where")
    def _where(self, node: Node) -> Found:
        if self._rewriter.operand(node, 1) is self._rewriter.operand(node, 2):
            return self._if_same_shape(node, 1)
        condition = self._uniform(node, 0)
        return None if condition is None else self._if_same_shape(node, 1 if condition else 2)

    @_rule(*ops_where(lambda facts: facts.neutral))
    def _neutral(self, node: Node) -> Found:
        neutral, positions = facts_of(node.op).neutral or (0, ())
        for position in positions:
            value = self._uniform(node, position)
            if (
                value == neutral
                and self._is_well_typed(node)
                and self._is_exact(node, position, value)
            ):
                is_scalar = getattr(node.operands[position].ty, "ndim", None) == 0
                other = 1 - position
                return self._operand(node, other) if is_scalar else self._if_same_shape(node, other)
        return None

    def _is_exact(self, node: Node, position: int, value: float) -> bool:
        """`-0.0 + 0.0` is `0.0`, so only one zero is neutral, unless lowering drops the op."""
        if value or self._fast_math or types.is_integer_tensor(node.ty):
            return True
        zero = node.operands[position]
        if zero.var is None and zero.ty.ndim == 0:
            return True
        return (math.copysign(1, value) < 0) == (node.op == "relax.add")

    def _is_well_typed(self, node: Node) -> bool:
        """Whether the op means, for this dtype, what its rule takes it to."""
        op, dtype = node.op or "", types.dtype_of(node.operands[0].ty)
        if op.startswith("relax.logical"):
            return dtype == "bool"
        if op == "relax.floor_divide":
            return types.is_integer_tensor(node.ty)
        return dtype not in ("", "bool")


def _scalars(operand: Node) -> list[Any]:
    return [each.definition.expr for each in operand.definition.operands]


def _is_whole(is_clipped: bool, size: Any, begin: Any, end: Any, step: Any) -> bool:
    def value(scalar: Any) -> int | None:
        return int(scalar.value) if type(scalar) is tirx.IntImm else None

    if value(begin) != 0 or value(step) != 1 or type(end.ty) is not tvm.ir.PrimType:
        return False
    largest = value(size) or 2**63 - 1
    return types.are_equal_sizes(size, end) or (is_clipped and (value(end) or 0) >= largest)
