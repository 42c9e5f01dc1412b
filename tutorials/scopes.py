"""
Scopes
======

A duplicate can be replaced only by a variable that is in scope. This tutorial takes Relax's four
kinds of scope in turn, and shows what the drop-in pass does there and what ``Optimize`` adds.
"""

# %%
# Counting the work
# -----------------
# Each program below computes ``exp`` more often than it needs to.

from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import relax_cse


def exps_left(mod):
    """After the drop-in pass, and after ``Optimize``."""
    with relax_cse.record_decisions() as decisions:
        merged = relax_cse.EliminateCommonSubexpr()(mod)
    optimised = relax_cse.Optimize()(mod)
    print(*decisions, optimised["main"].script(), sep="\n")
    return [each.script().count("R.exp(") for each in (merged, optimised)]


# %%
# Dataflow blocks
# ---------------
# A block's own variables end with it. The drop-in pass leaves a block's outputs as they are, so it
# cannot reuse ``a``. ``Optimize`` makes ``a`` an output.


@I.ir_module
class Blocks:
    @R.function
    def main(x: R.Tensor((4,), "float32")):
        with R.dataflow():
            a = R.exp(x)
            total = R.sum(a)
            R.output(total)
        b = R.exp(x)
        return R.divide(b, total)


assert exps_left(Blocks) == [2, 1]

# %%
# Branches
# --------
# Neither branch sees the other's variables. But both compute ``exp(x)``, so ``Optimize`` moves that
# ahead of the ``if``. It never moves work that only one branch does.


@I.ir_module
class Branches:
    @R.function
    def main(x: R.Tensor((4,), "float32"), flag: R.Tensor((), "bool")):
        if flag:
            a = R.exp(x)
            result = R.sin(a)
        else:
            b = R.exp(x)
            result = R.cos(b)
        return result


assert exps_left(Branches) == [2, 1]

# %%
# Closures
# --------
# Duplicates inside a local function merge. It could reuse ``outer`` as well, but it would then have
# to capture it and keep it alive, so neither pass does that.


@I.ir_module
class Closures:
    @R.function
    def main(x: R.Tensor((4,), "float32")):
        outer = R.exp(x)

        @R.function
        def scale(y: R.Tensor((4,), "float32")):
            first = R.exp(x)
            second = R.exp(x)
            return R.ewise_fma(first, y, second)

        return scale(outer)


assert exps_left(Closures) == [2, 2]

# %%
# Casts
# -----
# Each ``match_cast`` defines a symbol, so ``a`` and ``b`` have different types. ``Optimize`` sees
# that ``j`` must equal ``k``, and uses ``k`` for both.


@I.ir_module
class Casts:
    @R.function
    def main(x: R.Tensor(ndim=1, dtype="float32")):
        k, j = T.int64(), T.int64()
        a = R.match_cast(x, R.Tensor((k,), "float32"))
        b = R.match_cast(x, R.Tensor((j,), "float32"))
        return R.concat((R.exp(a), R.exp(b)))


assert exps_left(Casts) == [2, 1]
