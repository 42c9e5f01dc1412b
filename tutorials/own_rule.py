"""
Writing a rule, testing it, and finding a wrong one
===================================================

A rule says what equals what. The engine decides where that may be used.
"""

# %%
# A rule
# ------
# It is shown each call of ``relax.abs``, and returns an equal expression, or None.

import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R

import relax_cse


@relax_cse.rule("relax.abs")
def abs_of_negative(call, graph):
    """abs(-x) = abs(x)"""
    inner = graph.producer(call.args[0], "relax.negative")
    return None if inner is None else relax.op.abs(inner.args[0])


# %%
# Its test
# --------
# One module before, and one as it is expected after. The negation goes, since nothing uses it.


@I.ir_module
class Before:
    @R.function
    def main(x: R.Tensor((4,), "float32")):
        a = R.negative(x)
        b = R.abs(a)
        return b


@I.ir_module
class Expected:
    @R.function
    def main(x: R.Tensor((4,), "float32")):
        b = R.abs(x)
        return b


apply = relax_cse.ApplyRules([abs_of_negative])
tvm.ir.assert_structural_equal(apply(Before), Expected)

# %%
# A near miss
# -----------
# Here ``x`` may be overwritten before ``abs`` runs. The rule knows nothing of that, and need not.


@I.ir_module
class Written:
    @R.function(pure=False)
    def main(x: R.Tensor((4,), "float32")):
        a = R.negative(x)
        _ = R.call_packed("mylib.update", x, ty_args=R.Tuple())
        b = R.abs(a)
        return b


with relax_cse.record_decisions() as decisions:
    tvm.ir.assert_structural_equal(apply(Written), Written)
print(decisions[0])
assert decisions[0].reason is relax_cse.Reason.OPERAND_WRITTEN

# %%
# A wrong rule
# ------------
# The engine cannot know that an equation is false. ``bisect`` builds and runs the module after
# more and fewer rewrites, until it has the one that changes a result.


@relax_cse.rule("relax.sqrt")
def root_of_square(call, graph):
    """sqrt(x * x) = x"""
    inner = graph.producer(call.args[0], "relax.square")
    return None if inner is None else inner.args[0]


@I.ir_module
class Model:
    @R.function
    def main(x: R.Tensor((4,), "float32")):
        a = R.abs(R.negative(x))
        b = R.sqrt(R.square(x))
        c = R.add(a, b)
        return c


culprit = relax_cse.bisect(Model, rules=[abs_of_negative, root_of_square])
print(culprit)
assert culprit.decision.rule == "root_of_square"
assert relax_cse.bisect(Model, rules=[abs_of_negative]) is None
