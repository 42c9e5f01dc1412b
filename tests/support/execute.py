"""Builds and runs a module with TVM."""

import itertools

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

LOWERING = """LegalizeOps RewriteDataflowReshape ToNonDataflow RemovePurityChecking CallTIRRewrite
StaticPlanBlockMemory LowerAllocTensor KillAfterLastUse LowerRuntimeBuiltin ComputePrimValue
VMShapeLower AttachGlobalSymbol""".split()


def expressions(mod):
    """Every binding in the module's Relax functions, at any depth, each followed by its value."""
    pending = [f.body for f in mod.functions.values() if isinstance(f, relax.Function)]
    while pending:
        for block in pending.pop().blocks:
            for binding in block.bindings:
                value = binding.value
                yield from (binding, value)
                if isinstance(value, relax.Function):
                    pending.append(value.body)
                elif isinstance(value, relax.If):
                    pending += [value.true_branch, value.false_branch]


def run_passes(mod, names):
    with tvm.target.Target("llvm"):
        for name in names:
            if name == "Gradient":
                adjoint = relax.transform.Gradient("main")(mod)["main_adjoint"]
                mod = tvm.IRModule({"main": adjoint.with_attr("global_symbol", "main")})
            elif name.startswith("Dispatch"):
                mod = getattr(relax.backend, name)()(mod)
            else:
                mod = getattr(relax.transform, name)()(mod)
    return mod


def lowering_for(mod):
    kinds = {type(expr) for expr in expressions(mod)}
    names = ["DispatchSampling", "DispatchSortScan", *LOWERING]
    if relax.Function in kinds:
        names.insert(0, "LambdaLift")
    if relax.If in kinds:  # the planner hands one branch's storage to the other, which crashes
        names.remove("StaticPlanBlockMemory")
    return names


def sample_inputs(function):
    """Seeded arguments: one list for each setting of the boolean parameters."""
    rng, sizes, choices = np.random.default_rng(0), {}, []
    for ty in (param.ty for param in function.params):
        dims = [4] * ty.ndim if ty.shape is None else ty.shape.values
        shape = [
            sizes.setdefault(dim.name, 3 + 2 * len(sizes))
            if isinstance(dim, relax.Var)
            else int(dim)
            for dim in dims
        ]
        dtype = str(ty.dtype.dtype)
        if dtype == "bool" and shape:
            choices.append([rng.random(shape) < 0.5])
        elif dtype == "bool":
            choices.append([np.array(True), np.array(False)])
        else:
            scale = 9 if "int" in dtype else 1
            choices.append([(scale * rng.standard_normal(shape)).astype(dtype)])
    return list(itertools.product(*choices))


def execute(mod, inputs, lowering=None):
    """For each list of arguments, the outputs of `main` as arrays, or None if it raised."""
    lowered = run_passes(mod, lowering_for(mod) if lowering is None else lowering)
    machine = relax.VirtualMachine(relax.build(lowered, "llvm", relax_pipeline=None), tvm.cpu())
    runs = []
    for arguments in inputs:
        try:
            runs.append(_arrays(machine["main"](*map(tvm.runtime.tensor, arguments))))
        except (ValueError, RuntimeError):
            runs.append(None)
    return runs


def bits(runs):
    return [run and [(a.shape, a.dtype, a.tobytes()) for a in run] for run in runs]


def _arrays(value):
    if isinstance(value, tvm_ffi.Array):
        return [array for item in value for array in _arrays(item)]
    return [value.numpy() if isinstance(value, tvm.runtime.Tensor) else np.array(value)]
