"""One order for the operands of commutative ops."""

import functools
from collections.abc import Iterable

import tvm

from relax_cse.analysis import types
from relax_cse.ops.facts import facts_of
from relax_cse.rewrite.driver import Rewriter, in_each_function, make_pass


def OrderOperands(*, fast_math: bool = False, exempt: Iterable[str] = ()) -> tvm.transform.Pass:
    """A pass that puts the operand that is defined earlier first, and an inline constant last.

    With `fast_math`, it also does so for `minimum` and `maximum` of floats.
    """
    rule = functools.partial(_order, fast_math=fast_math)
    return make_pass("OrderOperands", [in_each_function(rule)], exempt)


def _order(rewriter: Rewriter, fast_math: bool) -> None:
    commutative = {op for op in rewriter.graph.ops if op and facts_of(op).mirror == op}
    for node in rewriter.calls(commutative):
        if len(node.operands) != 2 or node.op is None:
            continue
        first, second = node.operands
        if second.var is None or (first.var is not None and first.position <= second.position):
            continue
        is_exact = not facts_of(node.op).mirror_needs_integers
        if is_exact or fast_math or types.is_integer_tensor(node.ty):
            rewriter.rewrite(node, node.op, [second, first], node.expr.attrs)
