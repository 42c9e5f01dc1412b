"""The passes that take a module to the form that TVM's code generator reads, in order."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax
from tvm.relax import transform
from tvm.target import Target

from relax_cse.analysis import types
from relax_cse.analysis.effects.calls import needs_kernel
from relax_cse.analysis.module import analyse
from relax_cse.backend import fallbacks, targets
from relax_cse.backend.build_report import BuildReport, failure
from relax_cse.backend.graph import closures, kernel_fusion, memory, narrow, workarounds
from relax_cse.backend.graph.generation import (
    channels_last,
    choosing,
    products,
    spelling,
    streaming,
)
from relax_cse.backend.graph.generation.raising import raising
from relax_cse.backend.graph.transposes import absorb_transposes
from relax_cse.backend.schedule import sums
from relax_cse.backend.schedule.scheduling import is_scalar_function, schedule_kernels
from relax_cse.ir.graph import CALL
from relax_cse.ir.program import Program, entry_points
from relax_cse.passes.steps.parallel_matmuls import merge_matmuls
from relax_cse.pipeline.optimize import Optimize
from relax_cse.rewrite.recipe import Recipe
from relax_cse.rewrite.rewriter import Options
from relax_cse.rewrite.rule import Rule
from relax_cse.rules import normalisation, weights
from relax_cse.rules.sinking import cancel_every_reshape
from relax_cse.rules.slicing import take_as_slice
from relax_cse.support.isolation import ChildError, isolated
from relax_cse.support.tvm_lock import building

_TIMEOUT = 3600.0
_OWN_GAINS = take_as_slice, cancel_every_reshape  # these would hinder another pipeline
# Of the rules that need `fast_math`, those that round otherwise but assume nothing of the values.
_LAST_BITS = [*normalisation.LAYER_NORM, *normalisation.RMS_NORM, *weights.RULES, merge_matmuls]


class Lowering:
    """One module on its way to a target. The stages leave their findings here."""

    def __init__(
        self,
        target: Target,
        optimize: bool | tvm.transform.Pass,
        schedule: bool,
        generate: bool = True,
        fast_math: bool = False,
    ) -> None:
        self.fast_math = fast_math
        self._target, self.schedule = target, schedule
        self._generates = schedule and generate and target.kind.name == "llvm"
        self._is_ours = type(optimize) is bool  # a user's pass is given the module as it came
        self._optimize = (
            Optimize(fast_math=fast_math, rules=_OWN_GAINS) if optimize is True else optimize
        )
        self._prepares = optimize is not False
        self.unscheduled = tvm.IRModule()
        self.before_generating: tvm.IRModule | None = None  # to start again from, if that fails
        self.isolated: set[str] = set()  # the functions with which a caller may share its arrays
        self.is_reentrant = False
        self.report = BuildReport(str(target), (), 0, 0)

    def run(self, mod: tvm.IRModule, last: str | None = None) -> tvm.IRModule:
        mod = self._raised(mod) if self._is_ours else mod
        mod = mod if self._optimize is False else self._optimize(mod)
        self.before_generating = mod if self._generates else None
        analysis = analyse(mod)
        self.isolated = {*filter(analysis.is_isolated, entry_points(mod))}
        self.is_reentrant = not analysis.effects.writes_constants
        with building(), self._target:
            for name, stages in self._stages().items():
                for stage in stages:
                    mod = stage(mod)
                if name == last:
                    break
        return mod

    def _stages(self) -> dict[str, list[Any]]:
        is_gpu = targets.is_gpu(self._target)
        is_generated = self._generates
        scans = [
            workarounds.wide_scan,
            workarounds.wide_sort,
            *[workarounds.scan_of_columns] * is_gpu,
        ]
        last_bits = [_rules("Prepare", *_LAST_BITS), _rules("Spell", spelling.spell_batch_norm)]
        attention = spelling.spell_attention, spelling.fill_by_shape
        legalizers = sums.LEGALIZERS | workarounds.LEGALIZERS
        return {
            "raise kernels": [self._raised] * (not self._is_ours),
            "lift closures": [closures.lift_local_functions],
            "avoid faults": [_rules("AvoidFaults", workarounds.separate_branch_symbols, *scans)],
            "call libraries": [relax.backend.DispatchSampling(), relax.backend.DispatchSortScan()],
            "change last bits": last_bits * (is_generated and self._prepares),
            "spell attention out": [_rules("Spell", *attention)] * is_generated,
            "prepare products": [self._prepared] * is_generated,
            "put channels last": [self._channels_last] * is_generated,
            "generate kernels": [self._generated] * is_generated,
            "absorb transposes": [_rules("AbsorbTransposes", absorb_transposes)] * self.schedule,
            "legalise": [
                _rules("AvoidFaults", workarounds.copy_pooled_results),
                transform.LegalizeOps(legalizers if is_gpu else narrow.legalizers(legalizers)),
                _check_legalised,
                kernel_fusion.merge_groups,
            ],
            # Before fusing, so that the same tensors share storage as in TVM's own build.
            "make views": [transform.RewriteDataflowReshape(), transform.ToNonDataflow()],
            "fuse": [self._fused] * self.schedule,
            "schedule": [self._scheduled],
            "allocate": [
                transform.ToNonDataflow(),
                transform.RemovePurityChecking(),
                transform.CallTIRRewrite(),
                memory.plan_memory,
                self._counted,
                *[transform.RewriteCUDAGraph()] * is_gpu,
            ],
            "call the virtual machine": [
                transform.LowerAllocTensor(),
                transform.KillAfterLastUse(),
                # That pass renames sizes, and may leave two branches with one symbol again.
                _rules("AvoidFaults", workarounds.separate_branch_symbols),
                transform.LowerRuntimeBuiltin(),
                transform.ComputePrimValue(),
                transform.VMShapeLower(),
                transform.AttachGlobalSymbol(),
            ],
        }

    def _raised(self, mod: tvm.IRModule) -> tvm.IRModule:
        # First, since a kernel that TVM has already made of `x * 0` does give 0.
        mod = _rules("AvoidFaults", workarounds.bind_float_zeros)(mod)
        return _rules("Raise", raising())(mod) if self._generates else mod

    def _prepared(self, mod: tvm.IRModule) -> tvm.IRModule:
        return _rules("Products", *products.rules(targets.registers(self._target)))(mod)

    def _channels_last(self, mod: tvm.IRModule) -> tvm.IRModule:
        return _rules("ChannelsLast", *channels_last.rules(targets.registers(self._target)))(mod)

    def _generated(self, mod: tvm.IRModule) -> tvm.IRModule:
        given, registers = mod, targets.registers(self._target)
        for rules in *([each] for each in choosing.steps(registers)), streaming.rules(registers):
            mod = _rules("GenerateKernels", *rules)(mod)
        if mod.same_as(given):
            self.before_generating = None
        return mod

    def _fused(self, mod: tvm.IRModule) -> tvm.IRModule:
        try:
            mod, notes = kernel_fusion.fuse(mod)
        except Exception as error:  # it asserts much, and the program is right without it
            notes = [failure("Fusing", error)]
        for note in notes:
            fallbacks.warn(note)
        self.report = replace(self.report, notes=tuple(notes))
        return mod

    def _scheduled(self, mod: tvm.IRModule) -> tvm.IRModule:
        self.unscheduled = mod
        mod, kernels = schedule_kernels(mod, self._target, self.schedule, self.fast_math)
        self.report = replace(self.report, kernels=tuple(kernels))
        return mod

    def _counted(self, mod: tvm.IRModule) -> tvm.IRModule:
        launches, planned_bytes = _count(mod)
        self.report = replace(self.report, launches=launches, planned_bytes=planned_bytes)
        return mod


def lower(
    mod: tvm.IRModule,
    target: Target,
    *,
    optimize: bool | tvm.transform.Pass,
    schedule: bool,
    fast_math: bool = False,
) -> tuple[tvm.IRModule, BuildReport]:
    lowering = Lowering(target, optimize, schedule, fast_math=fast_math)
    return lowering.run(mod), lowering.report


def obstacle(mod: tvm.IRModule) -> str | None:
    """Why some op of `mod` cannot be made a kernel, if one cannot. Most builds that fail do so."""

    def job() -> Iterator[None]:
        Lowering(targets.resolve("llvm"), optimize=False, schedule=False).run(mod, "make views")
        yield None

    try:
        return next(isolated(job, _TIMEOUT))
    except ChildError as error:
        return f"lowering it {error}"


def _rules(name: str, *rules: Rule) -> Any:
    return functools.partial(Recipe(name, rules).apply, options=Options(fast_math=True))


def _check_legalised(mod: tvm.IRModule) -> tvm.IRModule:
    """`LegalizeOps` passes over what it cannot do, which would fail later for no clear reason."""
    for var, function in mod.functions_items():
        if isinstance(function, relax.Function) and "Codegen" in function.attrs:
            raise ValueError(
                f"`{var.name_hint}` is marked for another compiler. Apply RunCodegen first"
            )
    program = Program(mod)
    for node in program.open_nodes():
        if needs_kernel(node.op):
            given = ", ".join(str(each.ty) for each in node.operands)
            raise ValueError(
                f"TVM has no kernel for {node.op}({given}) -> {node.expr.ty}, which is "
                f"`{node.var.name}` in `{program.graph_of(node).name}`. If a shape or dtype there "
                "is unknown, state it with R.match_cast"
            )
    return mod


def _count(mod: tvm.IRModule) -> tuple[int, int]:
    """The calls of kernels, and the bytes that allocations of fixed size ask for."""
    launches = total = 0
    program = Program(mod)
    for node in program.open_nodes():
        if node.op == "relax.memory.alloc_storage":
            total += _elements(node.expr.args[0])
        elif node.op == "relax.builtin.alloc_tensor":
            total += _elements(node.expr.args[0]) * node.expr.ty.dtype.dtype.itemsize
        elif node.kind is CALL and node.op in (None, "relax.vm.call_tir_dyn"):
            kernel = program.resolve(node.operands[0]).kernel
            launches += kernel is not None and not is_scalar_function(kernel)
    return launches, total


def _elements(shape: relax.Expr) -> int:
    sizes = types.static_extents(shape) if isinstance(shape, relax.ShapeExpr) else None
    return 0 if sizes is None else math.prod(sizes)
