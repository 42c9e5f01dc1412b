"""The faults of TVM that give a wrong result or fail a build, each with its one workaround.

`tests/ops/test_faults.py` shows that TVM still has each. When such a test fails, TVM has been
mended, and the workaround can go.
"""

import enum
from typing import Any

import numpy as np
import tvm
from tvm import relax

from relax_cse.ops.facts import facts_of


class Fault(enum.Enum):
    """What TVM does, and the name within `relax_cse` of what avoids it."""

    INLINE_SCALARS = (
        "Lowering simplifies with an inline scalar as with a real number, so `x * 0` loses a NaN",
        "backend.workarounds.calls.bind_float_zeros",
    )
    REAL_NUMBERS = (
        "In a fused kernel, the simplifier makes `y` of `(x + y) - x`",
        "backend.tir.fences.with_fences",
    )
    NO_OVERFLOW = (
        "LLVM is told that integers of 32 and 64 bits never overflow",
        "backend.tir.fences.wrapping",
    )
    POOLED_RESULTS = (
        "A fixed `arange` becomes a constant, so a write to it reaches later calls",
        "backend.workarounds.calls.copy_pooled_results",
    )
    BRANCH_STORAGE = (
        "`StaticPlanBlockMemory` gives one branch's storage to the other",
        "backend.workarounds.memory._with_storage_in_scope",
    )
    STORAGE_UNDER_VIEWS = (
        "It also reuses the storage under a view that a packed function has returned",
        "backend.workarounds.memory._may_return_view",
    )
    BRANCH_SYMBOLS = (
        "A size that a branch defines is taken as defined after it, and in the other branch",
        "backend.workarounds.calls.separate_branch_symbols",
    )
    CLOSURES = (
        "`LambdaLift` loses captured sizes, and lowering forgets the type of a closure's result",
        "backend.workarounds.closures.lift_local_functions",
    )
    DROPPED_WRITES = (
        "Fusing drops an in-place write whose result is unused",
        "backend.graph.kernel_fusion.fuse",
    )
    FUSED_SIZES = (
        "`FuseTIR` rejects two kernels that describe one size in different terms",
        "backend.tir.calls.symbols_as_called",
    )
    NEGATIVE_NORM_AXIS = (
        "`batch_norm` with a negative axis cannot be legalised",
        "backend.workarounds.calls.legalize_batch_norm",
    )
    NEGATIVE_SLICE_AXIS = (
        "Nor can such a `strided_slice` of symbolic size",
        "backend.workarounds.calls.legalize_strided_slice",
    )
    NARROW_SUMS = (
        "A sum accumulates in the dtype of its terms",
        "backend.tir.sums.LEGALIZERS",
    )
    LOST_ROUNDING = (
        "Within a kernel, bfloat16 and float8 are held in a wider type, and are not rounded",
        "backend.graph.kernel_fusion._loses_rounding",
    )
    FLOAT8_CASTS = (
        "On a CPU, casts of float8 get zero, subnormals, overflow and NaN wrong",
        "backend.workarounds.narrow_floats._encoded",
    )
    BFLOAT16_NAN = (
        "A cast to bfloat16 may make a zero of a NaN",
        "backend.workarounds.narrow_floats._to_bfloat16",
    )
    BFLOAT16_QUERIES = (
        "`argmax` and `isnan` refuse bfloat16",
        "backend.workarounds.narrow_floats._asks_about_bfloat16",
    )
    BFLOAT16_IN_LET = (
        "A bfloat16 in the value of a `Let` is read as an integer",
        "backend.cpu.vector_math._has_emulated_floats",
    )
    EXPANDED_LETS = (
        "The analyser writes each `Let` out in full, so a chain of them takes exponential time",
        "backend.cpu.vector_math.copies",
    )
    VECTOR_COMPARISONS = (
        "The analyser fails on a variable for a cast vector of comparisons",
        "backend.tir.fences.with_selects_for_casts",
    )
    SORTED_DTYPES = (
        "Sorts refuse most integers, and misorder bfloat16 and float8",
        "backend.workarounds.calls.wide_sort",
    )
    EMPTY_REDUCTIONS = (
        "A reduction of no elements is never started, and gives stale memory",
        "backend.tir.sums.with_sums_started",
    )
    EMPTY_SCANS = (
        "A scan of no elements writes a first one all the same",
        "backend.scheduling._skipped_if_empty",
    )
    UNIT_REDUCTIONS = (
        "dlight may apply twice the stage that follows a reduction over one element",
        "backend.tir.stages.without_unit_reductions",
    )
    SCALAR_FUNCTIONS = (
        "`cosh` and `sinh` are marked as vectorisable, but have no vector code",
        "backend.cpu.loops.SCALAR_ONLY",
    )
    FUSED_LOOPS = (
        "A fused loop cannot be divided again by an extent such as `2 * n + 1`",
        "backend.cpu.loops._has_sum",
    )
    SHARED_BODIES = (
        "A schedule edits its kernel in place, and so every other that shares its body",
        "backend.tir.stages.copy",
    )

    def __init__(self, symptom: str, workaround: str) -> None:
        self.symptom, self.workaround = symptom, workaround


# A pass of ours may be followed by TVM's own lowering, which has no workaround. So a rewrite asks
# these before it moves a scalar into a call, or out of one.


def is_inline_scalar(expr: relax.Expr) -> bool:
    """Lowering writes one into the kernel, and then has `INLINE_SCALARS`."""
    return type(expr) is tvm.ir.GenericConst and getattr(expr.ty, "ndim", None) == 0


def changes_when_inline(op: str | None, value: Any) -> bool:
    """Whether `op` may give other bits with this float inline than with it in a variable."""
    return not facts_of(op).simplifies_only_zero or bool(value == 0)


def wraps_when_inline(dtype: str, value: Any) -> bool:
    """Whether a sum or a product with this integer inline still wraps, despite `NO_OVERFLOW`.

    LLVM takes `i + INT_MIN` for `i | INT_MIN`, and `u + UINT_MAX` for `UINT_MAX`.
    """
    width = int(tvm.DataType(dtype).bits)
    return width < 32 or (dtype.startswith("int") and bool(np.all(abs(value) < 2 ** (width - 1))))
