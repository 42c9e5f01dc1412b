"""What a rule may ask of the program around the call that it is shown."""

import itertools
from collections.abc import Iterator
from typing import Any

from tvm import relax, tirx

from relax_cse.analysis import constants, types, uniform
from relax_cse.analysis.effects.effects import is_recomputed
from relax_cse.ir import ffi
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import IF, LITERAL
from relax_cse.ir.walk import in_scope
from relax_cse.rewrite.context import Context
from relax_cse.rewrite.rule import form

_MAX_SIBLINGS = 16  # that are looked at, which keeps the cost linear


class NoMatch(Exception):
    """The rule has asked for something that is not known, and so does not apply."""


class RuleGraph:
    """Each answer is true of the values as they are at the call, or else the rewrite is refused.

    `context` is for our own rules, and may change in any release.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.fast_math = context.rewriter.options.fast_math
        self._effects = context.effects
        self._draft = context.draft
        self._shapes = context.rewriter.analysis.shapes

    def producer(self, expr: Any, *ops: str) -> Any:
        """The call that made `expr`, if it is of one of `ops`, or of any op if none is named."""
        if (operand := self._draft.node(expr)) is None:
            return None
        node = self._draft.definition(operand)
        value = self._draft.value(node)
        if (form(value) not in ops if ops else value.op is None) or value.kind in (IF, LITERAL):
            return None
        if node is not operand and not types.are_identical(node.ty, operand.ty):
            return None
        return self.context.look_into(node)

    def siblings(self, expr: Any, *ops: str) -> Iterator[tuple[Any, Any]]:
        """Some earlier calls of `ops` on `expr` that are in scope, each after its variable."""
        operand, site = self._draft.node(expr), self.context.site
        users = self._draft.users(operand) if operand else ()
        for user in [*itertools.islice(users, _MAX_SIBLINGS)]:
            is_earlier = user.position < site.position and self._draft.value(user).op in ops
            is_free = is_earlier and in_scope(user, site) and not is_recomputed(site)
            if is_free and (call := self.context.look_into(user)) is not None:
                yield user.var, call

    def fields(self, expr: Any) -> list[Any]:
        """Those of a tuple, whether it is inline or bound. If they are unknown, the rule ends."""
        whole = expr if type(expr) is relax.Tuple else self.producer(expr, "tuple")
        if whole is None:
            raise NoMatch
        return ffi.items(whole.fields)

    def user_count(self, expr: Any) -> int:
        """How many bindings use `expr`. A rule that copies shared work makes a program slower."""
        if (operand := self._draft.node(expr)) is None:
            return 1
        node, users = self._draft.definition(operand), self._draft.users
        return len(users(node)) + (0 if node is operand else len(users(operand)) - 1)

    def same(self, left: Any, right: Any) -> bool:
        """Whether the two are one value, behind any aliases."""
        one, other = self._draft.node(left), self._draft.node(right)
        if one is None or other is None:
            return handle(left) == handle(right)
        return self._draft.definition(one) is self._draft.definition(other)

    def constant(self, expr: Any) -> Any:
        """The NumPy array that `expr` always holds, which must not be changed, or None."""
        tensor = self.context.tensor(expr)
        return None if tensor is None else constants.as_array(tensor)

    def uniform(self, expr: Any) -> Any:
        """The number that every element of `expr` is here, or None."""
        if (node := self._draft.node(expr)) is None:
            if (tensor := self.context.tensor(expr)) is not None:
                return uniform.of_tensor(tensor)
            return expr.value if type(expr) is tirx.IntImm else None
        known = self.context.conditions.truth(node, self.context.site)
        return (
            uniform.uniform_value(node, self._effects, self.context.value)
            if known is None
            else known
        )

    def shape(self, expr: Any) -> list[Any]:
        """Its sizes, as integers or symbolic expressions. If they are unknown, the rule ends."""
        ty = expr.ty
        if (known := self._shapes.get(handle(ty))) is None:
            if type(ty) is not relax.TensorType or (sizes := types.extents(ty)) is None:
                raise NoMatch
            numbers = [n.value if type(n) is tirx.IntImm else n for n in sizes]
            known = self._shapes[handle(ty)] = ty, numbers
        return known[1].copy()

    def dtype(self, expr: Any) -> str:
        """If it is unknown, the rule ends."""
        if not (dtype := types.dtype_of(expr.ty)):
            raise NoMatch
        return dtype
