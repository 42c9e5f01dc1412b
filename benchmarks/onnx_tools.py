"""ONNX Runtime's own tools. Each takes a file, the path to write, and an example input."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import float16, optimizer

Arrays = dict[str, np.ndarray]
Tool = Callable[[Path, Path, Arrays], None]


def _whole(path: Path) -> Any:
    """The quantisers infer shapes again, and trip on those that torch has stated."""
    model = onnx.load(path)
    del model.graph.value_info[:]
    return model


def static(path: Path, out: Path, example: Arrays, **options: Any) -> None:
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([example])

        def get_next(self) -> Arrays | None:
            return next(self.feeds, None)

    quantization.quantize_static(_whole(path), out, Reader(), **options)


def dynamic(path: Path, out: Path, _: Arrays, **options: Any) -> None:
    # The type of what a fused op gives cannot be inferred.
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(_whole(path), out, extra_options=extra, **options)


def optimised(path: Path, out: Path, _: Arrays, level: str = "ORT_ENABLE_EXTENDED") -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(out), 3
    onnxruntime.InferenceSession(onnx.load(path).SerializeToString(), options)


def fused(path: Path, out: Path, _: Arrays) -> None:
    optimizer.optimize_model(onnx.load(path), "bert", opt_level=0).save_model_to_file(str(out))


def half(path: Path, out: Path, _: Arrays) -> None:
    onnx.save(float16.convert_float_to_float16(onnx.load(path), keep_io_types=True), out)


def four_bits(path: Path, out: Path, _: Arrays, **options: Any) -> None:
    ops = ("MatMul",) if "quant_format" in options else ("MatMul", "Gather")
    tool = MatMulNBitsQuantizer(onnx.load(path), block_size=32, op_types_to_quantize=ops, **options)
    tool.process()
    tool.model.save_model_to_file(str(out))


def bnb4(path: Path, out: Path, _: Arrays) -> None:
    tool = MatMulBnb4Quantizer(onnx.load(path), MatMulBnb4Quantizer.NF4, 64)
    tool.process()
    tool.model.save_model_to_file(str(out))


def _both(first: Tool, second: Tool) -> Tool:
    def tool(path: Path, out: Path, example: Arrays) -> None:
        first(path, between := out.with_suffix(".between.onnx"), example)
        second(between, out, example)

    return tool


# Without VNNI, ONNX Runtime's sums saturate unless signed weights have seven bits.
_SIGNED = {"weight_type": QuantType.QInt8, "per_channel": True, "reduce_range": True}
_OPERATORS = {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8}
_INT8 = functools.partial(dynamic, op_types_to_quantize=None, **_SIGNED)

TOOLS: dict[str, Tool] = {
    "float16": half,
    "optimised": optimised,
    "fused": fused,
    "dynamic int8": _INT8,
    "dynamic uint8": functools.partial(dynamic, weight_type=QuantType.QUInt8),
    "dynamic int8, optimised": _both(_INT8, optimised),
    "fused, dynamic int8": _both(fused, _INT8),
    "static int8": functools.partial(static, **_OPERATORS, **_SIGNED),
    "static uint8": functools.partial(static, **_OPERATORS, weight_type=QuantType.QUInt8),
    "QDQ": functools.partial(static, quant_format=QuantFormat.QDQ, **_SIGNED),
    "q4": four_bits,
    "q4 QDQ": functools.partial(four_bits, quant_format=QuantFormat.QDQ, is_symmetric=True),
    "bnb4": bnb4,
}
