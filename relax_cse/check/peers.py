"""Other runtimes for an ONNX file, each in float32, as a call to be timed."""

import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

Job = Callable[[], object]


def _onnx_runtime(path: Path, inputs: Mapping[str, Any], threads: int) -> Job:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return functools.partial(session.run, None, dict(inputs))


def _openvino(path: Path, inputs: Mapping[str, Any], threads: int) -> Job:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # no usage reports
    import openvino

    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return functools.partial(request.infer, dict(inputs))


RUNTIMES = {"ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino}
