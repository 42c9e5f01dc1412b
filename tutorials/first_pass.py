"""
Removing duplicates from a gradient
===================================

Nobody writes the same matmul four times, but a compiler does. This tutorial differentiates a
small model, removes the duplicates that this creates, compiles the result and checks its numbers.
"""

# %%
# A model and its gradient
# ------------------------
# The loss is the sum of ``x@W0 + x@W1 + x@W2 + x@W3``. Every weight has the same gradient, the
# transpose of ``x`` times a matrix of ones, and ``Gradient`` computes it once for each.

import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R

import relax_cse


@I.ir_module
class Model:
    @R.function
    def main(
        x: R.Tensor((8, 16), "float32"),
        w0: R.Tensor((16, 32), "float32"),
        w1: R.Tensor((16, 32), "float32"),
        w2: R.Tensor((16, 32), "float32"),
        w3: R.Tensor((16, 32), "float32"),
    ):
        with R.dataflow():
            y = R.matmul(x, w0) + R.matmul(x, w1) + R.matmul(x, w2) + R.matmul(x, w3)
            loss = R.sum(y)
            R.output(loss)
        return loss


training = relax.transform.Gradient("main", require_grads=Model["main"].params[1:])(Model)

# %%
# Applying the pass
# -----------------
# It is an ordinary TVM pass. A duplicate becomes a trivial binding such as ``b = a``, which costs
# nothing at run time, and TVM's own clean-up passes can then remove it.


def optimise(cse):
    clean_up = [relax.transform.CanonicalizeBindings(), relax.transform.DeadCodeElimination()]
    return tvm.transform.Sequential([cse, *clean_up])(training)


with relax_cse.record_decisions() as decisions:
    optimised = optimise(relax_cse.EliminateCommonSubexpr())

print(optimised["main_adjoint"].script())
for decision in decisions:
    print(decision)

# %%
# What it found
# -------------
# The four matmuls of the backward pass name their operand through different aliases, which hides
# most of them from TVM's own pass.


def backward_matmuls(mod):
    forward, both = (mod[name].script().count("R.matmul(") for name in ("main", "main_adjoint"))
    return both - forward


print("\nMatmuls in the backward pass")
print("  as differentiated:", backward_matmuls(training))
print("  after TVM's pass: ", backward_matmuls(optimise(relax.transform.EliminateCommonSubexpr())))
print("  after relax_cse:  ", backward_matmuls(optimised))

# %%
# Compiling and checking
# ----------------------
# Both modules must give the same bits, and the gradients must be those of the formula. The four
# gradients are now one tensor, so copy one before you write to it.

rng = np.random.default_rng(0)
x = rng.standard_normal((8, 16), dtype="float32")
weights = rng.standard_normal((4, 16, 32), dtype="float32")


def run(mod):
    machine = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())
    loss, gradients = machine["main_adjoint"](*map(tvm.runtime.tensor, [x, *weights]))
    return [tensor.numpy() for tensor in (loss, *gradients)]


before, after = run(training), run(optimised)
assert [each.tobytes() for each in before] == [each.tobytes() for each in after]
for gradient in after[1:]:
    np.testing.assert_allclose(gradient, x.T @ np.ones((8, 32)), atol=1e-5)
print("\nThe loss and all four gradients have the same bits as before.")

# %%
# The whole pipeline
# ------------------
# ``optimize`` runs CSE along with the passes that expose and clean up redundancy. It checks the
# module after each, and reports what they did. Its outputs keep storage of their own, so three of
# the gradients are copies of the fourth.

pipelined, report = relax_cse.optimize(training)
print(f"\n{report}")
assert backward_matmuls(pipelined) == 1
assert [each.tobytes() for each in run(pipelined)] == [each.tobytes() for each in before]
