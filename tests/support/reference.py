"""A slow, plain CSE for the pure random programs. It shares no code with the package.

Each binding is compared with every earlier one in scope, by recursion on both expressions.
"""

import tvm
from tvm import relax

_COMMUTATIVE = {"relax.add", "relax.multiply"}


def merges(function):
    """The name of each duplicate that computes something, and that of its survivor."""
    reference = _Reference()
    reference.visit(function.body, [])
    return reference.found


class _Reference:
    def __init__(self):
        self.found = {}
        self.values = {}  # of each variable; for a duplicate, its survivor

    def visit(self, seq, outer):
        scope = list(outer)
        for block in seq.blocks:
            for binding in block.bindings:
                self.bind(binding.var, binding.value, scope)
                scope.append(binding.var)
            scope = [var for var in scope if not isinstance(var, relax.DataflowVar)]

    def bind(self, var, value, scope):
        before = dict(self.found)
        if isinstance(value, relax.If):
            self.visit(value.true_branch, scope)
            self.visit(value.false_branch, scope)
        elif isinstance(value, relax.Function):
            self.visit(value.body, [])
        self.values[var] = value
        if not _computes(value):
            return
        for earlier in scope:
            source = self.resolve(earlier)
            # An output stands for a block-local value. A capture stands for nothing.
            if (
                isinstance(source, relax.Var)
                and source in self.values
                and (source in scope or isinstance(source, relax.DataflowVar))
                and self.same_work(self.values[source], value, {})
            ):
                self.values[var] = earlier
                self.found = {**before, var.name: earlier.name}
                return

    def resolve(self, expr):
        """Look through aliases, casts (all no-ops here), known fields, tuples and constants."""
        if isinstance(expr, relax.TupleGetItem):
            whole = self.resolve(expr.tuple_value)
            return self.resolve(whole[expr.index]) if isinstance(whole, relax.Tuple) else expr
        if isinstance(expr, relax.Var) and not _computes(self.values.get(expr)):
            return self.resolve(self.values[expr]) if expr in self.values else expr
        return expr

    def same_value(self, a, b, pairs):
        a, b = self.resolve(a), self.resolve(b)
        if isinstance(a, relax.Var):
            return pairs.get(a, a).same_as(b)
        if type(a) is not type(b):
            return False
        if isinstance(a, relax.Tuple):
            return self.same_values(a.fields, b.fields, pairs)
        if isinstance(a, relax.TupleGetItem):
            return a.index == b.index and self.same_value(a.tuple_value, b.tuple_value, pairs)
        if isinstance(a, tvm.ir.GenericConst):
            return a.value.numpy().tobytes() == b.value.numpy().tobytes()
        return isinstance(a, relax.ShapeExpr) or a.same_as(b)

    def same_values(self, left, right, pairs):
        left, right = list(left), list(right)
        return len(left) == len(right) and all(
            self.same_value(a, b, pairs) for a, b in zip(left, right, strict=True)
        )

    def same_work(self, a, b, pairs):
        if type(a) is not type(b):
            return False
        if isinstance(a, relax.Function):
            pairs.update(zip(a.params, b.params, strict=True))
            return self.same_body(a.body, b.body, pairs)
        if isinstance(a, relax.If):
            return (
                self.same_value(a.cond, b.cond, pairs)
                and self.same_body(a.true_branch, b.true_branch, pairs)
                and self.same_body(a.false_branch, b.false_branch, pairs)
            )
        if not self.same_value(a.op, b.op, pairs):
            return False
        commutes = isinstance(a.op, tvm.ir.Op) and a.op.name in _COMMUTATIVE
        return self.same_values(a.args, b.args, pairs) or (
            commutes and self.same_values(a.args, list(b.args)[::-1], pairs)
        )

    def same_body(self, a, b, pairs):
        left, right = self.work_in(a), self.work_in(b)
        if len(left) != len(right):
            return False
        for x, y in zip(left, right, strict=True):
            if not self.same_work(self.values[x], self.values[y], pairs):
                return False
            pairs[x] = y
        return self.same_value(a.body, b.body, pairs)

    def work_in(self, seq):
        variables = [binding.var for block in seq.blocks for binding in block.bindings]
        return [var for var in variables if _computes(self.values[var])]


def _computes(value):
    return isinstance(value, relax.Call | relax.If | relax.Function)
