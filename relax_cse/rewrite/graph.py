"""What a rule may ask of the program around the call that it is shown."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tvm
from tvm import relax, tirx

from relax_cse.analysis import constants, types, uniform
from relax_cse.analysis.effects.effects import is_recomputed
from relax_cse.ir import ffi
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import IF, LITERAL, Node, form
from relax_cse.ir.walk import in_scope
from relax_cse.rewrite.context import Context

_MAX_SIBLINGS = 16  # that are looked at, which keeps the cost linear


class NoMatch(Exception):
    """The rule does not apply, for the reason that the message gives."""


class RuleGraph:
    """What a rule may ask. Each answer is true at the call, or else the rewrite is refused.

    `site`, `draft`, `analysis` and the last four methods are for our own rules, which may read but
    never change the function through them. They may change in any release.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self.fast_math = context.rewriter.options.fast_math
        self.analysis = context.rewriter.analysis
        self.draft = context.draft
        self._shapes = self.analysis.shapes

    @property
    def site(self) -> Node:
        """The binding that the rule is being tried on."""
        return self._context.site

    def note(self, reason: Callable[[], str], progress: int = 0) -> None:
        """Is told why a rule does not apply. Only `why_not` listens, to those that got furthest."""

    def producer(self, expr: relax.Expr, *ops: str) -> relax.Call:
        """The call that made `expr`, if it is of one of `ops`, or of any op if none is named."""
        if (operand := self.draft.node(expr)) is None:
            return None
        node = self.draft.definition(operand)
        value = self.draft.value(node)
        if (form(value) not in ops if ops else value.op is None) or value.kind in (IF, LITERAL):
            return None
        if node is not operand and not types.are_identical(node.ty, operand.ty):
            return None
        return self._context.look_into(node)

    def siblings(self, expr: relax.Expr, *ops: str) -> Iterator[tuple[relax.Var, relax.Call]]:
        """Some earlier calls of `ops` on `expr` that are in scope, each after its variable."""
        operand, site = self.draft.node(expr), self._context.site
        users = self.draft.users(operand) if operand else ()
        for user in [*itertools.islice(users, _MAX_SIBLINGS)]:
            is_earlier = user.position < site.position and self.draft.value(user).op in ops
            is_free = is_earlier and in_scope(user, site) and not is_recomputed(site)
            if is_free and (call := self._context.look_into(user)) is not None:
                yield user.var, call

    def fields(self, expr: relax.Expr) -> list[relax.Expr]:
        """Those of a tuple, whether it is inline or bound. If they are unknown, the rule ends."""
        whole = expr if type(expr) is relax.Tuple else self.producer(expr, "tuple")
        if whole is None:
            raise NoMatch("the fields of a tuple are not known")
        return ffi.items(whole.fields)

    def user_count(self, expr: relax.Expr) -> int:
        """How many bindings use `expr`. A rule that copies shared work makes a program slower."""
        if (operand := self.draft.node(expr)) is None:
            return 1
        node, users = self.draft.definition(operand), self.draft.users
        return len(users(node)) + (0 if node is operand else len(users(operand)) - 1)

    def same(self, left: relax.Expr, right: relax.Expr) -> bool:
        """Whether the two are one value, behind any aliases."""
        one, other = self.draft.node(left), self.draft.node(right)
        if one is None or other is None:
            return handle(left) == handle(right)
        return self.draft.definition(one) is self.draft.definition(other)

    def constant(self, expr: relax.Expr) -> Any:
        """The NumPy array that `expr` always holds, which must not be changed, or None."""
        tensor = self._context.tensor(expr)
        return None if tensor is None else constants.as_array(tensor)

    def uniform(self, expr: relax.Expr) -> Any:
        """The number that every element of `expr` is here, or None."""
        if (node := self.draft.node(expr)) is None:
            if (tensor := self._context.tensor(expr)) is not None:
                return uniform.of_tensor(tensor)
            return expr.value if type(expr) is tirx.IntImm else None
        known = self._context.conditions.truth(node, self._context.site)
        return (
            uniform.uniform_value(node, self.analysis.effects, self._context.value)
            if known is None
            else known
        )

    def shape(self, expr: relax.Expr) -> list[Any]:
        """Its sizes, as integers or symbolic expressions. If they are unknown, the rule ends."""
        ty = expr.ty
        if (known := self._shapes.get(handle(ty))) is None:
            if type(ty) is not relax.TensorType or (sizes := types.extents(ty)) is None:
                raise NoMatch("the shape of an operand is not known")
            numbers = [n.value if type(n) is tirx.IntImm else n for n in sizes]
            known = self._shapes[handle(ty)] = ty, numbers
        return known[1].copy()

    def dtype(self, expr: relax.Expr) -> str:
        """If it is unknown, the rule ends."""
        if not (dtype := types.dtype_of(expr.ty)):
            raise NoMatch("the dtype of an operand is not known")
        return dtype

    def call_te(self, compute: Callable[..., Any], *args: Any, name: str = "") -> relax.Call:
        """A call of a new kernel, as `BlockBuilder.call_te` makes. `args` may be nested calls."""
        typed = [*map(with_type, args)]
        kernel, given, types = relax.utils.gen_call_tir_inputs(compute, *typed)
        label = name or getattr(compute, "__name__", "")
        return relax.call_tir(
            self.kernel(label if label.isidentifier() else "kernel", kernel), given, types
        )

    def kernel(self, name: str, kernel: tirx.PrimFunc) -> tvm.ir.GlobalVar:
        """A name by which to call `kernel`. It joins the module with the first call of it."""
        return self._context.kernel(name, kernel)

    def called_kernel(self, call: relax.Call) -> tirx.PrimFunc | None:
        """That of a `call_tir`, if it was in the module before this sweep."""
        found = self.analysis.program.functions.get(getattr(call.args[0], "name_hint", ""))
        return found if type(found) is tirx.PrimFunc else None

    def tensor(self, expr: relax.Expr) -> tvm.runtime.Tensor | None:
        """As `constant`, but TVM's own tensor."""
        return self._context.tensor(expr)

    def position(self, expr: relax.Expr) -> int | None:
        """Of the binding of a variable."""
        return node.position if (node := self.draft.node(expr)) else None


def with_type(expr: relax.Expr) -> relax.Expr:
    """TVM infers a type only for a call on variables, so variables stand in for inner calls."""
    if not isinstance(expr, relax.Call | relax.Tuple | relax.TupleGetItem):
        return expr
    if isinstance(expr, relax.Tuple):
        return relax.Tuple([*map(with_type, expr.fields)])
    if isinstance(expr, relax.TupleGetItem):
        whole = with_type(ffi.whole_of(expr))
        return ffi.typed(relax.TupleGetItem(whole, expr.index), whole.ty.fields[expr.index])
    if not ffi.is_missing(expr.ty):
        return expr
    args = [*map(with_type, expr.args)]
    flat = relax.Call(expr.op, [*map(_stand_in, args)], expr.attrs, expr.ty_args)
    ty = relax.BlockBuilder().normalize(flat).ty
    return ffi.make_call(ty, expr.op, args, expr.attrs, expr.ty_args, expr.span)


def _stand_in(expr: relax.Expr) -> relax.Expr:
    if isinstance(expr, relax.Tuple):
        return relax.Tuple([*map(_stand_in, expr.fields)])
    is_nested = isinstance(expr, relax.Call | relax.TupleGetItem)
    return relax.Var("x", expr.ty) if is_nested else expr
