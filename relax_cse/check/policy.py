"""Which checks an optimised model gets, and how strict they are."""

from collections.abc import Mapping
from typing import Any

import tvm

from relax_cse.analysis.module import analyse
from relax_cse.backend import description
from relax_cse.check.compare import Tolerance
from relax_cse.check.comparison import Comparison
from relax_cse.check.equivalence import Modules
from relax_cse.frontend.loading import File
from relax_cse.pipeline import census
from relax_cse.runtime.arguments import checked

TIMEOUT = 600.0  # seconds for one step
_FAST_MATH_TOLERANCE = 1e-4
_TOO_SLOW_UNSCHEDULED = 10**9  # FLOP for each call


def compares_with_source(file: File) -> bool:
    """An imported model is held to the runtime of its own framework."""
    return file.kind in (".onnx", ".pt2")


def compares_modules(file: File, mod: tvm.IRModule) -> bool:
    """For a large model that was imported, the comparison with its source is the only one."""
    if not compares_with_source(file):
        return True
    return census.cost(analyse(mod))[0].flops < _TOO_SLOW_UNSCHEDULED


def compare(
    first: tvm.IRModule,
    second: tvm.IRModule,
    inputs: Mapping[str, Any] | None,
    rtol: float | None,
    atol: float | None,
    seed: int,
    fast_math: bool,
) -> Comparison:
    """Bit for bit, unless a tolerance is given or `fast_math` made `second`."""
    tolerance = Tolerance.given(rtol, atol, _FAST_MATH_TOLERANCE * fast_math)
    given = None
    if inputs is not None and (name := description.entry(first)) is not None:
        ports = tuple(description.ports(first[name])[0])
        given = {name: [value for _, value in checked(ports, inputs)]}
    modules = Modules(first, second, tolerance, timeout=TIMEOUT, is_finite=fast_math)
    return modules.compare(given, seed, {})
