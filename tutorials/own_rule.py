"""
Writing a rule, proving it, and refuting a wrong one
====================================================

A rule says what equals what. The engine decides where that may be used.
"""

# %%
# A rule
# ------
# The pattern is a function of its variables, and so is what it equals.

import tvm
from tvm.relax import op
from tvm.script import ir as I
from tvm.script import relax as R

import relax_cse


@relax_cse.rule(lambda x: op.abs(op.negative(x)))
def abs_of_negative(x):
    return op.abs(x)


# %%
# Is it true?
# -----------
# It is tried on instances of every dtype. With z3 installed, it is proved as well.

print(verdict := relax_cse.check_rule(abs_of_negative))
assert verdict.verdict == "equal"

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


tvm.ir.assert_structural_equal(apply(Written), Written)
(decision,) = relax_cse.why_not(abs_of_negative, Written)
print(decision)
assert decision.reason is relax_cse.Reason.OPERAND_WRITTEN

# %%
# A wrong rule
# ------------
# ``check_rule`` gives the smallest program on which it fails.


@relax_cse.rule(lambda x: op.sqrt(op.square(x)))
def root_of_square(x):
    return x


print(verdict := relax_cse.check_rule(root_of_square))
assert verdict.verdict == "different"

# %%
# In a pipeline, ``bisect`` builds and runs the module after more and fewer rewrites, until it has
# the one that changes a result.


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
