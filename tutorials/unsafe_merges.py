"""
When merging is unsafe
======================

Relax calls an op pure if it may be dropped when unused. That does not make two equal calls the
same. This tutorial builds a model with TVM's own ``nn.KVCache``, which TVM's own CSE pass breaks.
"""

# %%
# A model with two caches
# -----------------------
# It appends a key to one cache and a value to the other, and returns the difference.

import numpy as np
import tvm
from tvm import relax
from tvm.relax.frontend import nn

import relax_cse


class Model(nn.Module):
    def __init__(self):
        self.keys = nn.KVCache(8, [4])
        self.values = nn.KVCache(8, [4])

    def forward(self, key: nn.Tensor, value: nn.Tensor):
        self.keys.append(key)
        self.values.append(value)
        return self.values.view(1) - self.keys.view(1)


row = nn.spec.Tensor([1, 4], "float32")
mod, _ = Model().export_tvm({"forward": {"key": row, "value": row}}, debug=True)

# %%
# The two caches are created by equal calls, and both are marked as pure.

print(mod["_initialize_effect"].script())

# %%
# Running it after each pass
# --------------------------
# With a key of ones and a value of fives, the answer is four.


def run(mod):
    machine = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())
    key, value = (tvm.runtime.tensor(np.full((1, 4), each, "float32")) for each in (1, 5))
    result, _ = machine["forward"](key, value, *machine["_initialize_effect"]())
    return result.numpy()


optimised, report = relax_cse.optimize(mod)
assert (run(mod) == 4).all() and (run(optimised) == 4).all()
print("As exported:", run(mod))
print("After relax_cse:", run(optimised))

# %%
# TVM's pass makes one cache of the two, so the key and the value both land in it.

try:
    broken = run(relax.transform.EliminateCommonSubexpr()(mod))
except tvm.error.InternalError as error:
    broken = str(error).splitlines()[-1]
print("After TVM's pass:", broken)
assert not np.array_equal(broken, run(mod))

# %%
# Why ours kept the duplicate
# ---------------------------
# Each refusal names its reason. The same goes for in-place writes, random draws and collectives.

for refusal in report.refusals:
    print(f"{refusal.function}: {refusal}")
assert relax_cse.Reason.ALLOCATES in {refusal.reason for refusal in report.refusals}
