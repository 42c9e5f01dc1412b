"""Where a rule is being tried, and what it has looked at there."""

import itertools
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_cse.analysis import types
from relax_cse.ir import ffi
from relax_cse.ir.graph import Node
from relax_cse.ir.walk import in_same_function
from relax_cse.ops.reasons import Obstacle
from relax_cse.rewrite.conditions import Conditions
from relax_cse.rewrite.draft import Draft
from relax_cse.rewrite.rewriter import Rewriter


class Context:
    """The state that `Matcher`, `RuleGraph` and `Replacer` share for one function.

    `Matcher` sets `site`, the binding that is being matched. A rule's queries add to `seen`, and
    `Replacer` then checks that no write has clobbered any of those before the site.
    """

    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter = rewriter
        self.effects = rewriter.effects
        self.draft = Draft(rewriter.edits)
        self.conditions = Conditions(self.draft, rewriter.effects)
        self.site = rewriter.graph.root
        self.seen: list[Node] = []  # the bindings that this attempt has looked into
        self.hides_clobbered = False  # whether `look_into` withholds clobbered bindings
        self._kernels: dict[Any, tvm.ir.GlobalVar] = {}

    def look_into(self, node: Node) -> Any:
        """The value of an earlier binding, if a rule may see it."""
        if node.pattern is not None or not in_same_function(node, self.site):
            return None
        if not self.rewriter.is_open(node) or (self.hides_clobbered and self.clobbered(node)):
            return None
        self.seen.append(node)
        return self.draft.expr(node)

    def clobbered(self, node: Node) -> Obstacle | None:
        """A write after which `node` is no longer what its call would give at the site."""
        values = node, *self.draft.edits.operands(node)
        return next(
            filter(None, (self.effects.clobbered(x, node, self.site) for x in values)), None
        )

    def value(self, node: Node) -> Node:
        """What `node` is now, through aliases and `if`s that are down to one branch."""
        draft = self.draft
        while (node := draft.definition(node)) in draft.results:
            node = draft.results[node]
        return draft.value(node)

    def tensor(self, expr: relax.Expr) -> Any:
        """The constant that `expr` is, unless that may be written."""
        if node := self.draft.node(expr):
            value = self.value(node)
            # Behind a cast that may fail, the constant need not have the type that a rule sees.
            is_known = value.is_tensor_constant and types.can_stand_for(value.ty, node.ty)
            expr = value.expr if is_known else None
        if type(expr) is not tvm.ir.GenericConst or not isinstance(expr.value, tvm.runtime.Tensor):
            return None
        return None if self.effects.is_written_constant(expr.value) else expr.value

    def kernel(self, name: str, kernel: tirx.PrimFunc) -> tvm.ir.GlobalVar:
        """A name by which to call `kernel`. It joins the module with the first call of it."""
        program, key = self.rewriter.analysis.program, tvm_ffi.StructuralKey(kernel)
        if key not in self._kernels:
            taken = program.functions.keys() | program.new_kernels.keys()
            names = (f"{name}{number or ''}" for number in itertools.count())
            free = next(each for each in names if each not in taken)
            program.new_kernels[free] = kernel
            self._kernels[key] = ffi.typed(tvm.ir.GlobalVar(free), kernel.ty)
        return self._kernels[key]
