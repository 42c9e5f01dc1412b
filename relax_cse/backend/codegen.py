"""Takes lowered kernels to machine code.

Most of TVM's passes on kernels undo what schedules leave behind. A generated kernel is flat and
vectorised already, and they would spend seconds on it to change nothing, so it skips them.
"""

from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.tirx.compilation_pipeline import register_tir_pipeline

from relax_cse.backend.tir.stages import RULE

PIPELINE = "relax_cse"


def _is_generated(kernel: tirx.PrimFunc) -> bool:
    return RULE in kernel.attrs


def _for_generated() -> tvm.transform.Pass:
    return tvm.transform.Sequential(
        [
            tirx.transform.Filter(_is_generated),
            s_tir.transform.LowerOpaqueBlock(),
            tirx.transform.BF16ComputeLegalize(),
            tirx.transform.MakePackedAPI(),
            tirx.transform.BF16StorageLegalize(),
        ]
    )


def _pipeline() -> tuple[Any, Any, Any]:
    stock, for_host, for_device = tirx.get_tir_pipeline("default")

    def run(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        result = stock(tirx.transform.Filter(lambda kernel: not _is_generated(kernel))(mod))
        result.update(_for_generated()(mod))
        return result

    return tvm.transform.module_pass(run, opt_level=0, name="LowerKernels"), for_host, for_device


register_tir_pipeline(PIPELINE, _pipeline)
