"""Which generated kernel serves which operator and shape.

A call gets the first kernel of a round that suits it and can express its operands. A call that
gets none keeps TVM's loops, and `schedule.py` sees to those.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from relax_cse.backend.cpu.sites import attention, contraction, convolution, matmul, streams
from relax_cse.backend.cpu.sites.site import Plan, Site
from relax_cse.rules.sinking import CONVOLUTIONS


class Kernel(NamedTuple):
    name: str
    ops: Collection[str]
    plan: Callable[[Site], Plan]
    suits: Callable[[Site], bool] = lambda _: True
    has_epilogue: bool = True  # it takes over the elementwise ops and layouts that follow


_MATMUL, _NORMS = ["relax.matmul"], ["relax.nn.layer_norm", "relax.nn.rms_norm"]
_SUMS, _EXTREMES = ["relax.sum", "relax.mean"], ["relax.max", "relax.min"]

# Attention comes before its parts get kernels, and a lookup after its table has been packed.
FOR_OPS = [
    [Kernel("attention", _MATMUL, attention.plan)],
    [
        Kernel("matmul", _MATMUL, matmul.of_floats, matmul.is_of_floats),
        Kernel("integer matmul", _MATMUL, matmul.of_bytes, matmul.is_of_bytes),
        Kernel("integer convolution", CONVOLUTIONS, convolution.of_bytes, convolution.is_of_bytes),
        Kernel(
            "depthwise convolution", CONVOLUTIONS, convolution.depthwise, convolution.is_depthwise
        ),
        Kernel(
            "Winograd convolution",
            CONVOLUTIONS,
            convolution.by_winograd,
            convolution.suits_winograd,
        ),
        Kernel("convolution", CONVOLUTIONS, convolution.as_matmul, convolution.is_of_floats),
        Kernel("softmax", ["relax.nn.softmax"], streams.softmax, streams.is_along_rows),
        Kernel("norm", _NORMS, streams.norm, streams.is_affine_norm),
        Kernel("concat", ["relax.concat"], streams.concat, streams.is_worth_copying, False),
        Kernel("reduction", _SUMS, streams.reduction, streams.is_long_sum, False),
        Kernel("reduction", _EXTREMES, streams.reduction, streams.is_long_row, False),
    ],
    [Kernel("tied lookup", ["relax.take"], matmul.tied_lookup, matmul.is_lookup, False)],
]
# For what is left, once it has been legalised.
FOR_KERNELS = [[Kernel("contraction", ["relax.call_tir"], contraction.plan, has_epilogue=False)]]
