"""`build`, and the same as a pipeline that TVM knows by name."""

import functools
from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from relax_cse.analysis import types
from relax_cse.analysis.module import analyse
from relax_cse.artifact.description import TRANSFORM
from relax_cse.backend import description, fallbacks, targets
from relax_cse.backend.cpu.generate import body_of
from relax_cse.backend.executable import Executable, Linker
from relax_cse.backend.lowering import Lowering, lower
from relax_cse.backend.tir.stages import RULE
from relax_cse.ir.program import Program, functions_of
from relax_cse.pipeline.well_formed import diagnostic
from relax_cse.support.arguments import flag
from relax_cse.support.collector import paused_collector


def build(
    mod: tvm.IRModule,
    target: targets.TargetLike = "llvm",
    *,
    optimize: bool | tvm.transform.Pass = True,
    schedule: bool = True,
    fast_math: bool = False,
    prepare_weights: bool = False,
    params: Mapping[str, Any] | None = None,
    exec_mode: str = "bytecode",
    system_lib: bool | None = None,
) -> Executable:
    """Compile a module, for `relax.VirtualMachine` to run or for `export_library` to save.

    Args:
        mod: A well-formed module. It is left as it is.
        target: `"llvm"` for this machine's CPU, `"cuda"` for its GPU, or any target of TVM's.
        optimize: Whether to apply `Optimize` first, or a pass to apply in its place.
        schedule: Whether to fuse kernels and give them vector instructions and threads.
        fast_math: As for `Optimize`. It also lets CUDA's compiler approximate.
        prepare_weights: Whether the parameters past `num_input` are given once, to `Model`.
        params, exec_mode, system_lib: As for `tvm.relax.build`.
    """
    check_module("mod", mod)
    _check_options(optimize, schedule, fast_math)
    resolved = targets.resolve(target)
    if exec_mode not in ("bytecode", "compiled"):
        raise ValueError(f'exec_mode must be "bytecode" or "compiled", not {exec_mode!r}')
    options = {"params": dict(params or {}), "exec_mode": exec_mode, "system_lib": system_lib}
    flag("prepare_weights", prepare_weights)
    prepared = _with_weights_apart(mod) if prepare_weights else None
    lowering_without = functools.partial(
        Lowering, resolved, optimize, schedule, fast_math, prepared
    )
    lowering = lowering_without()
    lowered = lowering.run(mod)
    try:
        return _linked(mod, lowering, lowered, resolved, options)
    except Exception:  # the code generator may refuse a kernel, with an error of any class
        if not schedule or not (failures := fallbacks.failing_kernels(lowered, resolved)):
            raise
    if generated := {name for name in failures if RULE in lowered[name].attrs}:
        # Its operands were laid out for it, so the graph must be lowered again without it.
        lowering = lowering_without({body_of(lowered[name]) for name in generated})
        lowered = lowering.run(mod)
        lowering.note(*(f"`{name}` is not used: {failures[name]}" for name in sorted(generated)))
        failures = fallbacks.failing_kernels(lowered, resolved)
    return _linked(mod, lowering, lowering.without_schedules(lowered, failures), resolved, options)


def _linked(
    source: tvm.IRModule, lowering: Lowering, lowered: tvm.IRModule, target: Target, options: Any
) -> Executable:
    facts = description.facts_of(source, target, lowering.isolated, lowering.is_reentrant)
    if facts is not None and lowering.prepared is not None:
        facts = description.with_prepared(facts, int(source[lowering.prepared].attrs["num_input"]))
    executable = Linker(lowered, facts, target, options).executable(lowering.report)
    names = (kernel.name for kernel in lowering.report.kernels)
    executable._kernels = tvm.IRModule({name: lowering.unscheduled[name] for name in names})
    return executable


def _with_weights_apart(mod: tvm.IRModule) -> str:
    """The name of the model's function, once it is known that its weights can be prepared."""
    name = description.entry(mod)
    function = mod[name] if name else None
    count = int(function.attrs.get("num_input", len(function.params))) if function else 0
    if name is None or function is None or count >= len(function.params):
        raise ValueError("prepare_weights needs a function with parameters past its `num_input`")
    if TRANSFORM in functions_of(mod):
        raise ValueError(f"prepare_weights makes a function `{TRANSFORM}`, and the module has one")
    analysis = analyse(mod)
    for weight in analysis.program.graphs[name].root.bodies[0].params[count:]:
        if types.static_extents(weight.ty) is None or type(weight.ty) is not relax.TensorType:
            raise ValueError(f"the weight `{weight.var.name}` must be a tensor of fixed shape")
        if analysis.effects.is_target(weight):
            raise ValueError(
                f"the weight `{weight.var.name}` may be written, so cannot be prepared"
            )
    return name


def check_module(label: str, mod: Any) -> None:
    if not isinstance(mod, tvm.IRModule):
        raise TypeError(f"{label} must be a tvm.IRModule, not {type(mod).__name__}")
    try:
        with paused_collector():
            found = diagnostic(Program(mod))
    except ValueError as error:
        found = str(error)
    if found is not None:
        raise ValueError(f"{label} is not well formed: {found}")


def _check_options(optimize: Any, schedule: Any, fast_math: Any) -> None:
    if not isinstance(optimize, bool | tvm.transform.Pass):
        raise TypeError(f"optimize must be True, False or a pass, not {optimize!r}")
    flag("schedule", schedule)
    flag("fast_math", fast_math)


def pipeline(
    *, optimize: bool | tvm.transform.Pass = True, schedule: bool = True, fast_math: bool = False
) -> tvm.transform.Pass:
    _check_options(optimize, schedule, fast_math)

    def run(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        current = Target.current(allow_none=True)
        # With no target, TVM generates code for a generic CPU.
        target = targets.resolve(Target("llvm") if current is None else current)
        return lower(mod, target, optimize=optimize, schedule=schedule, fast_math=fast_math)[0]

    return tvm.transform.module_pass(run, opt_level=0, name="relax_cse.Lower")
