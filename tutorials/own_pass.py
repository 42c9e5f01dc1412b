"""
Your own pass, and facts about your own functions
=================================================

This tutorial writes a pass that exposes a duplicate, runs it under the pass manager, and tells the
package what a packed function does so that its calls can merge.
"""

# %%
# A program with hidden duplicates
# --------------------------------
# ``square(x)`` and ``x * x`` are spelled differently, and nothing is known about ``demo.smooth``.

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R

import relax_cse


@tvm_ffi.register_global_func("demo.smooth", override=True)
def smooth(source, destination):
    destination.copyfrom(np.convolve(source.numpy(), np.float32([0.5, 0.5]), "same"))


@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((8,), "float32")):
        a = R.square(x)
        b = R.multiply(x, x)
        p = R.call_dps_packed("demo.smooth", (a,), R.Tensor((8,), "float32"))
        q = R.call_dps_packed("demo.smooth", (b,), R.Tensor((8,), "float32"))
        return R.add(p, q)


# %%
# A pass
# ------
# Any TVM pass will do. This one gives the square a single spelling.


@relax.expr_functor.mutator
class SpellSquares(relax.PyExprMutator):
    def visit_call_(self, call):
        call = self.visit_expr_post_order(call)
        if call.op == tvm.ir.Op.get("relax.square"):
            return relax.op.multiply(call.args[0], call.args[0])
        return call


@relax.transform.function_pass(opt_level=1, name="SpellSquares")
def spell_squares(function, mod, context):
    return SpellSquares(mod).visit_expr(function)


manager = relax_cse.PassManager([spell_squares, relax_cse.ShareWork()], fixed_point=True)
_, report = manager.run(Module)
print(report)
assert report.calls_after["relax.call_dps_packed"] == 2

# %%
# A fact
# ------
# The products have merged, but not the calls of ``demo.smooth``, which for all that the package
# knows might draw random numbers. A declaration is trusted, so check the result.

relax_cse.declare("demo.smooth", deterministic=True, writes=[-1])
optimised, report = manager.run(Module)
print(optimised["main"].script())
assert report.calls_after["relax.call_dps_packed"] == 1
assert relax_cse.check_equivalent(Module, optimised)

# %%
# A pass that goes wrong
# ----------------------
# The manager checks the module after each pass, and names the one at fault.


@relax.transform.function_pass(opt_level=1, name="DropTheWork")
def drop_the_work(function, mod, context):
    nothing = relax.Function(function.params, relax.Tuple([]), attrs=function.attrs)
    return relax.BlockBuilder().normalize(nothing)


try:
    relax_cse.PassManager([drop_the_work])(Module)
except relax_cse.PassError as error:
    print(error)
else:
    raise AssertionError("the manager let it through")
