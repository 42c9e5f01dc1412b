"""A function as the rewrites so far have left it, so that one walk can build on its own work."""

from collections.abc import Iterable
from typing import Any

from tvm import relax

from relax_cse.ir import ffi
from relax_cse.ir.edits import Edits
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import CALL, FIELD, IF, PARAM, TUPLE, Node, form


class Draft:
    """A function's graph seen through its pending edits: the current definitions, values and users.

    The graph itself never changes. The edits are written out as Relax when the sweep ends.
    """

    def __init__(self, edits: Edits) -> None:
        self.edits = edits
        self.graph = edits.graph
        self.results: dict[Node, Node] = {}  # of the `if`s that are down to one branch
        self._variables: dict[int, Node] = {}  # the new ones, by handle
        self._users: dict[Node, dict[Node, None]] = {}  # only where they may have changed
        self._exprs: dict[Node, Any] = {}

    def node(self, expr: relax.Expr) -> Node | None:
        """That of a variable."""
        key = handle(expr)
        return self.graph.variables.get(key) or self._variables.get(key)

    def definition(self, node: Node) -> Node:
        """The binding or parameter that now makes the object that `node` names."""
        replacements = self.edits.replacements
        while (node := node.origin or node) in replacements:
            node = replacements[node]
        return node

    def value(self, node: Node) -> Node:
        """What `node` is now bound to: itself, unless it has been rewritten."""
        return self.edits.values.get(node, node)

    def expr(self, node: Node) -> Any:
        """The value of `node` as Relax, with the operands that it now has."""
        value = self.value(node)
        if not self.edits.replacements or not value.operands:
            return value.expr
        if value not in self._exprs:
            operands = self.edits.operands(node)
            names = [each.var if each.var is not None else self.expr(each) for each in operands]
            is_same = all(
                new is old.written for new, old in zip(names, value.operands, strict=True)
            )
            self._exprs[value] = value.expr if is_same else _respelled(value, names)
        return self._exprs[value]

    def operand_forms(self, node: Node) -> set[str | None]:
        """The ops that make the operands of `node`, or the parts that it concatenates."""
        forms, values, pending = set(), self.edits.values, [*self.value(node).operands]
        for each in pending:  # which grows, by one level
            value = values.get(made := self.definition(each), made)
            forms.add(value.op or form(value))
            if value.kind is TUPLE and node.op == "relax.concat":
                pending += [field for field in value.operands if field.kind is not TUPLE]
        return forms

    def users(self, node: Node) -> dict[Node, None]:
        """An ordered set, in which an inline tuple stands for the call that it is given to."""
        if node not in self._users:
            self._users[node] = dict.fromkeys(self.graph.users.get(node, ()))
        return self._users[node]

    def replace(self, node: Node, source: Node) -> None:
        old = self.edits.operands(node)
        self.edits.values.pop(node, None)
        self.edits.replacements[node] = source
        self.users(source).update(self.users(node))
        self._release(node, old)

    def rebind(self, node: Node, value: Node, inner: Iterable[Node]) -> None:
        """Bind `node` to `value`, which has the `inner` nodes for operands."""
        old = self.edits.operands(node)
        self.edits.values[node] = value
        for user in (*inner, node):
            if user.var is not None:
                self._variables[handle(user.var)] = user
            for operand in self.value(user).operands:
                self.users(operand)[user] = None
        self._release(node, [each for each in old if each not in value.operands])

    def _release(self, user: Node, operands: list[Node]) -> None:
        pending = [(user, each) for each in operands]
        while pending:
            user, node = pending.pop()
            users = self.users(node)
            if user in users:
                del users[user]
                if not users and node.kind is not PARAM:
                    pending += [(node, each) for each in self.edits.operands(node)]


def _respelled(value: Node, names: list[Any]) -> Any:
    old = value.expr
    if value.kind is CALL:
        callee = old.op if value.op else names.pop(0)
        return ffi.make_call(old.ty, callee, names, old.attrs, old.ty_args, old.span)
    if value.kind is FIELD:
        return ffi.typed(relax.TupleGetItem(names[0], old.index), old.ty)
    if value.kind is IF:
        return ffi.typed(relax.If(names[0], *(body.original for body in value.bodies)), old.ty)
    return relax.Tuple(names) if value.kind is TUPLE else names[0]
