"""ONNX Runtime, as what a library is held to."""

import math
from collections.abc import Sequence
from typing import Any

import onnx
import onnxruntime

from relax_cse.check import outcomes
from relax_cse.check.jitter import WEIGHT_SIZES, Jitter, is_round
from relax_cse.check.outcomes import Outcome
from relax_cse.check.sides import Subject
from relax_cse.frontend.loading import File
from relax_cse.frontend.onnx import reader
from relax_cse.support.isolation import describe

_FLOATS = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE
_USES_FILES_IN_PLACE = "session.use_external_initializer_file_buffers_directly"
_FED_WEIGHTS_SINCE = 4  # the version of the format from which an input may override a weight


class OnnxRuntime(Subject):
    name = "ONNX Runtime"

    def __init__(self, file: File, input_names: Sequence[str]) -> None:
        with file.open() as stream:
            self._model, self._data_files = reader.whole(stream, file.name)
        self._names = input_names
        self._optimized: Any = None
        graph, count = self._model.graph, len(self._model.graph.input)
        # A quantised file may have no other floats that could show how its roundings flip.
        scales = {node.input[1] for node in graph.node if node.op_type == "DequantizeLinear"}
        small = [
            x
            for x in graph.initializer
            if math.prod(x.dims) in WEIGHT_SIZES or (x.name in scales and _is_measured(x))
        ]
        small = [x for x in small if x.data_type in _FLOATS and x.data_location != x.EXTERNAL]
        self._weights = {each.name: onnx.numpy_helper.to_array(each) for each in small}
        declared = {each.name for each in graph.input}
        graph.input.extend(
            onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims)
            for each in small
            if each.name not in declared
        )
        self._model.ir_version = max(self._model.ir_version, _FED_WEIGHTS_SINCE)
        self._session = self._started("ORT_DISABLE_ALL")
        del graph.input[count:]

    def call(self, name: str, arguments: Sequence[Any], jitter: Jitter | None) -> Outcome:
        weights = enumerate(self._weights.items()) if jitter else ()
        moved = {key: jitter.of_weight(x, position) for position, (key, x) in weights if jitter}
        return self._outcome(self._session, arguments, moved)

    def optimized(self, arguments: Sequence[Any]) -> Outcome | None:
        try:
            self._optimized = self._optimized or self._started("ORT_ENABLE_ALL")
        except Exception:  # its optimiser fails on some files
            return None
        return self._outcome(self._optimized, arguments, {})

    def trace(self, arguments: Sequence[Any]) -> dict[str, Any]:
        graph = self._model.graph
        made = [name for node in graph.node for name in node.output if name]
        del graph.output[:]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
        values = self._started("ORT_DISABLE_ALL").run(None, self._fed(arguments))
        return dict(zip(made, values, strict=True))

    def _started(self, level: str) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self._data_files:  # which are large, so that it must neither copy nor pack them
            names, contents = [*self._data_files], [*self._data_files.values()]
            sizes = [each.size for each in contents]
            options.add_external_initializers_from_files_in_memory(names, contents, sizes)
            options.add_session_config_entry(_USES_FILES_IN_PLACE, "1")
            options.add_session_config_entry("session.disable_prepacking", "1")
        text = self._model.SerializeToString()
        return onnxruntime.InferenceSession(text, options, ["CPUExecutionProvider"])

    def _fed(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._names, arguments, strict=True))

    def _outcome(self, session: Any, arguments: Sequence[Any], weights: dict[str, Any]) -> Outcome:
        try:
            results = session.run(None, self._fed(arguments) | weights)
        except Exception as error:
            return Outcome.failed(describe(error))
        return Outcome(outcomes.leaves(results[0] if len(results) == 1 else results), {})


def _is_measured(scale: onnx.TensorProto) -> bool:
    """A round scale makes exact ties, which a wrong rounding must not be excused for breaking."""
    is_one = math.prod(scale.dims) == 1 and scale.data_location != scale.EXTERNAL
    return (
        is_one
        and scale.data_type in _FLOATS
        and not is_round(onnx.numpy_helper.to_array(scale)).all()
    )
