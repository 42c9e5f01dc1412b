"""The passes that take a module to the form that TVM's code generator reads, in order."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import replace

import tvm
from tvm import relax
from tvm.relax import transform
from tvm.target import Target

from relax_cse.analysis import types
from relax_cse.analysis.effects.calls import needs_kernel
from relax_cse.analysis.module import analyse
from relax_cse.backend import fallbacks, targets
from relax_cse.backend.build_report import BuildReport, failure
from relax_cse.backend.cpu import select
from relax_cse.backend.cpu.generate import Generator
from relax_cse.backend.cpu.sites.weights import Weights
from relax_cse.backend.graph import channels_last, kernel_fusion, products, spelling
from relax_cse.backend.graph.raising import raising
from relax_cse.backend.graph.specialising import specialise_loops
from relax_cse.backend.graph.splitting import split_at_contraction
from relax_cse.backend.graph.state import update_state_in_place
from relax_cse.backend.graph.transposes import absorb_transposes
from relax_cse.backend.scheduling import is_scalar_function, schedule_kernel, schedule_kernels
from relax_cse.backend.tir import sums
from relax_cse.backend.workarounds import calls, closures, memory, narrow_floats
from relax_cse.ir.graph import CALL
from relax_cse.ir.program import Program, entry_points
from relax_cse.passes.lifting import LiftTransformParams
from relax_cse.passes.steps.parallel_matmuls import merge_matmuls
from relax_cse.pipeline.optimize import Optimize
from relax_cse.rewrite.recipe import PassError, Recipe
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


Stage = Callable[[tvm.IRModule], tvm.IRModule]


class Lowering:
    """One module on its way to a target. The stages leave their findings here.

    `prepared` is as for `Weights`, and `refused` as for `Generator`.
    """

    def __init__(
        self,
        target: Target,
        optimize: bool | tvm.transform.Pass,
        schedule: bool,
        fast_math: bool = False,
        prepared: str | None = None,
        refused: Collection[Hashable] = (),
    ) -> None:
        self._target, self._optimize, self._refused = target, optimize, refused
        self._schedule, self._fast_math = schedule, fast_math
        self.prepared = prepared
        self._is_gpu = targets.is_gpu(target)
        self._generates = schedule and target.kind.name == "llvm"
        self.unscheduled = tvm.IRModule()
        self.isolated: set[str] = set()  # the functions with which a caller may share its arrays
        self.is_reentrant = False
        self.report = BuildReport(str(target), (), 0, 0)

    def run(self, mod: tvm.IRModule) -> tvm.IRModule:
        mod = self.legalised(mod)
        with building(), self._target:
            for stage in self._to_machine():
                mod = stage(mod)
        return mod

    def legalised(self, mod: tvm.IRModule) -> tvm.IRModule:
        """With a kernel for each op."""
        mod = self._optimised(mod)
        analysis = analyse(mod)
        self.isolated = {*filter(analysis.is_isolated, entry_points(mod))}
        self.is_reentrant = not analysis.effects.writes_constants
        with building(), self._target:
            for stage in self._to_kernels():
                mod = stage(mod)
        return mod

    def without_schedules(self, lowered: tvm.IRModule, failures: Mapping[str, str]) -> tvm.IRModule:
        """Put back the plain form of these kernels, each with a note on what went wrong."""
        result, reports = lowered.clone(), {each.name: each for each in self.report.kernels}
        for name in failures.keys() & reports.keys():
            given = self.unscheduled[name], self._target, False, self._fast_math
            plain, rules, _ = schedule_kernel(name, *given)
            symbol = lowered[name].attrs["global_symbol"]
            result[lowered.get_global_var(name)] = plain.with_attr("global_symbol", symbol)
            reports[name] = replace(reports[name], rules=tuple(rules), note=failures[name])
            fallbacks.warn(f"`{name}` is built without its schedule: {failures[name]}")
        self.report = replace(self.report, kernels=tuple(reports.values()))
        return result

    def _optimised(self, mod: tvm.IRModule) -> tvm.IRModule:
        if not isinstance(self._optimize, bool):  # a user's pass is given the module as it came
            return self._raised(self._optimize(mod))
        mod = self._raised(mod)
        return Optimize(fast_math=self._fast_math, rules=_OWN_GAINS)(mod) if self._optimize else mod

    def _raised(self, mod: tvm.IRModule) -> tvm.IRModule:
        # First, since a kernel that TVM has already made of `x * 0` does give 0.
        mod = _rules("AvoidFaults", calls.bind_float_zeros)(mod)
        return self._optional("Raise", raising())(mod) if self._generates else mod

    def _to_kernels(self) -> Iterator[Stage]:
        yield closures.lift_local_functions
        avoided = [
            calls.separate_branch_symbols,
            calls.wide_scan,
            calls.wide_sort,
        ]
        if self._is_gpu:
            avoided.append(calls.scan_of_columns)
        yield _rules("AvoidFaults", *avoided)
        yield relax.backend.DispatchSampling()
        yield relax.backend.DispatchSortScan()
        if self._generates:
            registers = targets.registers(self._target)
            generator = Generator(registers, Weights(self.prepared), self._refused)
            yield from self._to_forms(registers)
            yield functools.partial(self._generated, generator, select.FOR_OPS)
        if self.prepared is not None:
            yield LiftTransformParams([self.prepared])
        if self._schedule:
            yield self._optional("AbsorbTransposes", absorb_transposes)
        yield _rules("AvoidFaults", calls.copy_pooled_results)
        legalizers = sums.LEGALIZERS | calls.LEGALIZERS
        yield transform.LegalizeOps(
            legalizers if self._is_gpu else narrow_floats.legalizers(legalizers)
        )
        yield _check_legalised
        yield kernel_fusion.merge_groups
        if self._generates:
            yield self._optional("Split", split_at_contraction)
            yield functools.partial(self._generated, generator, select.FOR_KERNELS)
            yield kernel_fusion.without_unused_kernels
        # Before fusing, so that the same tensors share storage as in TVM's own build.
        yield transform.RewriteDataflowReshape()
        yield transform.ToNonDataflow()

    def _to_forms(self, registers: targets.Registers) -> Iterator[Stage]:
        """Those that the generated kernels look for."""
        if self._optimize is not False:
            yield specialise_loops
            yield self._optional("Prepare", *_LAST_BITS)
            yield self._optional("Spell", spelling.spell_batch_norm)
        yield self._optional("Spell", spelling.spell_attention, spelling.fill_by_shape)
        yield self._optional("Products", *products.rules(registers))
        yield self._optional("ChannelsLast", *channels_last.rules(registers))

    def _to_machine(self) -> Iterator[Stage]:
        if self._generates:
            yield self._optional("UpdateState", update_state_in_place)
        if self._schedule:
            yield self._fused
        yield self._scheduled
        yield transform.ToNonDataflow()
        yield transform.RemovePurityChecking()
        yield transform.CallTIRRewrite()
        yield memory.plan_memory
        yield self._counted
        if self._is_gpu:
            yield transform.RewriteCUDAGraph()
        yield transform.LowerAllocTensor()
        yield transform.KillAfterLastUse()
        # That pass renames sizes, and may leave two branches with one symbol again.
        yield _rules("AvoidFaults", calls.separate_branch_symbols)
        yield transform.LowerRuntimeBuiltin()
        yield transform.ComputePrimValue()
        yield transform.VMShapeLower()
        yield transform.AttachGlobalSymbol()

    def _optional(self, name: str, *rules: Rule) -> Stage:
        """Rules that only gain speed, so that a build can do without them."""

        def stage(mod: tvm.IRModule) -> tvm.IRModule:
            try:
                return _rules(name, *rules)(mod)
            except PassError as error:
                self.note(failure(f"The step {name}", error))
                return mod

        return stage

    def _generated(
        self, generator: Generator, rounds: list[list[select.Kernel]], mod: tvm.IRModule
    ) -> tvm.IRModule:
        for kernels in rounds:
            mod = self._optional("GenerateKernels", generator.round(kernels))(mod)
        self.note(*generator.failures)
        self.report = replace(self.report, narrowed_bytes=generator.weights.narrowed_bytes)
        return mod

    def _fused(self, mod: tvm.IRModule) -> tvm.IRModule:
        try:
            mod, notes = kernel_fusion.fuse(mod)
        except Exception as error:  # it asserts much, and the program is right without it
            notes = [failure("Fusing", error)]
        self.note(*notes)
        return mod

    def note(self, *notes: str) -> None:
        """Report what the build does without."""
        for note in notes:
            if note not in self.report.notes:
                fallbacks.warn(note)
                self.report = replace(self.report, notes=(*self.report.notes, note))

    def _scheduled(self, mod: tvm.IRModule) -> tvm.IRModule:
        self.unscheduled = mod
        mod, kernels = schedule_kernels(mod, self._target, self._schedule, self._fast_math)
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
        Lowering(targets.resolve("llvm"), optimize=False, schedule=False).legalised(mod)
        yield None

    try:
        return next(isolated(job, _TIMEOUT))
    except ChildError as error:
        return f"lowering it {error}"


def _rules(name: str, *rules: Rule) -> Stage:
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
